"""PyTorch layers whose frozen weights stay quantized, and run on tileq's kernels."""

from collections.abc import Callable
from typing import Any

import torch

from tileq._mix import Mix
from tileq._torch.packed import Packed, PackedModule
from tileq._torch.prepared import cpu_matrix
from tileq.matrix import Matrix
from tileq.tensor import Tensor, check_tensor, quantize, type_for_rows

__all__ = ["Linear", "swap_linears"]


class Linear(PackedModule, torch.nn.Linear):  # type: ignore[misc,unused-ignore]
    """Stands in for torch.nn.Linear. Its `weight` is None, and state_dict() has the packed bytes.

    It is a subclass because peft adapts no other layer.
    """

    def __init__(
        self, weights: Tensor | Packed, bias: torch.Tensor | None = None, *, exact: bool = False
    ) -> None:
        torch.nn.Module.__init__(self)  # torch.nn.Linear's own would make float weights.
        if not isinstance(weights, Packed):
            check_tensor(weights, "the matrix")
        if len(weights.shape) != 2:
            raise ValueError(f"a matrix has two axes, but the shape is {weights.shape}")
        self.packed = {"weight": weights if isinstance(weights, Packed) else Packed.copy(weights)}
        self.exact = exact
        self.out_features, self.in_features = weights.shape
        self.register_parameter("weight", None)  # Some models ask what it is.
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        # peft puts adapters on the device of a quantized layer's qweight.
        self.register_buffer("qweight", torch.empty(0), persistent=False)
        if isinstance(weights, Tensor):
            _ = self.matrix  # Weights that cannot be multiplied are refused here.

    @property
    def matrix(self) -> Matrix:
        weights = self.packed["weight"]
        return cpu_matrix(weights.stored(), None, self.exact)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            raise TypeError(f"tileq's Linear takes floats, not {x.dtype}")
        out = self.packed["weight"].multiply(x, self.exact)
        if self.bias is not None:
            out = out + self.bias
        return out.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, type={self.packed['weight'].type}"


def weights_of(module: Any) -> Any:
    """A subclass may compute something else, so only these very classes are taken."""
    if type(module) is torch.nn.Linear:
        return module.weight
    is_conv1d = (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )
    return module.weight.T if is_conv1d else None


def _refuse_saving(*_arguments: Any, **_options: Any) -> None:
    """Nothing could load the folder, and it may be the one that has the float weights."""
    raise RuntimeError("a swapped model cannot be saved as a folder. Load it with a TileqConfig")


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
        weights = weights_of(module)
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
    if layers and any(kind.__name__ == "PreTrainedModel" for kind in model.__class__.__mro__):
        model.save_pretrained = _refuse_saving
    return {name: layer.matrix.type for name, layer in layers.items()}
