"""The declarations of tileq.h and tileq_models.h. ctypes releases the GIL during each call."""

import ctypes
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

EXACT, BORROW, CUDA = 1, 2, 4
LOG, WARNING, PROGRESS, OUTPUT = range(4)
_BAD_OPTION = 4


class Error(Exception):
    """The library has refused, for the reason given."""


class UsageError(Error, ValueError):
    """Options that make no sense, whatever the files hold."""


ORDER_FOR_EACH = -1


class TensorView(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_uint32),
        ("rank", c_int32),
        ("shape", c_int64 * 4),
        ("data", c_void_p),
        ("bytes", c_int64),
        ("column_order", c_void_p),
    )


class Product(ctypes.Structure):
    _fields_ = (
        ("matrix", c_void_p),
        ("tokens", c_int64),
        ("x", c_void_p),
        ("out", c_void_p),
        ("threads", c_int32),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
    )


class ValueView(ctypes.Structure):
    _fields_ = (
        ("kind", c_int32),
        ("element_kind", c_int32),
        ("count", c_int64),
        ("data", c_void_p),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("kind", c_int32),
        ("text", c_void_p),
        ("bytes", c_int64),
        ("done", c_int64),
        ("total", c_int64),
        ("perplexity", c_double),
    )


Callback = ctypes.CFUNCTYPE(c_int32, POINTER(Event), c_void_p)


def to_text(raw: bytes) -> str:
    """Bytes that are not UTF-8 come back from to_bytes as they were."""
    return raw.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_name(name: str | bytes) -> bytes:
    raw = to_bytes(name) if isinstance(name, str) else name
    if b"\0" in raw:
        raise ValueError(f"the name {name!r} holds a zero byte")
    return raw


def _share_openmp_with_torch() -> None:
    """PyTorch's wheel and ours each bring an OpenMP, whose threads would spin against each other.

    Loaded first, as `import torch` loads it, PyTorch's serves both.
    """
    torch = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        for runtime in Path(torch.origin).parent.glob("lib/libgomp*.so*"):
            ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)


_share_openmp_with_torch()
_library = ctypes.CDLL(str(Path(__file__).with_name("libtileq.so")))


def _declare(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    function = _library[f"tileq_{name}"]
    function.restype, function.argtypes = result, arguments
    return function


_error = _declare("error", c_char_p)
# A forked child would wait forever for its parent's threads, so those are let go first.
os.register_at_fork(before=_declare("release_threads", None))


def _raising(name: str, *arguments: Any) -> Callable[..., None]:
    function = _declare(name, ctypes.c_int, *arguments)

    def call(*values: object) -> None:
        if (status := function(*values)) != 0:
            kind = UsageError if status == _BAD_OPTION else Error
            raise kind(_error().decode("utf-8", "backslashreplace"))

    return call


_out_handle, _tensor, _value = POINTER(c_void_p), POINTER(TensorView), POINTER(ValueView)

type_named = _raising("type_named", c_char_p, POINTER(c_uint32))
type_name = _declare("type_name", c_char_p, c_uint32)
row_bytes = _raising("row_bytes", c_uint32, c_int64, POINTER(c_int64))
bundle_rows = _raising("bundle_rows", c_uint32, POINTER(c_int64))
type_for_rows = _raising("type_for_rows", c_uint32, c_int64, POINTER(c_uint32))
quantize = _raising(
    "quantize", c_uint32, c_int64, c_int64, c_void_p, c_void_p, c_int32, c_int32, c_void_p
)
decode = _raising("decode", _tensor, c_int64, c_int64, c_void_p)
matrix_create = _raising("matrix_create", _tensor, c_uint32, c_int32, _out_handle)
matrix_free = _declare("matrix_free", None, c_void_p)
workspace_bytes = _raising("workspace_bytes", c_void_p, c_int64, c_int32, POINTER(c_int64))
multiply = _raising("multiply", POINTER(Product))
multiply_cuda = _raising("multiply_cuda", POINTER(Product), c_void_p)
cuda_warnings = _declare("cuda_warnings", c_char_p)
file_open = _raising("file_open", c_char_p, _out_handle)
file_create = _raising("file_create", _out_handle)
file_free = _declare("file_free", None, c_void_p)
file_key_name = _declare("file_key_name", c_char_p, c_void_p, c_int64)
file_key = _raising("file_key", c_void_p, c_char_p, _value)
file_set_key = _raising("file_set_key", c_void_p, c_char_p, _value)
file_tensor_name = _declare("file_tensor_name", c_char_p, c_void_p, c_int64)
file_tensor = _raising("file_tensor", c_void_p, c_char_p, _tensor)
file_add_tensor = _raising("file_add_tensor", c_void_p, _tensor)
file_mixed_type = _raising(
    "file_mixed_type", c_void_p, c_char_p, c_char_p, c_int64, POINTER(c_uint32)
)
architecture_for = _raising("architecture_for", c_char_p, POINTER(c_char_p))
architecture_pairs_rows = _raising("architecture_pairs_rows", c_char_p, POINTER(c_int32))
file_verify = _raising("file_verify", c_void_p)
file_write = _raising("file_write", c_void_p, c_char_p)

_options, _out_array = POINTER(c_char_p), (POINTER(c_void_p), POINTER(c_int64))
_job_and_model = (c_void_p, c_void_p)

job_create = _raising("job_create", c_void_p, c_void_p, _out_handle)
job_free = _declare("job_free", None, c_void_p)
job_cancel = _raising("job_cancel", c_void_p)
job_run = _raising("job_run", c_void_p, c_char_p, _options)
job_text = _raising("job_text", c_void_p, c_char_p, *_out_array)
job_json = _raising("job_json", c_void_p, POINTER(c_char_p))
model_open = _raising("model_open", c_void_p, c_char_p, _options, _out_handle)
model_free = _declare("model_free", None, c_void_p)
model_tokenize = _raising(
    "model_tokenize", *_job_and_model, c_char_p, c_int64, _options, *_out_array
)
model_detokenize = _raising("model_detokenize", *_job_and_model, c_void_p, c_int64, *_out_array)
model_logits = _raising("model_logits", *_job_and_model, c_void_p, c_int64, c_int64, *_out_array)
model_generate = _raising("model_generate", *_job_and_model, c_char_p, c_int64, _options)
model_chat = _raising("model_chat", *_job_and_model, c_char_p, c_int64, _options)
model_render_chat = _raising("model_render_chat", *_job_and_model, c_char_p, c_int64, _options)

# Chat templates and the hub are served by children of this same Python. In a frozen program,
# sys.executable is the program itself.
if sys.executable and not getattr(sys, "frozen", False):
    _raising("set_python", c_char_p)(os.fsencode(sys.executable))


def version() -> str:
    return to_text(_declare("version", c_char_p)())


class Handle:
    """Freed once nothing refers to it."""

    def __init__(
        self, create: Callable[..., None], free: Callable[..., Any], *values: object
    ) -> None:
        self._as_parameter_ = c_void_p()
        create(*values, self._as_parameter_)
        # At exit, another thread may still be using it.
        weakref.finalize(self, free, self._as_parameter_).atexit = False

    @property
    def address(self) -> int | None:
        return self._as_parameter_.value

    def __reduce__(self) -> str:
        raise TypeError("a handle of the C library cannot be copied or pickled")
