"""GGUF files, quantized arrays and fast products, over tileq's C library."""

from tileq._library import Error
from tileq._library import version as _version
from tileq.files import Model, read, verify, write
from tileq.layouts import transformers_tensor
from tileq.matrix import Matrix
from tileq.tensor import Tensor, quantize, row_bytes, type_for_rows

__version__ = _version()
__all__ = [
    "Error",
    "Matrix",
    "Model",
    "Tensor",
    "quantize",
    "read",
    "row_bytes",
    "transformers_tensor",
    "type_for_rows",
    "verify",
    "write",
]
