#!/usr/bin/env python3
"""Makes variants.json: changes to the settings in checkpoints/, with what transformers computes.

An edit is a file, a JSON pointer and a value. Without a value it removes the entry, or the file if
the pointer is empty. A string for a whole file is its text.
"""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from make_checkpoints import TEXTS as PLAIN_TEXTS
from transformers.convert_slow_tokenizer import TikTokenConverter

HERE = Path(__file__).parent
CONFIG, TOKENIZER, SETTINGS = "config.json", "tokenizer.json", "tokenizer_config.json"
TEXTS = [
    *PLAIN_TEXTS[:-1],
    "theFerry THEriver'sWork?/\n/ 12345 \u01c5a",
    "a \t<think> \u3000b<think>_ (<think>) \u00e9<think>  <think>  <|end|> x",
    "<tool>the<pad> he\u0301<|end|>",
    "<a> <b><c>the<d>",
]

Edit = list[Any]
Variant = tuple[str, list[Edit]]


def config(**values: Any) -> list[Edit]:
    return [[CONFIG, f"/{key}", value] for key, value in values.items()]


def settings(**values: Any) -> list[Edit]:
    return [[SETTINGS, f"/{key}", value] for key, value in values.items()]


def without(*keys: str) -> list[Edit]:
    return [[CONFIG, f"/{key}"] for key in keys]


def rope(kind: str, **values: Any) -> list[Edit]:
    return config(rope_parameters={"rope_type": kind, "rope_theta": 1000.0, **values})


def yarn(**values: Any) -> list[Edit]:
    return rope("yarn", **{"factor": 4.0, "original_max_position_embeddings": 64, **values})


SLIDING = config(use_sliding_window=True, sliding_window=20)
MIXED = config(layer_types=["sliding_attention", "full_attention"])
LONG = {"short_factor": [1.0, 1.1, 1.3, 2.0], "long_factor": [1.2, 2.0, 3.0, 7.5]}
BANDS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GLOBAL, LOCAL = "/rope_parameters/full_attention", "/rope_parameters/sliding_attention"

# Each gives other logits than its base, and than all the others.
CHANGING_MODELS: dict[str, Variant] = {
    "YaRN": ("qwen3", yarn()),
    "YaRN as Qwen's cards spell it": (
        "qwen2",
        without("rope_parameters")
        + config(
            rope_theta=500.0,
            rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        ),
    ),
    "YaRN from the trained context": ("qwen3-moe", rope("yarn", factor=2.0)),
    "YaRN's attention factor": ("qwen3", yarn(attention_factor=1.5)),
    "YaRN's mscale": ("qwen3", yarn(mscale=3.0, mscale_all_dim=0.5)),
    "YaRN's betas": ("qwen3", yarn(beta_fast=4.0, beta_slow=0.5)),
    "YaRN, not truncated": ("qwen3", yarn(truncate=False)),
    "the original context at the top": (
        "qwen3",
        yarn() + config(original_max_position_embeddings=20),
    ),
    "YaRN for llama": ("llama", yarn()),
    "LongRoPE for llama": ("llama", rope("longrope", original_max_position_embeddings=64, **LONG)),
    "dynamic RoPE within the context": ("llama", rope("dynamic", factor=2.0)),
    "dynamic RoPE beyond it": (
        "llama",
        rope("dynamic", factor=2.0) + config(max_position_embeddings=64),
    ),
    "proportional RoPE": ("llama", rope("proportional", partial_rotary_factor=0.5, factor=2.0)),
    "Llama 3 RoPE from the trained context": ("qwen2", rope("llama3", **BANDS)),
    "rope_scaling hides rope_parameters": (
        "llama-3",
        config(rope_scaling={"rope_type": "linear", "factor": 2.0}),
    ),
    "no attention bias": ("llama-linear", config(attention_bias=False)),
    "no MLP bias": ("llama-linear", without("mlp_bias")),
    "Mistral has no biases": ("llama-linear", config(model_type="mistral")),
    "fewer layers than are stored": ("llama", config(num_hidden_layers=1)),
    "a window from one layer on": (
        "qwen2",
        SLIDING + without("layer_types") + config(max_window_layers=1),
    ),
    "a window by layer types": ("qwen3", SLIDING + MIXED),
    "a window with experts": ("qwen3-moe", SLIDING),
    "Mistral's layer types": ("mistral", MIXED),
    "all experts, not normalized": (
        "qwen3-moe",
        config(norm_topk_prob=False, num_experts_per_tok=6),
    ),
    "GPT-2's other names": ("gpt2", without("n_head") + config(num_attention_heads=4)),
    "Mistral's endless window": ("mistral", config(sliding_window=10**9)),
    "LongRoPE stretched to the longest context": (
        "phi3-long",
        config(max_position_embeddings=2**31 - 1),
    ),
    "Gemma without a soft cap": ("gemma3", config(final_logit_softcapping=None)),
    "Gemma's scale of scores": ("gemma3", config(query_pre_attn_scalar=16)),
    "Gemma's window": ("gemma3", config(sliding_window=29)),
    "Gemma's endless window": ("gemma3", config(sliding_window=10**9)),
    "Gemma's period": ("gemma3", without("layer_types") + config(sliding_window_pattern=2)),
    "Gemma without local layers": ("gemma3", config(layer_types=["full_attention"] * 6)),
    "Gemma's local base": ("gemma3", [[CONFIG, f"{LOCAL}/rope_theta", 500.0]]),
    "Gemma's global base": ("gemma3", [[CONFIG, f"{GLOBAL}/rope_theta", 500.0]]),
    "Gemma's global factor": ("gemma3", [[CONFIG, f"{GLOBAL}/factor", 1.0]]),
    "YaRN for Gemma's global layers": ("gemma3", [[CONFIG, f"{GLOBAL}/rope_type", "yarn"]]),
    "Llama 3 RoPE for them": (
        "gemma3",
        [[CONFIG, GLOBAL, {"rope_type": "llama3", "rope_theta": 500.0, **BANDS}]],
    ),
    "Gemma's bases in transformers 4": (
        "gemma3",
        without("rope_parameters") + config(rope_theta=2000.0, rope_local_base_freq=100.0),
    ),
}

