"""Sends two requests of one session to sglang.Engine, and prints Coda's counters for them."""

import argparse
import json

import sglang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", help="cpu, on a machine with no accelerator")
    args = parser.parse_args()

    engine = sglang.Engine(
        model_path=args.model_path,
        device=args.device,
        schedule_policy="coda",
        enable_hierarchical_cache=True,
        coda_max_wait_ms=30_000,
    )
    # Plain text holds no tool call for Coda to read, so a hint says what the reply waits on.
    sampling = {
        "max_new_tokens": 16,
        "temperature": 0,
        "custom_params": {"coda_waits_on": "pytest"},
    }
    history = "I have changed the parser, and now I want to run its tests. The command for that is"
    history += engine.generate(history, sampling)["text"]
    engine.generate(history + "\nIt prints: 3 passed. That means", sampling)

    worker = engine.get_server_info()["coda"]["workers"][0]
    print(json.dumps({key: worker[key] for key in ("continuations", "tool_returns")}))
    engine.shutdown()


# SGLang starts its workers by importing this file again.
if __name__ == "__main__":
    main()
