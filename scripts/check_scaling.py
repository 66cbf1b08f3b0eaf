#!/usr/bin/env python3
"""Measures how time and memory grow with the job, and what a refusal past a limit costs.

It needs GNU time, and about 7 GB of disk for the largest tensor.
"""

import argparse
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from programs import TILEQ, print_headings, print_row

COLUMNS = 4096
ROWS_IN_4_GIB = 1 << 19


def measure(*words: object, status: int = 0) -> tuple[float, float]:
    """Seconds, and the peak resident size in MB."""
    command = ["time", "-q", "-f", "\n%e %M", str(TILEQ), *map(str, words)]
    result = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False
    )
    if result.returncode != status:
        sys.exit(f"{' '.join(command)} ended with {result.returncode}:\n{result.stderr[-2000:]}")
    seconds, kibibytes = result.stderr.split()[-2:]
    return float(seconds), int(kibibytes) * 1024 / 1e6


def compare(job: str, usual: list[object], tenfold: list[object]) -> None:
    (seconds, peak), (more_seconds, more_peak) = measure(*usual), measure(*tenfold)
    ratio = more_seconds / seconds
    print_row(
        job,
        f"{seconds:.2f}",
        f"{more_seconds:.2f}",
        f"{ratio:.1f}",
        f"{peak:.0f}",
        f"{more_peak:.0f}",
    )


def name(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def write_tensor(path: Path, source: bytes, rows: int) -> None:
    """One F16 matrix, of the source's rows over and over."""
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + name(b"blk.0.ffn_up.weight")
    header += struct.pack("<IQQIQ", 2, COLUMNS, rows, 1, 0)
    with path.open("wb") as file:
        file.write(header + bytes(-len(header) % 32))
        for done in range(0, 2 * COLUMNS * rows, len(source)):
            file.write(source[: 2 * COLUMNS * rows - done])


def check_growth(model: Path, text: bytes, work: Path) -> None:
    print_headings("job", "s", "s at 10x", "ratio", "MB", "MB at 10x")
    files = [work / "usual", work / "tenfold"]

    weights = [(i * i % 8191 - 4095) / 1e5 for i in range(64 * COLUMNS)]
    for path, scale in zip(files, (1, 10), strict=True):
        write_tensor(
            path, struct.pack(f"<{len(weights)}e", *weights), scale * (ROWS_IN_4_GIB // 10 + 16)
        )
    flags = ("quantize", "--pure", "--effort", 0)
    compare(
        "quantize, one tensor of 0.43 GB",
        *([*flags, path, work / "out", "IQ4_K"] for path in files),
    )

    word = bytes(byte for byte in text.lower() if ord("a") <= byte <= ord("z"))
    for label, usual in (
        (f"{len(text) / 1e6:.1f} MB of text", text),
        ("one word of 1 MB", (word * (10**6 // len(word) + 1))[: 10**6]),
    ):
        for path, scale in zip(files, (1, 10), strict=True):
            path.write_bytes(scale * usual)
        compare(f"tokenize, {label}", *(["tokenize", "-m", model, "-f", path] for path in files))

    for path, scale in zip(files, (1, 10), strict=True):
        path.write_bytes(scale * text[: text.index(b" ", 10000)])
    compare(
        "perplexity, 10 kB of text", *(["perplexity", "-m", model, "-f", path] for path in files)
    )


def check_refusals(model: Path, work: Path) -> None:
    print_headings("one past the limit of", "s", "MB")
    one_key = struct.pack("<QQ", 0, 1) + name(b"k")
    path = work / "large"
    for label, start in {
        "keys": struct.pack("<QQ", 0, 2**16 + 1),
        "tensors": struct.pack("<QQ", 2**18 + 1, 0),
        "a string": one_key + struct.pack("<IQ", 8, 2**26 + 1),
        "a vocabulary": one_key + struct.pack("<IIQ", 9, 8, 2**22 + 1),
        "nesting": one_key + struct.pack("<I", 9) + 9 * struct.pack("<IQ", 9, 1),
    }.items():
        with path.open("wb") as file:
            file.write(b"GGUF" + struct.pack("<I", 3) + start)
            file.truncate(5 << 30)
        print_row(label, *(f"{figure:.2f}" for figure in measure("inspect", path, status=1)))
    (work / "config.json").write_bytes(b"[" + 2**22 * b'["left part", "right"], ' + b"0]")
    commands: dict[str, list[object]] = {
        "JSON entries": ["inspect", work],
        "a text": ["tokenize", "-m", model, "-f", path],
        "context": ["bench", "-m", model, "-p", 2**24, "-d", 1],
    }
    for label, command in commands.items():
        print_row(label, *(f"{figure:.2f}" for figure in measure(*command, status=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a small one, with its tokenizer")
    parser.add_argument("text", type=Path, help="of a megabyte or so")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        check_growth(arguments.model, arguments.text.read_bytes(), Path(work))
        print()
        check_refusals(arguments.model, Path(work))


if __name__ == "__main__":
    main()
