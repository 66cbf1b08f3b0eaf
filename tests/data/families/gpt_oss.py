import transformers
from family import Family, Json, Size, Tensors, fill, with_old_rope


def config(size: Size) -> transformers.PretrainedConfig:
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
    return transformers.GptOssConfig(
        **size.common(head_dim=64 if size.is_large else 16),
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=24,
        # The tiny model's values seldom reach 7, and other engines know only the usual settings.
        swiglu_limit=7.0 if size.is_large else 1.5,
        rope_parameters=yarn | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": size.is_large},
    )


def publish(config: Json, tensors: Tensors) -> None:
    with_old_rope(config)
    config |= {"experts_per_token": 2, "initial_context_length": 64}


FAMILIES = [
    Family(
        "gpt-oss",
        config,
        publish,
        settings={
            "the usual limit": {"/swiglu_limit": 7.0},
            "no YaRN": {"/rope_scaling": {"rope_type": "default"}},
            "YaRN by default": {"/rope_scaling": None},
            "YaRN's ramp on whole pairs": {"/rope_scaling/truncate": True},
            "no windows": {"/layer_types": ["full_attention"] * 2},
            "the window in the other layer": {
                "/layer_types": ["full_attention", "sliding_attention"]
            },
        },
        ablations={
            "the sinks": fill("sinks", -100),
            "the router's bias": fill("router.bias"),
            "the biases of gate and up": fill("gate_up_proj_bias"),
            "the bias of down": fill("down_proj_bias"),
        },
    )
]
