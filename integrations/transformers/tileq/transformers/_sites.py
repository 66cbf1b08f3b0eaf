"""The modules of a transformers model that can be packed, and the layers that replace them."""

from dataclasses import dataclass
from typing import Any

import torch

from tileq._mix import is_router, text_model
from tileq._torch.packed import Packed
from tileq.torch import Linear, weights_of
from tileq.transformers._layers import Embedding, Experts, Llama4Experts

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(eq=False)
class Site:
    """`parameters` names the module's float weights. `shapes` has the packed ones' names too."""

    name: str
    module: Any
    parameters: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]

    @property
    def is_experts(self) -> bool:
        return "weight" not in self.parameters

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, torch.nn.Embedding)

    def split(self, parameter: str, floats: torch.Tensor) -> dict[str, torch.Tensor]:
        """Views of a float parameter, by their packed names, with the row length last."""
        module = self.module
        if self.is_experts:
            is_transposed = getattr(module, "is_transposed", _is_llama4(module))
        else:
            is_transposed = not (self.is_embedding or isinstance(module, torch.nn.Linear))
        floats = floats.mT if is_transposed else floats
        if parameter != "gate_up_proj":
            return {parameter: floats}
        in_halves = getattr(module, "is_concatenated", True)
        gate, up = floats.chunk(2, 1) if in_halves else (floats[:, ::2], floats[:, 1::2])
        return {"gate_proj": gate, "up_proj": up}

    def layer(self, packed: dict[str, Packed], exact: bool) -> Any:
        module = self.module
        if self.is_experts:
            return (Llama4Experts if _is_llama4(module) else Experts)(module, packed, exact=exact)
        if self.is_embedding:
            scale = getattr(module, "scalar_embed_scale", 1)
            return Embedding(packed["weight"], scale, module.padding_idx)
        return Linear(packed["weight"], module.bias, exact=exact)


def _is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _is_plain_embedding(module: Any) -> bool:
    """Any other subclass may compute something else."""
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding")
    if is_scaled and hasattr(module, "scalar_embed_scale"):
        return True
    return type(module) is torch.nn.Embedding and module.max_norm is None


def _packable(name: str, module: Any, embeddings: Any) -> tuple[str, ...]:
    if hasattr(module, "_apply_gate") or _is_llama4(module):
        own = list(module.state_dict())
        if all(each.removesuffix("_bias") in _EXPERT_WEIGHTS for each in own):
            return tuple(each for each in own if each in _EXPERT_WEIGHTS)
    if module is embeddings or name.endswith("embed_tokens_per_layer"):
        return ("weight",) if _is_plain_embedding(module) else ()
    return ("weight",) if weights_of(module) is not None and not is_router(name) else ()


def find_sites(model: Any) -> list[Site]:
    """In the text model and its output matrix."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        embeddings = None
    within = {*text_model(model).modules(), model.get_output_embeddings()}
    sites = []
    for name, module in model.named_modules():
        if module in within and (parameters := _packable(name, module, embeddings)):
            site = Site(name, module, parameters, {})
            for parameter in parameters:
                views = site.split(parameter, getattr(module, parameter))
                site.shapes |= {part: tuple(view.shape) for part, view in views.items()}
            sites.append(site)
    return sites


def foreign_layers(model: Any, sites: list[Site]) -> dict[str, str]:
    """The classes, by name, of linear layers and experts whose forward pass tileq does not know."""
    known, within = {site.module for site in sites}, set(text_model(model).modules())

    def multiplies(module: Any) -> bool:
        has_stack = any(each.ndim == 3 for each in module.parameters(recurse=False))
        return isinstance(module, torch.nn.Linear) or (
            has_stack and "Expert" in type(module).__name__
        )

    return {
        name: type(module).__name__
        for name, module in model.named_modules()
        if module in within and module not in known and multiplies(module) and not is_router(name)
    }
