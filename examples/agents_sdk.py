"""An agent from the OpenAI Agents SDK (pip install openai-agents), with its tracing off."""

import argparse
import os

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

TASK = "Look at the files in this folder, and tell me in one line what kind of project it is."


@function_tool
def list_files() -> str:
    """Lists the files in the current folder."""
    return "\n".join(sorted(os.listdir()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key", default="none")
    args = parser.parse_args()

    # Traces would otherwise be sent to OpenAI.
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{args.url}/v1", api_key=args.api_key)
    agent = Agent(
        name="coder", model=OpenAIChatCompletionsModel("default", client), tools=[list_files]
    )
    print(Runner.run_sync(agent, TASK).final_output)


if __name__ == "__main__":
    main()
