import transformers
from family import Family, Json, Size, Tensors, fill, with_old_rope


def config(size: Size) -> transformers.PretrainedConfig:
    return transformers.MiniMaxM2Config(
        **size.common(), num_local_experts=6, num_experts_per_tok=2, rotary_dim=size.head // 2
    )


def publish(config: Json, tensors: Tensors) -> None:
    with_old_rope(config)
    del config["partial_rotary_factor"]
    config |= {
        "attn_type_list": [1] * config["num_hidden_layers"],
        "layernorm_mlp_beta": 1.0,
        "mlp_intermediate_size": 8192,
        "mtp_transformer_layers": 1,
        "num_mtp_modules": 3,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "shared_moe_mode": "sigmoid",
        "sliding_window": None,
        "use_mtp": True,
        "use_qk_norm": True,
        "use_routing_bias": True,
    }
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in tensors


FAMILIES = [
    Family(
        "minimax-m2",
        config,
        publish,
        settings={
            "RoPE on all of each head": {"/rotary_dim": 16},
            "a rotary factor overrules rotary_dim": {"/partial_rotary_factor": 0.25},
            "three experts": {"/num_experts_per_tok": 3},
        },
        ablations={
            "the routing bias": fill("e_score_correction_bias"),
            "the gains of the norms of Q and K": fill("[qk]_norm", 1),
        },
    )
]
