"""A tool-calling loop with the anthropic client, on SGLang's /v1/messages."""

import argparse
import os
from typing import Any

from anthropic import Anthropic

TASK = "Look at the files in this folder, and tell me in one line what kind of project it is."
MAX_TURNS = 8
TOOL: Any = {
    "name": "list_files",
    "description": "Lists the files in the current folder.",
    "input_schema": {"type": "object", "properties": {}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key", default="none")
    args = parser.parse_args()

    # SGLang takes its key as a bearer token, which is this client's `auth_token`.
    client = Anthropic(base_url=args.url, auth_token=args.api_key)
    messages: list[Any] = [{"role": "user", "content": TASK}]
    for _ in range(MAX_TURNS):
        reply = client.messages.create(
            model="default", max_tokens=512, tools=[TOOL], messages=messages
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            print("".join(block.text for block in reply.content if block.type == "text"))
            return
        files = "\n".join(sorted(os.listdir()))
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": files} for c in calls]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]


if __name__ == "__main__":
    main()
