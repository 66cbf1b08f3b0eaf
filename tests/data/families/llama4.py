import transformers
from family import Family, Json, Size, Tensors, fill, with_old_rope


def config(size: Size) -> transformers.PretrainedConfig:
    # Other engines know only the usual chunks and temperature, which a short text never reaches.
    short = {} if size.is_large else {"attention_chunk_size": 40, "floor_scale": 16}
    return transformers.Llama4TextConfig(
        **size.common(num_hidden_layers=4),
        **short,
        intermediate_size_mlp=2 * size.width,
        interleave_moe_layer_step=2,
        num_local_experts=4,
        num_experts_per_tok=1 if size.is_large else 2,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 64,
        },
    )


def publish(config: Json, tensors: Tensors) -> None:
    with_old_rope(config)
    for key in ("layer_types", "moe_layers", "no_rope_layer_interval"):
        del config[key]
    config |= {"no_rope_layers": [], "for_llm_compressor": False}
    # So short a training leaves the layer without RoPE too weak for its settings to show.
    for module in ("q_proj", "o_proj"):
        tensors[f"model.layers.3.self_attn.{module}.weight"] *= 3


FAMILIES = [
    Family(
        "llama4",
        config,
        publish,
        settings={
            "no chunks": {"/attention_chunk_size": None},
            "RoPE in every layer": {"/no_rope_layers": [1] * 4},
            "chunks in every layer": {"/layer_types": ["chunked_attention"] * 4},
            "no temperature": {"/attn_temperature_tuning": False},
            "no norm of queries and keys": {"/use_qk_norm": False},
            "one expert": {"/num_experts_per_tok": 1},
        },
        ablations={"the shared expert": fill("shared_expert.down_proj")},
    )
]
