"""Weights as GGUF stores them."""

from __future__ import annotations

import functools
import math
from ctypes import c_int64, c_uint32
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tileq import _library as c

# The types whose elements NumPy has.
PLAIN_TYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "F64": "<f8",
    "I8": "i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
}


def type_id(name: str) -> int:
    result = c_uint32()
    c.type_named(c.to_name(name), result)
    return result.value


def type_name(number: int) -> str:
    return c.to_text(c.type_name(number))


def row_bytes(type: str, columns: int) -> int:
    result = c_int64()
    c.row_bytes(type_id(type), columns, result)
    return result.value


def bundle_rows(type: str) -> int:
    """How many rows have their bytes mixed: 1, unless the type is interleaved."""
    result = c_int64()
    c.bundle_rows(type_id(type), result)
    return result.value


def type_for_rows(type: str, columns: int) -> str:
    """The type itself if such rows are whole blocks of it, or else its fallback."""
    result = c_uint32()
    c.type_for_rows(type_id(type), columns, result)
    return type_name(result.value)


def as_floats(values: ArrayLike) -> NDArray[np.float32]:
    source: Any = values
    # NumPy has no bf16, and takes no PyTorch tensor that wants a gradient or lies on a GPU.
    if hasattr(source, "detach") and not source.is_complex():
        source = source.detach().cpu().float()
    return np.asarray(source).astype(np.float32, order="C", casting="same_kind", copy=False)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` has the row length last, as in NumPy. `data` is the bytes, with one row for each.

    In an interleaved type, such as IQ4_K_R4, each 4 or 8 rows of `data` belong together.
    """

    type: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)
    # For each stored column of an act-order GPTQ tensor, the one that it stands for. A stack has
    # one such row, or one for each matrix.
    column_order: NDArray[np.int32] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if len(self.shape) > 4:
            raise ValueError(f"a tensor has at most 4 axes, not {len(self.shape)}")
        for name, dtype in (("data", np.uint8), ("column_order", np.int32)):
            array = getattr(self, name)
            fits = isinstance(array, np.ndarray) and array.dtype == dtype
            if array is not None and not (fits and array.flags.c_contiguous):
                raise TypeError(f"{name} must be a contiguous array of {dtype.__name__}")
        order_shapes = (self.shape[-1:], self.shape[:-2] + self.shape[-1:])
        if self.column_order is not None and self.column_order.shape not in order_shapes:
            raise ValueError("column_order must have one entry for each column")

    @staticmethod
    def from_array(array: NDArray[Any]) -> Tensor:
        """In the array's own type, and without a copy if it is contiguous."""
        dtype = array.dtype.newbyteorder("<")
        for name, code in PLAIN_TYPES.items():
            if dtype == code:
                data = np.ascontiguousarray(array, dtype).view(np.uint8)
                return Tensor(name, array.shape, data)
        raise TypeError(f"GGUF has no type for {array.dtype}")

    @property
    def array(self) -> NDArray[Any]:
        """A view of the elements, for the types that NumPy has."""
        code = PLAIN_TYPES.get(self.type.upper())
        if code is None:
            raise TypeError(f"NumPy has no type for {self.type}; use decode(), or data")
        return self.data.view(code).reshape(self.shape)

    def decode(self) -> NDArray[np.float32]:
        out = np.empty(self.shape, np.float32)
        c.decode(self.view(), 0, math.prod(self.shape[:-1]), out.ctypes.data)
        return out

    @functools.cached_property
    def _marked_order(self) -> NDArray[np.int32] | None:
        if self.column_order is None or self.column_order.size == self.shape[-1]:
            return self.column_order
        return np.insert(self.column_order.ravel(), 0, c.ORDER_FOR_EACH)

    def view(self, name: str | None = None) -> c.TensorView:
        """For the C library. It is valid while this tensor lives."""
        order = self._marked_order
        return c.TensorView(
            None if name is None else c.to_name(name),
            type_id(self.type),
            len(self.shape),
            tuple(reversed(self.shape)),
            self.data.ctypes.data,
            self.data.nbytes,
            None if order is None else order.ctypes.data,
        )


def check_tensor(value: object, subject: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{subject} must be a tileq.Tensor, not {type(value).__name__}; "
            "make one with Tensor.from_array or quantize"
        )


def quantize(
    weights: ArrayLike,
    type: str,
    *,
    importance: ArrayLike | None = None,
    effort: int = 1,
    threads: int = 0,
) -> Tensor:
    """Rows lie along the last axis. `importance` weighs the error in each of their columns."""
    floats = as_floats(weights)
    if floats.ndim == 0:
        raise ValueError("the weights must have at least one axis")
    columns = floats.shape[-1]
    weighing = None if importance is None else as_floats(importance)
    if weighing is not None and weighing.shape != (columns,):
        raise ValueError(f"the importance has the shape {weighing.shape}, not ({columns},)")
    number, bundle = type_id(type), bundle_rows(type)
    # The C library sees a stack as one matrix.
    if (rows := floats.shape[-2] if floats.ndim > 1 else 1) % bundle != 0:
        raise ValueError(f"a matrix has {rows} rows, but {type} needs a multiple of {bundle}")
    data = np.empty((*floats.shape[:-1], row_bytes(type, columns)), np.uint8)
    c.quantize(
        number,
        math.prod(floats.shape[:-1]),
        columns,
        floats.ctypes.data,
        None if weighing is None else weighing.ctypes.data,
        effort,
        threads,
        data.ctypes.data,
    )
    return Tensor(type_name(number), floats.shape, data)
