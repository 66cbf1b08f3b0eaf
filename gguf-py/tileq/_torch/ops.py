"""The custom ops: tileq::matmul, its gradient tileq::matmul_transposed, and tileq::decode_rows.

With `experts`, the weights are a stack, and row t of x meets its matrix experts[t]. The routing is
inside the op, so that a compiled graph does not depend on it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tileq import _library as c
from tileq._torch.prepared import Stored, multiply_on_cpu, multiply_on_gpu

# The most weights that a gradient decodes at a time: 4 MiB of floats.
PIECE_WEIGHTS = 1 << 20

_Kernel = Callable[[Stored, int | None, bool, torch.Tensor, torch.Tensor], None]

_WEIGHTS = "Tensor data, Tensor? column_order, str type, int columns"
_PRODUCT = f"(Tensor x, Tensor? experts, {_WEIGHTS}, bool exact) -> Tensor"

# torch.library.custom_op would cost more for each call than a small layer's product does.
_library = torch.library.Library("tileq", "DEF")
_library.define(f"matmul{_PRODUCT}")
_library.define(f"matmul_transposed{_PRODUCT}")
_library.define(f"decode_rows(Tensor indices, {_WEIGHTS}) -> Tensor")


def _result(
    transposed: bool, x: torch.Tensor, experts: torch.Tensor | None, *weights: Any
) -> torch.Tensor:
    """Checks a product's operands, and makes room for it."""
    data, columns = weights[0], weights[3]
    if x.dtype != torch.float32 or data.dtype != torch.uint8:
        raise TypeError(f"x and the weights must be float32 and uint8, not {x.dtype}, {data.dtype}")
    if data.ndim != (2 if experts is None else 3):
        raise ValueError(f"weights of {data.ndim} axes: a matrix has 2, and a stack of experts 3")
    taken, given = (data.shape[-2], columns) if transposed else (columns, data.shape[-2])
    if x.ndim == 0 or x.shape[-1] != taken:
        raise ValueError(f"x has the shape {tuple(x.shape)}, but rows are {taken} long")
    if experts is not None and (x.ndim != 2 or experts.shape != x.shape[:1]):
        raise ValueError(f"x {tuple(x.shape)} needs an expert a row, not {tuple(experts.shape)}")
    return x.new_empty((*x.shape[:-1], given))


def _check_range(what: str, least: int, most: int, count: int) -> None:
    if least < 0 or most >= count:
        raise IndexError(f"there is no {what} {least if least < 0 else most} among {count}")


def product(
    kernel: _Kernel, transposed: bool, x: torch.Tensor, experts: torch.Tensor | None, *rest: Any
) -> torch.Tensor:
    stored, exact = Stored(*rest[:-1]), rest[-1]
    out = _result(transposed, x, experts, *stored)
    if out.numel() == 0:
        return out
    if experts is None:
        kernel(stored, None, exact, x.contiguous(), out)
        return out
    ascending, order = experts.sort(stable=True)
    used, counts = (each.tolist() for each in ascending.unique_consecutive(return_counts=True))
    _check_range("expert", used[0], used[-1], len(stored.data))
    grouped = torch.empty_like(out)
    inputs = x.index_select(0, order).contiguous().split(counts)
    for expert, rows, results in zip(used, inputs, grouped.split(counts), strict=True):
        kernel(stored, expert, exact, rows, results)
    return out.index_copy_(0, order, grouped)


def _multiply_transposed(
    stored: Stored, expert: int | None, _exact: bool, x: torch.Tensor, out: torch.Tensor
) -> None:
    tensor = stored.tensor(expert)
    rows, columns = tensor.shape
    step = max(1, PIECE_WEIGHTS // columns)
    x, out = x.view(-1, rows), out.view(-1, columns).zero_()
    floats = torch.empty((min(step, rows), columns), dtype=torch.float32, device="cpu")
    for first in range(0, rows, step):
        piece = floats[: rows - first]
        c.decode(tensor.view(), first, len(piece), piece.data_ptr())
        out.addmm_(x[:, first : first + step], piece.to(x.device))


def _decode_rows(indices: torch.Tensor, *weights: Any) -> torch.Tensor:
    tensor = Stored(*weights).tensor(None)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    distinct, places = indices.unique(return_inverse=True)
    wanted, view = distinct.tolist(), tensor.view()
    if wanted:
        _check_range("row", wanted[0], wanted[-1], tensor.shape[0])
    floats = torch.empty((len(wanted), tensor.shape[1]), dtype=torch.float32, device="cpu")
    for row, place in zip(wanted, floats.numpy(), strict=True):
        c.decode(view, row, 1, place.ctypes.data)
    return torch.nn.functional.embedding(places, floats.to(indices.device))


def _rows_like(indices: torch.Tensor, *weights: Any) -> torch.Tensor:
    return indices.new_empty((*indices.shape, Stored(*weights).columns), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.settings = inputs[4:]


def _gradient(other: Any, ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return other(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 6


matmul = torch.ops.tileq.matmul.default
decode_rows = torch.ops.tileq.decode_rows.default
_transposed = torch.ops.tileq.matmul_transposed.default


def multiply(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    """tileq::matmul. Where nothing records it, it skips the dispatcher, which is slow."""
    if (
        torch.compiler.is_compiling()
        or x.requires_grad
        or not x.is_cpu
        or type(x) is not torch.Tensor
        or torch.jit.is_tracing()
        or torch.autograd._profiler_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return matmul(x, *rest)
    return product(multiply_on_cpu, False, x, *rest)


for _device, _kernel in (("CPU", multiply_on_cpu), ("CUDA", multiply_on_gpu)):
    _library.impl(matmul, functools.partial(product, _kernel, False), _device)
    _library.impl(_transposed, functools.partial(product, _multiply_transposed, True), _device)
    _library.impl(decode_rows, _decode_rows, _device)
torch.library.register_fake(decode_rows, _rows_like, lib=_library)
for _op, _other in ((matmul, _transposed), (_transposed, matmul)):
    torch.library.register_fake(_op, functools.partial(_result, _op is _transposed), lib=_library)
    torch.library.register_autograd(
        _op, functools.partial(_gradient, _other), setup_context=_remember, lib=_library
    )
