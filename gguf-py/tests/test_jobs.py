"""The functions for whole models, against the command."""

import json
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import tileq

pytestmark = pytest.mark.filterwarnings("ignore::tileq.TileqWarning")

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests" / "data" / "checkpoints"
DENSE, MIXTURE = CHECKPOINTS / "qwen3", CHECKPOINTS / "qwen3-moe"
SHORT = {"ctx_size": 64, "chunks": 3}


def command(*words, **options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            words += (flag,) if each is True else (flag, each)
    result = subprocess.run(["tileq", *map(str, words)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    words = (ROOT / "scripts" / "sample.txt").read_text().split()
    (folder / "text").write_text(" ".join(random.Random(1).choices(words, k=8000)))
    (folder / "rules").write_text("attn_k=q8_0  # A comment.\n")
    command("imatrix", model=MIXTURE, file=folder / "text", output=folder / "imatrix", **SHORT)
    command("quantize", DENSE, folder / "quant", "Q4_0")
    return folder


@pytest.fixture(autouse=True)
def workspace(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in inputs.iterdir():
        Path(path.name).symlink_to(path)
    for name in ("ours", "theirs"):
        Path(name).mkdir()


@pytest.mark.parametrize(
    ("source", "type", "options"),
    [
        (DENSE, "IQ4_K", {}),
        (MIXTURE, "Q4_K_M", {"imatrix": "imatrix", "exclude_weights": ["attn_v", "attn_k"]}),
        (DENSE, "Q4_0", {"pure": True, "effort": 3, "output_tensor_type": "q8_0", "threads": 1}),
        (DENSE, "Q5_0", {"custom_q": ["attn_q=q4_1", "ffn=q8_0"], "tensor_type_file": "rules"}),
        (DENSE, "COPY", {"override_kv": ["general.name=str:é=x", "own.n=int:-5"]}),
        (MIXTURE, "IQ4_NL", {"split_max_size": "45k", "engine": "IK", "attn_v_type": "f16"}),
        (DENSE, "Q4_0", {"calibration": "text", "ctx_size": 64, "chunks": 250}),
        (DENSE, "Q4_0", {"target_bpw": 14.0}),
        (CHECKPOINTS / "phi3", "Q8_0", {"split_max_tensors": 7}),
    ],
)
def test_quantizing_writes_the_commands_bytes(source, type, options):
    result = tileq.quantize_model(source, "ours/q.gguf", type, **options)
    printed = command("quantize", source, "theirs/q.gguf", type, **options)
    assert contents("ours") == contents("theirs")
    assert result.files == sorted(map(str, Path("ours").iterdir()))
    assert result.bytes == sum(map(len, contents("ours").values()))
    assert result.warnings == re.findall("^warning: (.*)", printed.stderr, re.M)
    assert f"Runs in: {', '.join(result.engines)}\n" in printed.stdout
    assert [result.rules] == (re.findall("^--custom-q '(.*)'", printed.stdout) or [""])
    written = tileq.read(result.files[0]).tensors
    assert [(each.name, each.type, each.shape) for each in result.tensors] == [
        (name, tensor.type, tensor.shape) for name, tensor in written.items()
    ]


def test_a_dry_run_gives_the_plan_and_a_real_one_the_errors():
    out = os.fsdecode(b"ours/\xff.gguf")
    plan = tileq.quantize_model(DENSE, out, "Q4_0", dry_run=True, imatrix=None)
    assert not contents("ours")
    result = tileq.quantize_model(DENSE, out, "Q4_0", dry_run=False)
    assert plan.files == result.files == [out]
    assert plan.bytes == os.path.getsize(out)
    assert {each.error for each in plan.tensors} == {None}
    tileq.convert(DENSE, "source.gguf")
    source, quant = tileq.read("source.gguf").tensors, tileq.read(out).tensors
    for each in result.tensors:
        weights = source[each.name].decode()
        error = np.linalg.norm(quant[each.name].decode() - weights) / np.linalg.norm(weights)
        assert each.error == pytest.approx(error, rel=1e-3)
    unnamed = tileq.quantize_model("source.gguf", None, "q4_k_m", dry_run=True)
    assert unnamed.files == ["ggml-model-Q4_K_M.gguf"]


def test_estimates():
    options = {"model": MIXTURE, "file": "text", **SHORT}
    whole = tileq.estimate("perplexity", **options)
    parts = tileq.estimate("perplexity", max_memory="least", **options)
    assert (whole.layer_by_layer, parts.layer_by_layer) == (False, True)
    assert parts.disk_bytes > whole.disk_bytes == 0
    assert whole.seconds > 0
    with pytest.raises(tileq.UsageError, match="estimate"):
        tileq.perplexity(MIXTURE, "text", dry_run=True)


def test_a_command_without_mpi_refuses_to_be_one_of_several_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    result = subprocess.run(["tileq", "verify", "quant"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "2 ranks" in result.stderr


def test_converting_and_collecting_write_the_commands_bytes():
    tileq.convert(DENSE, "ours", outtype="F16")
    command("convert", DENSE, "theirs", outtype="F16")
    made = tileq.make_imatrix(MIXTURE, "text", "ours/a.gguf", process_output=True, **SHORT)
    printed = command(
        "imatrix", model=MIXTURE, file="text", output="theirs/a.gguf", process_output=True, **SHORT
    )
    merged = tileq.merge_imatrices(["imatrix", "theirs/a.gguf"], "ours/b.dat")
    command("imatrix", in_file=["imatrix", "theirs/a.gguf"], output="theirs/b.dat")
    assert contents("ours") == contents("theirs")
    assert f"PPL = {made.perplexity:.4f}" in printed.stdout
    assert (made.chunks, merged.chunks, merged.perplexity) == (3, 6, None)


def test_the_figures_are_the_commands():
    steps = []
    base = tileq.perplexity(DENSE, "text", save_all_logits="base", progress=steps.append, **SHORT)
    printed = command("perplexity", model=DENSE, file="text", **SHORT).stdout
    assert f"PPL = {base.perplexity:.4f} +/- {base.perplexity_error:.5f}" in printed
    assert [(each.stage, each.done, each.total) for each in steps] == [
        ("scoring", done, 3) for done in range(4)
    ]
    assert (steps[0].perplexity, steps[-1].perplexity) == (None, base.perplexity)

    result = tileq.kl_divergence("quant", "base")
    printed = command("perplexity", model="quant", kl_divergence_base="base", kl_divergence=True)
    assert f"Mean    KLD: {result.kld:10.6f} ± {result.kld_error:10.6f}" in printed.stdout
    assert result.token_klds.shape == (3 * 31,)
    assert result.token_klds.mean() == pytest.approx(result.kld)

    rows = tileq.compare(DENSE, ["quant"], "text", **SHORT)
    printed = command("compare", DENSE, "quant", file="text", output="json", **SHORT)
    assert list(map(asdict, rows)) == json.loads(printed.stdout)


def test_a_ladder_has_the_files_of_quantize_and_the_scores_of_compare():
    ladder = tileq.make_ladder(
        DENSE, "rungs", ["Q8_0", "Q4_0"], "text", name="m", score_ctx_size=32, score_chunks=2
    )
    assert [rung.files for rung in ladder.rungs] == [["rungs/m-Q8_0.gguf"], ["rungs/m-Q4_0.gguf"]]
    alone = tileq.quantize_model(DENSE, "alone", "Q4_0")
    assert Path("alone").read_bytes() == Path("rungs/m-Q4_0.gguf").read_bytes()
    assert ladder.rungs[1].tensors == alone.tensors
    row = tileq.compare(DENSE, ["alone"], "text", ctx_size=32, chunks=2)[1]
    assert (ladder.models[2].kld, ladder.models[2].maker) == (row.kld, "tileq (plain)")


# These only say how to print a result, or are the command line's own way to name an input.
PRINTING = {"compare": ["output", "json", "svg"], "tokenize": ["ids", "show-count"]}
PRINTING["inspect"] = ["json"]
PRINTING["chat"] = ["single-turn", "multiline-input"]


def test_every_option_of_every_command_is_reachable():
    names = re.findall(r"^  ([a-z][\w-]+)  ", command("--help").stdout, re.M)
    assert len(names) >= 13
    for name in set(names) - {"bench", "bench-matmul", "bench-attention"}:
        heads = re.findall(r"^ {2,4}([-A-Z]\S*)", command(name, "--help").stdout, re.M)
        options = {word for head in heads for word in re.findall(r"--([\w-]+)|^([A-Z]+)$", head)}
        assert len(options) > 1
        for option in set(map("".join, options)) - {"help", "stdin", *PRINTING.get(name, [])}:
            with pytest.raises(tileq.UsageError) as raised:
                tileq.run(name, **{option: "1", "last": 1})
            assert re.match("the option 'last' is unknown$", str(raised.value)), (name, option)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"efort": 1}, "'efort' is unknown"),
        ({"effort": 4}, "--effort: it must be from 0 to 3, not 4"),
        ({"effort": 1.5}, "--effort: '1.5' is not a number"),
        ({"target_bpw": float("nan")}, "--target-bpw: it must be from"),
        ({"target_size": "3parsecs"}, "--target-size"),
        ({"engine": "other"}, "not one of llama.cpp, ik"),
        ({"pure": "yes"}, "true or false"),
        ({"imatrix": ""}, "the name is empty"),
        ({"chunks": 40}, "--chunks requires --calibration"),
        ({"keep_split": True, "split_max_tensors": 5}, "excludes"),
        ({"custom_q": "attn_q"}, "PATTERN=TYPE"),
        ({"backend": "cuda-emulated", "target_bpw": 14}, "only the tileq command"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(tileq.UsageError, match=cause):
        tileq.quantize_model(DENSE, "ours/q.gguf", "Q4_0", **options)
    assert not contents("ours")


def test_other_refusals_are_not_bad_usage():
    with pytest.raises(tileq.Error, match="absent") as raised:
        tileq.perplexity("absent", "text")
    assert not isinstance(raised.value, tileq.UsageError)
    with pytest.raises(TypeError, match="imatrix cannot take a dict"):
        tileq.quantize_model(DENSE, "q.gguf", "Q4_0", imatrix={})


def test_warnings_name_the_callers_line_and_nothing_is_printed(caplog, capfd):
    with caplog.at_level(logging.INFO), pytest.warns(tileq.TileqWarning, match="no tensor") as seen:
        tileq.quantize_model(DENSE, "q.gguf", "Q4_0", custom_q="absent=q8_0")
    assert seen[0].filename == __file__
    assert any(line.startswith("writing") for line in caplog.messages)
    with warnings.catch_warnings(), pytest.raises(tileq.TileqWarning):
        warnings.simplefilter("error")
        tileq.quantize_model(DENSE, "ours/q.gguf", "Q4_0", custom_q="absent=q8_0")
    assert not contents("ours")
    assert capfd.readouterr() == ("", "")


def stop_halfway(step):
    assert threading.current_thread() is threading.main_thread()
    if 2 * step.done > step.total:
        raise ZeroDivisionError


def test_an_exception_in_a_callback_stops_work_that_can_be_resumed():
    with pytest.raises(ZeroDivisionError):
        tileq.quantize_model(DENSE, "ours/q", "Q4_0", progress=stop_halfway)
    assert list(contents("ours")) == ["q.tileq-partial"]
    assert tileq.quantize_model(DENSE, "ours/q", "Q4_0", resume=True).reused_tensors > 3
    assert contents("ours") == {"q": Path("quant").read_bytes()}

    with pytest.raises(ZeroDivisionError):
        tileq.make_imatrix(MIXTURE, "text", "made", progress=stop_halfway, **SHORT)
    resumed = tileq.make_imatrix(MIXTURE, "text", "made", resume=True, **SHORT)
    assert (resumed.reused_chunks, resumed.chunks) == (2, 3)

    with pytest.raises(ZeroDivisionError):
        tileq.perplexity(DENSE, "text", save_all_logits="theirs/b", progress=stop_halfway, **SHORT)
    assert not contents("theirs")


def test_ctrl_c_raises_at_once_and_keeps_the_chunks():
    Path("long").write_text(Path("text").read_text() * 10)
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    def start_timer(step):
        if step.done == 2:
            threading.Timer(0.02, interrupt).start()

    # A shell starts a background job with that signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tileq.make_imatrix(DENSE, "long", "made", ctx_size=16, progress=start_timer)
    assert time.monotonic() - sent[0] < 1
    signal.signal(signal.SIGINT, handler)
    assert not any(thread.name.startswith("tileq") for thread in threading.enumerate())
    done = tileq.merge_imatrices(["made.tileq-partial"], "copy").chunks
    resumed = tileq.make_imatrix(DENSE, "long", "made", ctx_size=16, chunks=done + 1, resume=True)
    assert resumed.reused_chunks == done >= 2


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_tokens_are_the_commands_and_come_back_as_text(name):
    model = tileq.LanguageModel(CHECKPOINTS / name)
    for text in ("", "Plain words, then\nmore \\n and é."):
        printed = command("tokenize", model=CHECKPOINTS / name, prompt=text, no_escape=True).stdout
        assert model.tokenize(text) == list(map(int, printed.split()))
        assert model.detokenize(model.tokenize(text)) == text
    with pytest.raises(tileq.Error, match="outside the vocabulary"):
        model.detokenize([model.vocabulary])
    with pytest.raises(ValueError, match="32 bits"):
        model.detokenize([2**32])


def test_logits_are_those_of_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    network = transformers.AutoModelForCausalLM.from_pretrained(DENSE, dtype=torch.float32)
    expected = network(torch.arange(40)[None]).logits[0].detach().numpy()
    model = tileq.LanguageModel(DENSE, precision="exact", ubatch_size=16)
    for last in (None, 3):
        rows = expected[-(last or 40) :]
        error = model.logits(range(40), last=last) - rows
        assert np.linalg.norm(error) < 2e-3 * np.linalg.norm(rows)


def test_generating():
    model = tileq.LanguageModel(DENSE, ctx_size=32)
    prompt, pieces = model.tokenize("The"), []
    greedy = model.generate("The", n_predict=8, on_text=pieces.append)
    assert (greedy.stop, "".join(pieces)) == ("count", greedy.text)
    assert model.logits(prompt + greedy.tokens[:-1], last=8).argmax(1).tolist() == greedy.tokens

    with pytest.raises(ZeroDivisionError):
        model.generate("The", progress=stop_halfway)
    options = {"temp": 0.9, "top_k": 5, "top_p": 0.95, "min_p": 0.01, "seed": 7, "n_predict": 99}
    sampled = model.generate("The", **options)
    assert (sampled.stop, len(sampled.tokens)) == ("context", 33 - len(prompt))
    assert sampled.tokens[:8] != greedy.tokens
    once = tileq.run("generate", model=DENSE, prompt="The", ctx_size=32, **options)
    assert once["tokens"] == sampled.tokens
    with pytest.raises(tileq.Error, match="the context is 32"):
        model.logits([1] * 33)


def test_a_bool_is_only_for_a_flag_and_a_list_only_for_a_list(inputs, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for value in (False, True):
        with pytest.raises(tileq.UsageError, match="needs a value"):
            tileq.perplexity(DENSE, inputs / "text", kl_divergence_base=value, **SHORT)
    with pytest.raises(tileq.UsageError, match="takes one value"):
        tileq.quantize_model(MIXTURE, "out", "Q4_0", imatrix=["absent", inputs / "imatrix"])
    assert contents(".") == {}
    for value in (np.False_, np.True_):
        tileq.quantize_model(DENSE, "out", "Q4_0", dry_run=not value, pure=value, threads=0)
        assert Path("out").exists() == value


def test_an_imatrix_stands_for_its_file(inputs, tmp_path):
    imatrix = tileq.make_imatrix(DENSE, inputs / "text", tmp_path / "imatrix", **SHORT)
    tileq.quantize_model(DENSE, tmp_path / "out", "Q4_0", imatrix=imatrix)
    assert tileq.read(tmp_path / "out").keys["quantize.imatrix.chunks_count"] == 3


def test_compare_reports_the_base_model_too(inputs):
    steps = []
    tileq.compare(DENSE, [inputs / "quant"], inputs / "text", progress=steps.append, **SHORT)
    assert [step.done for step in steps] == [0, 1, 2, 3] * 2


def test_a_thread_may_outlive_the_script(tmp_path):
    script = """import sys, threading, tileq
def work():
    threading.main_thread().join()
    tileq.quantize_model(sys.argv[1], sys.argv[2], "Q4_0")
threading.Thread(target=work).start()"""
    subprocess.run([sys.executable, "-c", script, DENSE, tmp_path / "out"], check=True)
    tileq.verify(tmp_path / "out")
