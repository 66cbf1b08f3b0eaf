"""Runs tileq and its peers, and reads their results."""

import re
import subprocess
import sys
from pathlib import Path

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


def print_row(*cells: object) -> None:
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_headings(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))
