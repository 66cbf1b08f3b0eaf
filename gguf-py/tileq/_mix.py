"""The types that `tileq quantize` would give the layers of a PyTorch model."""

import re
from ctypes import c_char_p, c_uint32
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileq import _library as c
from tileq.files import Model, to_handle
from tileq.tensor import Tensor, as_floats, type_name

# How transformers' names end, and GGUF's for them. The first that fits holds.
_ROLES = {
    r"experts\.\d+\.(gate_proj|w1)": "ffn_gate_exps",
    r"experts\.\d+\.(up_proj|w3)": "ffn_up_exps",
    r"experts\.\d+\.(down_proj|w2)": "ffn_down_exps",
    r"shared_experts?\.gate_proj": "ffn_gate_shexp",
    r"shared_experts?\.up_proj": "ffn_up_shexp",
    r"shared_experts?\.down_proj": "ffn_down_shexp",
    r"linear_attn\.out_proj": "ssm_out",
    r"q_a_proj": "attn_q_a",
    r"q_b_proj": "attn_q_b",
    r"kv_a_proj_with_mqa": "attn_kv_a_mqa",
    r"kv_b_proj": "attn_kv_b",
    r"q_proj": "attn_q",
    r"k_proj": "attn_k",
    r"v_proj": "attn_v",
    r"qkv_proj|c_attn|query_key_value|in_proj_qkvz?": "attn_qkv",
    r"o_proj|out_proj|attn\.c_proj": "attn_output",
    r"gate_proj|w1": "ffn_gate",
    r"up_proj|gate_up_proj|w3|c_fc|fc1": "ffn_up",
    r"down_proj|w2|c_proj|fc2": "ffn_down",
    r"gate(\.wg)?|router(\.(proj|layer|classifier))?|shared_expert_gate": "ffn_gate_inp",
}

# GGUF's keys that mixes depend on, and the names that configs have for them.
_SETTINGS = {
    "block_count": ["num_hidden_layers"],
    "embedding_length": ["hidden_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "expert_count": ["num_experts", "num_local_experts", "n_routed_experts"],
}


def _keys_of(config: Any) -> dict[str, Any]:
    config = getattr(config, "text_config", None) or config
    model_type, known = getattr(config, "model_type", ""), c_char_p()
    c.architecture_for(c.to_name(model_type), known)
    family = c.to_text(known.value) if known.value else model_type
    keys: dict[str, Any] = {"general.architecture": family}
    for key, names in _SETTINGS.items():
        for name in names:
            if isinstance(value := getattr(config, name, None), int):
                keys[f"{family}.{key}"] = value
    return keys


def _layer_and_role(name: str) -> tuple[str, str]:
    found = (role for ending, role in _ROLES.items() if re.search(rf"(^|\.)({ending})$", name))
    return next(filter(str.isdecimal, name.split(".")), "0"), next(found, "other")


def is_router(name: str) -> bool:
    return _layer_and_role(name)[1] == "ffn_gate_inp"


def text_model(network: Any) -> Any:
    """The command drops the parts of a model that see and hear."""
    has_parts = hasattr(getattr(network, "config", None), "text_config")
    return network.get_decoder() if has_parts and hasattr(network, "get_decoder") else network


def _attention_names(network: Any) -> list[str]:
    """Mixes count the layers that have a matrix of values."""
    places = (_layer_and_role(name) for name, _ in text_model(network).named_modules())
    return [
        f"blk.{layer}.{stem}.weight"
        for layer, role in places
        if role.startswith("attn_")
        for stem in ("attn_norm", role)
    ]


def _down_names(network: Any) -> list[str]:
    """Mixes count the down matrices too, of which a layer with shared experts has two."""
    names = (
        f"{name}.0.down_proj" if name.endswith(".experts") else name
        for name, _ in text_model(network).named_modules()
    )
    places = map(_layer_and_role, names)
    return [f"blk.{layer}.{role}.weight" for layer, role in places if role.startswith("ffn_down")]


def _gains_of(norm: Any) -> Any:
    weight = getattr(norm, "weight", None)
    if weight is None or not type(norm).__name__.endswith("RMSNorm"):
        return weight
    # Some families store each gain less one. Epsilon is lost in 128 squared, which fits float16.
    return norm(weight.new_full((1, len(weight)), 128))[0].detach()


class Mix:
    def __init__(self, network: Any, preset: str) -> None:
        self._preset = c.to_name(preset)
        self._head: Any = getattr(network, "lm_head", None)
        self._head_name = "output.weight"
        if hasattr(network, "get_output_embeddings"):
            self._head = network.get_output_embeddings()
        head = getattr(self._head, "weight", None)
        if head is not None and hasattr(network, "get_input_embeddings"):
            is_tied = network.get_input_embeddings().weight is head
            self._head_name = "token_embd.weight" if is_tied else "output.weight"
        modules = text_model(network).modules()
        norms = [each for each in modules if type(each).__name__.endswith("Norm")]
        self._gains = _gains_of(norms[-1]) if norms else None
        # Of these, a mix asks only whether they are there, and for the size of the vocabulary.
        column = Tensor.from_array(np.zeros((1 if head is None else len(head), 1), np.float16))
        tensors = dict.fromkeys(("token_embd.weight", self._head_name), column)
        tensors |= dict.fromkeys(_attention_names(network) + _down_names(network), column)
        self._model = Model(_keys_of(getattr(network, "config", None)), tensors)
        self._file = to_handle(self._model)

    def importance(self, module: Any) -> NDArray[np.float32] | None:
        """The command's guess for the output matrix, from the gains of the norm before it."""
        if module is not self._head or self._gains is None:
            return None
        squares = as_floats(self._gains) ** 2
        if squares.shape != module.weight.shape[1:]:
            return None
        importance: NDArray[np.float32] = np.maximum(squares, np.median(squares))
        return importance

    def type_of(self, name: str, module: Any, columns: int) -> str | None:
        """None for a router of experts, which is never quantized."""
        if is_router(name):
            return None
        layer, role = _layer_and_role(name)
        gguf_name = self._head_name if module is self._head else f"blk.{layer}.{role}.weight"
        return self.type_of_tensor(gguf_name, columns)

    def type_of_tensor(self, gguf_name: str, columns: int) -> str:
        result = c_uint32()
        c.file_mixed_type(self._file, self._preset, c.to_name(gguf_name), columns, result)
        return type_name(result.value)


def check_preset(preset: str) -> None:
    """Raises Error unless it names a type or a preset."""
    column = Tensor.from_array(np.zeros((1, 1), np.float16))
    file = to_handle(Model(_keys_of(None), {"token_embd.weight": column}))
    c.file_mixed_type(file, c.to_name(preset), b"token_embd.weight", 256, c_uint32())
