"""The library's matrices for PyTorch tensors of packed bytes. Each is made when it is first used.

An op takes only tensors, so a matrix is found by the storage of its bytes, and is freed with it.
"""

import warnings
import weakref
from collections.abc import Callable
from ctypes import c_int64
from typing import Any, NamedTuple, TypeVar

import torch

from tileq import _library as c
from tileq._job import TileqWarning
from tileq.matrix import Matrix
from tileq.tensor import Tensor

_Made = TypeVar("_Made")


class Stored(NamedTuple):
    """A matrix or a stack, as the ops take it. `data` has a row of bytes for each row."""

    data: torch.Tensor
    column_order: torch.Tensor | None
    type: str
    columns: int

    def tensor(self, expert: int | None) -> Tensor:
        """The matrix, or one of the stack's. It shares the bytes, unless they are on a GPU."""
        data, order = self.data, self.column_order
        if expert is not None:
            data = data[expert]
            order = order if order is None or order.ndim == 1 else order[expert]
        return Tensor(
            self.type,
            (len(data), self.columns),
            data.cpu().contiguous().numpy(),
            None if order is None else order.cpu().contiguous().numpy(),
        )


_by_storage: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _kept(stored: Stored, use: tuple[Any, ...], make: Callable[[], _Made]) -> _Made:
    data, order = stored.data, stored.column_order
    known = _by_storage.setdefault(data.untyped_storage(), {})
    # Not by address, which changes when the bytes move to shared memory.
    place = (data.storage_offset(), data.shape)
    key = (*place, order is not None and order.data_ptr(), *stored[2:], *use)
    version = 0 if data.is_inference() else data._version
    if key not in known or known[key][0] != version:
        known[key] = (version, make(), order)  # While the order lives, no other has its address.
    made: _Made = known[key][1]
    return made


def cpu_matrix(stored: Stored, expert: int | None, exact: bool) -> Matrix:
    def make() -> Matrix:
        return Matrix(stored.tensor(expert), exact=exact, threads=torch.get_num_threads())

    return _kept(stored, (expert, exact), make)


def multiply_on_cpu(
    stored: Stored, expert: int | None, exact: bool, x: torch.Tensor, out: torch.Tensor
) -> None:
    """x and out are dense floats, and not empty. So they are below."""
    matrix, tokens = cpu_matrix(stored, expert, exact), x.numel() // stored.columns
    threads = torch.get_num_threads()
    c.multiply(c.Product(matrix.address, tokens, x.data_ptr(), out.data_ptr(), threads))


def multiply_on_gpu(
    stored: Stored, expert: int | None, exact: bool, x: torch.Tensor, out: torch.Tensor
) -> None:
    def upload() -> c.Handle:
        tensor, flags = stored.tensor(expert), c.CUDA | c.EXACT * exact
        threads = torch.get_num_threads()
        handle = c.Handle(c.matrix_create, c.matrix_free, tensor.view(), flags, threads)
        for line in c.to_text(c.cuda_warnings()).splitlines():
            warnings.warn(line, TileqWarning, stacklevel=1)
        return handle

    tokens, size = x.numel() // stored.columns, c_int64()
    with torch.cuda.device(x.device):
        matrix = _kept(stored, (expert, exact, x.device), upload)
        c.workspace_bytes(matrix, tokens, 1, size)
        # PyTorch reuses it only for later work on this stream, so it can be dropped at once.
        workspace = torch.empty(size.value, dtype=torch.uint8, device=x.device)
        addresses = (x.data_ptr(), out.data_ptr())
        product = c.Product(matrix.address, tokens, *addresses, 1, workspace.data_ptr(), size.value)
        c.multiply_cuda(product, torch.cuda.current_stream(x.device).cuda_stream)
