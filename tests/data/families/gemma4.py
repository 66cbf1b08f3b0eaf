"""One model like Gemma 4 E2B, beside a vision tower, and one like 26B-A4B."""

from typing import Any

import torch
import transformers
from family import Family, Json, Size, Tensors, fill

LOCAL, GLOBAL = "sliding_attention", "full_attention"


def text(size: Size, **changes: Any) -> transformers.PretrainedConfig:
    head = 256 if size.is_large else 8
    return transformers.Gemma4TextConfig(
        **size.common(head_dim=head, pad_token_id=0) | changes,
        global_head_dim=2 * head,
        sliding_window=24,
        final_logit_softcapping=8.0,
    )


def small_config(size: Size) -> transformers.PretrainedConfig:
    sizes = {"hidden_size": 4, "intermediate_size": 4, "head_dim": 4, "patch_size": 2}
    return transformers.Gemma4Config(
        text_config=text(
            size,
            num_hidden_layers=5,
            layer_types=[LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
            num_key_value_heads=1,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=256 if size.is_large else 8,
            vocab_size_per_layer_input=size.common()["vocab_size"],
        ),
        vision_config=transformers.Gemma4VisionConfig(
            **sizes,
            num_hidden_layers=1,
            num_attention_heads=1,
            num_key_value_heads=1,
            position_embedding_size=4,
        ),
    )


def mixture_config(size: Size) -> transformers.PretrainedConfig:
    return text(
        size,
        layer_types=[LOCAL, GLOBAL],
        intermediate_size=2 * size.width,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=size.width,
        use_bidirectional_attention="vision",
    )


def with_global_keys(config: Json) -> None:
    last = list(config.pop("per_layer_config").values())[-1]
    config["global_head_dim"] = last["head_dim"]
    config["num_global_key_value_heads"] = last.get("num_key_value_heads")


def publish_small(config: Json, tensors: Tensors) -> None:
    with_global_keys(config["text_config"])
    # The layers that borrow keys and values still have weights for them.
    for lender, layer in ((1, 3), (2, 4)):
        for module in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
            tensors[name.format(layer)] = torch.randn_like(tensors[name.format(lender)])


def without_value_norms(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "v_norm"):
            module.v_norm = torch.nn.Identity()


FAMILIES = [
    Family(
        "gemma4-small",
        small_config,
        publish_small,
        settings={
            "no soft cap": {"/text_config/final_logit_softcapping": None},
            "a window that is never full": {"/text_config/sliding_window": 512},
            "plain RoPE": {"/text_config/rope_parameters/full_attention/rope_type": "default"},
            "YaRN": {
                "/text_config/rope_parameters/full_attention": {
                    "rope_type": "yarn",
                    "rope_theta": 100.0,
                    "factor": 8.0,
                    "original_max_position_embeddings": 128,
                }
            },
        },
        ablations={
            "the table of per-layer inputs": fill("embed_tokens_per_layer"),
            "their projection": fill("per_layer_model_projection"),
            "the layers' scalars": fill("layer_scalar", 1),
            "the norm of the values": without_value_norms,
        },
        seed=1,
    ),
    Family(
        "gemma4-mixture",
        mixture_config,
        lambda config, tensors: with_global_keys(config),
        settings={"one expert": {"/top_k_experts": 1}},
        ablations={
            "the router's gains": fill("router.scale", 1),
            "the experts' scales": fill("per_expert_scale", 1),
            "the experts": fill("experts.down_proj"),
            "the dense block": fill("mlp.down_proj"),
        },
        seed=2,
    ),
]
