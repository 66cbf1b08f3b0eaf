"""Loads our files in llama.cpp, whose programs must be on the PATH, and in the gguf package."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

DATA = Path(__file__).parents[2] / "tests" / "data"
PRESETS = (
    *("Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M"),
    *("Q6_K", "IQ4_NL", "IQ4_XS", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16"),
)

pytestmark = pytest.mark.skipif(not shutil.which("llama-bench"), reason="llama.cpp is not there")


def run(*words):
    result = subprocess.run([str(word) for word in words], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def quantize(source, out, kind, *options):
    table = run("tileq", "quantize", "--effort", 0, *options, source, out, kind)
    assert "Runs in: llama.cpp" in table
    assert gguf.GGUFReader(out).tensors
    return out


def run_in_llama_cpp(*files):
    models = [word for file in files for word in ("-m", file)]
    options = ("-p", 4, "-n", 0, "-r", 1, "-t", 1, "-o", "json", "-v")
    assert len(json.loads(run("llama-bench", *models, *options))) == len(files)


def test_every_preset_runs(tmp_path):
    source = DATA / "checkpoints" / "llama"
    run_in_llama_cpp(*(quantize(source, tmp_path / name, name) for name in PRESETS))


@pytest.mark.parametrize("source", sorted((DATA / "checkpoints").iterdir()), ids=lambda p: p.name)
def test_every_architecture_runs(source, tmp_path):
    run_in_llama_cpp(
        quantize(source, tmp_path / "a", "Q5_K_M"),
        quantize(source, tmp_path / "b", "IQ5_K", "--engine", "llama.cpp"),
    )


@pytest.mark.parametrize("source", sorted((DATA / "quantized").iterdir()), ids=lambda p: p.name)
def test_every_imported_checkpoint_runs(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    tokenizer = json.loads((DATA / "checkpoints" / "gpt2" / "tokenizer.json").read_text())
    tokenizer["added_tokens"] = []
    tokenizer["model"] |= {"vocab": {"a": 0, "b": 1, "ab": 2, "Ċ": 3}, "merges": ["a b"]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    run("tileq", "convert", folder, tmp_path / "imported")
    options = ("--allow-requantize", "--leave-output-tensor")
    run_in_llama_cpp(
        quantize(folder, tmp_path / "a", "Q5_K_M", *options),
        quantize(tmp_path / "imported", tmp_path / "b", "Q8_0", *options, "--ffn-gate-type", "f16"),
    )


def test_a_file_of_ik_types_can_be_brought_over_with_new_keys(tmp_path):
    run("tileq", "quantize", "--pure", DATA / "checkpoints" / "llama", tmp_path / "ik", "Q6_0")
    keys = ("tokenizer.ggml.eot_token_id=int:5", "llama.rope.scaling.factor=int:1")
    options = ("--allow-requantize", *(f"--override-kv={key}" for key in keys))
    run_in_llama_cpp(
        quantize(tmp_path / "ik", tmp_path / "a", "Q4_K_M", "--leave-output-tensor", *options),
        quantize(tmp_path / "ik", tmp_path / "b", "COPY", "--engine", "llama.cpp", *options),
    )


def test_it_reads_a_base_file_of_ours_and_we_read_its(tmp_path):
    model = quantize(DATA / "checkpoints" / "llama", tmp_path / "model", "F16")
    text = ("-f", DATA.parents[1] / "scripts" / "sample.txt", "-c", 64, "--chunks", 6)
    programs = [("tileq", "perplexity"), ("llama-perplexity",)]
    for writer, reader in (programs, reversed(programs)):
        base = ("-m", model, "--kl-divergence-base", tmp_path / writer[0])
        run(*writer, *base, *text)
        report = run(*reader, *base, "-c", 64, "--kl-divergence")
        assert abs(float(re.search(r"Mean +KLD: +(\S+)", report)[1])) < 1e-3


def test_mixes_are_those_of_llama_quantize():
    script = DATA.parents[1] / "scripts" / "check_mixes.py"
    programs = Path(shutil.which("llama-quantize")).parent
    result = subprocess.run([sys.executable, script, "--engine", "llama.cpp", programs])
    assert result.returncode == 0
