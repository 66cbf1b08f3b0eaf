"""Models by their names on the hub, for which a local server stands in."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

import tileq

COMMIT = "c0ffee" + "0" * 34
NAME = "owner/Tiny-1M-Instruct"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = unquote(self.path.split("?")[0])
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.*))?", path)
        found = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.*)", path)
        if hub.is_down:
            return self.answer(418)
        if not found or found[1] not in hub.models:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if found[2] not in (None, "main", "v1", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.models[found[1]]
        if listing:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": found[1], "sha": COMMIT, "siblings": siblings})
            return self.answer(200, body=body.encode())
        if "gated" in found[1]:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        body = files[found[3]]
        if self.command == "GET":
            hub.fetched.append(found[3])
        self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def source(data):
    return data / "checkpoints" / "qwen3"


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    spare = ("onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors", "vocab.json")
    files |= {name: name.encode() for name in spare} | {"chat_template.jinja": b"Say:"}
    server.models = {NAME: files, "owner/gated": files}
    server.requests, server.fetched, server.is_down = 0, [], False
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def run(*words, status=0):
    result = subprocess.run(["tileq", *map(str, words)], capture_output=True, text=True, input="")
    assert result.returncode == status, result.stderr
    return result


def test_only_the_files_that_are_needed_are_fetched_and_only_once(hub, source):
    words = ("tokenize", "-p", "Once upon a time", "-m")
    assert run(*words, NAME).stdout == run(*words, source).stdout
    assert sorted(hub.fetched) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert "cache lacks that model" in run("inspect", NAME, "--offline", status=1).stderr

    log = run("quantize", NAME, "Q4_0").stderr
    assert re.search(rf"downloading .* of {NAME}\n.*100%", log)
    assert hub.fetched[3:] == ["chat_template.jinja", "model.safetensors"]
    assert os.listdir() == ["Tiny-1M-Instruct-Q4_0.gguf"]
    written = tileq.read("Tiny-1M-Instruct-Q4_0.gguf")
    assert written.keys["general.name"] == "Tiny-1M-Instruct"
    local = tileq.read(tileq.quantize_model(source, "local.gguf", "Q4_0").files[0])
    assert all((each.data == local.tensors[n].data).all() for n, each in written.tensors.items())

    assert tileq.convert(NAME, outtype="f16").files == ["Tiny-1M-Instruct-f16.gguf"]
    assert len(hub.fetched) == 5
    requests = hub.requests
    run("chat", "-hf", NAME, "--offline", "-p", "a", "-n", 1)
    assert hub.requests == requests
    hub.is_down = True
    assert "from the cache" in run("bench", "-m", NAME, "-p", 1, "-n", 0, "-r", 1).stderr


@pytest.mark.parametrize("words", [("inspect", NAME), ("quantize", "--dry-run", NAME, "Q4_0")])
def test_a_command_that_writes_nothing_still_announces_its_download(hub, words):
    assert re.search(rf"downloading \d.* of {NAME}\n", run(*words).stderr)
    assert "model.safetensors" in hub.fetched


def test_shards_and_progress_from_python(hub, source):
    files = hub.models[NAME]
    files["parts/a.safetensors"] = files.pop("model.safetensors")
    index = {"weight_map": {"model.norm.weight": "parts/a.safetensors"}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    steps = []
    with pytest.warns(tileq.TileqWarning, match="not where the index says"):
        model = tileq.LanguageModel(f"{NAME}@v1", progress=steps.append)
    size = len(files["parts/a.safetensors"])
    assert {(step.stage, step.total) for step in steps} == {("downloading", size)}
    assert (steps[0].done, steps[-1].done) == (0, size)
    assert model.generate("a").tokens == tileq.LanguageModel(source).generate("a").tokens


def test_a_gguf_file_is_chosen_by_the_end_of_its_name(hub, source):
    tileq.quantize_model(source, "tiny-Q8_0.gguf", "Q8_0", split_max_tensors=15)
    shards = {f"Q8_0/{path.name}": path.read_bytes() for path in Path().iterdir()}
    others = {"tiny-Q4_0.gguf": b"", "mmproj-Q8_0.gguf": b"", "config.json": b"{}"}
    hub.models["owner/tiny-GGUF"] = shards | others
    assert "Q8_0/tiny-Q8_0, tiny-Q4_0" in run("verify", "owner/tiny-GGUF", status=1).stderr
    run("verify", "owner/tiny-GGUF:q8_0")
    run("verify", "owner/tiny-GGUF:q8_0", "--offline")
    assert len(shards) > 1
    assert hub.fetched == sorted(shards)


def test_a_gguf_file_is_chosen_by_its_whole_name(hub, source):
    whole = Path(tileq.quantize_model(source, "local.gguf", "Q8_0").files[0]).read_bytes()
    hub.models["owner/tiny-GGUF"] = {"tiny-Q8_0.gguf": whole, "draft-tiny-Q8_0.gguf": b""}
    run("verify", "owner/tiny-GGUF:tiny-Q8_0.gguf")
    assert hub.fetched == ["tiny-Q8_0.gguf"]


def test_what_cannot_be_had_is_refused_clearly_and_before_the_weights(hub):
    hub.models["owner/odd"] = hub.models[NAME] | {"config.json": b'{"model_type": "odd"}'}
    for name, cause in {
        "owner/absent": "no such file or folder, and the hub has no such model",
        "owner/gated": "is gated. Ask for access",
        f"{NAME}@v2": "no such branch",
        "owner/odd": "'odd'",
    }.items():
        with pytest.raises(tileq.Error, match=f"^{name}: .*{cause}"):
            tileq.quantize_model(name, "out.gguf", "Q4_0")
    assert "model.safetensors" not in hub.fetched
    assert os.listdir() == []


def test_a_path_wins_and_a_mistyped_one_stays_local(hub, source):
    shutil.copytree(source, NAME)
    run("inspect", NAME)
    for path in ("owner/Tiny", "absent/model.gguf", "./absent/model", "absent"):
        assert "No such file or directory" in run("inspect", path, status=1).stderr
    assert hub.requests == 0
    run("inspect", f"hf://{NAME}")
    assert "model.safetensors" in hub.fetched
