"""Lets transformers load packed tensors into a model's own modules, and then collects them."""

from typing import Any

import torch

from tileq._torch.packed import LAYOUT, Packed
from tileq.transformers._config import TileqConfig
from tileq.transformers._sites import Site, find_sites


def _types_in(model: Any, types: dict[str, str], keys: set[str]) -> set[str]:
    """The model may have another head than the saved one, or none."""
    prefix, found = f"{model.base_model_prefix}.", set()
    for key in types:
        names = keys & {key, prefix + key, key.removeprefix(prefix)}
        if not names and any(part.isdecimal() for part in key.split(".")):
            raise ValueError(
                f"the checkpoint has {key}, for which {type(model).__name__} has no place"
            )
        found |= names
    return found


class Restoring:
    def __init__(self, model: Any, config: TileqConfig) -> None:
        self._sites = find_sites(model)
        keys = {f"{site.name}.{part}" for site in self._sites for part in site.shapes}
        keys = _types_in(model, config.types, keys)
        self._saved = [s for s in self._sites if any(f"{s.name}.{p}" in keys for p in s.shapes)]
        for site in self._saved:
            model.all_tied_weights_keys.pop(f"{site.name}.weight", None)
            module = site.module
            for parameter in site.parameters:
                if parameter not in site.shapes:
                    delattr(module, parameter)  # The model's initializer still looks for it.
                    module.register_buffer(parameter, torch.empty(0), persistent=False)
            for part in site.shapes:
                if part not in site.parameters:
                    module.register_buffer(part, torch.empty(0))
                module.register_buffer(part + LAYOUT, torch.empty(0, dtype=torch.int32))

    def finish(self, _model: Any) -> dict[Site, dict[str, Packed]]:
        packed: dict[Site, dict[str, Packed]] = {site: {} for site in self._saved}
        by_parameter = {}
        for site in self._saved:
            for part, shape in site.shapes.items():
                data, layout = getattr(site.module, part), getattr(site.module, part + LAYOUT)
                try:
                    packed[site][part] = Packed.restore(shape, data, layout)
                except ValueError as error:
                    raise ValueError(f"{site.name}.{part}: {error}") from None
                by_parameter[id(data)] = packed[site][part]
        for site in self._sites:
            if tied := by_parameter.get(id(getattr(site.module, "weight", None))):
                packed[site] = {"weight": tied}
        return packed
