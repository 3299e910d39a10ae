"""A tool-calling loop with the openai client. Nothing in it is specific to Coda."""

import argparse
import os
from typing import Any

from openai import OpenAI

TASK = "Look at the files in this folder, and tell me in one line what kind of project it is."
MAX_TURNS = 8
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "list_files",
        "description": "Lists the files in the current folder.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def next_message(client: OpenAI, messages: list[Any], *, stream: bool) -> dict[str, Any]:
    request = {"model": client.models.list().data[0].id, "messages": messages, "tools": [TOOL]}
    if not stream:
        reply = client.chat.completions.create(**request).choices[0].message
        return reply.model_dump(include={"role", "content", "tool_calls"})
    text, calls = "", {}
    for chunk in client.chat.completions.create(**request, stream=True):
        for choice in chunk.choices:
            text += choice.delta.content or ""
            for piece in choice.delta.tool_calls or ():
                function = {"name": piece.function.name, "arguments": ""}
                call = {"id": piece.id, "type": "function", "function": function}
                calls.setdefault(piece.index, call)["function"]["arguments"] += (
                    piece.function.arguments or ""
                )
    return {"role": "assistant", "content": text, "tool_calls": list(calls.values()) or None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--stream", action="store_true")
    args = parser.parse_args()

    client = OpenAI(base_url=f"{args.url}/v1", api_key=args.api_key)
    messages: list[Any] = [{"role": "user", "content": TASK}]
    for _ in range(MAX_TURNS):
        messages.append(message := next_message(client, messages, stream=args.stream))
        if not message["tool_calls"]:
            print(message["content"])
            return
        for call in message["tool_calls"]:
            files = "\n".join(sorted(os.listdir()))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": files})


if __name__ == "__main__":
    main()
