"""Products on the CPU's kernels."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tileq import _library as c
from tileq.tensor import Tensor, as_floats, check_tensor


class Matrix:
    """Weights that are ready to multiply. Several threads may use one at once.

    `exact` multiplies in floats, without rounding activations to int8. `borrow` keeps the tensor's
    bytes in place of a repacked copy, which is slower.
    """

    def __init__(
        self, weights: Tensor, *, exact: bool = False, borrow: bool = False, threads: int = 0
    ) -> None:
        check_tensor(weights, "the matrix")
        if len(weights.shape) != 2:
            raise ValueError(f"a matrix has two axes, but the shape is {weights.shape}")
        self.type, self.shape = weights.type, weights.shape
        self._borrowed = weights if borrow else None
        flags = c.EXACT * exact | c.BORROW * borrow
        self._handle = c.Handle(c.matrix_create, c.matrix_free, weights.view(), flags, threads)

    @property
    def address(self) -> int | None:
        """Of the tileq_matrix, for calls into the C library."""
        return self._handle.address

    def multiply(self, x: ArrayLike, *, threads: int = 0) -> NDArray[np.float32]:
        """x @ weights.T, for any leading axes of x. 0 `threads` means all."""
        rows, columns = self.shape
        floats = as_floats(x)
        if floats.shape[-1:] != (columns,):
            raise ValueError(f"x has the shape {floats.shape}, but rows are {columns} long")
        out = np.empty((*floats.shape[:-1], rows), np.float32)
        if tokens := floats.size // columns:
            addresses = (floats.ctypes.data, out.ctypes.data)
            c.multiply(c.Product(self.address, tokens, *addresses, threads))
        return out
