#!/usr/bin/env python3
"""Checks that every preset gives each tensor the type that the peer's llama-quantize does.

The models are tiny, with the keys and tensor names of large ones. Exits with 1 on a difference.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from programs import TILEQ, run

PRESETS = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M"),
    *("Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M"),
    *("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M"),
)
IK_PRESETS = (
    *("Q6_0", "IQ2_K", "IQ3_K", "IQ3_KL", "IQ4_KS", "IQ4_K", "IQ5_KS", "IQ5_K", "IQ6_K"),
    *("IQ2_KS", "IQ2_KL", "IQ3_KS", "IQ4_KSS", "IQ1_KT", "IQ2_KT", "IQ3_KT", "IQ4_KT"),
    *("IQ1_S_R4", "IQ1_M_R4", "IQ2_XXS_R4", "IQ2_XS_R4", "IQ2_M_R4", "IQ3_XXS_R4", "IQ3_S_R4"),
    *("IQ2_K_R4", "IQ3_K_R4", "IQ4_KS_R4", "IQ4_K_R4", "IQ5_KS_R4", "IQ5_K_R4", "IQ4_XS_R8"),
    *("Q2_K_R4", "Q3_K_R4", "Q4_K_R4", "Q5_K_R4", "Q6_K_R4", "IQ4_NL_R4"),
    *("Q4_0_R8", "Q5_0_R4", "Q6_0_R4", "Q8_0_R8"),
)
OWN_PRESETS = {"ik": (*IK_PRESETS, "MXFP4"), "llama.cpp": ("MXFP4_MOE",)}

ATTENTION = "attn_norm attn_q attn_k attn_v attn_output"
LATENT = "attn_norm attn_q_a attn_q_b attn_kv_a_mqa attn_output"
DELTA_NET = "attn_norm attn_qkv attn_gate ssm_alpha ssm_beta ssm_ba ssm_conv1d ssm_out"
DENSE = "ffn_gate ffn_up ffn_down"
ROUTED = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
SHARED = f"{ROUTED} ffn_gate_inp_shexp ffn_gate_shexp ffn_up_shexp ffn_down_shexp"
FUSED = f"{DENSE} ffn_gate_inp ffn_gate_up_exps ffn_down_exps ffn_down_exps.scale"
PREDICTION = "nextn.eh_proj nextn.embed_tokens nextn.shared_head_head"
BIASES = "attn_sinks ffn_gate_exps.bias ffn_down_exps.bias"
VECTORS = ("attn_norm", "attn_sinks", "ffn_gate_inp_shexp")

# The keys without which a peer does not load one of these families.
KEYS: dict[str, Any] = {
    "attention.sliding_window": 128,
    "attention.q_lora_rank": 256,
    "attention.kv_lora_rank": 256,
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "embedding_length_per_layer_input": 256,
    "expert_feed_forward_length": 256,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_scale": 1.0,
    "leading_dense_block_count": 1,
    "rope.dimension_sections": [4, 4, 4, 0],
    **{f"ssm.{key}": 4 for key in ("conv_kernel", "state_size", "group_count", "time_step_rank")},
    "ssm.inner_size": 16,
}


@dataclass
class Shape:
    family: str = "llama"
    layers: int = 18
    key_heads: int | list[int] = 8
    vocabulary: int = 16
    width: int = 256
    experts: int = 0
    tied: bool = False
    roles: tuple[str, ...] = (f"{ATTENTION} {DENSE}",)  # Layers take them in turn.
    first: str = ""  # Unless empty, the first layer's.
    prediction: str = ""  # Unless empty, the last layer is a prediction layer with these too.
    others: str = ""  # Outside the layers.
    keys: dict[str, Any] = field(default_factory=dict, repr=False)

    def stems(self) -> Iterator[str]:
        for layer in range(self.layers):
            roles = (layer == 0 and self.first) or self.roles[layer % len(self.roles)]
            roles += f" {self.prediction}" if layer == self.layers - 1 else ""
            yield from (f"blk.{layer}.{role}" for role in roles.split())
        yield from self.others.split()
        if not self.tied:
            yield "output"


def hybrid(family: str, feed_forward: str, experts: int) -> Shape:
    roles = (*[f"{DELTA_NET} {feed_forward}"] * 3, f"{ATTENTION} {feed_forward}")
    return Shape(family, 24, 2, experts=experts, roles=roles, keys=KEYS)


def latent(halves: str, experts: int) -> Shape:
    roles, first = (f"{LATENT} {halves} {SHARED}",), f"{LATENT} {halves} {DENSE}"
    return Shape("deepseek2", experts=experts, roles=roles, first=first, keys=KEYS)


def gemma4(feed_forward: str, experts: int) -> Shape:
    rest = f"{feed_forward} inp_gate proj"
    return Shape(
        "gemma4",
        key_heads=[4, 4, 1] * 6,
        experts=experts,
        tied=True,
        roles=(*[f"{ATTENTION} {rest}"] * 2, f"{ATTENTION.replace('attn_v', '')} {rest}"),
        others="per_layer_token_embd per_layer_model_proj",
        keys=KEYS | {"attention.sliding_window_pattern": [True, True, False] * 6},
    )


SHAPES = (
    Shape(),
    Shape(key_heads=4, tied=True),
    Shape(key_heads=2, width=288),
    Shape(experts=2),
    Shape(experts=4),
    Shape(key_heads=2, experts=8),
    Shape(key_heads=2, experts=16),
    Shape(family="phi3", roles=("attn_qkv attn_output ffn_up ffn_down",)),
    Shape(layers=32, key_heads=2, vocabulary=128256),
    Shape(layers=80, key_heads=1, vocabulary=128256),
    Shape(family="falcon", layers=32, key_heads=1),
    latent("attn_kv_b", 16),
    latent("attn_k_b attn_v_b", 8),
    Shape(
        "glm4moe",
        experts=16,
        roles=(f"{ATTENTION} {SHARED}",),
        first=f"{ATTENTION} {DENSE}",
        prediction=PREDICTION,
        keys=KEYS | {"nextn_predict_layers": 1},
    ),
    Shape("minimax-m2", key_heads=2, experts=16, roles=(f"{ATTENTION} {ROUTED}",), keys=KEYS),
    Shape("gpt-oss", width=288, experts=32, roles=(f"{ATTENTION} {ROUTED} {BIASES}",), keys=KEYS),
    hybrid("qwen3next", SHARED, 16),
    hybrid("qwen35", DENSE, 0),
    hybrid("qwen35moe", SHARED, 16),
    gemma4(DENSE, 0),
    gemma4(FUSED, 16),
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
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in shape.keys.items():
        adders[type(value)](f"{shape.family}.{key}", value)
    for stem in shape.stems():
        rows = () if stem.endswith(VECTORS) else (2, 16) if stem.endswith("_exps") else (16,)
        name = stem if stem.endswith((".bias", ".scale")) else f"{stem}.weight"
        writer.add_tensor(name, np.ones((*rows, shape.width), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def differences(peer: Path, engine: str, folder: str, *words: object) -> list[str]:
    ours = run(TILEQ, "quantize", "--engine", engine, "--dry-run", *words).stdout
    flags = ["--ignore-imatrix-rules"] if engine == "ik" else []
    theirs = run(peer, "--dry-run", *flags, *words, folder=folder)
    line = r"(\S+\.weight) - \[(?:(?!\n\[).)*?converting to (\w+)"
    if engine != "ik":
        line = r"(\S+\.weight) +- \[[^\n]*MiB \((\w+)\)"
    expected = dict(re.findall(line, theirs.stdout + theirs.stderr, re.S))
    chosen = dict(re.findall(r"^\| (\S+\.weight) +\|[^|]*\|[^|]*\| (\w+)", ours, re.M))
    if not expected:
        sys.exit(f"{peer} listed no tensors")
    wanted = {name: expected.get(name, "F16").upper() for name in chosen | expected}
    return [
        f"{name}: {chosen.get(name)}, not {type}"
        for name, type in wanted.items()
        if chosen.get(name) != type
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of the peer's programs")
    parser.add_argument("--engine", choices=("ik", "llama.cpp"), default="ik")
    parser.add_argument("--presets", nargs="+", help="by default, all that the peer has")
    arguments = parser.parse_args()
    peer, engine = arguments.peer.resolve() / "llama-quantize", arguments.engine
    presets = arguments.presets or (*PRESETS, *OWN_PRESETS[engine])
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        model, imatrix = Path(folder) / "model.gguf", Path(folder) / "imatrix.dat"
        for shape in SHAPES:
            write_model(shape, model)
            name = b"blk.3.attn_output.weight"
            before, after = np.array([[1, len(name)], [1, shape.width]], np.int32)
            values = np.ones(shape.width, np.float32).tobytes()
            imatrix.write_bytes(before.tobytes() + name + after.tobytes() + values)
            for preset in presets:
                # The peer writes these in rows that its own kernels cannot take. tileq falls back.
                if preset in ("IQ1_S_R4", "IQ1_M_R4") and shape.width % 128 != 0:
                    continue
                for flags in ((), ("--imatrix", imatrix)):
                    words = (*flags, model, "out.gguf", preset)
                    if found := differences(peer, engine, folder, *words):
                        print(
                            shape.family,
                            shape.layers,
                            shape.experts,
                            preset,
                            *flags,
                            f"{len(found)} differ, as {found[0]}",
                        )
                        failed = True
    print(f"{len(presets)} presets on {len(SHAPES)} shapes:", "FAILED" if failed else "ok")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
