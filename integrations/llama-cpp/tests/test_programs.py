"""Runs llama.cpp's programs with the plug-in and without. scripts/test-plugin sets them up."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).parents[3]
TEXT = ("-f", ROOT / "scripts" / "sample.txt", "-c", 64, "--chunks", 6)
LETTERS = "root ::= [a-z]+"  # A seeded model's own replies are not UTF-8.


def loading(plugin, variable="LD_PRELOAD"):
    return os.environ | ({variable: os.environ[plugin]} if plugin else {})


def run(*words, plugin="TILEQ_PLUGIN", variable="LD_PRELOAD"):
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not there")
    result = subprocess.run(
        [str(word) for word in words],
        env=loading(plugin, variable),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=120,
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout + result.stderr


def converted(name, folder, kind):
    path = folder / f"{name}-{kind}.gguf"
    run("tileq", "quantize", ROOT / "tests/data/checkpoints" / name, path, kind, plugin=None)
    return path


def has_panels(log):
    return re.search(r"tileq model buffer size = +(?!0\.00)[0-9]", log) is not None


def log_probabilities(model, *options, plugin="TILEQ_PLUGIN"):
    """From a base file, since llama-perplexity sometimes exits before it prints its results."""
    base = model.with_suffix(".base")
    flags = (*TEXT, "-v", "--kl-divergence-base", base, *options)
    log = run("llama-perplexity", "-m", model, *flags, plugin=plugin)
    assert has_panels(log) == (plugin == "TILEQ_PLUGIN")
    assert "for each use" not in log
    context, vocabulary, chunks = map(int, np.fromfile(base, np.int32, 3, offset=8))
    row = [("line", "f4", 2), ("codes", "u2", vocabulary + vocabulary % 2)]
    rows = np.fromfile(base, row, offset=20 + 4 * context * chunks)
    scale, least = rows["line"].T[..., None]
    return least + scale * rows["codes"][:, :vocabulary]


def error(values, expected):
    """The median over the tokens, since rounding sends a few to other experts."""
    return np.median(np.linalg.norm(values - expected, axis=1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return converted("llama", tmp_path_factory.mktemp("model"), "Q8_0")


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "mixtral", "qwen3-moe"])
def test_it_is_as_close_to_the_decoded_weights_as_the_stock_backend(name, tmp_path):
    quant, decoded = converted(name, tmp_path, "Q4_0"), tmp_path / "decoded.gguf"
    run("tileq", "quantize", "--allow-requantize", "--pure", quant, decoded, "F32", plugin=None)
    exact = log_probabilities(decoded, plugin=None)
    # Token by token, the stock backend rounds activations to 8 bits too, even if it has BLAS.
    bound = 2 * error(log_probabilities(quant, "-ub", 1, plugin=None), exact)
    assert error(log_probabilities(quant), exact) < bound
    assert error(log_probabilities(quant, "-ub", 1), exact) < bound


def test_an_adapter_has_the_same_effect(model, tmp_path):
    query = next(t for t in gguf.GGUFReader(model).tensors if t.name == "blk.0.attn_q.weight")
    columns, rows = map(int, query.shape)
    generator = np.random.default_rng(1)
    writer = gguf.GGUFWriter(adapter := tmp_path / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for part, shape in (("a", (4, columns)), ("b", (rows, 4))):
        weights = generator.standard_normal(shape, np.float32) / 4
        writer.add_tensor(f"{query.name}.lora_{part}", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expected = log_probabilities(model, "--lora", adapter, plugin=None)
    adapted = log_probabilities(model, "--lora", adapter)
    assert error(adapted, expected) < error(log_probabilities(model), expected) / 10


@pytest.mark.parametrize("variable", ["GGML_BACKEND_PATH", "LD_PRELOAD"])
def test_bench_uses_it(model, variable):
    tests = ("-p", 8, "-n", 2, "-r", 1, "-t", "1,3")
    log = run("llama-bench", "-m", model, *tests, "-v", variable=variable)
    assert has_panels(log)
    assert len(re.findall(r"\| +(pp8|tg2) \|", log)) == 4


def test_cli_uses_it(model):
    turn = ("-p", "Hello", "-n", 4, "-st", "--grammar", LETTERS)
    assert has_panels(run("llama-cli", "-m", model, *turn, "-v"))


def test_a_program_without_ggml_is_not_disturbed():
    assert run("echo", "Hello") == "Hello\n"


def test_server_uses_it(model, tmp_path):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not there")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-v"]
    body = {"prompt": "Hello", "n_predict": 5, "ignore_eos": True, "grammar": LETTERS}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, env=loading("TILEQ_PLUGIN"), stdout=log, stderr=log)
    try:
        for _ in range(600):
            try:
                reply = direct.open(
                    f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
                )
                break
            except urllib.error.URLError:  # It is still loading.
                assert server.poll() is None
                time.sleep(0.1)
        assert json.load(reply)["tokens_predicted"] == 5
    finally:
        server.terminate()
        server.wait()
    assert has_panels((tmp_path / "log").read_text(errors="replace"))


def test_one_for_another_release_is_refused_and_the_program_goes_on(model):
    log = run("llama-perplexity", "--version", plugin="TILEQ_OTHER_PLUGIN")
    assert re.search(r"this plug-in is for ggml 0\.0\.1, but the program has ggml [0-9.]+\.", log)
    assert np.isfinite(log_probabilities(model, plugin="TILEQ_OTHER_PLUGIN")).all()
