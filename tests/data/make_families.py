#!/usr/bin/env python3
"""Trains the small models that the files in families/ describe, and saves each in a folder there.

The folder is as its publisher would write it. Its subfolder `saved` is the same model as
transformers saves it again, and expected.json has the perplexities that transformers gives.
"""

import argparse
import copy
import importlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import make_checkpoints
import torch
import transformers
from family import Family, Json, Size
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

HERE = Path(__file__).parent
TEXT = HERE.parent.parent / "scripts" / "sample.txt"
TOKENS = 192
STEPS = 120
# A feature that moves the perplexity by less could be missing without the tests noticing.
LEAST_EFFECT = 0.002


def round_caches() -> None:
    """To fp16, as tileq's are. Otherwise the two break near ties between experts differently."""
    update = transformers.Cache.update

    def rounding(cache: Any, keys: Any, values: Any, *rest: Any, **named: Any) -> Any:
        return update(cache, keys.half().float(), values.half().float(), *rest, **named)

    transformers.Cache.update = rounding


def auto_class(config: transformers.PretrainedConfig) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=tokens, use_cache=not model.training).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(family: Family, size: Size, text: torch.Tensor) -> Any:
    config = family.config(size)
    model = auto_class(config).from_config(config, dtype=torch.float32).train()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.7 / math.sqrt(config.get_text_config().hidden_size))
    family.prepare(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.25 / config.get_text_config().hidden_size)
    for _ in range(STEPS):
        starts = torch.randint(len(text) - 64, (4,))
        loss_of(model, torch.stack([text[start : start + 64] for start in starts])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def read_config(folder: Path) -> Any:
    """transformers knows Kimi-K2 only as the DeepSeek-V3 that it is."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "kimi_k2":
        return transformers.DeepseekV3Config.from_dict(config | {"model_type": "deepseek_v3"})
    return transformers.AutoConfig.from_pretrained(folder)


def load(folder: Path) -> Any:
    config = read_config(folder)
    model, report = auto_class(config).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {report['missing_keys']}")
    return model


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    with torch.no_grad():
        return round(math.exp(loss_of(model, tokens[None])), 5)


def perplexity_with(folder: Path, edits: Json, tokens: torch.Tensor) -> float:
    config = json.loads((folder / "config.json").read_text())
    for pointer, value in edits.items():
        *steps, key = pointer.split("/")[1:]
        parent = config
        for step in steps:
            parent = parent[step]
        parent[key] = copy.deepcopy(value)
    with tempfile.TemporaryDirectory() as work:
        shutil.copy(folder / "model.safetensors", work)
        Path(work, "config.json").write_text(json.dumps(config))
        return perplexity(load(Path(work)), tokens)


def other_values(config: Json, pointer: str = "") -> Iterator[tuple[str, Any]]:
    """Another value for each flag, number and activation function."""
    for key, value in config.items():
        if isinstance(value, dict) and not key.startswith(("vision", "audio")):
            yield from other_values(value, f"{pointer}/{key}")
        elif isinstance(value, bool):
            yield f"{pointer}/{key}", not value
        elif isinstance(value, int) and "token_id" not in key:
            yield f"{pointer}/{key}", value // 2 if value > 1 else value + 1
        elif isinstance(value, float):
            yield f"{pointer}/{key}", 0.1 if value < 1e-3 else value / 2
        elif isinstance(value, str) and key.startswith("hidden_act"):
            yield f"{pointer}/{key}", "relu"


def measure(family: Family, folder: Path, tokens: torch.Tensor) -> Json:
    base = perplexity(load(folder), tokens)
    settings = [
        {"name": name, "edits": edits, "perplexity": perplexity_with(folder, edits, tokens)}
        for name, edits in family.settings.items()
    ]
    ablations = []
    for name, ablate in family.ablations.items():
        model = load(folder)
        ablate(model)
        ablations.append({"name": name, "perplexity": perplexity(model, tokens)})
    for each in settings + ablations:
        assert abs(each["perplexity"] / base - 1) > LEAST_EFFECT, (family.name, base, each)

    keys = []
    for pointer, value in other_values(json.loads((folder / "config.json").read_text())):
        try:
            result = perplexity_with(folder, {pointer: value}, tokens)
        except Exception:  # Most often, the tensors no longer fit.
            continue
        keys.append({"edits": {pointer: value}, "perplexity": result})
    return {
        "tokens": tokens.tolist(),
        "perplexity": base,
        "settings": settings,
        "ablations": ablations,
        "keys": keys,
    }


def save(model: Any, folder: Path, **options: Any) -> None:
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    (folder / "generation_config.json").unlink(missing_ok=True)


def make(family: Family, size: Size, folder: Path) -> None:
    torch.manual_seed(family.seed)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    make_checkpoints.write_byte_level(folder, family.tokenizer)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = torch.tensor(tokenizer.encode(TEXT.read_text()).ids)
    save(train(family, size, text if size.is_large else text[: 4 * TOKENS]), folder)

    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    family.publish(config, tensors)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    owned = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(owned, folder / "model.safetensors", {"format": "pt"})
    if not size.is_large:
        save(load(folder), folder / "saved", save_original_format=False)
        expected = measure(family, folder, text[:TOKENS])
        (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="such as gpt_oss; by default all")
    parser.add_argument("--large", type=Path, help="make larger ones there, for other engines")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    round_caches()
    for name in arguments.files or sorted(path.stem for path in HERE.glob("families/*.py")):
        for family in importlib.import_module(f"families.{name}").FAMILIES:
            root = arguments.large or HERE / "families"
            make(family, Size(arguments.large is not None), root / family.name)


if __name__ == "__main__":
    main()
