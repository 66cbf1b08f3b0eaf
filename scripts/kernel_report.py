#!/usr/bin/env python3
"""Prints how many instructions the CUDA matmul kernels take, from their disassembly.

Needs nvcc, cuobjdump and nvdisasm on the PATH, and no GPU. A kernel has a branch for each format,
so the script compiles each unpacker alone, in backends/cuda/kernels/counted.cpp.
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Iterator
from itertools import pairwise

from programs import TILEQ, print_headings, print_row, run

ROOT = TILEQ.parents[2]
# Each with the id of the type that has its layout in the list of formats.
IMPORTED = {"GPTQ4_G128": 0x4200007F, "GPTQ8_G128": 0x4300007F, "NF4_G64": 0x4400003F}
UNPACKERS = {"direct": "DirectProduct", "folded": "FoldedProduct", "fp16": "HalfProduct"}
SWEEPS = {
    "direct, groups of 32": "DirectProductILi1ELb0E",
    "direct, groups of 32 with minimums": "DirectProductILi1ELb1E",
    "direct, groups of 16": "DirectProductILi2ELb0E",
    "folded": "FoldedProduct",
    "fp16": "HalfProduct",
}
LANE_WEIGHTS = 16 * 128 // 32  # Of a tile.

Code = dict[int, str]


def disassemble(source: str, arch: str) -> dict[str, Code]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        run(
            *("nvcc", "-x", "cu", "-std=c++20", "-O3", "--expt-relaxed-constexpr", "--fmad=false"),
            *("-I", ROOT, f"-arch={arch}", "-cubin", "-o", cubin.name),
            ROOT / "backends/cuda/kernels" / source,
        )
        parts = re.split(r"Function : (\S+)", run("cuobjdump", "-sass", cubin.name).stdout)
    line = re.compile(r"/\*([0-9a-f]+)\*/\s+([^;]*);")
    return {
        symbol: {int(address, 16): text for address, text in line.findall(body)}
        for symbol, body in zip(parts[1::2], parts[2::2], strict=True)
    }


def target_of(text: str) -> int | None:
    found = re.search(r"\bBRA(?!\.DIV)\b.*0x([0-9a-f]+)", text)
    return int(found[1], 16) if found else None


def loops(code: Code) -> Iterator[Code]:
    end = max(address for address, text in code.items() if "EXIT" in text)
    for last, text in code.items():
        first = target_of(text)
        if first is not None and first < last < end:
            yield {address: code[address] for address in code if first <= address <= last}


def shortest_round(loop: Code) -> int:
    """Without its stores. In gemv, that is the way of one token without outliers."""
    cost = {min(loop): 0}
    for address, following in pairwise(loop):
        if address not in cost:
            continue
        text = loop[address]
        so_far = cost[address] + (0 if "STG" in text else 1)
        target = target_of(text)
        is_jump = re.fullmatch(r"BRA 0x\w+\s*", text) is not None
        for place in ([] if is_jump else [following]) + ([] if target is None else [target]):
            cost[place] = min(cost.get(place, so_far), so_far)
    return cost[max(loop)] + 1


def count(codes: dict[str, Code], pattern: str) -> int | None:
    """For the innermost loop of the kernel whose symbol has the pattern."""
    code = next((code for symbol, code in codes.items() if re.search(pattern, symbol)), None)
    return None if code is None else shortest_round(min(loops(code), key=len))


def wgmma_chunk(code: Code, instruction: str) -> float:
    """The usual distance between two waits that have such instructions between them."""
    stretches = re.split(r"WARPGROUP\.DEPBAR", "\n".join(code.values()))
    return statistics.median(each.count("\n") for each in stretches if instruction in each)


def types() -> Iterator[tuple[str, int]]:
    formats = (ROOT / "docs" / "formats.md").read_text()
    for names, ids in re.findall(r"^\| ([A-Z][\w, ]*) \| (\d[\d, ]*) \|", formats, re.MULTILINE):
        yield from zip(names.split(", "), map(int, ids.split(", ")), strict=True)
    yield from IMPORTED.items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="sm_90")
    codes = disassemble("counted.cpp", parser.parse_args().arch)

    print_headings("Type", "gemv", *UNPACKERS)
    for name, gguf_id in types():
        patterns = [f"OfUnpackingILj{gguf_id}E.*{product}" for product in UNPACKERS.values()]
        counts = [count(codes, each) for each in (f"OfGemvILj{gguf_id}E", *patterns)]
        if any(counts):  # Otherwise it becomes another type when it is loaded.
            print_row(name, *(f"{own / LANE_WEIGHTS:.1f}" if own else "" for own in counts))

    print()
    print_headings("Kernel", "Instructions for each weight and 64 tokens")
    for name, product in SWEEPS.items():
        # A sweep serves two tiles.
        print_row(name, f"{(count(codes, f'OfSweep.*{product}') or 0) / 2 / LANE_WEIGHTS:.1f}")
    (wgmma,) = disassemble("wgmma.cpp", "sm_90a").values()
    for name, instruction in (("wgmma, int8", "IGMMA"), ("wgmma, fp16", "HGMMA")):
        print_row(name, f"{wgmma_chunk(wgmma, instruction) / LANE_WEIGHTS:.1f}")


if __name__ == "__main__":
    main()
