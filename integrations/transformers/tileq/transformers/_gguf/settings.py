"""The parts of a config that several architectures share."""

import math

from tileq.files import Model
from tileq.transformers._gguf.keys import Keys, Settings
from tileq.transformers._gguf.rope import rope_of

ALL_SLIDE, NONE_SLIDES = 0, 1  # As periods of the layers that have no window.
_SIGMOID = 2


def layers_of(keys: Keys) -> int:
    """Without the last ones, which predict further tokens."""
    return keys.size("block_count") - int(keys("nextn_predict_layers", 0))


def decoder_of(keys: Keys, feed_forward: str = "feed_forward_length") -> Settings:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head = keys.size("attention.key_length", width // heads)
    if keys("attention.value_length", head) != head:
        raise ValueError("keys and values of different lengths are not supported")
    keys("feed_forward_length", None)
    return {
        "hidden_size": width,
        "intermediate_size": keys.size(feed_forward),
        "num_hidden_layers": layers_of(keys),
        "max_position_embeddings": keys.size("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_of(keys),
        "attention_bias": keys.has_tensor("blk.0.attn_q.bias"),
    }


def turned_fraction_of(keys: Keys, settings: Settings) -> float:
    head: int = settings["head_dim"]
    turned = keys.size("rope.dimension_count", head)
    # transformers multiplies it back and rounds down.
    return 1.0 if turned == head else math.nextafter(turned / head, 1)


def whole_head_decoder_of(keys: Keys, feed_forward: str = "feed_forward_length") -> Settings:
    settings = decoder_of(keys, feed_forward)
    if turned_fraction_of(keys, settings) != 1:
        raise ValueError("RoPE on a part of each head is not supported in this architecture")
    return settings


def windows_of(keys: Keys, period: int) -> Settings:
    """`period` is the architecture's own, for a file that has no pattern."""
    window = keys("attention.sliding_window", 0)
    pattern, layers = keys("attention.sliding_window_pattern", period), layers_of(keys)
    if isinstance(pattern, int):
        pattern = [pattern == ALL_SLIDE or (layer + 1) % pattern != 0 for layer in range(layers)]
    kinds = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    return {
        "sliding_window": window if "sliding_attention" in kinds else None,
        "layer_types": kinds,
    }


def one_window_of(keys: Keys, period: int) -> Settings:
    windows = windows_of(keys, period)
    if len(set(windows.pop("layer_types"))) > 1:
        raise ValueError("a window in only some layers is not supported in this architecture")
    return windows


def experts_of(keys: Keys) -> Settings:
    used = keys.size("expert_used_count")
    return {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": used}


def partly_turned_decoder_of(keys: Keys, feed_forward: str = "feed_forward_length") -> Settings:
    settings = decoder_of(keys, feed_forward)
    settings["rope_parameters"]["partial_rotary_factor"] = turned_fraction_of(keys, settings)
    return settings


def expect_sigmoid_routing(keys: Keys, is_usual: bool = True) -> None:
    """`is_usual` tells what a file without the key means."""
    if (keys("expert_gating_func", 0) or _SIGMOID * is_usual) != _SIGMOID:
        raise ValueError("only sigmoid routing of experts is supported in this architecture")


def mixture_of(keys: Keys) -> Settings:
    """DeepSeek-V3's, which GLM has too."""
    return {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_shared_experts": keys.size("expert_shared_count"),
        "first_k_dense_replace": keys("leading_dense_block_count", 0),
        "norm_topk_prob": keys("expert_weights_norm", False),
        "routed_scaling_factor": keys("expert_weights_scale", 0) or 1.0,
        "n_group": keys("expert_group_count", 0) or 1,
        "topk_group": keys("expert_group_used_count", 0) or 1,
    }


def special_tokens_of(file: Model) -> Settings:
    def ids(*roles: str) -> list[int]:
        found = (file.keys.get(f"tokenizer.ggml.{role}_token_id") for role in roles)
        return list(dict.fromkeys(int(each) for each in found if each is not None))

    ends = ids("eos", "eot", "eom")
    return {
        "bos_token_id": next(iter(ids("bos")), None),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": next(iter(ids("padding")), None),
    }
