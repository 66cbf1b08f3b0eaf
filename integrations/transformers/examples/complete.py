#!/usr/bin/env python3
"""Quantizes a model as transformers loads it, and continues a prompt."""

import argparse

import torch
import transformers

from tileq.transformers import TileqConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on Hugging Face")
    parser.add_argument("--type", default="IQ4_K")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=16)
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=TileqConfig(arguments.type), dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=arguments.tokens)
    print(f"{model.get_memory_footprint() / 1e6:.0f} MB of weights")
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
