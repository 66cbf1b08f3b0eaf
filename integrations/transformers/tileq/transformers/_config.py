"""What from_pretrained takes as its quantization_config, and config.json keeps."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from tileq._library import Error, UsageError
from tileq._mix import check_preset
from tileq.tensor import quantize

METHOD = "tileq"


@register_quantization_config(METHOD)
class TileqConfig(QuantizationConfigMixin):  # type: ignore[misc,unused-ignore]
    """Quantizes a model as it is loaded.

    `type` is a type or a preset, and is mixed as `tileq quantize` mixes it, unless `pure`. `effort`
    is from 0 to 3. `exact` multiplies in floats, without rounding activations to int8.
    `modules_to_not_convert` has names, or regular expressions, of modules that stay floats.

    Loading sets `types` to the type of each packed tensor. For a GGUF file, `type` is None.
    """

    def __init__(
        self,
        type: str | None = "IQ4_K",
        *,
        pure: bool = False,
        effort: int = 1,
        exact: bool = False,
        modules_to_not_convert: Sequence[str] | None = None,
        types: Mapping[str, str] | None = None,
        quant_method: str = METHOD,
    ) -> None:
        if quant_method != METHOD:
            raise UsageError(f"this is the config of {METHOD}, not of {quant_method}")
        if not isinstance(type, str) and not (type is None and types):
            raise TypeError(f"type must be a name such as 'IQ4_K', not {type!r}")
        if effort not in range(4):
            raise UsageError(f"effort must be from 0 to 3, not {effort!r}")
        if isinstance(modules_to_not_convert, str):
            raise TypeError("modules_to_not_convert must be a list of names, not one string")
        try:
            if type is not None and pure:
                quantize(np.zeros((8, 256)), type, effort=0, threads=1)  # Some have no encoder.
            elif type is not None:
                check_preset(type)
            for pattern in modules_to_not_convert or ():
                re.compile(pattern)
        except Error as error:
            raise UsageError(str(error)) from None
        except re.error as error:
            raise UsageError(f"modules_to_not_convert: {error.pattern!r}: {error}") from None
        self.quant_method = METHOD
        self.type, self.pure, self.effort, self.exact = type, pure, int(effort), exact
        self.modules_to_not_convert = list(modules_to_not_convert or ())
        self.types = dict(types or {})
