#!/usr/bin/env python3
"""Checks that every preset gives each tensor the type that the peer's llama-quantize does.

The models are tiny, with the keys and tensor names of large ones. Exits with 1 on a difference.
"""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from programs import TILEQ, run

PRESETS = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M"),
    *("Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"),
)
IK_PRESETS = ("Q6_0", "IQ2_K", "IQ3_K", "IQ3_KL", "IQ4_KS", "IQ4_K", "IQ5_KS", "IQ5_K", "IQ6_K")
ROLES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@dataclass
class Shape:
    family: str = "llama"
    layers: int = 18
    key_heads: int = 8
    vocabulary: int = 16
    width: int = 256
    experts: int = 0
    tied: bool = False
    roles: tuple[str, ...] = ROLES


SHAPES = (
    Shape(),
    Shape(key_heads=4, tied=True),
    Shape(key_heads=2, width=288),
    Shape(key_heads=2, experts=8),
    Shape(key_heads=2, experts=16),
    Shape(family="phi3", roles=("attn_qkv", "attn_output", "ffn_up", "ffn_down")),
    Shape(layers=32, key_heads=2, vocabulary=128256),
    Shape(layers=80, key_heads=1, vocabulary=128256),
    Shape(family="falcon", layers=32, key_heads=1),
)


def write_model(shape: Shape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, shape.family)
    writer.add_block_count(shape.layers)
    writer.add_context_length(512)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.width)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_head_count(8)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(min(shape.experts, 2))
    writer.add_tensor("token_embd.weight", np.zeros((shape.vocabulary, shape.width), np.float16))
    stems = [f"blk.{layer}.{role}" for layer in range(shape.layers) for role in shape.roles]
    for stem in stems if shape.tied else [*stems, "output"]:
        writer.add_tensor(f"{stem}.weight", np.ones((8, shape.width), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def differences(peer: Path, engine: str, folder: str, *words: object) -> list[str]:
    ours = run(TILEQ, "quantize", "--engine", engine, "--dry-run", *words).stdout
    flags = ["--ignore-imatrix-rules"] if engine == "ik" else []
    theirs = run(peer, "--dry-run", *flags, *words, folder=folder)
    line = r"(\S+\.weight) - \[.*?converting to (\w+)"
    if engine != "ik":
        line = r"(\S+\.weight) +- \[[^\n]*MiB \((\w+)\)"
    expected = dict(re.findall(line, theirs.stdout + theirs.stderr, re.S))
    chosen = dict(re.findall(r"^\| (\S+\.weight) +\|[^|]*\|[^|]*\| (\w+)", ours, re.M))
    if not expected:
        sys.exit(f"{peer} listed no tensors")
    return [
        f"{name}: {chosen.get(name)}, not {wanted}"
        for name, wanted in expected.items()
        if chosen.get(name) != wanted.upper()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of the peer's programs")
    parser.add_argument("--engine", choices=("ik", "llama.cpp"), default="ik")
    arguments = parser.parse_args()
    peer, engine = arguments.peer.resolve() / "llama-quantize", arguments.engine
    presets = (*PRESETS, *IK_PRESETS) if engine == "ik" else PRESETS
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        model, imatrix = Path(folder) / "model.gguf", Path(folder) / "imatrix.dat"
        for shape in SHAPES:
            write_model(shape, model)
            name = b"blk.0.ffn_up.weight"
            before, after = np.array([[1, len(name)], [1, shape.width]], np.int32)
            values = np.ones(shape.width, np.float32).tobytes()
            imatrix.write_bytes(before.tobytes() + name + after.tobytes() + values)
            for preset in presets:
                for flags in ((), ("--imatrix", imatrix)):
                    words = (*flags, model, "out.gguf", preset)
                    if found := differences(peer, engine, folder, *words):
                        print(shape, preset, *flags, f"{len(found)} differ, as {found[0]}")
                        failed = True
    print(f"{len(presets)} presets on {len(SHAPES)} shapes:", "FAILED" if failed else "ok")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
