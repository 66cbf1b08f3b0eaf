#!/usr/bin/env python3
"""Pads a llama checkpoint with zeros until all its rows are multiples of 256.

The result computes the same function. It lets a small real model, such as SmolLM2 with its rows of
576, use the 256-weight formats in every matrix.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def widen(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or width // heads
    sharing = heads // config["num_key_value_heads"]
    new_width = math.ceil(width / 256) * 256
    new_inner = math.ceil(config["intermediate_size"] / 256) * 256
    while heads * head_size % 256:
        heads += sharing
    queries, keys = heads * head_size, heads // sharing * head_size
    shapes = {
        "q_proj": (queries, new_width),
        "k_proj": (keys, new_width),
        "v_proj": (keys, new_width),
        "o_proj": (new_width, queries),
        "gate_proj": (new_inner, new_width),
        "up_proj": (new_inner, new_width),
        "down_proj": (new_width, new_inner),
    }

    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if tensor.ndim == 1:
            # The zeros lower the mean square that a norm divides by.
            gain = tensor.float() * math.sqrt(width / new_width)
            tensors[name] = torch.nn.functional.pad(gain, (0, new_width - width))
        else:
            rows, columns = shapes.get(name.split(".")[-2], (len(tensor), new_width))
            padding = (0, columns - tensor.shape[1], 0, rows - len(tensor))
            tensors[name] = torch.nn.functional.pad(tensor, padding)

    config.update(
        hidden_size=new_width,
        intermediate_size=new_inner,
        head_dim=head_size,
        num_attention_heads=heads,
        num_key_value_heads=heads // sharing,
        rms_norm_eps=config["rms_norm_eps"] * width / new_width,
    )
    target.mkdir(parents=True, exist_ok=True)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config, indent=2))
    for file in source.glob("tokenizer*.json"):
        shutil.copyfile(file, target / file.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    widen(arguments.source, arguments.target)
