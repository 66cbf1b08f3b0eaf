"""A model that stays open, to tokenize and to run."""

import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tileq import _library as c
from tileq._job import Job, OnProgress, OnText, Option, call, from_record, to_settings
from tileq.files import PathLike

Tokens = Sequence[int] | NDArray[np.integer[Any]]
Objects = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Generation:
    text: str
    """Without the prompt."""
    tokens: list[int]
    stop: Literal["end", "count", "context"]
    """The model ended its text, `n_predict` was reached, or the context is full."""
    seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Reply(Generation):
    """Its `text` is all that the model wrote, with any marks around its reasoning."""

    content: str
    reasoning: str
    prompt_tokens: int
    reused_tokens: int
    """Those of the prompt that were still in the cache."""

    @property
    def message(self) -> dict[str, str]:
        """To append to the conversation."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.content, **reasoning}


def _as_json(messages: str | Objects, tools: Objects | None) -> bytes:
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return c.to_bytes(json.dumps({"messages": listed, "tools": tools}, ensure_ascii=False))


def _as_ids(tokens: Tokens) -> NDArray[np.int32]:
    given = np.asarray(tokens)
    if given.ndim != 1 or (given.size > 0 and given.dtype.kind not in "iu"):
        raise TypeError("tokens must be a flat list of integers")
    ids = np.ascontiguousarray(given, np.int32)
    if not np.array_equal(ids, given):
        raise ValueError("a token does not fit 32 bits")
    return ids


def _copied(address: c_void_p, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.empty(shape, dtype)
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


class LanguageModel:
    """A GGUF file, a Hugging Face folder, or "OWNER/NAME" on the hub.

    The options are those with which `tileq generate` loads a model, such as `threads`, `precision`
    and `backend`. `ctx_size` is by default the model's own, up to 4096. The weights are loaded by
    the first call that runs the model. Each call but `chat` starts from an empty cache, and one
    that comes while another runs is refused. `progress` follows a download.
    """

    def __init__(self, path: PathLike, *, progress: OnProgress = None, **options: Option) -> None:
        name, settings = c.to_name(os.fsencode(path)), to_settings(options)
        job, self._handle = call(
            lambda job: c.Handle(c.model_open, c.model_free, job, name, settings), progress
        )
        record = job.record()
        self.architecture: str = record["architecture"]
        self.vocabulary: int = record["vocabulary"]
        self.bos: int | None = record.get("bos")

    def __repr__(self) -> str:
        return f"<tileq.LanguageModel: {self.architecture!r:.60}, {self.vocabulary} tokens>"

    def tokenize(self, text: str, **options: Option) -> list[int]:
        """The options are `no_bos` and `no_parse_special`. Escapes are not expanded."""
        job, raw, settings = Job(), c.to_bytes(text), to_settings(options)
        address, count = c_void_p(), c_int64()
        c.model_tokenize(job.handle, self._handle, raw, len(raw), settings, address, count)
        tokens: list[int] = _copied(address, (count.value,), np.int32).tolist()
        return tokens

    def detokenize(self, tokens: Tokens) -> str:
        """Control tokens give no text, and a character that is cut short gives U+FFFD."""
        job, ids, address, count = Job(), _as_ids(tokens), c_void_p(), c_int64()
        c.model_detokenize(job.handle, self._handle, ids.ctypes.data, len(ids), address, count)
        return ctypes.string_at(address, count.value).decode("utf-8", "replace")

    def logits(self, tokens: Tokens, *, last: int | None = None) -> NDArray[np.float32]:
        """A row for each token, or for the `last` so many. Row i predicts the token after it."""
        ids, address, columns = _as_ids(tokens), c_void_p(), c_int64()
        rows = len(ids) if last is None else last

        def work(job: c.Handle) -> NDArray[np.float32]:
            c.model_logits(job, self._handle, ids.ctypes.data, len(ids), rows, address, columns)
            return _copied(address, (rows, columns.value), np.float32)

        return call(work)[1]

    def generate(
        self, prompt: str, *, on_text: OnText = None, progress: OnProgress = None, **options: Option
    ) -> Generation:
        """Continues a text, and hands each new piece to `on_text` as it comes.

        The options are `n_predict` (64), `temp` (0, for the likeliest token), `top_k`, `top_p`,
        `min_p`, `repeat_penalty`, `repeat_last_n` and `seed`.
        """
        raw, settings = c.to_bytes(prompt), to_settings(options)

        def work(job: c.Handle) -> None:
            c.model_generate(job, self._handle, raw, len(raw), settings)

        return from_record(Generation, call(work, progress, on_text)[0].record())

    def chat(
        self,
        messages: str | Objects,
        *,
        tools: Objects | None = None,
        on_text: OnText = None,
        progress: OnProgress = None,
        **options: Option,
    ) -> Reply:
        """The assistant's next turn, after messages that have a "role" and a "content".

        A string is one message from the user. What the last turn left in the cache is reused, as
        far as the conversations agree. The options are those of `generate`, which here default to
        the model's own, and `chat_template`, `chat_template_file`, `chat_template_kwargs` (a dict)
        and `reasoning`.
        """
        raw, settings = _as_json(messages, tools), to_settings(options)

        def work(job: c.Handle) -> None:
            c.model_chat(job, self._handle, raw, len(raw), settings)

        return from_record(Reply, call(work, progress, on_text)[0].record())

    def render_chat(
        self, messages: str | Objects, *, tools: Objects | None = None, **options: Option
    ) -> str:
        """The conversation under the model's template. Tokenize it with `no_bos=True`.

        The options are those of `chat` for the template, and `add_generation_prompt`.
        """
        raw, settings = _as_json(messages, tools), to_settings(options)
        job, _ = call(lambda job: c.model_render_chat(job, self._handle, raw, len(raw), settings))
        text: str = job.record()["text"]
        return text
