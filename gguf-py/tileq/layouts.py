"""Where GGUF's order of rows differs from that of transformers."""

from ctypes import c_int32

import numpy as np
from numpy.typing import NDArray

from tileq import _library as c
from tileq.files import Model
from tileq.tensor import Tensor, bundle_rows

_HEAD_COUNTS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}


def transformers_rows(model: Model, name: str) -> NDArray[np.int32] | None:
    """For each row that transformers has, its index in that tensor. None if the orders agree."""
    rows = model.tensors[name].shape[0]
    role = name.split(".")[-2] if "." in name else name
    architecture = model.keys.get("general.architecture")
    if role not in _HEAD_COUNTS:
        return None
    paired = c_int32()
    try:
        c.architecture_pairs_rows(c.to_name(str(architecture)), paired)
    except c.Error as error:
        message = f"tileq does not know how the architecture {architecture} orders {name}"
        raise ValueError(message) from error
    if not paired.value:
        return None
    all_heads = model.keys[f"{architecture}.attention.head_count"]
    heads = int(model.keys.get(f"{architecture}.{_HEAD_COUNTS[role]}", all_heads))
    if heads < 1 or rows % (2 * heads):
        raise ValueError(f"the {rows} rows of {name} are not {heads} heads of an even size")
    return np.arange(rows, dtype=np.int32).reshape(heads, -1, 2).swapaxes(1, 2).ravel()


def transformers_tensor(model: Model, name: str) -> Tensor:
    """That tensor of the file, with its rows in the order in which transformers has them.

    Only queries and keys differ, in architectures whose RoPE turns neighbouring values. They stay
    quantized.
    """
    tensor, order = model.tensors[name], transformers_rows(model, name)
    if order is None:
        return tensor
    if bundle_rows(tensor.type) > 1:
        raise ValueError(f"the rows of {name} cannot be moved, as {tensor.type} mixes their bytes")
    moved = tensor.data.reshape(len(order), -1)[order].reshape(tensor.data.shape)
    return Tensor(tensor.type, tensor.shape, moved, tensor.column_order)
