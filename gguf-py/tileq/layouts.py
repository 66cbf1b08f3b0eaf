"""Where GGUF's order of rows differs from that of transformers."""

from ctypes import c_int32

from tileq import _library as c
from tileq.files import Model
from tileq.tensor import Tensor

_HEAD_COUNTS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}


def transformers_tensor(model: Model, name: str) -> Tensor:
    """That tensor of the file, with its rows in the order in which transformers has them.

    Only queries and keys differ, in architectures whose RoPE turns neighbouring values. They stay
    quantized.
    """
    tensor = model.tensors[name]
    role = name.split(".")[-2] if "." in name else name
    architecture = model.keys.get("general.architecture")
    if role not in _HEAD_COUNTS:
        return tensor
    paired = c_int32()
    try:
        c.architecture_pairs_rows(c.to_name(str(architecture)), paired)
    except c.Error as error:
        message = f"tileq does not know how the architecture {architecture} orders {name}"
        raise ValueError(message) from error
    if not paired.value:
        return tensor
    all_heads = model.keys[f"{architecture}.attention.head_count"]
    heads = int(model.keys.get(f"{architecture}.{_HEAD_COUNTS[role]}", all_heads))
    rows = tensor.shape[0]
    if heads < 1 or rows % (2 * heads):
        raise ValueError(f"the {rows} rows of {name} are not {heads} heads of an even size")
    pairs = tensor.data.reshape(heads, rows // heads // 2, 2, -1)
    halves = pairs.swapaxes(1, 2).copy().reshape(tensor.data.shape)
    return Tensor(tensor.type, tensor.shape, halves, tensor.column_order)
