"""Two requests of one session, in SGLang's frontend language, on a running server."""

import argparse
import os
from typing import Any

import sglang

TASK = "To find out what kind of project is in a folder, the first command that I would run is"


@sglang.function
def investigate(s: Any, task: str) -> None:
    s += task + sglang.gen("command", max_tokens=32, stop="\n\n", temperature=0)
    s += "\nIts output is:\n" + "\n".join(sorted(os.listdir())) + "\nSo the project is"
    s += sglang.gen("answer", max_tokens=32, temperature=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--task", default=TASK)
    args = parser.parse_args()

    backend = sglang.RuntimeEndpoint(args.url, api_key=args.api_key)
    print(investigate.run(task=args.task, backend=backend)["answer"])


if __name__ == "__main__":
    main()
