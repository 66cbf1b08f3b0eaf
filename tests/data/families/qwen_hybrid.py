"""Qwen3-Next and Qwen3.5."""

from typing import Any

import torch
import transformers
from family import Family, Json, Size, Tensors, fill, with_old_rope


def hybrid(size: Size, **changes: Any) -> Json:
    # Three value heads to each of two key heads, so that no two orders of them agree.
    own = {
        "num_hidden_layers": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": size.head,
        "linear_value_head_dim": size.head,
    }
    return size.common(**own | changes)


def experts(size: Size) -> Json:
    return {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": size.width,
        "shared_expert_intermediate_size": 2 * size.width,
    }


def vision(size: Size) -> Json:
    sizes = {"hidden_size": 8, "intermediate_size": 4, "patch_size": 2, "spatial_merge_size": 1}
    return sizes | {
        "depth": 1,
        "num_heads": 1,
        "num_position_embeddings": 4,
        "out_hidden_size": size.width,
    }


def sectioned_rope(size: Size) -> Json:
    return {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10] if size.is_large else [2, 1, 1],
    }


def next_config(size: Size) -> transformers.PretrainedConfig:
    return transformers.Qwen3NextConfig(**hybrid(size), **experts(size))


def dense_config(size: Size) -> transformers.PretrainedConfig:
    text = hybrid(size, rope_parameters=sectioned_rope(size), tie_word_embeddings=True)
    return transformers.Qwen3_5Config(
        text_config=text, vision_config=vision(size), tie_word_embeddings=True
    )


def moe_config(size: Size) -> transformers.PretrainedConfig:
    # It ends with a recurrent layer.
    text = hybrid(
        size, num_hidden_layers=3, full_attention_interval=2, rope_parameters=sectioned_rope(size)
    )
    del text["intermediate_size"]
    return transformers.Qwen3_5MoeConfig(
        text_config=text | experts(size), vision_config=vision(size)
    )


def lengthen_memories(model: Any) -> None:
    """As transformers starts them, most heads forget within a token, and attention adds little."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 0, len(tensor))[torch.randperm(len(tensor))])
        elif name.endswith("conv1d.weight"):
            tensor.normal_(0, 0.5)
        elif name.endswith("o_proj.weight"):
            tensor *= 8
        elif name.endswith("q_norm.weight"):
            tensor += 1


def soften(tensors: Tensors) -> None:
    """These models learn their text by heart, and are then surer than any real one."""
    for name in tensors.keys() & {"model.norm.weight", "model.language_model.norm.weight"}:
        tensors[name] = 0.4 * (tensors[name] + 1) - 1


def add_prediction_layer(tensors: Tensors, attending: int) -> None:
    for name in [name for name in tensors if f".layers.{attending}.self_attn." in name]:
        tensors["mtp.layers.0." + name[name.index("self_attn") :]] = tensors[name]


def publish_next(config: Json, tensors: Tensors) -> None:
    with_old_rope(config)
    del config["layer_types"]
    config |= {"full_attention_interval": 4, "use_sliding_window": False}
    soften(tensors)
    add_prediction_layer(tensors, 3)


def stack_experts(tensors: Tensors, count: int) -> None:
    for stem in [name.split("0.up_proj")[0] for name in tensors if ".experts.0.up_proj" in name]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {stem + "gate_up_proj": torch.cat([gate, up], 1), stem + "down_proj": down}


def publish(config: Json, tensors: Tensors) -> None:
    text = config["text_config"]
    attending = text["layer_types"].index("full_attention")
    text.pop("partial_rotary_factor", None)
    text |= {
        "attn_output_gate": True,
        "full_attention_interval": attending + 1,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }
    stack_experts(tensors, text.get("num_experts", 0))
    soften(tensors)
    add_prediction_layer(tensors, attending)


def drop_earlier_taps(model: Any) -> None:
    for name, tensor in model.state_dict().items():
        if name.endswith("conv1d.weight"):
            tensor[..., 0] = 0


def drop_attention_gates(model: Any) -> None:
    for name, tensor in model.state_dict().items():
        if name.endswith("self_attn.q_proj.weight"):
            tensor.unflatten(0, (4, 2, -1))[:, 1] = 0


ABLATIONS = {
    "the memory of the delta rule": fill("A_log", 10),
    "its decay": fill("A_log", -30),
    "the bias of its decay": fill("dt_bias"),
    "its gates": fill("in_proj_(ba|b|a)"),
    "the gains of its norm": fill("linear_attn.norm", 1),
    "the convolution's earliest tap": drop_earlier_taps,
    "the gate of attention": drop_attention_gates,
    "the gains of the heads' norms": fill("[qk]_norm", 3),
}
EXPERT_ABLATIONS = {
    "the shared expert": fill("shared_expert.down_proj"),
    "its gate": fill("shared_expert_gate"),
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPE = "/text_config/rope_parameters/"

FAMILIES = [
    Family(
        "qwen3-next",
        next_config,
        publish_next,
        settings={
            "RoPE on all of each head": {"/partial_rotary_factor": 1.0},
            "one routing weight as it is": {"/norm_topk_prob": False, "/num_experts_per_tok": 1},
        },
        ablations=ABLATIONS | EXPERT_ABLATIONS,
        prepare=lengthen_memories,
    ),
    Family(
        "qwen3.5",
        dense_config,
        publish,
        settings={
            "another base": {ROPE + "rope_theta": 20.0},
            "YaRN": {ROPE + key: value for key, value in YARN.items()},
        },
        ablations=ABLATIONS,
        prepare=lengthen_memories,
    ),
    Family(
        "qwen3.5-moe",
        moe_config,
        publish,
        settings={"one expert": {"/text_config/num_experts_per_tok": 1}},
        ablations=ABLATIONS | EXPERT_ABLATIONS,
        prepare=lengthen_memories,
    ),
]
