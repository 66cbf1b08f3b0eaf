"""Quantized weights as PyTorch tensors, and their place in a state_dict."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tileq import _library as c
from tileq._torch import ops
from tileq._torch.prepared import Stored
from tileq.tensor import Tensor, row_bytes, type_id, type_name

# Beside a matrix's bytes, a state_dict has int32s under their key with this ending: the GGUF type,
# the lengths of Packed's three orders, and then those orders.
LAYOUT = "_layout"


def _file_backed_copy(data: NDArray[np.uint8]) -> torch.Tensor:
    """The kernels have their own copy, so the system should be free to drop this one's pages."""
    if os.name == "posix":  # Elsewhere, a mapped file cannot be deleted.
        with contextlib.suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile() as file:
            file.write(data.reshape(-1).data)
            file.flush()
            mapped = torch.from_file(file.name, False, data.size, dtype=torch.uint8, device="cpu")
            # Or multiprocessing would take it for shared memory, and send a closed descriptor.
            return torch.from_numpy(mapped.numpy())
    return torch.from_numpy(data.copy())


def _indices(order: NDArray[np.int32] | None) -> torch.Tensor | None:
    return None if order is None else torch.from_numpy(order.copy())


def _ordered(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    return x if order is None else x.index_select(-1, order.to(x.device))


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix or a stack. Its tensors stay on the CPU wherever the model goes, and never change.

    `column_order` is GPTQ's, which the library applies. The other two undo what a converter has
    moved: `input_order` has the input for each column, and `output_order` the row for each output.
    """

    type: str
    shape: tuple[int, ...]
    data: torch.Tensor
    column_order: torch.Tensor | None = None
    input_order: torch.Tensor | None = None
    output_order: torch.Tensor | None = None

    @staticmethod
    def copy(tensor: Tensor) -> Packed:
        data = _file_backed_copy(tensor.data).view(*tensor.shape[:-1], -1)
        name = type_name(type_id(tensor.type))
        return Packed(name, tuple(tensor.shape), data, _indices(tensor.column_order))

    @staticmethod
    def view(tensor: Tensor, *orders: NDArray[np.int32] | None) -> Packed:
        """Over the bytes of a mapped file, with orders of the inputs and of the outputs."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data = torch.from_numpy(tensor.data)
        indices = map(_indices, (tensor.column_order, *orders))
        return Packed(tensor.type, tensor.shape, data, *indices)

    @staticmethod
    def restore(shape: tuple[int, ...], data: torch.Tensor, layout: torch.Tensor) -> Packed:
        """From what state() gave, without a copy. Raises ValueError unless it has that shape."""
        if data.dtype != torch.uint8 or layout.dtype != torch.int32 or layout.numel() < 4:
            raise ValueError("its packed bytes or their layout are missing")
        layout = layout.detach().cpu().flatten()
        number, *lengths = layout[:4].tolist()
        if c.type_name(number) is None:
            raise ValueError(f"no type has the id {number}")
        name, columns = type_name(number), shape[-1]
        try:
            expected = (*shape[:-1], row_bytes(name, columns))
        except c.Error as error:
            raise ValueError(str(error)) from None
        if data.shape != expected:
            raise ValueError(f"its bytes have the shape {tuple(data.shape)}, not {expected}")
        if min(lengths) < 0 or sum(lengths) != len(layout) - 4:
            raise ValueError("its layout is damaged")
        by_column, by_input, by_output = layout[4:].split(lengths)
        if len(by_column) not in (0, columns, math.prod(shape[:-2]) * columns):
            raise ValueError(f"its column order does not fit rows of {columns}")
        for order, size in ((by_input, columns), (by_output, shape[-2])):
            if len(order) and sorted(order.tolist()) != list(range(size)):
                raise ValueError(f"its layout has an order that is not one of {size} places")
        by_column = by_column.view(-1, columns) if len(by_column) > columns else by_column
        orders = (each.clone() if len(each) else None for each in (by_column, by_input, by_output))
        return Packed(name, shape, data.detach().cpu().contiguous(), *orders)

    def state(self, key: str) -> dict[str, torch.Tensor]:
        orders = (self.column_order, self.input_order, self.output_order)
        lengths = [0 if order is None else order.numel() for order in orders]
        start = torch.tensor([type_id(self.type), *lengths], dtype=torch.int32, device="cpu")
        layout = torch.cat([start, *(order.flatten() for order in orders if order is not None)])
        return {key: self.data, key + LAYOUT: layout}

    def stored(self) -> Stored:
        return Stored(self.data, self.column_order, self.type, self.shape[-1])

    def multiply(
        self, x: torch.Tensor, exact: bool, experts: torch.Tensor | None = None
    ) -> torch.Tensor:
        """x @ weights.T, in float32."""
        # PyTorch would take a custom op's derivative for zero.
        if torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError("tileq's layers have no forward-mode derivative")
        out = ops.multiply(_ordered(x.float(), self.input_order), experts, *self.stored(), exact)
        return _ordered(out, self.output_order)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Those rows of a table of embeddings, in float32. No converter reorders one."""
        return ops.decode_rows(indices, *self.stored())

    def __deepcopy__(self, _memo: Any) -> Packed:
        return self


class PackedModule(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    """A module whose state_dict has its `packed` weights, which are neither parameters nor buffers.

    They keep the keys of the float weights. So a model of floats refuses them for their shapes,
    where other keys would leave it with random weights.
    """

    packed: dict[str, Packed]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, weights in self.packed.items():
            destination.update(weights.state(prefix + name))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _metadata, _strict, missing, _unexpected, errors = rest
        state = dict(state)
        for name, old in self.packed.items():
            key = prefix + name
            data, layout = state.pop(key, None), state.pop(key + LAYOUT, torch.empty(0))
            if data is None:
                missing.append(key)
                continue
            try:
                new = Packed.restore(old.shape, data, layout)
            except ValueError as error:
                errors.append(f"{key}: {error}")
                continue
            # Weights that are the same stay shared with whatever else holds them.
            if not all(map(torch.equal, new.state(key).values(), old.state(key).values())):
                copy = _file_backed_copy(new.data.numpy()).view(new.data.shape)
                self.packed[name] = replace(new, data=copy)
        super()._load_from_state_dict(state, prefix, *rest)
