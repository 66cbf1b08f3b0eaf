"""For each architecture: its config in transformers, and what the converters did to its tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tileq.transformers._gguf.keys import Keys, Settings
from tileq.transformers._gguf.rope import rope_of
from tileq.transformers._gguf.settings import (
    ALL_SLIDE,
    NONE_SLIDES,
    expect_sigmoid_routing,
    experts_of,
    layers_of,
    mixture_of,
    one_window_of,
    partly_turned_decoder_of,
    whole_head_decoder_of,
    windows_of,
)


@dataclass(frozen=True)
class Architecture:
    settings: Callable[[Keys], tuple[str, Settings]]  # The model_type, and the rest of the config.
    post_attention_norm: str = "ffn_norm"  # GGUF's name for post_attention_layernorm.
    gains_less_one: bool = False  # As transformers holds the norms. Files have the whole gains.


def _llama(keys: Keys) -> tuple[str, Settings]:
    settings = whole_head_decoder_of(keys)
    if keys("expert_count", 0):
        return "mixtral", settings | experts_of(keys) | one_window_of(keys, ALL_SLIDE)
    keys("expert_used_count", None)
    windows = windows_of(keys, ALL_SLIDE)
    if windows["sliding_window"] is None:
        return "llama", settings | {"mlp_bias": keys.has_tensor("blk.0.ffn_up.bias")}
    if "full_attention" in windows["layer_types"]:
        return "ministral", settings | windows
    return "mistral", settings | one_window_of(keys, ALL_SLIDE)


def _qwen(keys: Keys) -> Settings:
    windows = windows_of(keys, NONE_SLIDES)
    return whole_head_decoder_of(keys) | windows | {"use_sliding_window": True}


def _qwen3_moe(keys: Keys) -> tuple[str, Settings]:
    settings = whole_head_decoder_of(keys, "expert_feed_forward_length") | experts_of(keys)
    keys("expert_shared_feed_forward_length", None)  # Its tensors would be refused, if it had any.
    settings["num_experts"] = settings.pop("num_local_experts")
    settings["moe_intermediate_size"] = settings["intermediate_size"]
    settings |= {"norm_topk_prob": True, "use_sliding_window": True}
    return "qwen3_moe", settings | one_window_of(keys, NONE_SLIDES)


def _gemma3(keys: Keys) -> tuple[str, Settings]:
    settings = whole_head_decoder_of(keys) | windows_of(keys, 6)
    settings["sliding_window"] = settings["sliding_window"] or settings["max_position_embeddings"]
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    # The 27B model, which has 62 layers, scales its scores by another size than its heads'.
    scalar = settings["head_dim"]
    if settings["num_hidden_layers"] == 62:
        scalar = settings["hidden_size"] // settings["num_attention_heads"]
    scale = keys("attention.scale", scalar**-0.5)
    if not math.isclose(round(scale**-2) * scale**2, 1, rel_tol=1e-5):
        raise ValueError(f"transformers cannot scale the attention's scores by {scale}")
    return "gemma3_text", settings | {
        "rope_parameters": {
            "full_attention": settings["rope_parameters"],
            "sliding_attention": local,
        },
        "query_pre_attn_scalar": round(scale**-2),
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _phi3(keys: Keys) -> tuple[str, Settings]:
    settings = partly_turned_decoder_of(keys) | one_window_of(keys, ALL_SLIDE)
    rope = settings["rope_parameters"]
    if rope["rope_type"] == "yarn":
        raise ValueError("transformers takes Phi-3's YaRN for LongRoPE")
    original = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
    return "phi3", settings | {"original_max_position_embeddings": original}


def _gpt_oss(keys: Keys) -> tuple[str, Settings]:
    settings = whole_head_decoder_of(keys, "expert_feed_forward_length")
    return "gpt_oss", settings | experts_of(keys) | windows_of(keys, 2)


def _gpt2(keys: Keys) -> tuple[str, Settings]:
    return "gpt2", {
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": keys.size("block_count"),
        "n_positions": keys.size("context_length"),
        "n_head": keys.size("attention.head_count"),
        "layer_norm_epsilon": keys("attention.layer_norm_epsilon"),
    }


def _glm4_moe(keys: Keys) -> tuple[str, Settings]:
    expect_sigmoid_routing(keys)
    has_norms = keys("attention.use_qk_norm", keys.has_tensor("blk.0.attn_q_norm.weight"))
    settings = partly_turned_decoder_of(keys) | mixture_of(keys)
    return "glm4_moe", settings | {"use_qk_norm": has_norms}


def _minimax_m2(keys: Keys) -> tuple[str, Settings]:
    expect_sigmoid_routing(keys)
    keys("expert_feed_forward_length", None)
    return "minimax_m2", partly_turned_decoder_of(keys) | experts_of(keys)


def _deepseek_v3(keys: Keys) -> tuple[str, Settings]:
    expect_sigmoid_routing(keys, is_usual=False)
    rope, turned = rope_of(keys), keys.size("rope.dimension_count")
    if rope["rope_type"] not in ("default", "yarn") or keys("rope.scaling.attn_factor", 1) != 1:
        raise ValueError("this RoPE scaling is not supported in this architecture")
    if rope["rope_type"] == "yarn":
        rope["mscale_all_dim"] = 10 * keys("rope.scaling.yarn_log_multiplier", 0.0)
        usual = 1.0 if rope["mscale_all_dim"] else rope["attention_factor"]
        rope["attention_factor"] = keys("rope.scaling.yarn_attn_factor", usual)
    if not math.isclose(keys("attention.latent_norm_rms_epsilon", 1e-6), 1e-6, rel_tol=1e-5):
        raise ValueError("transformers has one epsilon, 1e-6, for the norms inside attention")
    # With the keys that end in _mla, the plain ones describe the latent.
    key_size, value_size = (
        keys.size(f"attention.{name}_length_mla", keys.size(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    heads = keys.size("attention.head_count")
    keys("attention.head_count_kv", None)
    return "deepseek_v3", mixture_of(keys) | {
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": layers_of(keys),
        "max_position_embeddings": keys.size("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": keys("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key_size - turned,
        "v_head_dim": value_size,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "rope_interleave": keys("rope.interleaved", True),
        "attention_bias": keys.has_tensor("blk.0.attn_output.bias"),
    }


def _delta_net(keys: Keys) -> Settings:
    layers, interval = layers_of(keys), keys.size("full_attention_interval", 4)
    usual = [(layer + 1) % interval != 0 for layer in range(layers)]
    recurrent = keys("attention.recurrent_layers", usual)[:layers]
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise ValueError(f"{value_heads} value heads cannot share {key_heads} key heads")
    keys("rope.dimension_sections", None)  # They matter only for images.
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def _qwen35(keys: Keys) -> tuple[str, Settings]:
    return "qwen3_5_text", partly_turned_decoder_of(keys) | _delta_net(keys)


def _qwen35_moe(keys: Keys) -> tuple[str, Settings]:
    settings = partly_turned_decoder_of(keys, "expert_feed_forward_length") | _delta_net(keys)
    length = settings.pop("intermediate_size")
    return "qwen3_5_moe_text", settings | {
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": length,
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length", length),
    }


ARCHITECTURES = {
    "deepseek2": Architecture(_deepseek_v3),
    "gemma3": Architecture(_gemma3, "post_attention_norm", gains_less_one=True),
    "glm4moe": Architecture(_glm4_moe, "post_attention_norm"),
    "gpt-oss": Architecture(_gpt_oss, "post_attention_norm"),
    "gpt2": Architecture(_gpt2),
    "llama": Architecture(_llama),
    "minimax-m2": Architecture(_minimax_m2),
    "phi3": Architecture(_phi3),
    "qwen2": Architecture(lambda keys: ("qwen2", _qwen(keys))),
    "qwen3": Architecture(lambda keys: ("qwen3", _qwen(keys))),
    "qwen35": Architecture(_qwen35, "post_attention_norm", gains_less_one=True),
    "qwen35moe": Architecture(_qwen35_moe, "post_attention_norm", gains_less_one=True),
    "qwen3moe": Architecture(_qwen3_moe),
}
