"""Coda beside shortest-prefill-first on a real CPU server, and the simulator's error there.

    OMP_NUM_THREADS=1 python benchmarks/simulator_check.py TRACES/claude-code/rounds.csv.gz

It makes a profile, and then runs `coda compare`. Both are kept in results/, so it resumes.
"""

from __future__ import annotations

from pathlib import Path

import typer

from coda_sglang import cli

# On the CPU nothing overlaps, and that loop only delays each result by a step.
SERVER = "--device cpu --enable-hierarchical-cache --disable-overlap-schedule"
# The reference scenario at 3% of its lengths, at twice the sessions that the cache holds.
COMPARISON = "--length-scale 0.03 --max-gap-s 30 --sessions 12 --seed 10,11"
# The target is set for one core's speed.
SIZES = (
    "--max-total-tokens 4096 --hicache-ratio 3 --chunked-prefill-size 256 "
    "--coda-target-base-s 2 --coda-target-prefill-tps 400 --coda-target-token-ms 200"
)
STORAGE = "--page-size 16 --hicache-storage-backend fast_file"
STORAGE_CAP = "--hicache-storage-backend-extra-config", '{"max_size": "10G"}'


def coda(*arguments: object) -> None:
    if exit_code := cli.main([str(argument) for argument in arguments]):
        raise typer.Exit(exit_code)


def main(
    trace: Path,
    out: Path = Path("results/simulator-check"),
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    minutes: float = 56.0,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    storage = *STORAGE.split(), *STORAGE_CAP, "--file-storage-path", out / "store"
    server, profile = ["--model-path", model, *SERVER.split(), *storage], out / "profile.json"
    if not profile.exists():
        coda("calibrate", *server, "--out", profile)
    options = "--trace", trace, "--out", out / "compare.html", "--minutes", minutes
    flags = *server, *SIZES.split(), "--coda-profile", profile
    coda("compare", *options, *COMPARISON.split(), "--", *flags)


if __name__ == "__main__":
    typer.run(main)
