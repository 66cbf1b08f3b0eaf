from typing import Any

import transformers
from family import Family, Json, Size, Tensors, add_prediction_layer, fill, with_old_rope

YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def config(size: Size, **changes: Any) -> transformers.PretrainedConfig:
    sizes = size.common(num_key_value_heads=4)
    del sizes["head_dim"]
    # ik_llama.cpp takes only the real sizes. The small ones all differ, so that a mix-up shows.
    latent, plain, turned, value = (512, 128, 64, 128) if size.is_large else (64, 32, 8, 16)
    own = {
        "kv_lora_rank": latent,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": turned,
        "v_head_dim": value,
        "q_lora_rank": size.width,
        "moe_intermediate_size": size.width,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": dict(YARN),
    }
    return transformers.DeepseekV3Config(**sizes | own | changes)


def kimi_config(size: Size) -> transformers.PretrainedConfig:
    """With one matrix for the queries too, though other engines load that only at some depths."""
    return config(
        size,
        q_lora_rank=size.width if size.is_large else None,
        n_routed_experts=6,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=2.827,
        rope_parameters=YARN | {"rope_theta": 50000.0, "beta_fast": 1.0, "beta_slow": 1.0},
    )


def spell_as_published(config: Json, prediction_layers: int) -> None:
    with_old_rope(config)
    config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type")
    for key in ("head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers"):
        config.pop(key, None)
    config.update(
        ep_size=1,
        moe_layer_freq=1,
        num_nextn_predict_layers=prediction_layers,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )


def publish(config: Json, tensors: Tensors) -> None:
    spell_as_published(config, 1)
    add_prediction_layer(config, tensors)


def publish_kimi(config: Json, tensors: Tensors) -> None:
    spell_as_published(config, 0)
    config.update(model_type="kimi_k2", aux_loss_alpha=0.001, seq_aux=True)


FAMILIES = [
    Family(
        "deepseek-v3",
        config,
        publish,
        settings={
            "no YaRN": {"/rope_scaling": None},
            "YaRN's usual scale alone": {"/rope_scaling/mscale_all_dim": 0},
            "an mscale of its own": {"/rope_scaling/mscale": 2.0},
            "an attention factor": {"/rope_scaling/attention_factor": 0.7},
            "RoPE on halves": {"/rope_interleave": False},
            "experts from any group": {"/topk_group": 4},
            "routing weights as they are": {"/norm_topk_prob": False},
            "no scale on the routing weights": {"/routed_scaling_factor": 1.0},
        },
        ablations={
            "the routing bias": fill("e_score_correction_bias"),
            "the shared expert": fill("shared_experts.down_proj"),
            "the gains of the latent's norm": fill("kv_a_layernorm", 0.5),
            "the gains of the queries' norm": fill("q_a_layernorm", 0.5),
        },
    ),
    Family(
        "kimi-k2",
        kimi_config,
        publish_kimi,
        settings={
            "YaRN's usual ramp": {"/rope_scaling/beta_fast": 32.0},
            "an epsilon that the inner norms do not follow": {"/rms_norm_eps": 0.5},
        },
    ),
]
