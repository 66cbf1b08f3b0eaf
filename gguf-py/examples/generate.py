#!/usr/bin/env python3
"""Generates text with a transformers model, first on PyTorch's kernels and then on tileq's."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers

from tileq.torch import swap_linears


def seconds_of(model: Any, tokens: Any, count: int) -> tuple[float, Any]:
    start = time.perf_counter()
    mask = torch.ones_like(tokens)
    result = model.generate(
        tokens, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count
    )
    return time.perf_counter() - start, result[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on Hugging Face")
    parser.add_argument("--type", default="IQ4_K")
    parser.add_argument("--prompt", default="The old lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    source = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    swapped = copy.deepcopy(source)
    swap_linears(swapped, arguments.type)
    models = {
        "PyTorch, fp32": source,
        "PyTorch, bf16": copy.deepcopy(source).bfloat16(),
        f"tileq, {arguments.type}": swapped,
    }

    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    speeds: dict[str, list[float]] = {name: [] for name in models}
    for name, model in models.items():
        print(f"{name}: {tokenizer.decode(seconds_of(model, prompt, arguments.tokens)[1])!r}")
    for _ in range(arguments.rounds):
        for name, model in models.items():
            speeds[name].append(arguments.tokens / seconds_of(model, prompt, arguments.tokens)[0])
    for name, samples in speeds.items():
        middle, least, most = (pick(samples) for pick in (statistics.median, min, max))
        print(f"{name}: {middle:.1f} ({least:.1f}-{most:.1f}) tokens/s")


if __name__ == "__main__":
    main()
