import transformers
from family import Family, Json, Size, Tensors, add_prediction_layer, fill, with_old_rope


def config(size: Size) -> transformers.PretrainedConfig:
    return transformers.Glm4MoeConfig(
        **size.common(num_hidden_layers=3),
        moe_intermediate_size=size.width,
        n_routed_experts=6,
        num_experts_per_tok=2,
        routed_scaling_factor=2.5,
        attention_bias=True,
        use_qk_norm=True,
    )


def publish(config: Json, tensors: Tensors) -> None:
    with_old_rope(config)
    config.pop("num_mtp_layers", None)
    config["num_nextn_predict_layers"] = 1
    add_prediction_layer(config, tensors)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

FAMILIES = [
    Family(
        "glm4-moe",
        config,
        publish,
        settings={
            "RoPE on all of each head": {"/partial_rotary_factor": 1.0},
            "YaRN on half of each head": {"/rope_scaling": YARN},
            "routing weights as they are": {"/norm_topk_prob": False},
            "no scale on the routing weights": {"/routed_scaling_factor": 1.0},
            "experts from one of two groups": {"/n_group": 2},
            "no attention bias": {"/attention_bias": False},
        },
        ablations={
            "the routing bias": fill("e_score_correction_bias"),
            "the shared expert": fill("shared_experts.down_proj"),
            "the gains of the heads' norms": fill("[qk]_norm", 1),
        },
    )
]
