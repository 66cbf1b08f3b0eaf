"""Kills the command at each step at which it changes a file's name or length."""

import itertools
import re
import shutil
import subprocess

import pytest

STEPS = ["rename", "unlink", "ftruncate", "fsync", "fallocate"]


def can_trace():
    return (
        shutil.which("strace") and subprocess.run(["strace", "-o/dev/null", "true"]).returncode == 0
    )


pytestmark = pytest.mark.skipif(not can_trace(), reason="strace cannot run here")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("split", [[], ["--split-max-tensors", "8"]], ids=["one", "shards"])
def test_a_kill_loses_neither_the_older_output_nor_finished_tensors(data, tmp_path, split, step):
    def quantize(folder, kind, *prefix):
        (tmp_path / folder).mkdir(exist_ok=True)
        files = [data / "checkpoints" / "llama", tmp_path / folder / "out.gguf"]
        command = [*prefix, "tileq", "quantize", "--resume", "-t", "1", *split, *files, kind]
        return subprocess.run(command, capture_output=True, text=True)

    quantize("old", "Q8_0")
    quantize("new", "Q4_0")
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for count in itertools.count(1):
        work = shutil.copytree(tmp_path / "old", tmp_path / str(count))
        calls = f"/^{step}"
        kill = [
            "strace",
            "-o/dev/null",
            f"-etrace={calls}",
            f"-einject={calls}:signal=KILL:when={count}",
        ]
        killed = quantize(work.name, "Q4_0", *kill)
        if killed.returncode == 0:
            break
        left = contents(work)
        outputs = {name: left.get(name) for name in old}
        assert outputs == new or set(old.values()) <= set(left.values())
        assert outputs in (old, new) or outputs[min(old)] is None, "a mixed set would open"
        resumed = quantize(work.name, "Q4_0")
        if "100%" in killed.stderr and outputs != new:
            assert re.search(r"reused (\d+) of \1 ", resumed.stderr)
        assert contents(work) == new
    assert count > 1


@pytest.mark.parametrize("step", ["rename", "fsync"])
def test_an_error_while_renaming_puts_the_older_shards_back(data, tmp_path, step):
    def convert(kind, *prefix):
        files = [data / "checkpoints" / "llama", tmp_path / "out.gguf"]
        options = ["--split-max-tensors", "8", "--outtype", kind, "-t", "1"]
        return subprocess.run([*prefix, "tileq", "convert", *files, *options]).returncode

    for count in range(1, 7):
        convert("f16")
        old = contents(tmp_path)
        calls = f"/^{step}"
        fault = f"-einject={calls}:error=EIO:when={count}"
        if convert("f32", "strace", "-o/dev/null", f"-etrace={calls}", fault) != 0:
            assert contents(tmp_path) == old
        else:
            assert step == "fsync", "only the flush of a folder may fail unnoticed"


def test_finished_shards_outlast_renames_that_keep_failing(data, tmp_path):
    def quantize(kind, *prefix):
        files = [data / "checkpoints" / "llama", tmp_path / "out.gguf"]
        options = ["--resume", "--split-max-tensors", "8", "-t", "1"]
        command = [*prefix, "tileq", "quantize", *options, *files, kind]
        return subprocess.run(command, capture_output=True, text=True)

    for count in itertools.count(1):
        quantize("Q8_0")
        fault = f"-einject=/^rename:error=EIO:when={count}+"
        failed = quantize("Q4_0", "strace", "-o/dev/null", "-etrace=/^rename", fault)
        if failed.returncode == 0:
            break
        if "100%" in failed.stderr:
            assert re.search(r"reused (\d+) of \1 ", quantize("Q4_0").stderr)
    assert count > 1
