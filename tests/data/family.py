"""The terms in which a file in families/ describes its small models."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from make_checkpoints import VOCABULARY

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]
Ablation = Callable[[Any], object]


@dataclass(frozen=True)
class Size:
    """The fixtures are tiny. Other engines need the large size, with heads like real ones."""

    is_large: bool

    @property
    def width(self) -> int:
        return 256 if self.is_large else 32

    @property
    def head(self) -> int:
        return 128 if self.is_large else 16

    def common(self, **changes: Any) -> Json:
        return {
            "vocab_size": VOCABULARY,
            "hidden_size": self.width,
            "intermediate_size": self.width,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": self.head,
            "max_position_embeddings": 1024,
            "bos_token_id": None,
            "eos_token_id": None,
            "pad_token_id": None,
        } | changes


@dataclass(frozen=True)
class Family:
    name: str
    config: Callable[[Size], transformers.PretrainedConfig]
    # Changes what transformers saved into what the publisher would have.
    publish: Callable[[Json, Tensors], None] = lambda config, tensors: None
    # Changes to the published config, by JSON pointer, that tileq has to follow.
    settings: dict[str, Json] = field(default_factory=dict)
    # Each switches off a feature of a loaded model that has no setting.
    ablations: dict[str, Ablation] = field(default_factory=dict)
    tokenizer: str = "gpt-2"
    seed: int = 0
    # Changes the model's first weights, before it is trained.
    prepare: Callable[[Any], None] = lambda model: None


def fill(pattern: str, value: float = 0) -> Ablation:
    """Sets all the tensors whose names match."""

    def apply(model: Any) -> None:
        found = [each for name, each in model.state_dict().items() if re.search(pattern, name)]
        assert found, pattern
        for tensor in found:
            tensor.fill_(value)

    return apply


def add_prediction_layer(config: Json, tensors: Tensors) -> None:
    """transformers saves none, so this makes one from the last layer and the output matrix."""
    count = config["num_hidden_layers"]
    last, added = f"model.layers.{count - 1}.", f"model.layers.{count}."
    for name in [name for name in tensors if name.startswith(last)]:
        tensors[name.replace(last, added)] = tensors[name]
    gains, table = tensors["model.norm.weight"], tensors["lm_head.weight"]
    own = {
        "eh_proj": torch.cat([table[: len(gains)]] * 2, 1),
        "embed_tokens": table,
        "shared_head.head": table,
    } | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), gains)
    tensors.update({f"{added}{name}.weight": tensor for name, tensor in own.items()})


def with_old_rope(config: Json) -> None:
    """Spells RoPE's settings as transformers 4 did."""
    rope = config.pop("rope_parameters")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            config[key] = rope.pop(key)
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
