"""Fetches the files of a model that tileq reads, through huggingface_hub and into its cache."""

import fnmatch
import inspect
import json
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

Notify = Callable[[dict[str, Any]], None]

TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "tiktoken.model",
    "tokenizer.json",
)
OLD_TOKENIZER_FILES = ("vocab.json", "merges.txt")  # tokenizer.json holds both.
OTHER_FILES = (
    "README.md",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "quant_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "hadamard_packing.json",
    "adapter_config.json",
)
GGUF_ENDING = r"(-\d{5}-of-\d{5})?\.gguf$"
LISTING_SECONDS = 20


def _cause(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            "the hub's model of that name is gated. Ask for access on its page, and then log in "
            "with `hf auth login`, or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "there is no such file or folder, and the hub has no such model. For a private one, "
            "log in with `hf auth login`, or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub's model has no such branch, tag or commit"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "there is no such file or folder, and offline, the hub's cache lacks that model"
    detail = (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"there is no such file or folder, and fetching it from the hub failed: {detail}"


def _gguf_files(names: Collection[str], choice: str) -> list[str]:
    """The one file, or set of shards, that has `choice` as its name or as its last words."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not re.search("mmproj|imatrix[^-/]*$", name):
            models.setdefault(re.sub(GGUF_ENDING, "", name), []).append(name)
    choice = re.sub(GGUF_ENDING, "", choice)
    if choice in models:  # Another's name may end with it.
        return models[choice]
    pattern = rf"(^|[-./]){re.escape(choice)}$" if choice else ""
    found = [stem for stem in models if re.search(pattern, stem, re.I)]
    if len(found) == 1:
        return models[found[0]]
    if not models:
        raise LookupError(f"it has no {'' if choice else 'config.json and no '}GGUF file")
    stems = ", ".join(found or models)
    raise LookupError(f"choose one of its GGUF files, by the end of its name after a ':': {stems}")


def _weights_file(names: Collection[str], config: Any) -> str:
    """As models/checkpoint/safetensors.cpp chooses it."""
    named = config.get("transformers_weights")
    for name in [named] if named else ["model.safetensors", "model.safetensors.index.json"]:
        if name in names:
            return str(name)
    for ending in (".safetensors.index.json", ".safetensors"):
        found = [name for name in names if name.endswith(ending) and "/" not in name]
        if len(found) == 1 and "-of-" not in found[0]:
            return found[0]
    raise LookupError("it has neither model.safetensors nor model.safetensors.index.json")


class Repository:
    """One revision of a model. If the hub does not list it, the cache stands in for the hub."""

    def __init__(self, name: str, revision: str | None, notify: Notify) -> None:
        self._name, self._revision, self._notify = name, revision, notify
        self._commit: str | None = None
        self.failure: Exception | None = None
        self.folder = Path()
        try:
            info = hub.model_info(name, revision=revision, timeout=LISTING_SECONDS)
            self.names = {each.rfilename for each in info.siblings or []}
            self._commit = info.sha
        except Exception as error:
            self.failure = error
            self.names = set(self._cached_names())

    def _cached_names(self) -> list[str]:
        try:
            folder = hub.snapshot_download(
                self._name, revision=self._revision, local_files_only=True, allow_patterns=[]
            )
        except errors.LocalEntryNotFoundError:
            return []
        self.folder = Path(folder)
        paths = self.folder.rglob("*")
        return [str(path.relative_to(folder)) for path in paths if path.is_file()]

    def fetch(self, name: str, **options: Any) -> Path:
        if self.failure is not None:
            return self.folder / name
        path = Path(hub.hf_hub_download(self._name, name, revision=self._revision, **options))
        # The first file has the cache record the branch's commit. The rest keep to that commit.
        self.folder = path.parents[name.count("/")]
        self._revision = self.folder.name
        return path

    def _bytes_to_fetch(self, name: str) -> int:
        cached = hub.try_to_load_from_cache(self._name, name, revision=self._commit)
        if self.failure is not None or isinstance(cached, str):
            return 0
        address = hub.hf_hub_url(self._name, name, revision=self._commit)
        return hub.get_hf_file_metadata(address).size or 0

    def fetch_large(self, names: list[str]) -> None:
        sizes = {name: self._bytes_to_fetch(name) for name in names}
        done, total = 0, sum(sizes.values())
        # Before huggingface_hub 1.1, progress can only come file by file.
        has_bars = "tqdm_class" in inspect.signature(hub.hf_hub_download).parameters
        for name, size in sizes.items():
            if size == 0:
                self.fetch(name)
                continue
            self._notify({"done": done, "total": total})
            bar = _bar_class(self._notify, done, size, total)
            self.fetch(name, **({"tqdm_class": bar} if has_bars else {}))
            done += size
        if total > 0:
            self._notify({"done": total, "total": total})


def _bar_class(notify: Notify, before: int, size: int, total: int) -> type:
    """A progress bar for one file, which draws nothing and tells `notify` instead."""
    told = before

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_arguments: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)
            self.n = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            nonlocal told
            self.n += n or 0
            if (done := before + min(int(self.n), size)) > told + total // 1000:
                told = done
                notify({"done": done, "total": total})

    return Bar


def _follow_caller() -> None:
    """Ends a download that nobody waits for, giving it a moment to remove its unfinished file."""
    watch = select.poll()
    watch.register(3, select.POLLRDHUP)
    watch.poll()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(2)
    os._exit(1)


def _exit_once(*_arguments: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


class Worker:
    """Asked first for a model's "tokenizer" or "settings", and then perhaps for its "weights"."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        signal.signal(signal.SIGTERM, _exit_once)
        threading.Thread(target=_follow_caller, daemon=True).start()

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["want"] != "weights":
            name, revision = request["repository"], request["revision"] or None
            self._repository = Repository(name, revision, self._notify)
        failure = self._repository.failure
        try:
            path = self._fetch(request["want"], request["choice"])
        except LookupError as error:
            raise ValueError(_cause(failure) if failure else str(error)) from None
        except Exception as error:
            raise ValueError(_cause(error)) from None
        return {"path": str(path), "is_listed": failure is None}

    def _fetch(self, want: str, choice: str) -> Path:
        repository = self._repository
        names = repository.names
        if choice or "config.json" not in names or self._has_only_gguf():
            shards = _gguf_files(names, choice)
            repository.fetch_large(shards)
            return repository.folder / shards[0]
        config = repository.fetch("config.json")
        if want == "weights":
            repository.fetch_large(self._shards(json.loads(config.read_bytes())))
            return repository.folder
        patterns = [*TOKENIZER_FILES, *(() if "tokenizer.json" in names else OLD_TOKENIZER_FILES)]
        for pattern in patterns if want == "tokenizer" else [*patterns, *OTHER_FILES]:
            for name in fnmatch.filter(names, pattern):
                repository.fetch(name)
        return repository.folder

    def _has_only_gguf(self) -> bool:
        """Many repositories of quants keep a config.json too."""
        endings = {Path(name).suffix for name in self._repository.names}
        return ".gguf" in endings and ".safetensors" not in endings

    def _shards(self, config: Any) -> list[str]:
        names = self._repository.names
        first = _weights_file(names, config)
        if not first.endswith(".json"):
            return [first]
        index = json.loads(self._repository.fetch(first).read_bytes())
        shards = sorted(set(index.get("weight_map", {}).values()))
        if missing := [shard for shard in shards if shard not in names]:
            raise LookupError(f"it lacks {missing[0]}, which {first} lists")
        return shards
