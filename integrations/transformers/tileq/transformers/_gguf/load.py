"""Turns a GGUF file into a config and a packed state_dict, for from_pretrained."""

import copy
import os
from typing import Any

import torch
import transformers

from tileq.files import Model, PathLike, read
from tileq.transformers._config import TileqConfig
from tileq.transformers._gguf.architectures import ARCHITECTURES, Architecture
from tileq.transformers._gguf.keys import Keys
from tileq.transformers._gguf.settings import special_tokens_of
from tileq.transformers._gguf.tensors import Tensors
from tileq.transformers._sites import find_sites


def _architecture_of(file: Model) -> Architecture:
    name = str(file.keys.get("general.architecture"))
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"the architecture {name} cannot be loaded; these can: {known}")
    return ARCHITECTURES[name]


def _config_of(file: Model, architecture: Architecture) -> Any:
    if "token_embd.weight" not in file.tensors:
        raise ValueError("the tensor token_embd.weight is missing")
    keys = Keys(file)
    model_type, settings = architecture.settings(keys)
    keys("vocab_size", None)
    if not keys("attention.causal", True):
        raise ValueError("a model whose attention is not causal is not supported")
    if keys.unread:
        raise ValueError(f"transformers would not honour {', '.join(sorted(keys.unread))}")
    return transformers.AutoConfig.for_model(
        model_type,
        vocab_size=file.tensors["token_embd.weight"].shape[0],
        tie_word_embeddings="output.weight" not in file.tensors,
        **special_tokens_of(file),
        **settings,
    )


def _state_of(tensors: Tensors, skeleton: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The state_dict of the packed model, and the types in it."""
    state: dict[str, torch.Tensor] = {}
    types = {}
    tied = skeleton.all_tied_weights_keys
    floats = {key: each for key, each in skeleton.state_dict().items() if key not in tied}
    for site in find_sites(skeleton):
        if f"{site.name}.weight" in tied or not tensors.can_stay_packed(f"{site.name}.weight"):
            continue
        for parameter in site.parameters:
            del floats[f"{site.name}.{parameter}"]
        for part, shape in site.shapes.items():
            key = f"{site.name}.{part}"
            weights = tensors.packed(key, shape)
            state |= weights.state(key)
            types[key] = weights.type
    state |= {key: tensors.floats(key, tuple(each.shape)) for key, each in floats.items()}
    if tensors.unused:
        raise ValueError(f"{type(skeleton).__name__} has no place for {min(tensors.unused)}")
    return state, types


def from_gguf(path: PathLike, *, exact: bool = False, **options: Any) -> Any:
    """The causal language model in a GGUF file, or in the shards of one.

    `exact` is TileqConfig's. The other options are from_pretrained's, such as `dtype`, which is
    float32 by default, `device_map` and `attn_implementation`.
    """
    if fixed := options.keys() & {"config", "gguf_file", "quantization_config", "state_dict"}:
        raise TypeError(f"from_gguf takes no {min(fixed)}: the file settles it")
    file = read(path)
    try:
        architecture = _architecture_of(file)
        config = _config_of(file, architecture)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with torch.device("meta"):
            skeleton = model_class(copy.deepcopy(config))
        state, types = _state_of(Tensors(file, architecture, config), skeleton)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    config.dtype = torch.float32
    config.quantization_config = TileqConfig(None, exact=exact, types=types).to_dict()
    model = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    model.name_or_path = model.config.name_or_path = ""  # peft would look for "None" on the hub.
    return model
