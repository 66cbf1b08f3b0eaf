"""Loads a worker, and passes it requests. Messages are lines of JSON, on descriptor 3."""

import sys

# Before any other import: `python -c` puts the current folder first.
sys.path[:] = [folder for folder in sys.path if folder]

import json
import threading
import types
from typing import Any


def load(modules: list[list[str]]) -> Any:
    """Makes a package of pairs of a name and a source, and returns its last module."""
    sys.modules["workers"] = types.ModuleType("workers")
    for name, source in modules:
        module = sys.modules[f"workers.{name}"] = types.ModuleType(f"workers.{name}")
        module.__package__ = "workers"
        exec(source, vars(module))
    return module


def main() -> None:
    lock = threading.Lock()
    with open(3, "rb") as requests, open(3, "wb", closefd=False) as answers:

        def send(message: dict[str, Any]) -> None:
            with lock:
                answers.write(json.dumps(message, ensure_ascii=False).encode("utf-8", "replace"))
                answers.write(b"\n")
                answers.flush()

        try:
            worker = load(json.loads(requests.readline())["modules"]).Worker(send)
        except Exception as error:
            return send({"error": str(error)})
        send({"result": None})
        for line in requests:
            try:
                send({"result": worker.answer(json.loads(line))})
            except Exception as error:
                send({"error": str(error)[:1000] or type(error).__name__})


if __name__ == "__main__":
    main()
