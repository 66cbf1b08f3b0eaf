"""A PyTorch layer that runs on tileq's CPU kernels. It is for inference only."""

from collections.abc import Callable
from typing import Any

import torch

from tileq._mix import Mix
from tileq.matrix import Matrix
from tileq.tensor import Tensor, quantize, type_for_rows


class _Product(torch.autograd.Function):  # type: ignore[misc,unused-ignore]
    """Without it, a backward pass would skip the layer and give wrong gradients."""

    @staticmethod
    def forward(_context: Any, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        floats = x.detach().float().numpy()
        return torch.from_numpy(matrix.multiply(floats, threads=torch.get_num_threads()))

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> Any:
        raise RuntimeError("tileq's Linear has no gradient")


class Linear(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    """Stands in for torch.nn.Linear. Its weights are not in parameters(); state_dict() raises."""

    def __init__(
        self, weights: Tensor, bias: torch.Tensor | None = None, *, exact: bool = False
    ) -> None:
        super().__init__()
        self.matrix = Matrix(weights, exact=exact, threads=torch.get_num_threads())
        self.out_features, self.in_features = weights.shape
        self.register_parameter("weight", None)  # Some models ask what it is.
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            raise TypeError(f"tileq's Linear takes floats, not {x.dtype}")
        if x.device.type != "cpu":
            raise RuntimeError(f"tileq's Linear runs on the CPU, but its input is on {x.device}")
        out: torch.Tensor = _Product.apply(x, self.matrix)
        if self.bias is not None:
            out = out + self.bias
        return out.to(x.dtype)

    def _save_to_state_dict(self, _destination: Any, prefix: str, *_rest: Any) -> None:
        """A checkpoint without these weights would load, with random ones in their place."""
        raise RuntimeError(f"{prefix}weight is in tileq's Linear, which cannot be saved")

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, type={self.matrix.type}"


def _weights_of(module: Any) -> Any:
    """A subclass may compute something else, so only these very classes are taken."""
    if type(module) is torch.nn.Linear:
        return module.weight
    is_conv1d = (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )
    return module.weight.T if is_conv1d else None


def swap_linears(
    model: torch.nn.Module,
    type: str | Callable[[str], str | None] = "IQ4_K",
    *,
    effort: int = 1,
    exact: bool = False,
    pure: bool = False,
) -> dict[str, str]:
    """Quantizes and replaces each torch.nn.Linear, and GPT-2's Conv1D, and returns their types.

    A type or a preset is mixed as `tileq quantize` mixes it, unless `pure`. `type` may also be a
    function of a layer's name, which returns a type, or None to leave the layer alone. Rows that
    are not whole blocks get the type's fallback. If this raises, the model is as it was.
    """
    mix = Mix(model, type) if isinstance(type, str) and not pure else None
    layers = {}
    for name, module in model.named_modules(remove_duplicate=False):
        weights = _weights_of(module)
        if weights is None or not name:
            continue
        wanted = type if isinstance(type, str) else type(name)
        if mix is not None:
            wanted = mix.type_of(name, module, weights.shape[1])
        if wanted is None:
            continue
        fitting = type_for_rows(wanted, weights.shape[1])
        importance = None if mix is None else mix.importance(module)
        tensor = quantize(
            weights, fitting, importance=importance, effort=effort, threads=torch.get_num_threads()
        )
        layers[name] = Linear(tensor, module.bias, exact=exact).train(module.training)
    for name, layer in layers.items():
        parent, _, own = name.rpartition(".")
        setattr(model.get_submodule(parent), own, layer)
    return {name: layer.matrix.type for name, layer in layers.items()}
