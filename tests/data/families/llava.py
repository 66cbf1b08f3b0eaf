"""A text model that tileq knows, inside a multimodal one that it does not."""

import transformers
from family import Family, Size


def config(size: Size) -> transformers.PretrainedConfig:
    sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 4, "patch_size": 2}
    return transformers.LlavaConfig(
        text_config=transformers.Qwen3Config(**size.common()),
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=1
        ),
    )


FAMILIES = [
    Family("llava", config, settings={"a base": {"/text_config/rope_parameters/rope_theta": 20.0}})
]