# These differ from their base by less than the tests' tolerance.
NEAR_MODELS: dict[str, Variant] = {
    "no epsilon": ("llama", config(rms_norm_eps=0.0)),
    "no epsilon for GPT-2": ("gpt2", config(layer_norm_epsilon=0.0)),
}

# Settings that take no effect.
UNCHANGED_MODELS: dict[str, Variant] = {
    "a window that no layer has": ("qwen2", SLIDING + without("layer_types")),
    "layer types that phi3 ignores": ("phi3", MIXED),
    "a rotary factor that llama ignores": ("llama", config(partial_rotary_factor=0.5)),
    "empty rope_scaling": ("llama-3", config(rope_scaling={})),
    "swish": ("llama", config(hidden_act="swish")),
    "gelu_fast": ("gpt2", config(activation_function="gelu_fast")),
    "a dense layer past the last": ("qwen3-moe", config(mlp_only_layers=[5])),
    "defaults": ("mixtral", without("num_experts_per_tok", "rms_norm_eps", "rope_parameters")),
    "biases that are not stored": ("llama", config(attention_bias=True)),
    "Qwen's biases that are not stored": ("qwen3", config(attention_bias=True)),
    "a window longer than any context": ("mixtral", config(sliding_window=10**9)),
    "the longest context": ("llama", config(max_position_embeddings=2**31 - 1)),
}


def split(*patterns: str, behavior: str = "Isolated") -> list[Edit]:
    steps: list[dict[str, Any]] = [
        {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": behavior,
            "invert": behavior == "Removed",
        }
        for pattern in patterns
    ]
    steps.append(
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    )
    return [[TOKENIZER, "/pre_tokenizer", {"type": "Sequence", "pretokenizers": steps}]]


def cased(ending: str, digits: str) -> str:
    upper = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{upper}*{lower}+{ending}|{upper}+{lower}*{ending}|{digits}|{rest}"


def think(**flags: bool) -> list[Edit]:
    return [[TOKENIZER, f"/added_tokens/2/{flag}", value] for flag, value in flags.items()]


