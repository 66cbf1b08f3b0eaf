"""Runs what docs/transformers.md shows, on a small model."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest
from small_models import ROOT, folder_of, logits_of, torch

import tileq

EXAMPLES = ROOT / "integrations" / "transformers" / "examples"


def test_the_code_on_the_page(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder_of("llama"), "model")
    tileq.quantize_model("model", "model.gguf", "IQ4_K")
    page = (ROOT / "docs" / "transformers.md").read_text()
    quantizing, saving, reading, training = re.findall(r"```python\n(.*?)```", page, re.S)
    names = {}
    exec(quantizing, names)
    expected = logits_of(names["model"])
    exec(saving, names)
    assert torch.equal(logits_of(names["model"]), expected)
    types = names["model"].config.quantization_config.types
    exec(reading, names)
    assert names["model"].config.quantization_config.types == types
    assert names["model"].name_or_path == ""
    exec(training, names)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_generating(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(folder_of("llama")), "--tokens", "2"])
    runpy.run_path(str(EXAMPLES / "complete.py"), run_name="__main__")
    size, text = capsys.readouterr().out.splitlines()[:2]
    assert size.endswith("MB of weights")
    assert re.search("France.is.", text.replace(" ", ""))  # The small tokenizer has no decoder.


def test_measuring():
    options = ["--rounds", "1", "--prompt", "8", "--chunks", "1", "--type", "Q8_0"]
    text = ROOT / "scripts" / "sample.txt"
    command = [sys.executable, EXAMPLES / "measure.py", folder_of("llama"), "-f", text, *options]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    perplexities = [float(row.split("|")[-2]) for row in table.splitlines()[2:]]
    assert perplexities == pytest.approx([perplexities[0]] * 4, rel=0.05)
