"""Long calls into the library: their options, their events, and Ctrl-C."""

import ctypes
import dataclasses
import inspect
import json
import logging
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import numpy as np

from tileq import _library as c
from tileq.files import PathLike

Scalar = bool | int | float | PathLike
Option = Scalar | Sequence[Scalar] | Mapping[str, Any] | None
T = TypeVar("T")


class TileqWarning(UserWarning):
    """What the command would log as a warning."""


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a stage has come. The first of each has `done` at 0, or at what was resumed."""

    stage: str
    done: int
    total: int
    perplexity: float | None
    """So far, in a stage that scores a text."""


OnProgress = Callable[[Progress], object] | None
OnText = Callable[[str], object] | None


def _setting(name: str, value: object) -> bytes:
    key = c.to_bytes(name.rstrip("_"))
    if isinstance(value, bool | np.bool_):
        return key if value else b"!" + key  # Which only a flag takes.
    if isinstance(value, str | bytes | os.PathLike):
        return key + b"=" + os.fsencode(value)
    if isinstance(value, numbers.Real):
        return key + b"=" + str(value).encode()
    if isinstance(value, Mapping) and key == b"chat_template_kwargs":
        return key + b"=" + json.dumps(dict(value)).encode()
    raise TypeError(f"the option {name} cannot take a {type(value).__name__}")


def _values(name: str, value: object) -> list[object]:
    if not isinstance(value, list | tuple):
        return [value]
    return [",".join(map(str, value))] if name == "tensor_split" else list(value)


def to_settings(*groups: Mapping[str, Option]) -> Any:
    """The C API's array of options. One that is None keeps its default."""
    settings = [
        c.to_name(_setting(name, each))
        for group in groups
        for name, value in group.items()
        if value is not None
        for each in _values(name, value)
    ]
    return (ctypes.c_char_p * (len(settings) + 1))(*settings)


def from_record(kind: type[T], record: Mapping[str, Any], **changes: Any) -> T:
    """A dataclass, from those results that it has fields for."""
    names = inspect.signature(kind).parameters
    return kind(**({name: record[name] for name in names if name in record} | changes))


def _warn(sentence: str) -> None:
    """Blames the line that called into the package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(sentence, TileqWarning, stacklevel=level)


class Job:
    """Holds the results of one call."""

    def __init__(self, callback: Any = None) -> None:
        self._callback = callback
        self.handle = c.Handle(c.job_create, c.job_free, callback, None)

    def record(self) -> dict[str, Any]:
        text = ctypes.c_char_p()
        c.job_json(self.handle, text)
        record: dict[str, Any] = json.loads(text.value or b"")
        return record

    def path(self, result: str) -> str:
        """A file's name, which need not be UTF-8 as JSON must."""
        address, count = ctypes.c_void_p(), ctypes.c_int64()
        c.job_text(self.handle, result.encode(), address, count)
        return os.fsdecode(ctypes.string_at(address, count.value))


class _Relay:
    """Hands events from the library's thread to the caller's, and waits until each is handled."""

    def __init__(self) -> None:
        self._events: SimpleQueue[tuple[int, str, Progress] | None] = SimpleQueue()
        self._handled = threading.Semaphore(0)
        self._is_abandoned = False

    def send(self, pointer: Any, _user: object) -> int:
        event = pointer.contents
        text = ctypes.string_at(event.text, event.bytes).decode("utf-8", "replace")
        if event.kind == c.LOG:
            logging.getLogger("tileq").info("%s", text)
        elif not self._is_abandoned:
            progress = Progress(text, event.done, event.total, event.perplexity or None)
            self._events.put((event.kind, text, progress))
            self._handled.acquire()
        return 0

    def close(self) -> None:
        self._events.put(None)

    def receive(self, progress: OnProgress, on_text: OnText) -> None:
        while (event := self._next()) is not None:
            kind, text, step = event
            if kind == c.WARNING:
                _warn(text)
            elif kind == c.PROGRESS and progress is not None:
                progress(step)
            elif kind == c.OUTPUT and on_text is not None:
                on_text(text)
            self._handled.release()

    def abandon(self) -> None:
        self._is_abandoned = True
        self._handled.release()

    def _next(self) -> tuple[int, str, Progress] | None:
        while True:
            # A signal that the system gives to another thread does not end a wait.
            with suppress(Empty):
                return self._events.get(timeout=0.1)


def call(
    work: Callable[[c.Handle], T], progress: OnProgress = None, on_text: OnText = None
) -> tuple[Job, T]:
    """Calls `work` with a job's handle, and the callbacks on this thread.

    Python raises KeyboardInterrupt only in its main thread, and only between calls into C, so the
    work goes to another. Any exception here cancels it, and is raised once it has stopped.
    """
    relay = _Relay()
    job = Job(c.Callback(relay.send))
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(job.handle))
        except BaseException as error:
            outcome.set_exception(error)
        relay.close()

    # Not an executor's thread, since executors refuse work once the main thread has ended.
    thread = threading.Thread(target=run, name="tileq")
    try:
        thread.start()
        relay.receive(progress, on_text)
    except BaseException:
        c.job_cancel(job.handle)
        relay.abandon()
        raise
    finally:
        if thread.is_alive():
            thread.join()
    return job, outcome.result()
