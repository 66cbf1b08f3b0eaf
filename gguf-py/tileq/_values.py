"""The values of keys, to and from the C library. NumPy's types stand for GGUF's."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileq import _library as c

STRING, ARRAY = 8, 9
_CODES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8")
_DTYPES: dict[int, np.dtype[Any]] = {
    kind: np.dtype(code) for kind, code in enumerate(_CODES) if code
}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}


def _copied(view: c.ValueView, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(ctypes.string_at(view.data, view.count * dtype.itemsize), dtype).copy()


def from_view(view: c.ValueView) -> Any:
    if view.kind == STRING:
        return c.to_text(ctypes.string_at(view.data, view.count))
    if view.kind != ARRAY:
        return _copied(view, _DTYPES[view.kind])[0]
    if view.element_kind in _DTYPES:
        return _copied(view, _DTYPES[view.element_kind])
    elements = ctypes.cast(view.data, ctypes.POINTER(c.ValueView))
    return [from_view(element) for element in elements[: view.count]]


def dtype_of(value: object) -> np.dtype[Any] | None:
    return value.dtype if isinstance(value, np.ndarray | np.generic) else None


def _converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    kept = np.isfinite(result) == np.isfinite(array) if dtype.kind == "f" else result == array
    if not np.all(kept):
        raise ValueError(f"it does not fit the key's type, {dtype}")
    return result


def _numbers(value: object, earlier: np.dtype[Any] | None) -> NDArray[Any]:
    """Python's own numbers keep the key's earlier type, or get the one that engines expect."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.ndim > 1:
        raise TypeError(f"GGUF has no type for a {type(value).__name__} of {array.dtype}")
    parts = value if isinstance(value, list | tuple) and value else [value]
    if all(dtype_of(part) is not None for part in parts):
        return array
    if earlier is not None:
        return _converted(array, earlier)
    if array.dtype.kind == "f":
        return _converted(array, np.dtype(np.float32))
    narrow = array.astype(np.int32 if array.ndim or array < 0 else np.uint32)
    return narrow if array.dtype.kind != "b" and np.array_equal(narrow, array) else array


def _is_nested(value: object, earlier: np.dtype[Any] | None) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return isinstance(value[0], str | list | tuple | np.ndarray) if value else earlier is None


def to_view(value: Any, earlier: np.dtype[Any] | None, kept: list[object]) -> c.ValueView:
    """The view points into what this adds to `kept`."""
    if isinstance(value, str):
        raw = c.to_bytes(value)
        kept.append(text := ctypes.create_string_buffer(raw))
        return c.ValueView(STRING, STRING, len(raw), ctypes.addressof(text))
    if _is_nested(value, earlier):
        views = [to_view(element, None, kept) for element in value]
        kept.append(elements := (c.ValueView * len(views))(*views))
        kind = views[0].kind if views else STRING
        return c.ValueView(ARRAY, kind, len(views), ctypes.addressof(elements))
    array = _numbers(value, earlier)
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _KINDS:
        raise TypeError(f"GGUF has no type for a key of {dtype}")
    kept.append(packed := np.ascontiguousarray(array, dtype))
    kind = _KINDS[dtype]
    return c.ValueView(ARRAY if array.ndim else kind, kind, array.size, packed.ctypes.data)
