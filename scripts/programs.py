"""Runs tileq and its peers, and reads their results."""

import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

TILEQ = Path(__file__).resolve().parent.parent / "build" / "bin" / "tileq"


def run(*words: object, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in words]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=False, cwd=folder
    )
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result


def number_in(pattern: str, *words: object) -> float:
    """The number that follows `pattern` in what a command prints."""
    result = run(*words)
    found = re.search(pattern + r"\s*(-?[0-9.]+)", result.stdout + result.stderr)
    if found is None:
        sys.exit(f"{words[0]} did not print '{pattern}'")
    return float(found[1])


def read_speed(threads: int) -> float:
    """Of a plain read of memory, in GB/s."""
    probe = ("--type", "Q8_0", "--shape", "64x256", "-n", 1, "-r", 3, "-t", threads)
    printed = run(TILEQ, "bench-matmul", *probe, "-o", "json").stdout
    return float(json.loads(printed)[0]["ceiling_gbps"])


def summary(samples: list[float]) -> str:
    if not samples:
        return ""
    digits = 0 if median(samples) >= 100 else 1 if median(samples) >= 3 else 2
    middle, least, most = (f"{pick(samples):.{digits}f}" for pick in (median, min, max))
    return middle if len(samples) == 1 else f"{middle} ({least}-{most})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_headings(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))
