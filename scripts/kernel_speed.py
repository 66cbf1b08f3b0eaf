"""The kernels' speed at each token count, as a table and as a plot. Part of compare_speed.py."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from programs import TILEQ, print_headings, print_row, run

# Both sides of every count at which a kernel or a register tile changes.
TOKENS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 16, 18, 19, 24, 32, 48, 64, 128, 129, 256, 512]


class Sweep:
    def __init__(self, types: list[str], threads: int, rounds: int) -> None:
        flags = ("--type", ",".join(types), "-n", ",".join(map(str, TOKENS)), "--memory", 256)
        result = run(TILEQ, "bench-matmul", *flags, "-r", rounds, "-t", threads, "-o", "json")
        self.backend = result.stderr.splitlines()[0].removeprefix("backend: ")
        self.records: list[dict[str, Any]] = json.loads(result.stdout)
        self.by_type: dict[str, dict[int, dict[str, Any]]] = {}
        for record in self.records:
            self.by_type.setdefault(record["type"], {})[record["tokens"]] = record

    def print_table(self) -> None:
        print_headings(
            "type",
            "1 token GOP/s",
            "of a read",
            "16 tokens",
            "512 tokens",
            "of the int8 ceiling",
            "against Q4_0",
            "largest fall in time",
        )
        plain = self.by_type.get("Q4_0")
        for name, at in self.by_type.items():
            times = [record["microseconds"] for record in at.values()]
            fall, tokens = max(
                (1 - time / max(times[: i + 1]), TOKENS[i]) for i, time in enumerate(times)
            )
            print_row(
                name,
                f"{at[1]['gops']:.0f}",
                f"{at[1]['share_of_gbps']:.0%}",
                f"{at[16]['gops']:.0f}",
                f"{at[512]['gops']:.0f}",
                f"{at[512]['share_of_gops']:.0%}",
                f"{at[512]['gops'] / plain[512]['gops']:.2f}" if plain else "",
                f"{fall:.0%} at {tokens}" if fall > 0 else "none",
            )

    def plot(self, path: Path) -> None:
        from matplotlib import pyplot

        pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tileq"})
        figure, axes = pyplot.subplots(figsize=(8, 4.8), layout="constrained")
        for name, at in self.by_type.items():
            axes.plot(TOKENS, [at[tokens]["gops"] for tokens in TOKENS], label=name)

        ceiling = median(record["ceiling_gops"] for record in self.records)
        axes.axhline(ceiling, color="black", linestyle="--", label=f"int8 ceiling, {ceiling:.0f}")
        read = median(record["ceiling_gbps"] for record in self.records)
        name, at = next(iter(self.by_type.items()))
        per_token = read * at[1]["gops"] / at[1]["gbps"]
        label = f"{name} read at {read:.0f} GB/s"
        axes.plot([1, ceiling / per_token], [per_token, ceiling], "k:", label=label)

        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.set_xticks([2**power for power in range(10)], [2**power for power in range(10)])
        speeds = [speed for speed in (20, 50, 100, 200, 500, 1000, 2000) if speed < 1.2 * ceiling]
        low, high = axes.get_ylim()
        axes.set_yticks(speeds, speeds)
        axes.set(xlabel="Tokens", ylabel="GOP/s, 4096 x 4096", ylim=(low, high))
        axes.set_title(self.backend, fontsize="medium")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        figure.savefig(path, metadata={"Date": None, "Creator": None})
