"""Quantizes a float checkpoint's weights one by one, as transformers reads them."""

import ctypes
import re
import sys
import warnings
from typing import Any

import numpy as np
import torch
from transformers.core_model_loading import ConversionOps

from tileq._job import TileqWarning
from tileq._mix import Mix
from tileq._torch.packed import Packed
from tileq.tensor import Tensor, bundle_rows, quantize, row_bytes, type_for_rows
from tileq.transformers._config import TileqConfig
from tileq.transformers._sites import Site, find_sites, foreign_layers

# So many weights at a time are widened to float32.
_PIECE_WEIGHTS = 1 << 23


def _quantized(floats: torch.Tensor, type: str, importance: Any, effort: int) -> Packed:
    rows, columns = floats.shape[-2:]
    data = np.empty((*floats.shape[:-1], row_bytes(type, columns)), np.uint8)
    bundle, threads = bundle_rows(type), torch.get_num_threads()
    step = max(1, _PIECE_WEIGHTS // (columns * bundle)) * bundle
    for matrix in np.ndindex(*floats.shape[:-2]):
        for first in range(0, rows, step):
            piece = (*matrix, slice(first, first + step))
            data[piece] = quantize(
                floats[piece], type, importance=importance, effort=effort, threads=threads
            ).data
    return Packed.copy(Tensor(type, tuple(floats.shape), data))


def release_freed_memory() -> None:
    """glibc would keep most of the freed floats, between the small things allocated meanwhile."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _matches(pattern: str, name: str) -> bool:
    """Whole parts of the dotted name must match, so that layers.1 is not also layers.10."""
    return re.search(rf"(^|\.)({pattern})(\.|$)", name) is not None


def _chosen_sites(model: Any, config: TileqConfig) -> list[Site]:
    for pattern in config.modules_to_not_convert:
        if not any(_matches(pattern, name) for name, _ in model.named_modules()):
            message = f"modules_to_not_convert: {pattern!r} matches no module"
            warnings.warn(message, TileqWarning, stacklevel=1)
    patterns = [*config.modules_to_not_convert, *(model._keep_in_fp32_modules or ())]

    def is_wanted(name: str) -> bool:
        return not any(_matches(pattern, name) for pattern in patterns)

    sites = find_sites(model)
    foreign = {kind for name, kind in foreign_layers(model, sites).items() if is_wanted(name)}
    for kind in sorted(foreign):
        warnings.warn(f"tileq does not know {kind}, so it stays floats", TileqWarning, stacklevel=1)
    sites = [site for site in sites if is_wanted(site.name)]
    keys = {f"{site.name}.weight" for site in sites}
    # Weights that are tied are packed together or not at all.
    ties = model.all_tied_weights_keys
    sources = {source for target, source in ties.items() if not {target, source} <= keys}
    keys = sources | {target for target, source in ties.items() if source in sources}
    return [site for site in sites if f"{site.name}.weight" not in keys]


class Packing(ConversionOps):  # type: ignore[misc,unused-ignore]
    """Keeps each packed tensor, and leaves an empty parameter in its place until the load ends."""

    def __init__(self, model: Any, config: TileqConfig) -> None:
        if config.type is None:
            raise ValueError(
                "this TileqConfig came from a GGUF file, and has no type to quantize to"
            )
        self._config, self._type = config, config.type
        self._mix = Mix(model, config.type)
        self._packed: dict[Site, dict[str, Packed]] = {}
        sites = _chosen_sites(model, config)
        # The output matrix needs the last norm's gains, and ties are settled only at the end.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        head = model.get_output_embeddings()
        self._last = [s for s in sites if s.module is head or f"{s.name}.weight" in tied]
        self.early = {
            f"{site.name}.{parameter}": site
            for site in sites
            if site not in self._last
            for parameter in site.parameters
        }

    def _type_of(self, site: Site, part: str) -> str:
        rows, columns = site.shapes[part][-2:]
        if self._config.pure:
            wanted: str | None = type_for_rows(self._type, columns)
        elif site.is_embedding:
            stem = "per_layer_token_embd" if site.name.endswith("per_layer") else "token_embd"
            wanted = self._mix.type_of_tensor(f"{stem}.weight", columns)
        else:
            name = f"{site.name}.experts.0.{part}" if site.is_experts else site.name
            wanted = self._mix.type_of(name, site.module, columns)
        assert wanted is not None, "a router is not a site"
        if rows % bundle_rows(wanted):
            return type_for_rows(wanted.rpartition("_R")[0], columns)
        return wanted

    def _pack(self, site: Site, parameter: str, floats: torch.Tensor) -> dict[str, Packed]:
        packed, importance = {}, self._mix.importance(site.module)
        for part, view in site.split(parameter, floats).items():
            if view.shape != site.shapes[part]:
                shapes = f"{tuple(view.shape)}, but the config gives it {site.shapes[part]}"
                raise ValueError(f"{site.name}.{part} has the shape {shapes}")
            type = self._type_of(site, part)
            packed[part] = _quantized(view, type, importance, self._config.effort)
        return packed

    def convert(self, input_dict: dict[str, Any], **_context: Any) -> dict[str, Any]:
        release_freed_memory()
        results = dict(input_dict)
        for key, value in input_dict.items():
            if (site := self.early.get(key)) is not None:
                floats = value[0] if isinstance(value, list) else value
                packed = self._pack(site, key.rpartition(".")[2], floats)
                self._packed.setdefault(site, {}).update(packed)
                results[key] = floats.new_empty(0)
        return results

    def finish(self, model: Any) -> dict[Site, dict[str, Packed]]:
        """What the checkpoint lacks, such as a new head for classes, stays trainable floats."""
        for site, packed in self._packed.items():
            if lacking := site.shapes.keys() - packed.keys():
                raise ValueError(f"the checkpoint lacks {site.name}.{min(lacking)}")
        self._mix = Mix(model, self._type)
        done: dict[int, dict[str, Packed]] = {}
        # An output matrix comes before the embeddings that share it.
        for site in sorted(self._last, key=lambda site: site.is_embedding):
            floats = site.module.weight
            if not getattr(floats, "_is_hf_initialized", False):  # It was not loaded.
                continue
            if id(floats) not in done:
                done[id(floats)] = self._pack(site, "weight", floats)
            self._packed[site] = dict(done[id(floats)])
        return self._packed
