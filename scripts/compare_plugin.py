#!/usr/bin/env python3
"""Measures llama.cpp with the plug-in and without, in alternating runs. Run it alone."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import median

from programs import number_in, print_headings, print_row, read_speed, run, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("plugin", type=Path, help="libggml-tileq.so")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, help="compare perplexities on it, and not speeds")
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--generated", type=int, default=64, help="tokens in a test of generation")
    arguments = parser.parse_args()
    sides = [("env",), ("env", f"LD_PRELOAD={arguments.plugin.resolve()}")]
    threads = ("-t", arguments.threads)

    if arguments.text:
        print_headings("model", "llama.cpp", "with tileq", "ratio")
        program = arguments.programs / "llama-perplexity"
        for model in arguments.models:
            flags = ("-m", model, "-f", arguments.text, "--chunks", arguments.chunks, *threads)
            stock, ours = (number_in("PPL =", *side, program, *flags) for side in sides)
            print_row(model.stem, stock, ours, f"{ours / stock:.4f}")
        return

    print_headings("model", "test", "llama.cpp t/s", "with tileq t/s", "ratio", "read GB/s")
    tests = ("-p", 512, "-n", arguments.generated, "-fa", 1, "-r", 1, "-o", "json", *threads)
    for model in arguments.models:
        speeds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        reads = []
        for _ in range(arguments.rounds):
            for index, side in enumerate(sides):
                printed = run(*side, arguments.programs / "llama-bench", "-m", model, *tests).stdout
                for record in json.loads(printed):
                    test = "pp512" if record["n_prompt"] else f"tg{record['n_gen']}"
                    speeds[test][index].append(record["avg_ts"])
            reads.append(read_speed(arguments.threads))
        for test, (theirs, with_ours) in speeds.items():
            ratio = f"{median(with_ours) / median(theirs):.2f}"
            read = summary(reads) if test.startswith("tg") else ""
            print_row(model.stem, test, summary(theirs), summary(with_ours), ratio, read)


if __name__ == "__main__":
    main()
