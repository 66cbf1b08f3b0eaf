#!/usr/bin/env python3
"""Times 4096 x 4096 products of GPTQ and NF4 weights beside Q4_0 and those formats' own kernels.

Runs alternate, and each rotates through 256 MiB of copies. Another kernel gets its fastest type of
activations. Run nothing else meanwhile.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from programs import TILEQ, print_headings, print_row, run

SIZE = 4096
GROUP = 128
COPIES = 30
TOKENS = (1, 16, 512)

# For each type of activations that a kernel takes, a product with each copy.
Products = Iterator[tuple[torch.dtype, list[Callable[[torch.Tensor], Any]]]]


def pytorch_int4() -> Products:
    codes = torch.randint(16, (SIZE, SIZE), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)

    def product(dtype: torch.dtype) -> Callable[[torch.Tensor], Any]:
        own, terms = packed.clone(), torch.rand(SIZE // GROUP, SIZE, 2, dtype=dtype)
        return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, own, GROUP, terms)

    for dtype in (torch.bfloat16, torch.float32):
        yield dtype, [product(dtype) for _ in range(COPIES)]


def bitsandbytes_nf4() -> Products:
    from bitsandbytes import nn

    for dtype in (torch.bfloat16, torch.float32):
        layer = nn.Linear4bit(SIZE, SIZE, False, dtype, False, "nf4").to(dtype).to("cpu").eval()
        yield dtype, [copy.deepcopy(layer) for _ in range(COPIES)]


def qbits_int4() -> Products:
    from intel_extension_for_transformers import qbits

    def product(packed: torch.Tensor, compute: str) -> Callable[[torch.Tensor], Any]:
        def multiply(x: torch.Tensor) -> None:
            out = torch.empty(len(x), SIZE)
            qbits.woq_linear(x, packed, torch.empty(0), out, compute, "int4_clip", "fp32", False)

        return multiply

    weights = torch.randn(SIZE, SIZE)
    for compute in ("int8", "fp32"):
        settings = (GROUP, compute, "int4_clip", "fp32", False)
        packed = qbits.quantize_to_packed_weight(weights, True, *settings)
        yield torch.float32, [product(packed.clone(), compute) for _ in range(COPIES)]


OTHERS = {"PyTorch int4": pytorch_int4, "bitsandbytes NF4": bitsandbytes_nf4, "QBits": qbits_int4}


def time_other(name: str) -> dict[int, float]:
    """Its best GOP/s for each token count."""
    best = dict.fromkeys(TOKENS, 0.0)
    for dtype, products in OTHERS[name]():
        for product in products:
            product(torch.randn(1, SIZE, dtype=dtype))  # Some repack on their first call.
        for tokens in TOKENS:
            x = torch.randn(tokens, SIZE, dtype=dtype)
            products[-1](x)
            used = products[: 4 if tokens > 64 else COPIES]
            start = time.perf_counter()
            for product in used:
                product(x)
            seconds = (time.perf_counter() - start) / len(used)
            best[tokens] = max(best[tokens], 2e-9 * SIZE * SIZE * tokens / seconds)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qbits", help="a Python that has intel-extension-for-transformers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=OTHERS, help="time one other kernel once, and print JSON")
    arguments = parser.parse_args()
    if arguments.only:
        torch.set_num_threads(arguments.threads)
        with torch.no_grad():
            print(json.dumps(time_other(arguments.only)))
        return

    pythons = {name: arguments.qbits if name == "QBits" else sys.executable for name in OTHERS}
    ours = (TILEQ, "bench-matmul", "-t", arguments.threads, "-o", "json", "-r", 3)
    speeds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for types, flags in (("Q4_0,GPTQ4,GPTQ4_G128_Z,NF4", ()), ("GPTQ4", ("--act-order",))):
            printed = run(*ours, "-n", ",".join(map(str, TOKENS)), "--type", types, *flags).stdout
            for record in json.loads(printed):
                name = record["type"] + (", act-order" if flags else "")
                speeds[name][record["tokens"]].append(record["gops"])
        for name, python in pythons.items():
            if python:
                printed = run(
                    python, __file__, "--only", name, "--threads", arguments.threads
                ).stdout
                for tokens, gops in json.loads(printed.splitlines()[-1]).items():
                    speeds[name][int(tokens)].append(gops)

    print_headings("GOP/s, and against Q4_0", *(f"{tokens} at once" for tokens in TOKENS))
    for name, samples in speeds.items():
        cells = []
        for tokens, each in samples.items():
            median, base = statistics.median(each), statistics.median(speeds["Q4_0"][tokens])
            cells.append(f"{median:.0f} ({min(each):.0f}-{max(each):.0f}), {median / base:.2f}")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
