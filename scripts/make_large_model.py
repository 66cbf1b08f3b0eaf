#!/usr/bin/env python3
"""Writes a checkpoint of seeded noise with DeepSeek-V3's structure, to try a cap on memory with.

Its layers have the sizes of Moonlight-16B-A3B: a width of 2048, latent attention, one dense layer,
and then 64 routed experts and two shared ones in each. Eight layers take 8.8 GB.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

WIDTH, HEADS, LATENT, PLAIN, TURNED = 2048, 16, 512, 128, 64
DENSE, EXPERT, EXPERTS, SHARED = 11264, 1408, 64, 2

Tensors = dict[str, NDArray[np.float16]]


class Noise:
    """Each matrix is a stretch of one pool of numbers, since drawing billions would be slow."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(1)
        self.pool = (0.02 * self.random.standard_normal(1 << 24)).astype(np.float16)

    def matrix(self, rows: int, columns: int) -> NDArray[np.float16]:
        starts = self.random.integers(0, len(self.pool) - columns, rows)
        return np.lib.stride_tricks.sliding_window_view(self.pool, columns)[starts]

    def feed_forward(self, stem: str, length: int) -> Tensors:
        return {
            f"{stem}.gate_proj.weight": self.matrix(length, WIDTH),
            f"{stem}.up_proj.weight": self.matrix(length, WIDTH),
            f"{stem}.down_proj.weight": self.matrix(WIDTH, length),
        }

    def layer(self, index: int) -> Tensors:
        tensors = {
            "input_layernorm.weight": np.ones(WIDTH, np.float16),
            "post_attention_layernorm.weight": np.ones(WIDTH, np.float16),
            "self_attn.kv_a_layernorm.weight": np.ones(LATENT, np.float16),
            "self_attn.q_proj.weight": self.matrix(HEADS * (PLAIN + TURNED), WIDTH),
            "self_attn.kv_a_proj_with_mqa.weight": self.matrix(LATENT + TURNED, WIDTH),
            "self_attn.kv_b_proj.weight": self.matrix(HEADS * 2 * PLAIN, LATENT),
            "self_attn.o_proj.weight": self.matrix(WIDTH, HEADS * PLAIN),
        }
        if index == 0:
            tensors |= self.feed_forward("mlp", DENSE)
        else:
            tensors["mlp.gate.weight"] = self.matrix(EXPERTS, WIDTH)
            tensors["mlp.gate.e_score_correction_bias"] = np.zeros(EXPERTS, np.float16)
            tensors |= self.feed_forward("mlp.shared_experts", SHARED * EXPERT)
            for expert in range(EXPERTS):
                tensors |= self.feed_forward(f"mlp.experts.{expert}", EXPERT)
        return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}

    def ends(self, vocabulary: int) -> Tensors:
        return {
            # Large enough for tokens to stay unlike, and so to choose different experts.
            "model.embed_tokens.weight": self.matrix(vocabulary, WIDTH) * np.float16(50),
            "model.norm.weight": np.ones(WIDTH, np.float16),
            "lm_head.weight": self.matrix(vocabulary, WIDTH),
        }


def write(tokenizer: Path, target: Path, layers: int, vocabulary: int) -> None:
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "q_lora_rank": None,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": PLAIN,
        "qk_rope_head_dim": TURNED,
        "v_head_dim": PLAIN,
        "first_k_dense_replace": 1,
        "intermediate_size": DENSE,
        "moe_intermediate_size": EXPERT,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": SHARED,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
        "num_nextn_predict_layers": 0,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }
    target.mkdir(parents=True, exist_ok=True)
    (target / "config.json").write_text(json.dumps(config, indent=2))
    for file in tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(file, target / file.name)
    noise = Noise()
    places: dict[str, str] = {}
    for index in range(layers + 1):
        tensors = noise.layer(index) if index < layers else noise.ends(vocabulary)
        name = f"model-{index + 1:05}-of-{layers + 1:05}.safetensors"
        save_file(tensors, target / name, {"format": "pt"})
        places |= dict.fromkeys(tensors, name)
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a model's folder, such as SmolLM2's")
    parser.add_argument("target", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--vocabulary", type=int, default=49152)
    arguments = parser.parse_args()
    write(arguments.tokenizer, arguments.target, arguments.layers, arguments.vocabulary)
