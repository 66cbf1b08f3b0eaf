"""Small models, and the comparisons that these tests share. Importing it skips without torch."""

import shutil
from pathlib import Path

import pytest

import tileq

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.9")

from tileq.transformers import TileqConfig, from_gguf  # noqa: E402

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests" / "data"
TOKENS = torch.arange(3, 73)[None]  # Longer than the small models' windows.

__all__ = ["TileqConfig", "from_gguf", "torch", "transformers"]


def folder_of(name):
    return next(path for path in DATA.glob(f"*/{name}") if path.is_dir())


def load(folder, config=None, **options):
    options.setdefault("dtype", torch.float32)
    if config is not None:  # None would override a saved folder's own.
        options["quantization_config"] = config
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def widened(name, folder, **settings):
    """A checkpoint of that family, whose rows are whole blocks of every type."""
    config = transformers.AutoConfig.from_pretrained(folder_of(name)).get_text_config()
    sizes = ("hidden_size", "intermediate_size", "moe_intermediate_size")
    config.update({key: 256 for key in sizes if hasattr(config, key)} | settings)
    torch.manual_seed(1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shutil.copy(folder_of("llama") / "tokenizer.json", folder)
    return folder


def decoded(path):
    """A copy of a GGUF file in which every tensor is float32."""
    file = tileq.read(path)
    file.tensors = {name: tileq.Tensor.from_array(t.decode()) for name, t in file.tensors.items()}
    tileq.write(file, path.with_suffix(".f32"))
    return path.with_suffix(".f32")


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS).logits[0]


def error_of(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
