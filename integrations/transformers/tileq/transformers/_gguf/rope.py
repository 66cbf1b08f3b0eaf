"""A config's rope_parameters, from a file's keys and its tensors of RoPE factors."""

import math
from typing import Any

import numpy as np

from tileq.transformers._gguf.keys import Keys, Settings


def _llama3_rope(divisors: Any, base: float) -> Settings | None:
    """The settings of Llama 3.1 to 3.3, if they give these divisors of the frequencies."""
    factor, context, slow, fast = float(divisors.max()), 8192, 1.0, 4.0
    turns = context / (2 * math.pi) * base ** -(np.arange(len(divisors)) / len(divisors))
    kept = np.clip((turns - slow) / (fast - slow), 0, 1)
    if not np.allclose(1 / (kept + (1 - kept) / factor), divisors, rtol=1e-5, atol=0):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": slow,
        "high_freq_factor": fast,
        "original_max_position_embeddings": context,
    }


def rope_of(keys: Keys) -> Settings:
    base, context = keys("rope.freq_base", 10000.0), keys.size("context_length")
    kind = keys("rope.scaling.type", "linear")
    factor = keys("rope.scaling.factor", keys("rope.scale_linear", 1.0))
    original = keys("rope.scaling.original_context_length", 0) or context
    magnitude = keys("rope.scaling.attn_factor", 1.0)
    keys("rope.scaling.finetuned", None)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"RoPE scaling of the type {kind!r} is not supported")

    forms: list[Settings] = []
    if kind == "yarn":
        keys("rope.scaling.yarn_attn_factor", None)  # It repeats what attn_factor says.
        yarn = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": magnitude * (1 + 0.1 * math.log(max(factor, 1))),
            "beta_fast": keys("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys("rope.scaling.yarn_truncate", True),
        }
        forms.append(yarn)
    elif kind == "linear" and factor != 1:
        forms.append({"rope_type": "linear", "factor": factor})
    if (dynamic := keys.file.keys.get("tileq.rope.dynamic_factor")) is not None:
        forms.append({"rope_type": "dynamic", "factor": float(dynamic)})

    def divided(short: Any, long: Any) -> Settings:
        return {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
            "original_max_position_embeddings": original,
            "factor": context / original,
            "attention_factor": magnitude,
        }

    tensors = keys.file.tensors
    if "rope_freqs.weight" in tensors:
        divisors = tensors["rope_freqs.weight"].decode()
        forms.append(_llama3_rope(divisors, base) or divided(divisors, divisors))
    pair = [tensors.get(f"rope_factors_{length}.weight") for length in ("short", "long")]
    if any(pair):
        if not all(pair):
            raise ValueError("LongRoPE needs both its short and its long factors")
        forms.append(divided(*(each.decode() for each in pair if each)))
    if len(forms) > 1 or (magnitude != 1 and not any("attention_factor" in f for f in forms)):
        raise ValueError("transformers has no form for this combination of RoPE scalings")
    return {"rope_theta": base, **(forms[0] if forms else {"rope_type": "default"})}
