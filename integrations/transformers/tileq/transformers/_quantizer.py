"""tileq's entry in transformers' registry of quantizers.

The model keeps its own modules until its weights are loaded, because transformers renames, fuses,
initializes and ties weights by what it finds in them. tileq's layers go in at the end.
"""

import functools
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from tileq._torch.packed import LAYOUT, Packed, PackedModule
from tileq.transformers._config import METHOD, TileqConfig
from tileq.transformers._packing import Packing, release_freed_memory
from tileq.transformers._restoring import Restoring
from tileq.transformers._sites import Site


def _packed_tensors(model: Any) -> dict[str, Packed]:
    """Tied weights come once, under the name from which transformers ties the others."""
    everything = {
        f"{name}.{part}": weights
        for name, module in model.named_modules()
        if isinstance(module, PackedModule)
        for part, weights in module.packed.items()
    }
    # An adapter moves the layer that it wraps.
    everything = {key.replace(".base_layer.", "."): each for key, each in everything.items()}
    ties = model.hf_quantizer.ties
    return {
        key: each for key, each in everything.items() if everything.get(ties.get(key)) is not each
    }


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    floats: int = type(model).get_memory_footprint(model, return_buffers)
    return floats + sum(int(each.data.numel()) for each in _packed_tensors(model).values())


def _check_one_device(device_map: Any) -> None:
    devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
    if len(devices) > 1 or "disk" in devices:
        raise ValueError(f"tileq loads a model onto one device, not onto {sorted(devices)}")


@register_quantizer(METHOD)
class TileqQuantizer(HfQuantizer):  # type: ignore[misc,unused-ignore]
    quantization_config: TileqConfig
    is_trainable = True  # Through adapters.
    is_compileable = True

    def validate_environment(self, *_arguments: Any, **options: Any) -> None:
        _check_one_device(options.get("device_map"))

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_options: Any) -> None:
        self.ties = dict(model.all_tied_weights_keys)
        self._shapes = {key: each.shape for key, each in model.state_dict().items()}
        self._load = (Restoring if self.pre_quantized else Packing)(model, self.quantization_config)

    def update_weight_conversions(self, conversions: list[Any]) -> list[Any]:
        """A packed checkpoint has the names and forms that the model has in memory."""
        return [] if self.pre_quantized else conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_options: Any) -> bool:
        return isinstance(self._load, Packing) and param_name in self._load.early

    def get_quantize_ops(self) -> Any:
        return self._load

    def _process_model_after_weight_loading(self, model: Any, **_options: Any) -> Any:
        _check_one_device(getattr(model, "hf_device_map", None))
        self._replace(model, self._load.finish(model))
        # Under a quantizer, transformers checks no shapes.
        for key, each in (*model.named_parameters(), *model.named_buffers()):
            if (shape := self._shapes.get(key, each.shape)) != each.shape:
                shapes = f"{tuple(each.shape)}, but the config gives it {tuple(shape)}"
                raise ValueError(f"{key} has the shape {shapes}")
        del self._load, self._shapes
        if not self.pre_quantized:
            for each in (*model.parameters(), *model.buffers()):
                each.data = each.data.clone()  # A view would keep the whole checkpoint mapped.
            release_freed_memory()
        model._weight_conversions = []  # Saving would undo them, and they are for floats.
        model.get_memory_footprint = functools.partial(_memory_footprint, model)
        # The caller's config may be used again.
        config = TileqConfig.from_dict(self.quantization_config.to_dict())
        model.config.quantization_config = self.quantization_config = config
        config.types = {key: each.type for key, each in _packed_tensors(model).items()}
        return model

    def _replace(self, model: Any, packed: dict[Site, dict[str, Packed]]) -> None:
        exact, dtype = self.quantization_config.exact, model.config.dtype
        like = torch.empty(0, dtype=dtype, device=model.device)
        layers = {}
        for site, weights in packed.items():
            device = next(site.module.parameters()).device
            layers[site.module] = site.layer(weights, exact).to(device, dtype).eval()
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in layers:
                parent, _, own = name.rpartition(".")
                setattr(model.get_submodule(parent), own, layers[module])
        # transformers learns a model's dtype and device from a parameter, and OLMo has none left.
        if not list(model.parameters()):
            model.tileq_like = torch.nn.Parameter(like, requires_grad=False)
            model._keys_to_ignore_on_save.add("tileq_like")
        # tie_weights() would look for the parameters that have gone.
        gone = {f"{site.name}.weight" for site in packed}
        for name, module in model.named_modules():
            prefix = f"{name}." if name else ""
            for table in ("_tied_weights_keys", "all_tied_weights_keys"):
                if isinstance(ties := getattr(module, table, None), dict):
                    kept = {key: source for key, source in ties.items() if prefix + key not in gone}
                    setattr(module, table, kept)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state, distinct = model.state_dict(), _packed_tensors(model)
        self.quantization_config.types = {key: each.type for key, each in distinct.items()}
        for key in self.ties.keys() - distinct.keys():
            if key + LAYOUT in state:
                del state[key], state[key + LAYOUT]
        return state, {}
