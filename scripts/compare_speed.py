#!/usr/bin/env python3
"""Measures tileq beside ik_llama.cpp, in alternating runs. Run nothing else meanwhile.

The peer's folder needs llama-bench and, for the tests at depth, llama-sweep-bench.
With --llama-cpp, llama.cpp joins the tests that are not at depth.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import kernel_speed
from programs import TILEQ, print_headings, print_row, read_speed, run, summary

TYPES = ["IQ4_K", "IQ5_K", "IQ6_K", "IQ4_KS", "Q4_0", "Q3_K"]
LOW_BIT_TYPES = [
    *("IQ2_KS", "IQ3_KS", "IQ2_KL", "IQ2_KT", "IQ4_KT"),
    *("IQ2_XS", "IQ3_S", "IQ1_M", "MXFP4"),
]
PRESET_OF_TYPE = {"IQ2_S": "IQ2_M"}  # The preset IQ2_S holds IQ2_XS.
PARTS = ["shallow", "deep", "kernels"]
PEER_MODES = ["default", "repacked"]

Speeds = Iterator[tuple[str, float]]


class Comparison:
    def __init__(self, label: str, model: Path, arguments: argparse.Namespace) -> None:
        self.label, self.peer, self.threads = label, arguments.peer.resolve(), arguments.threads
        self.depth, self.generated = arguments.depth, arguments.generated
        self.modes, self.llama_cpp = arguments.peer_modes, arguments.llama_cpp
        self.flags = ("-m", model.resolve(), "-t", self.threads)
        self.gigabytes = model.stat().st_size / 1e9
        self.loads: list[float] = []

    def bench(self, engine: str, *tests: object) -> Speeds:
        command: tuple[object, ...]
        if engine == "tileq":
            command = (TILEQ, "bench")
        elif engine == "llama.cpp":
            command = (self.llama_cpp / "llama-bench", "-fa", 1)
        else:
            command = (self.peer / "llama-bench", "-fa", 1, "-rtr", int(engine == "repacked"))
        result = run(*command, *self.flags, *tests, "-r", 1, "-o", "json")
        printed = result.stdout
        if engine == "tileq":
            seconds = float(re.findall(r"loaded in ([0-9.]+) s", result.stderr)[0])
            self.loads.append(seconds / self.gigabytes)
        speeds = defaultdict(list)
        for record in json.loads(printed[printed.index("[\n") :]):
            test = f"pp{record['n_prompt']}" if record["n_prompt"] else f"tg{record['n_gen']}"
            speeds[test].append(record["avg_ts"])
        return ((test, median(samples)) for test, samples in speeds.items())

    def shallow(self, engine: str) -> Speeds:
        # 16 tokens take only milliseconds, so each round has five of them.
        return self.bench(engine, "-p", "512" + 5 * ",16", "-n", self.generated)

    def deep(self, engine: str) -> Speeds:
        depth, generated = self.depth, self.generated
        if engine == "tileq":
            speeds = dict(self.bench(engine, "-p", 512, "-n", generated, "-d", depth))
        else:
            sweep = ("-c", depth + 512, "-ub", 512, "-n", generated, "--sweep-stride", depth // 512)
            mode = ("-fa", "on", *(["-rtr"] if engine == "repacked" else []))
            program = self.peer / "llama-sweep-bench"
            with tempfile.TemporaryDirectory() as folder:  # For the log that it leaves.
                output = ("--output-format", "jsonl")
                result = run(program, *self.flags, *sweep, *mode, *output, folder=folder)
            lines = (result.stdout + result.stderr).splitlines()
            record = next(json.loads(line) for line in lines if f'"n_kv": {depth},' in line)
            speeds = {"pp512": record["speed_pp"], f"tg{generated}": record["speed_tg"]}
        return ((f"{test} at {depth}", speed) for test, speed in speeds.items())

    def print_rows(self, deep: bool, rounds: int) -> None:
        speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        reads = []
        others = ["llama.cpp"] if self.llama_cpp and not deep else []
        for _ in range(rounds):
            for engine in ("tileq", *self.modes, *others):
                for test, speed in self.deep(engine) if deep else self.shallow(engine):
                    speeds[test][engine].append(speed)
            reads.append(read_speed(self.threads))
        for test, samples in speeds.items():
            ours = median(samples["tileq"])
            theirs = {mode: median(samples[mode]) for mode in self.modes}
            print_row(
                self.label,
                test,
                *(summary(samples[engine]) for engine in ("tileq", *PEER_MODES)),
                f"{ours / theirs['default']:.2f}" if "default" in theirs else "",
                f"{ours / max(theirs.values()):.2f}",
                summary(samples["llama.cpp"]),
                summary(reads) if test.startswith("tg") else "",
            )


def models_to_compare(arguments: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    yield from ((model.stem, model) for model in arguments.models or [])
    architecture = arguments.architecture
    for name in [] if arguments.models else arguments.types:
        with tempfile.TemporaryDirectory() as work:
            label = f"{architecture}-{name}" if architecture else name
            model = (arguments.store or Path(work)) / f"{label}.gguf"
            if not model.exists():
                model.parent.mkdir(parents=True, exist_ok=True)
                chosen = ("--architecture", architecture) if architecture else ()
                run(TILEQ, "speed-model", *chosen, model, PRESET_OF_TYPE.get(name.upper(), name))
            yield label, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--llama-cpp", type=Path, help="that of llama.cpp's, for types it reads")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument(
        "--low-bit",
        dest="types",
        action="store_const",
        const=LOW_BIT_TYPES,
        help=f"the same as --types {' '.join(LOW_BIT_TYPES)}",
    )
    parser.add_argument("--architecture", help="of the speed model, such as deepseek2 or qwen35")
    parser.add_argument("--models", type=Path, nargs="+", help="GGUF files, not the speed model")
    parser.add_argument("--store", type=Path, help="a folder that keeps the speed models")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default, all that can run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--deep-rounds", type=int, default=1, help="each takes minutes")
    parser.add_argument("--depth", type=int, default=8192, help="a multiple of 512")
    parser.add_argument("--generated", type=int, default=128, help="tokens in a test of generation")
    parser.add_argument("--peer-modes", nargs="+", choices=PEER_MODES, default=PEER_MODES)
    parser.add_argument("--plot", type=Path, help="an SVG of the kernels' speed; needs matplotlib")
    arguments = parser.parse_args()
    if arguments.depth < 512 or arguments.depth % 512 != 0:
        parser.error("--depth must be a positive multiple of 512")

    can_sweep = (arguments.peer / "llama-sweep-bench").exists()
    is_usual_model = not arguments.models and not arguments.architecture
    usual = {"shallow": True, "deep": can_sweep, "kernels": is_usual_model}
    parts = arguments.parts or [part for part in PARTS if usual[part]]
    if "deep" in parts and not can_sweep:
        parser.error(f"{arguments.peer} has no llama-sweep-bench")
    if not can_sweep:
        print("Without llama-sweep-bench, there are no tests at depth.", file=sys.stderr)

    if "shallow" in parts or "deep" in parts:
        print_headings(
            "model",
            "test",
            "tileq t/s",
            "ik t/s",
            "ik -rtr t/s",
            "/ ik",
            "/ ik's best",
            "llama.cpp t/s",
            "read GB/s",
        )
        loads = {}
        for label, model in models_to_compare(arguments):
            comparison = Comparison(label, model, arguments)
            if "shallow" in parts:
                comparison.print_rows(False, arguments.rounds)
            if "deep" in parts:
                comparison.print_rows(True, arguments.deep_rounds)
            loads[label] = summary(comparison.loads)
        print()
        print_headings("model", "load, s/GB")
        for row in loads.items():
            print_row(*row)
        print()
    if "kernels" in parts or arguments.plot:
        sweep = kernel_speed.Sweep(arguments.types, arguments.threads, arguments.rounds)
        sweep.print_table()
        if arguments.plot:
            sweep.plot(arguments.plot)


if __name__ == "__main__":
    main()
