#!/usr/bin/env python3
"""Measures pp512 and tg128 beside ik_llama.cpp, in alternating runs. Run nothing else meanwhile."""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from programs import TILEQ, print_headings, print_row, run


def summary(samples: list[float]) -> str:
    return f"{statistics.median(samples):.1f} ({min(samples):.1f}-{max(samples):.1f})"


def compare(label: str, model: Path, peer: Path, threads: int, rounds: int) -> None:
    engines = {
        "tileq": (TILEQ, "bench"),
        "default": (peer / "llama-bench", "-fa", 1, "-rtr", 0),
        "repacked": (peer / "llama-bench", "-fa", 1, "-rtr", 1),
    }
    flags = ("-m", model, "-t", threads, "-p", 512, "-n", 128, "-r", 1, "-o", "json")
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    reads = []
    for _ in range(rounds):
        for engine, command in engines.items():
            printed = run(*command, *flags).stdout
            for record in json.loads(printed[printed.index("[\n") :]):
                speeds[engine, "pp512" if record["n_prompt"] else "tg128"].append(record["avg_ts"])
        probe = ("bench-matmul", "--type", "F16", "--shape", "1024x1024", "-n", 1, "-t", threads)
        reads.append(json.loads(run(TILEQ, *probe, "-o", "json").stdout)[0]["ceiling_gbps"])

    for test in ("pp512", "tg128"):
        ours, default, repacked = (statistics.median(speeds[engine, test]) for engine in engines)
        print_row(
            label,
            test,
            *(summary(speeds[engine, test]) for engine in engines),
            f"{ours / default:.2f}",
            f"{ours / max(default, repacked):.2f}",
            summary(reads) if test == "tg128" else "",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--types", nargs="+", default=["IQ4_K", "IQ5_K", "IQ6_K"])
    parser.add_argument("--models", type=Path, nargs="+", help="GGUF files, not the speed model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    settings = (arguments.peer, arguments.threads, arguments.rounds)

    print_headings(
        "model", "test", "tileq t/s", "ik t/s", "ik -rtr t/s", "/ ik", "/ ik's best", "read GB/s"
    )
    for model in arguments.models or []:
        compare(model.stem, model, *settings)
    for name in [] if arguments.models else arguments.types:
        with tempfile.TemporaryDirectory() as work:
            model = Path(work) / "speed.gguf"
            run(TILEQ, "speed-model", model, name)
            compare(name, model, *settings)


if __name__ == "__main__":
    main()
