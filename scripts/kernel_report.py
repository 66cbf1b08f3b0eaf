#!/usr/bin/env python3
"""Prints what each CUDA matmul kernel needs, from the disassembly of a built tileq.

Needs cuobjdump and nvdisasm on the PATH, and no GPU. A cell is registers / KiB of shared memory /
instructions per mma (gemv: per dp4a). Kernels that all codewords share get no count, since it
depends on the branch that they take.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator

from programs import TILEQ, print_headings, print_row, run

# A kernel's heading, a pattern for its symbol, and the method and tokens that select it.
KERNELS = (
    ("gemv", r"Gemv", "direct", 2),
    ("direct, 16", r"DirectProduct.*Li16E", "direct", 16),
    ("direct, 64", r"DirectProduct.*Li64E", "direct", 64),
    ("folded, 128", r"FoldedProduct", "folded", 128),
    ("fp16, 16", r"HalfProduct.*Li16E", "float", 16),
    ("fp16, 64", r"HalfProduct.*Li64E", "float", 64),
)
# Each with the id of the type that its kernels are named by.
IMPORTED = {"GPTQ4_G128": 0x4200007F, "GPTQ8_G128": 0x4300007F, "NF4_G64": 0x4400003F}
PRODUCT = re.compile(r"\b(IMMA|HMMA|IDP)\b")

Code = dict[int, str]


def disassemble(arch: str) -> dict[str, Code]:
    parts = re.split(r"Function : (\S+)", run("cuobjdump", "-sass", "-arch", arch, TILEQ).stdout)
    line = re.compile(r"/\*([0-9a-f]+)\*/\s+([^;]*);")
    return {
        symbol: {int(address, 16): text for address, text in line.findall(body)}
        for symbol, body in zip(parts[1::2], parts[2::2], strict=True)
    }


def count_registers(arch: str) -> dict[str, int]:
    usage = run("cuobjdump", "-res-usage", "-arch", arch, TILEQ).stdout
    return {name: int(count) for name, count in re.findall(r"Function (\S+):\s+REG:(\d+)", usage)}


def branches(code: Code) -> Iterator[tuple[int, int]]:
    for address, text in code.items():
        if found := re.match(r"@\S+ BRA .*0x([0-9a-f]+)", text):
            yield address, int(found[1], 16)


def compares_floats(code: Code, branch: int) -> bool:
    """Whether the branch's predicate was last written by a comparison of floats."""
    predicate = code[branch].split()[0].lstrip("@!")
    writer = re.compile(rf"(@\S+ )?(\S+) (\w+, )?{predicate},")
    for address in sorted((earlier for earlier in code if earlier < branch), reverse=True):
        if found := writer.match(code[address]):
            return found[2].startswith("FSETP")
    return False


def instructions_per_product(code: Code) -> float:
    """Over one step of the main loop, with its fetching and unpacking, but no outliers."""

    def products(addresses: set[int]) -> int:
        return sum(PRODUCT.search(code[address]) is not None for address in addresses)

    def between(first: int, last: int) -> set[int]:
        return {address for address in code if first <= address <= last}

    loops = [between(target, source) for source, target in branches(code) if target < source]
    step = min((loop for loop in loops if 2 * products(loop) > products(set(code))), key=len)
    in_inner_loops = set[int]().union(*(loop for loop in loops if loop < step))
    # A tile kernel multiplies outliers in inner loops, and gemv if a scale is negative.
    for_outliers: set[int] = set()
    for source, target in branches(code):
        skipped = between(source + 1, target - 1)
        if not skipped < step or products(skipped) == 0:
            continue
        if products(skipped - in_inner_loops) == 0 or compares_floats(code, source):
            for_outliers |= skipped
    if not for_outliers and not any("HMMA" in text for text in code.values()):
        sys.exit("an int8 kernel's pass for outliers was not found, so its count would be wrong")
    step -= for_outliers
    return len(step) / products(step)


def shared_kibibytes(name: str, method: str, tokens: int) -> float:
    """For a tall matrix, on the emulator, which has the 99 KiB of sm_89."""
    result = run(
        *(TILEQ, "bench-matmul", "--backend", "cuda-emulated", "--type", name, "--method", method),
        *("-n", tokens, "--shape", "768x512", "--memory", 1, "-r", 1, "-o", "json"),
    )
    return float(json.loads(result.stdout)[0]["shared_bytes"]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="sm_90")
    arch = parser.parse_args().arch
    codes, registers = disassemble(arch), count_registers(arch)
    formats = (TILEQ.parents[2] / "docs" / "formats.md").read_text()

    print_headings("Type", *(kernel[0] for kernel in KERNELS))
    listed = re.findall(r"^\| ([A-Z][\w, ]*) \| (\d[\d, ]*) \|", formats, re.MULTILINE)
    for names, ids in listed + [(name, str(gguf_id)) for name, gguf_id in IMPORTED.items()]:
        for name, gguf_id in zip(names.split(", "), ids.split(", "), strict=True):
            cells = []
            for _, pattern, method, tokens in KERNELS:
                own = (s for s in codes if f"ILj{gguf_id}E" in s and re.search(pattern, s))
                symbol = next(own, None)
                cell = ""
                if symbol:
                    cell = f"{registers[symbol]} / {shared_kibibytes(name, method, tokens):.2g}"
                if symbol and "AnyCodewords" not in symbol:
                    cell += f" / {instructions_per_product(codes[symbol]):.1f}"
                cells.append(cell)
            if any(cells):  # Otherwise it has the layout of an earlier type.
                print_row(name, *cells)


if __name__ == "__main__":
    main()
