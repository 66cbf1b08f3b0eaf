"""Quantizes, runs and measures language models, and reads GGUF files, over tileq's C library."""

from tileq._job import Progress, TileqWarning
from tileq._library import Error, UsageError
from tileq._library import version as _version
from tileq.files import Model, read, verify, write
from tileq.jobs import (
    ComparedModel,
    Divergence,
    Estimate,
    Imatrix,
    Ladder,
    Perplexity,
    PlannedTensor,
    Quantized,
    compare,
    convert,
    estimate,
    kl_divergence,
    make_imatrix,
    make_ladder,
    merge_imatrices,
    perplexity,
    quantize_model,
    run,
)
from tileq.language_model import Generation, LanguageModel, Reply
from tileq.layouts import transformers_tensor
from tileq.matrix import Matrix
from tileq.tensor import Tensor, quantize, row_bytes, type_for_rows

__version__ = _version()
__all__ = [
    "ComparedModel",
    "Divergence",
    "Error",
    "Estimate",
    "Generation",
    "Imatrix",
    "Ladder",
    "LanguageModel",
    "Matrix",
    "Model",
    "Perplexity",
    "PlannedTensor",
    "Progress",
    "Quantized",
    "Reply",
    "Tensor",
    "TileqWarning",
    "UsageError",
    "compare",
    "convert",
    "estimate",
    "kl_divergence",
    "make_imatrix",
    "make_ladder",
    "merge_imatrices",
    "perplexity",
    "quantize",
    "quantize_model",
    "read",
    "row_bytes",
    "run",
    "transformers_tensor",
    "type_for_rows",
    "verify",
    "write",
]
