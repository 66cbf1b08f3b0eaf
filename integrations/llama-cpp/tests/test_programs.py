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


def loading(plugin):
    return os.environ | ({"GGML_BACKEND_PATH": os.environ[plugin]} if plugin else {})


def run(*words, plugin="TILEQ_PLUGIN"):
    if not shutil.which(words[0]):
        pytest.skip(f"{words[0]} is not there")
    result = subprocess.run(
        [str(word) for word in words],
        env=loading(plugin),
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


def divergence(model, base, *options, plugin="TILEQ_PLUGIN"):
    flags = ("-c", 64, "-v", "--kl-divergence", "--kl-divergence-base", base, *options)
    log = run("llama-perplexity", "-m", model, *flags, plugin=plugin)
    assert has_panels(log) == bool(plugin)
    assert "unpacked for each use" not in log
    return float(re.search(r"Mean +KLD: +(\S+)", log)[1])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return converted("llama", tmp_path_factory.mktemp("model"), "Q8_0")


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "mixtral", "qwen3-moe"])
def test_it_is_as_close_to_the_decoded_weights_as_the_stock_backend(name, tmp_path):
    quant, decoded, base = converted(name, tmp_path, "Q4_0"), tmp_path / "f32", tmp_path / "base"
    run("tileq", "quantize", "--allow-requantize", "--pure", quant, decoded, "F32", plugin=None)
    run("llama-perplexity", "-m", decoded, *TEXT, "--kl-divergence-base", base, plugin=None)
    # Both round activations to 8 bits, each in its own way.
    bound = 2 * divergence(quant, base, plugin=None) + 1e-5
    assert divergence(quant, base) < bound
    assert divergence(quant, base, "-ub", 1) < bound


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
    flags = ("--lora", adapter, "--kl-divergence-base", tmp_path / "base")
    run("llama-perplexity", "-m", model, *TEXT, *flags, plugin=None)
    adapted = divergence(model, tmp_path / "base", "--lora", adapter)
    assert adapted < divergence(model, tmp_path / "base") / 10


def test_bench_uses_it(model):
    log = run("llama-bench", "-m", model, "-p", 8, "-n", 2, "-r", 1, "-t", "1,3", "-v")
    assert has_panels(log)
    assert len(re.findall(r"\| +(pp8|tg2) \|", log)) == 4


def test_cli_uses_it(model):
    assert has_panels(run("llama-cli", "-m", model, "-p", "Hello", "-n", 4, "-st", "-v"))


def test_server_uses_it(model, tmp_path):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not there")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-v"]
    body = {"prompt": "Hello", "n_predict": 5, "ignore_eos": True, "grammar": "root ::= [a-z]+"}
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
    log = run("llama-perplexity", "-m", model, *TEXT, "-v", plugin="TILEQ_OTHER_PLUGIN")
    assert re.search(r"this plug-in is for ggml 0\.0\.1, but the program has ggml [0-9.]+\.", log)
    assert not has_panels(log)
    assert "Final estimate" in log
