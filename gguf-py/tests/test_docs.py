"""Runs the manual's examples: on tiny models, but for those whose point is their quality."""

import math
import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tileq

ROOT = Path(__file__).parents[2]

PAGES = (
    "commands",
    "files",
    "folders",
    "imports",
    "ladder",
    "large-models",
    "models",
    "quantizing",
)

# What stands in for the examples' files and placeholders.
WORDS = {
    **dict.fromkeys(["MODEL", "BASE"], "model.gguf"),
    **dict.fromkeys(["QUANT", "QUANT..."], "quant.gguf"),
    **dict.fromkeys(["TEXT", "wiki.test.raw"], "text.txt"),
    **dict.fromkeys(["FOLDER", "Qwen3-0.6B/", "GLM-4.5-Air/"], "qwen3"),
    "Qwen3-30B-A3B/": "qwen3-moe",
    "Phi-3-mini-4k-instruct-gptq-4bit/": "gptq",
    "DeepSeek-V3/": "deepseek",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "qwen3",
    "TYPE": "Q4_0",
    "50G": "45k",
    "4.5GB": "60kB",
    "24G": "least",
    "4.25": "14",
    "4.25bpw": "14bpw",
    "4.5": "14",
}
SHORTER = {
    "bench": ["-r", "1", "-p", "0"],
    "ladder": ["--score-ctx-size", "64", "--score-chunks", "2"],
    "chat": ["-st", "-p", "Hello", "-n", "2"],
    "bench-matmul": ["--type", "IQ4_K", "--shape", "256x256", "--memory", "1", "-r", "1"],
    "bench-attention": ["-d", "64", "--memory", "1", "-r", "1"],
    **{command: ["-c", "64", "--chunks", "2"] for command in ("perplexity", "compare", "imatrix")},
}


def run(*words):
    result = subprocess.run(["tileq", *words], capture_output=True, text=True)
    assert result.returncode == 0, (words, result.stderr)
    return result


@pytest.fixture
def workspace(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("qwen3", "qwen3-moe"):
        shutil.copytree(data / "checkpoints" / name, name)
    Path("qwen3/chat_template.jinja").write_text("{{ messages[-1].content }}")
    shutil.copytree(data / "families" / "deepseek-v3", "deepseek")
    shutil.copytree(data / "quantized" / "gptq-4-act-order", "gptq")
    shutil.copy(data / "checkpoints" / "llama" / "tokenizer.json", "gptq")
    words = (ROOT / "scripts" / "sample.txt").read_text().split()
    Path("text.txt").write_text(" ".join(random.Random(1).choices(words, k=8000)))
    Path("recipe.sh").write_text('llama-quantize --custom-q "attn_v=q8_0" a.gguf b.gguf IQ3_KS\n')
    run("convert", "qwen3", "model.gguf")
    run("quantize", "qwen3", "quant.gguf", "Q4_0")
    for name in ("a.dat", "b.gguf", "model.dat"):
        run("imatrix", "-m", "qwen3", "-f", "text.txt", "-o", name, *SHORTER["imatrix"])


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_commands(workspace, page):
    lines = re.findall(r"^    tileq (.*)", (ROOT / page).read_text(), re.M)
    assert lines
    for line in lines:
        required = shlex.split(re.sub(r" \[[^]]*\]", "", line), comments=True)
        words = [WORDS.get(word, word) for word in required]
        log = run(*words, *SHORTER.get(words[0], [])).stderr
        assert not re.search("matches no|shadowed|ignoring", log), line


def example(number):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[number]


def test_quantizing_and_running_a_model(workspace, capsys):
    Path("model").symlink_to("qwen3")
    for name in ("calibration.txt", "wiki.test.raw"):
        Path(name).symlink_to("text.txt")
    names = {}
    with pytest.warns(tileq.TileqWarning, match="the model was trained for"):
        exec(example(0), names)
    assert 0 < names["quant"].kld < 0.1
    exec(example(1), names)
    assert len(names["logits"]) == len(names["tokens"])
    assert capsys.readouterr().out.endswith(names["story"].text)


def test_editing_a_file(workspace):
    names = {}
    exec(example(2), names)
    edited = tileq.read("edited.gguf")
    assert edited.keys["general.name"] == "Edited"
    error = edited.tensors["blk.0.ffn_up.weight"].decode() - names["weights"]
    assert np.linalg.norm(error) < 0.08 * np.linalg.norm(names["weights"])


def test_swapping_gpt2_keeps_its_perplexity():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        source = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("GPT-2 cannot be downloaded")
    names = {}
    exec(example(3), names)
    text = (ROOT / "scripts" / "sample.txt").read_text()
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :512]
    with torch.no_grad():
        before, after = (
            math.exp(m(tokens, labels=tokens).loss) for m in (source, names["network"])
        )
    print(f"perplexity: {before:.2f}, and swapped {after:.2f}")
    assert after < 1.1 * before


def test_taking_queries_from_a_file(data, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    folder = data / "checkpoints" / "llama"
    run("quantize", folder, "model.gguf", "F32")
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.arange(20)[None]
    expected = network(tokens).logits
    exec(example(4), {"network": network})
    assert (network(tokens).logits - expected).norm() < 1e-4 * expected.norm()