def tokenizer_variants() -> dict[str, Variant]:
    """Each gives other ids than its base."""
    whole = json.loads((HERE / "checkpoints/llama-linear" / TOKENIZER).read_text())
    added = {token["content"]: token for token in whole["added_tokens"]}
    begin, end, last = (added[text]["id"] for text in ("<|begin|>", "<|end|>", "<thinker>"))
    appending = [
        [TOKENIZER, "/post_processor/single/-", {"SpecialToken": {"id": "e", "type_id": 0}}],
        [TOKENIZER, "/post_processor/special_tokens/e", {"id": "e", "ids": [end], "tokens": ["e"]}],
    ]
    roberta = {"type": "RobertaProcessing", "cls": ["<|begin|>", begin], "sep": ["<|end|>", end]}
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "special": False}
    merges = "".join(f"{left} {right}\n" for left, right in whole["model"]["merges"])
    plain = [
        [TOKENIZER, ""],
        ["vocab.json", "", whole["model"]["vocab"]],
        ["merges.txt", "", "#version: 0.2\n" + merges],
        ["added_tokens.json", "", {text: token["id"] for text, token in added.items()}],
    ]
    ideographs = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
    base = "llama-linear"
    return {
        "dbrx": (base, split(TikTokenConverter().pattern, behavior="Removed")),
        "tekken": (base, split(cased("", r"\p{N}"))),
        "gpt-4o": (
            base,
            split(cased("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"), behavior="Removed"),
        ),
        "deepseek-coder": (base, split("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ideographs, r"\p{N}")),
        "lstrip": (base, think(lstrip=True)),
        "lstrip and rstrip": (base, think(lstrip=True, rstrip=True)),
        "single_word": (base, think(single_word=True)),
        "flags in the settings": (
            base,
            settings(
                added_tokens_decoder={
                    added["<think>"]["id"]: {**flags, "content": "<think>", "rstrip": True}
                }
            ),
        ),
        "a token of normalized text": (
            base,
            [
                [TOKENIZER, "/normalizer", {"type": "NFC"}],
                [
                    TOKENIZER,
                    "/added_tokens/-",
                    {**flags, "id": last + 1, "content": "h\u00e9", "normalized": True},
                ],
            ],
        ),
        "EOS from the post-processor": ("llama-3", appending),
        "RoBERTa's post-processor": (
            base,
            [
                [
                    TOKENIZER,
                    "/post_processor",
                    {**roberta, "trim_offsets": True, "add_prefix_space": False},
                ]
            ],
        ),
        "a prefix space": (base, [[TOKENIZER, "/pre_tokenizer/add_prefix_space", True]]),
        "a prefix space from the settings": ("gpt2", settings(add_prefix_space=True)),
        "tokens that only the settings name": (
            base,
            settings(pad_token="<pad>", additional_special_tokens=["<tool>", "he"]),
        ),
        "special_tokens_map.json": (
            base,
            [["special_tokens_map.json", "", {"pad_token": "<pad>"}]],
        ),
        "split_special_tokens": (base, settings(split_special_tokens=True)),
        "a byte without a token": (
            base,
            [
                [TOKENIZER, "/model/vocab/_"],
                [TOKENIZER, "/model/vocab/<?>", whole["model"]["vocab"]["_"]],
                [TOKENIZER, "/model/unk_token", "a"],
                [
                    TOKENIZER,
                    "/model/merges",
                    [pair for pair in whole["model"]["merges"] if "_" not in "".join(pair)],
                ],
            ],
        ),
        "vocab.json for GPT-2": ("gpt2", plain + settings(add_bos_token=True, add_eos_token=True)),
        "vocab.json for Qwen": ("qwen2", plain + settings(add_eos_token=True)),
    }


def naming(own: dict[str, Any], older: dict[str, Any] | None = None) -> Variant:
    """The files are given as texts, which keep the order of their keys."""
    edits = [[SETTINGS, "", json.dumps({"bos_token": "<|begin|>", "eos_token": "<|end|>", **own})]]
    if older:
        edits.append(["special_tokens_map.json", "", json.dumps(older)])
    return "llama-linear", edits


EXTRA, ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
SPECIFIC = "model_specific_special_tokens"
UNSORTED = {"z_token": "<b>", "a_token": "<a>"}
NO_PREFIX = settings(add_prefix_space=False, tokenizer_class="LlamaTokenizer")

# Which settings count, and in which order. These may give the ids of their base.
COMPETING_SETTINGS: dict[str, Variant] = {
    "a list in both files": naming({ADDITIONAL: ["<b>"]}, {ADDITIONAL: ["<a>"]}),
    "a list in the map alone": naming({}, {ADDITIONAL: ["<b>", "<a>"]}),
    "an empty list hides the map's": naming({ADDITIONAL: []}, {ADDITIONAL: ["<a>"]}),
    "the map lengthens a list": naming({ADDITIONAL: ["<b>"]}, {EXTRA: ["<a>", "<b>"]}),
    "the map's roles replace a list": naming({EXTRA: ["<c>"]}, {EXTRA: UNSORTED}),
    "a list under both names": naming({ADDITIONAL: ["<a>"], EXTRA: ["<b>"]}),
    "an empty list under the newer name": naming({ADDITIONAL: ["<a>"], EXTRA: []}),
    "roles under the newer name": naming({ADDITIONAL: ["<c>"], EXTRA: UNSORTED}),
    "roles in the order of the file": naming({**UNSORTED, "pad_token": "<c>"}),
    "roles in both files": naming(UNSORTED, {"y_token": "<d>", "b_token": {"content": "<c>"}}),
    "a role in both files": naming(UNSORTED, {"a_token": "<c>"}),
    "roles as objects": naming(
        {
            "z_token": "<a>",
            "y_token": {"__type": "AddedToken", "content": "<b>"},
            "x_token": {"content": "<c>"},
        }
    ),
    "the model's own roles": naming({SPECIFIC: UNSORTED, EXTRA: ["<c>"]}),
    "a role hides the model's own": naming({SPECIFIC: UNSORTED, "c_token": "<c>"}),
    "Mistral keeps its prefix": ("mistral", NO_PREFIX),
    "Mixtral keeps its prefix": ("mixtral", NO_PREFIX),
    "phi3 keeps its prefix": ("phi3", NO_PREFIX),
    "Llama's class drops the prefix": ("mistral", NO_PREFIX + config(model_type="llama")),
    "without a class, the prefix stays": (
        "mistral",
        settings(add_prefix_space=False) + config(model_type="llama"),
    ),
    "Mistral gets no prefix from GPT-2's class": (
        "llama",
        settings(add_prefix_space=True, tokenizer_class="GPT2Tokenizer")
        + config(model_type="mistral"),
    ),
}


def apply(folder: Path, edit: Edit) -> None:
    path, pointer, value = folder / edit[0], edit[1], copy.deepcopy(edit[2:])
    if not pointer and not value:
        path.unlink()
    elif not pointer:
        path.write_text(value[0] if isinstance(value[0], str) else json.dumps(value[0]))
    else:
        whole = parent = json.loads(path.read_text())
        *steps, key = pointer.split("/")[1:]
        for step in steps:
            parent = parent[int(step) if isinstance(parent, list) else step]
        if not value:
            del parent[key]
        elif key == "-":
            parent.append(value[0])
        else:
            parent[key] = value[0]
        path.write_text(json.dumps(whole))


@contextmanager
def edited(base: str, edits: list[Edit]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as work:
        folder = Path(shutil.copytree(HERE / "checkpoints" / base, Path(work) / base))
        for edit in edits:
            apply(folder, edit)
        yield folder


class HalfCache(transformers.DynamicCache):  # type: ignore[misc]
    """Holds keys and values as fp16, as tileq does."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *rest: Any, **named: Any) -> Any:
        return super().update(keys.half().float(), values.half().float(), *rest, **named)


def last_logits(base: str, edits: list[Edit]) -> torch.Tensor:
    with edited(base, edits) as folder, torch.no_grad():
        tokens = json.loads((folder / "expected.json").read_text())["tokens"]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([tokens]), past_key_values=HalfCache()).logits[0, -1]


def ids_of(base: str, edits: list[Edit]) -> list[list[int]]:
    with edited(base, edits) as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return [tokenizer.encode(text) for text in TEXTS]


def rounded(logits: torch.Tensor) -> list[float]:
    return [round(logit, 4) for logit in logits.tolist()]


def model_records() -> Iterator[dict[str, Any]]:
    seen = [last_logits(base, []) for base in {base for base, _ in CHANGING_MODELS.values()}]
    for name, (base, edits) in CHANGING_MODELS.items():
        logits = last_logits(base, edits)
        # Five times the tests' tolerance.
        assert all((logits - other).norm() > 5e-3 * logits.norm() for other in seen), name
        seen.append(logits)
        yield {"name": name, "base": base, "edits": edits, "logits": rounded(logits)}
    for name, (base, edits) in NEAR_MODELS.items():
        logits = last_logits(base, edits)
        yield {"name": name, "base": base, "edits": edits, "logits": rounded(logits)}
    for name, (base, edits) in UNCHANGED_MODELS.items():
        assert torch.allclose(last_logits(base, edits), last_logits(base, []), atol=1e-4), name
        yield {"name": name, "base": base, "edits": edits}


def tokenizer_records() -> Iterator[dict[str, Any]]:
    for name, (base, edits) in tokenizer_variants().items():
        ids = ids_of(base, edits)
        assert ids != ids_of(base, []), name
        yield {"name": name, "base": base, "edits": edits, "ids": ids}
    for name, (base, edits) in COMPETING_SETTINGS.items():
        yield {"name": name, "base": base, "edits": edits, "ids": ids_of(base, edits)}


def main() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    variants = {
        "texts": TEXTS,
        "models": list(model_records()),
        "tokenizers": list(tokenizer_records()),
    }
    (HERE / "variants.json").write_text(json.dumps(variants, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
