"""GGUF files."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileq import _library as c
from tileq import _values
from tileq.tensor import Tensor, check_tensor, type_name

PathLike = str | os.PathLike[str]


@dataclass(eq=False)
class Model:
    """A file's keys and tensors, in order. Both can be edited freely.

    A key's value is a str, a NumPy number, a NumPy vector, or a list of strs or arrays.
    """

    keys: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    _dtypes: dict[str, np.dtype[Any] | None] = field(default_factory=dict, init=False, repr=False)

    def __repr__(self) -> str:
        architecture = self.keys.get("general.architecture", "no architecture")
        counts = f"{len(self.keys)} keys, {len(self.tensors)} tensors"
        return f"<tileq.Model: {architecture!r:.60}, {counts}>"


class _Mapped:
    """Memory of an open file. NumPy keeps it, and so the file, alive for as long as any view."""

    def __init__(self, file: c.Handle, address: int, count: int, code: str) -> None:
        self.file = file
        self.__array_interface__ = {
            "version": 3,
            "shape": (count,),
            "typestr": code,
            "data": (address, True),
        }


def _open(path: PathLike) -> c.Handle:
    return c.Handle(c.file_open, c.file_free, c.to_name(os.fsencode(path)))


def _names(name_at: Callable[..., Any], file: c.Handle) -> Iterator[bytes]:
    return itertools.takewhile(bool, (name_at(file, index) for index in itertools.count()))


def _tensor(file: c.Handle, name: bytes) -> Tensor:
    view = c.TensorView()
    c.file_tensor(file, name, view)
    shape = tuple(reversed(view.shape[: view.rank]))

    def mapped(address: int, count: int, code: str) -> NDArray[Any]:
        return np.asarray(_Mapped(file, address, count, code))

    data = mapped(view.data, view.bytes, "|u1").reshape(*shape[:-1], -1)
    order = mapped(view.column_order, view.shape[0], "<i4") if view.column_order else None
    if order is not None and order[0] == c.ORDER_FOR_EACH:
        each = (*shape[:-2], shape[-1])
        order = mapped(view.column_order + order.itemsize, math.prod(each), "<i4").reshape(each)
    return Tensor(type_name(view.type), shape, data, order)


def read(path: PathLike) -> Model:
    """Maps a file, or all the shards of one. Its tensors are read-only views of it."""
    file = _open(path)
    model = Model()
    for name in _names(c.file_key_name, file):
        view = c.ValueView()
        c.file_key(file, name, view)
        value = model.keys[c.to_text(name)] = _values.from_view(view)
        model._dtypes[c.to_text(name)] = _values.dtype_of(value)
    for name in _names(c.file_tensor_name, file):
        model.tensors[c.to_text(name)] = _tensor(file, name)
    return model


def verify(path: PathLike) -> None:
    """Raises Error for a tensor that is not finite, or does not match its checksum."""
    c.file_verify(_open(path))


def to_handle(model: Model) -> c.Handle:
    """For the C library. The model's tensors must outlive it."""
    file = c.Handle(c.file_create, c.file_free)
    for name, value in model.keys.items():
        kept: list[object] = []
        try:
            view = _values.to_view(value, model._dtypes.get(name), kept)
        except (TypeError, ValueError) as error:
            raise type(error)(f"key {name}: {error}") from None
        c.file_set_key(file, c.to_name(name), view)
    for name, tensor in model.tensors.items():
        check_tensor(tensor, f"tensor {name}")
        c.file_add_tensor(file, tensor.view(name))
    return file


def write(model: Model, path: PathLike) -> None:
    """With fresh checksums. The file appears only when whole, and may replace the one read."""
    held = copy.copy(model)
    held.tensors = dict(model.tensors)  # Another thread may edit the model meanwhile.
    c.file_write(to_handle(held), c.to_name(os.fsencode(path)))
