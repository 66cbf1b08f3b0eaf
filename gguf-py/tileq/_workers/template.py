"""Renders chat templates in Jinja2's sandbox, to the text that transformers gives."""

import codecs
import functools
import importlib
import json
import re
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .conversation import Message, in_parts, parse_json, read_conversation, spellings

MOST_SECONDS = 5  # Of CPU time, for one request.
MOST_MEMORY = 1 << 30
MOST_OWN_CHARACTERS = 1 << 20
MOST_GROWTH = 16  # For each character that the template is given.
QUESTION = {"role": "user", "content": "TheQuestion"}


class GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


class PublicNamespace(Namespace):
    """Python looks some underscored names up by itself, without asking the sandbox."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold '{name}'")
        super().__setitem__(name, value)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    if unknown := layout.keys() - {"separators", "sort_keys"}:
        raise TypeError(f"tojson takes no '{min(unknown)}'")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _dict(*pairs: Any, **named: Any) -> dict[Any, Any]:
    """In place of the class, which leads to other classes."""
    return dict(*pairs, **named)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        extensions=[GenerationTag, "jinja2.ext.loopcontrols"], lstrip_blocks=True, trim_blocks=True
    )
    sandbox.filters["tojson"] = _to_json
    vars(_dict)["fromkeys"] = dict.fromkeys
    sandbox.globals.update(
        dict=_dict,
        namespace=PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return sandbox.from_string(source)


def _confine() -> None:
    """Bounds memory. Behind the sandbox, it also denies this process new files and children."""
    # Jinja2 would load these on first use.
    for module in ("jinja2.constants", "jinja2.debug", "pprint", "textwrap", "unicodedata"):
        importlib.import_module(module)
    codecs.lookup("unicode-escape")
    time.localtime()
    for kind in (resource.RLIMIT_CORE, resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
        resource.setrlimit(kind, (0, 0))
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < MOST_MEMORY:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    # Its default action ends the process, even within one long step such as a huge power.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)


def _render(source: str, variables: dict[str, Any], most: int) -> str:
    pieces, length = [], 0
    try:
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > most:
                raise OverflowError(f"it wrote over {most} characters, and was stopped")
    except MemoryError:
        raise ValueError("the chat template took too much memory, and was stopped") from None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template, at its line {error.lineno}: {error}") from None
    except Exception as error:
        raise ValueError(f"the chat template: {error}") from None
    return "".join(pieces)


def _render_any_spelling(source: str, variables: dict[str, Any], most: int) -> str:
    *first, last = spellings(variables["messages"])
    for messages in first:
        with suppress(ValueError):
            return _render(source, variables | {"messages": messages}, most)
    return _render(source, variables | {"messages": last}, most)


def _sample(source: str, variables: dict[str, Any], messages: list[Message]) -> str:
    """Empty if the template refuses it. It may still take the real conversation."""
    sample = {"messages": messages, "add_generation_prompt": messages[-1]["role"] == "user"}
    try:
        return _render(source, variables | sample, MOST_OWN_CHARACTERS)
    except ValueError:
        return ""


def _takes_only_parts(source: str, variables: dict[str, Any]) -> bool:
    """Those of some multimodal models pass over a string, and so would lose every message."""

    def shows(messages: list[Message]) -> bool:
        return "TheQuestion" in _sample(source, variables, messages)

    return not shows([QUESTION]) and shows(in_parts([QUESTION]))


def _after_shared_start(whole: str, prompt: str) -> str:
    shared = next((i for i, char in enumerate(whole) if char != prompt[i : i + 1]), len(whole))
    # They can part within a mark, as <think> and </think> do.
    mark = re.search(r"<[^<>\s]*\Z", whole[:shared])
    return whole[mark.start() if mark else shared :]


def _reply_form(
    source: str, variables: dict[str, Any], spell: Callable[[list[Message]], list[Message]] = list
) -> dict[str, str]:
    """What stands around a reply's reasoning and content, learned from sample conversations."""
    plain = {"role": "assistant", "content": "TheContent"}
    reasoned = plain | dict.fromkeys(("reasoning_content", "thinking"), "TheReasoning")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    prompt = _sample(source, variables, spell([QUESTION]))

    def parts(pattern: str, *turns: Message) -> dict[str, str]:
        whole = _sample(source, variables, spell([QUESTION, *turns]))
        found = re.match(pattern, _after_shared_start(whole, prompt), re.S)
        return {name: text.strip() for name, text in found.groupdict().items()} if found else {}

    opening = "(?P<before_reasoning>.*?)TheReasoning"
    marks = (
        parts(opening + "(?P<between>.*?)TheContent", reasoned)
        # Some templates keep reasoning only before a call, and some only ever cut it out.
        or parts(opening + r"\s*(?P<between><[^>]*>)", {**reasoned, "tool_calls": [call]})
        or ({"before_reasoning": "<think>", "between": "</think>"} if "</think>" in source else {})
    )
    if marks and prompt.rstrip().endswith(marks["between"]):
        marks = {}  # The prompt has closed the reasoning.
    elif marks and prompt.rstrip().endswith(marks["before_reasoning"]):
        marks["before_reasoning"] = ""
    form = marks | parts("(?P<before_content>.*?)TheContent(?P<after>.*)", plain)
    if not form.get("after"):  # Such a model ends its turn by starting the user's.
        form |= parts(".*?TheContent(?P<after>.*?)TheQuestion", plain, QUESTION)
    return form


class Worker:
    def __init__(self, _notify: Callable[[dict[str, Any]], None]) -> None:
        version = [int(number) for number in re.findall(r"\d+", jinja2.__version__)]
        if version < [3, 1, 6]:
            raise ImportError(f"the sandbox of Jinja2 {jinja2.__version__} is known to leak")
        self._templates: dict[str, str] = {}
        self._variables: dict[str, Any] = {}
        self._given_characters = 0
        _confine()

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        return self._set_up(request) if "templates" in request else self._apply(request)

    def _set_up(self, request: dict[str, Any]) -> dict[str, Any]:
        given = parse_json(request["kwargs"] or "{}", "it")
        if not isinstance(given, dict):
            raise ValueError("it is not a JSON object")
        self._templates, self._variables = request["templates"], request["variables"] | given
        self._given_characters = len(request["kwargs"])
        return {}

    def _source(self, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            names = ", ".join(self._templates)
            raise ValueError(f"no chat template is the default; --chat-template takes {names}")
        return self._templates[name]

    def _apply(self, request: dict[str, Any]) -> dict[str, Any]:
        text, prompts = request["conversation"], request["prompts"]
        variables = {"tools": None, "documents": None, **self._variables, **read_conversation(text)}
        variables["add_generation_prompt"] = prompts
        source = self._source(variables["tools"] is not None)
        most = MOST_OWN_CHARACTERS + MOST_GROWTH * (len(text) + self._given_characters)
        spell = in_parts if _takes_only_parts(source, variables) else list
        variables["messages"] = spell(variables["messages"])
        rendered = _render_any_spelling(source, variables, most)
        if re.search("[\ud800-\udfff]", rendered):
            raise ValueError("it has half of a surrogate pair, which is no character")
        return {"text": rendered, "form": _reply_form(source, variables, spell) if prompts else {}}
