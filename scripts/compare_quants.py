#!/usr/bin/env python3
"""Compares tileq's quants with ik_llama.cpp's: the time to make them, and their KL divergence.

Files and scores are kept in the store, and are not made again. Exits with 1 if a limit is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from compare_speed import TYPES
from programs import TILEQ, print_headings, print_row, run

CALIBRATION_CHUNKS = 125


@dataclass(frozen=True)
class Suite:
    types: list[str]
    # The words that choose a type: options, and then the preset.
    recipe: Callable[[str], list[str]]
    # For each way to quantize: the peer's file that it is held against, and the highest ratio.
    # Within 3% counts as level.
    ways: dict[str, tuple[str, float]]
    timed_way: str
    least_speedup: int


def feed_forward_in(name: str) -> list[str]:
    """As published low-bit recipes have it, with everything else in Q8_0."""
    return ["--custom-q", f"ffn_(gate|up|down)={name.lower()}", "Q8_0"]


PRESETS = Suite(
    TYPES,
    lambda name: [name],
    {
        "plain": ("ik-plain", 1.03),
        "imatrix": ("ik-imatrix", 0.97),
        "calibrated": ("ik-imatrix", 0.75),
        "budgeted": ("ik-imatrix", 0.65),
    },
    timed_way="plain",
    least_speedup=10,
)
LOW_BIT = Suite(
    [
        *("IQ1_S_R4", "IQ1_S", "IQ1_M_R4", "IQ1_M", "IQ1_KT", "IQ2_XXS", "IQ2_KT", "IQ2_KS"),
        *("IQ2_XS", "IQ2_S", "IQ2_KL", "IQ3_XXS", "IQ3_KT", "IQ3_KS", "IQ3_S", "IQ4_KT"),
        *("IQ4_KSS", "MXFP4"),
    ],
    feed_forward_in,
    {"imatrix": ("ik-imatrix", 1.03), "calibrated": ("ik-imatrix", 0.8)},
    timed_way="imatrix",
    least_speedup=3,
)


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.store: Path = arguments.store.resolve()
        self.model: Path = arguments.model.resolve()
        self.calibration: Path = arguments.calibration.resolve()
        self.peer: Path = arguments.peer.resolve()
        self.suite: Suite = arguments.suite
        self.types: list[str] = arguments.types or self.suite.types
        self.failed = False
        self.store.mkdir(parents=True, exist_ok=True)
        self.peer_runs = self.runs_in_peer(self.model)

    def runs_in_peer(self, model: Path) -> bool:
        words = ("-m", model, "-f", self.calibration, "-c", 64, "--chunks", 1)
        command = [str(word) for word in (self.peer / "llama-perplexity", *words)]
        result = subprocess.run(command, capture_output=True, check=False, cwd=self.store)
        return b"Final estimate" in result.stdout + result.stderr

    def imatrix(self) -> Path:
        path = self.store / "imatrix.dat"
        if not path.exists():
            program = (self.peer / "llama-imatrix",) if self.peer_runs else (TILEQ, "imatrix")
            text = ("-f", self.calibration, "-c", 512, "--chunks", CALIBRATION_CHUNKS, "--no-ppl")
            flags = ("-m", self.model, "-o", path, "-t", self.arguments.threads)
            run(*program, *text, *flags, folder=str(self.store))
        return path

    def quantize(self, way: str, name: str, path: Path) -> float:
        """Returns the seconds that it took."""
        is_peer = way.startswith("ik-")
        ours: list[object] = [TILEQ, "quantize", "--engine", "ik"]
        words: list[object] = [self.peer / "llama-quantize"] if is_peer else ours
        if way.endswith("imatrix"):
            words += ["--imatrix", self.imatrix()]
        if way in ("calibrated", "budgeted"):
            words += ["--calibration", self.calibration]
        if way == "budgeted":
            words += ["--target-size", self.quant("ik-imatrix", name).stat().st_size]
        *options, preset = self.suite.recipe(name)
        words += [*options, self.model, path, preset, self.arguments.threads]
        start = time.perf_counter()
        run(*words, folder=str(self.store))
        return time.perf_counter() - start

    def path(self, way: str, name: str) -> Path:
        return self.store / f"{way}-{name}.gguf"

    def quant(self, way: str, name: str) -> Path:
        path = self.path(way, name)
        if not path.exists():
            print(f"{path.name}: {self.quantize(way, name, path):.1f} s", file=sys.stderr)
        return path

    def divergences(self, quants: list[Path]) -> list[float]:
        saved = self.store / f"scores-{self.arguments.chunks}.json"
        scores: dict[str, float] = json.loads(saved.read_text()) if saved.exists() else {}
        if missing := sorted({quant for quant in quants if quant.name not in scores}):
            text = ("-f", self.arguments.text, "--chunks", self.arguments.chunks)
            flags = ("-t", self.arguments.threads, "-o", "json")
            records = json.loads(run(TILEQ, "compare", self.model, *missing, *text, *flags).stdout)
            scores |= {record["model"]: record["kld"] for record in records}
            saved.write_text(json.dumps(scores, indent=2))
        return [scores[quant.name] for quant in quants]

    def peer_verdict(self, quant: Path) -> str:
        if self.peer_runs:
            is_run = self.runs_in_peer(quant)
            self.failed |= not is_run
            return "runs it" if is_run else "FAILED"
        words = ("--allow-requantize", quant, self.store / "scratch.gguf", "F16")
        run(self.peer / "llama-quantize", *words, folder=str(self.store))
        return "decodes it, but runs no file of this model"

    def compare_times(self) -> None:
        print_headings("type", "ik, s", "tileq, s", "ratio")
        ways = (f"ik-{self.suite.timed_way}", self.suite.timed_way)
        for name in (name for name in self.types if name.startswith("IQ")):
            turns = [
                [self.quantize(way, name, self.path(way, name)) for way in ways]
                for _ in range(self.arguments.repetitions)
            ]
            theirs, ours = zip(*turns, strict=True)
            ratio = statistics.median(theirs) / statistics.median(ours)
            cells = [
                f"{statistics.median(t):.2f} ({min(t):.2f}-{max(t):.2f})" for t in (theirs, ours)
            ]
            print_row(name, *cells, f"{ratio:.1f}")
            self.failed |= ratio < self.suite.least_speedup

    def compare_divergences(self, ways: list[str]) -> None:
        rows = [(way, name) for way in ways for name in self.types]
        rows = [(way, name) for way, name in rows if way != "budgeted" or name == "IQ4_K"]
        ours = [self.quant(way, name) for way, name in rows]
        rivals = [self.quant(self.suite.ways[way][0], name) for way, name in rows]
        scores = self.divergences(ours + rivals)
        print_headings("way", "type", "ik", "tileq", "ratio", "the peer")
        for i, (way, name) in enumerate(rows):
            own, theirs = scores[i], scores[len(rows) + i]
            cells = (f"{theirs:.5f}", f"{own:.5f}", f"{own / theirs:.3f}")
            print_row(way, name, *cells, self.peer_verdict(ours[i]))
            self.failed |= own > self.suite.ways[way][1] * theirs


def common_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peer", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("model", type=Path, help="a 16-bit GGUF file")
    parser.add_argument("store", type=Path, help="a folder for this model's quants")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="such as wiki.test.raw")
    parser.add_argument("--chunks", type=int, default=50)
    parser.add_argument("--threads", type=int, default=2)
    return parser


def main() -> int:
    parser = common_parser(__doc__)
    parts = ["time", *PRESETS.ways]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--types", nargs="+")
    parser.add_argument(
        "--low-bit",
        dest="suite",
        action="store_const",
        const=LOW_BIT,
        default=PRESETS,
        help="the types of 1 to 4 bits, in the feed-forward matrices; give it a store of its own",
    )
    parser.add_argument("--repetitions", type=int, default=5)
    arguments = parser.parse_args()

    comparison = Comparison(arguments)
    if "time" in arguments.parts:
        comparison.compare_times()
    if ways := [way for way in arguments.parts if way in arguments.suite.ways]:
        comparison.compare_divergences(ways)
    return int(comparison.failed)


if __name__ == "__main__":
    sys.exit(main())
