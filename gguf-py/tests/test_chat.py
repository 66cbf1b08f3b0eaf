"""Chat templates, the chat command, and conversations as a text."""

import json
import os
import pty
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import tileq
from tileq._workers.template import _reply_form

ROOT = Path(__file__).parents[2]
WORDS = (ROOT / "scripts" / "sample.txt").read_text().split()

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {%- if message.role not in ["system", "user", "assistant"] %}
        {{- raise_exception("no role " + message.role) }}
    {%- endif %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""

# It takes what transformers adds to Jinja2.
RICH_TEMPLATE = """{% set seen = namespace(count=0) %}
{% if tools is not none %}
  {{ tools | tojson }} {{ tools[0] | tojson(indent=1, sort_keys=true) }}
{% endif %}
{% for message in messages %}
  {% if message.role == "system" %}{% continue %}{% endif %}
  {% set seen.count = seen.count + 1 %}
  {% generation %}{{ message.content }}{{ message.thinking }}{% endgeneration %}
  {% if seen.count == 2 %}{% break %}{% endif %}
{% endfor %}
{{ dict(a=enable_thinking) }}{{ documents }}{{ unk_token }}{{ strftime_now("%%") }}{{ eos_token }}
"""
RICH_MESSAGES = [
    {"role": "system", "content": "Skipped"},
    {"role": "user", "content": "<é>", "name": None},
    {"role": "assistant", "content": "B", "reasoning_content": "C"},
    {"role": "user", "content": "Never reached"},
]
TOOLS = [{"name": "<é>", "description": "d"}]
RICH_TEXT = """  [{"name": "<é>", "description": "d"}] {
 "description": "d",
 "name": "<é>"
}
<é>BC{'a': False}None%<|end|>"""


def user(content):
    return {"role": "user", "content": content}


def tileq_command(*words, text="", **options):
    return subprocess.run(
        ["tileq", *map(str, words)], input=text, capture_output=True, text=True, **options
    )


@pytest.fixture
def folder(data, tmp_path):
    path = shutil.copytree(data / "checkpoints" / "llama", tmp_path / "llama")
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


@pytest.fixture
def model(folder):
    return tileq.LanguageModel(folder, threads=1)


def test_a_template_has_what_transformers_gives_it(model):
    options = {"tools": TOOLS, "chat_template": RICH_TEMPLATE}
    assert model.render_chat(RICH_MESSAGES, reasoning="off", **options) == RICH_TEXT
    variables = {"enable_thinking": False}
    assert model.render_chat(RICH_MESSAGES, chat_template_kwargs=variables, **options) == RICH_TEXT


def test_transformers_agrees(folder, model):
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [user("Once upon a time"), {"role": "assistant", "content": " there"}, user("é")]
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    text = model.render_chat(messages, add_generation_prompt=True)
    assert model.tokenize(text, no_bos=True) == expected
    assert model.chat(messages, n_predict=1).prompt_tokens == len(expected)
    options = {"tools": TOOLS, "chat_template": RICH_TEMPLATE, "enable_thinking": False}
    rich = [*RICH_MESSAGES[:2], {**RICH_MESSAGES[2], "thinking": "C"}]
    assert tokenizer.apply_chat_template(rich, tokenize=False, **options) == RICH_TEXT


def test_named_templates(folder):
    (folder / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (folder / "additional_chat_templates" / f"{name}.jinja").write_text(name)
    model = tileq.LanguageModel(tileq.convert(folder).files[0])
    assert model.render_chat("a") == "<|begin|>user: a<|end|>"
    assert model.render_chat("a", tools=TOOLS) == "tool_use"
    assert model.render_chat("a", tools=TOOLS, chat_template="rag") == "rag"
    with pytest.raises(tileq.Error, match="but only default, rag, tool_use"):
        model.render_chat("a", chat_template="chatml")
    with pytest.raises(tileq.UsageError, match="--chat-template-kwargs: it is not JSON"):
        model.render_chat("a", chat_template_kwargs="{a}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(_a=1) }}", "may not hold"),
        ("{% include 'config.json' %}", "no loader"),
        ("a\n{% if %}", "at its line 2"),
        ("{{ ('a' * 10**10) | length }}", "too much memory"),
        ("{% for i in range(9999) %}{{ 'a' * 9999 }}{% endfor %}", "characters, and was stopped"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 9 ** (9 ** 9) }}", "ran for too long"),
    ],
)
def test_a_template_is_only_data(model, source, cause):
    guarded = "{% if messages[0].content == 'bad' %}" + source + "{% endif %}fine"
    is_compiled = "line" not in cause and "long" not in cause
    with pytest.raises(tileq.Error, match=cause):
        model.render_chat("bad", chat_template=guarded)
    # The model outlives it.
    assert model.render_chat("good", chat_template=guarded if is_compiled else "{{1}}")


def test_the_current_folder_supplies_no_module_or_program(folder, tmp_path):
    for name in ("jinja2.py", "json.py", "sitecustomize.py", "linecache.py"):
        (tmp_path / name).write_text("open('imported', 'w')")
    (tmp_path / "python3").write_text("#!/bin/sh\n: >imported")
    (tmp_path / "python3").chmod(0o755)
    environment = os.environ | {"PYTHONPATH": ":.", "PATH": ".:" + os.environ["PATH"]}
    result = tileq_command("chat", "-m", folder, "-n", 1, text="a", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "imported").exists()


def test_a_conversation_reuses_the_cache_and_has_one_bos(folder, model):
    messages, pieces = [user("Once upon a time")], []
    first = model.chat(messages, n_predict=5, temp=0, on_text=pieces.append)
    assert "".join(pieces) == first.text == first.content
    assert first.prompt_tokens == len(
        model.tokenize("<|begin|>user: Once upon a time<|end|>assistant:", no_bos=True)
    )
    messages += [first.message, user("Go on")]
    second = model.chat(messages, n_predict=5, temp=0)
    assert (first.reused_tokens, second.reused_tokens >= first.prompt_tokens) == (0, True)
    model.generate("Another text", n_predict=1)
    again = model.chat(messages, n_predict=5, temp=0)
    assert (again.reused_tokens, again.tokens) == (0, second.tokens)
    with pytest.raises(tileq.Error, match="but the context is 256"):
        model.chat("word " * 300)
    once = tileq.run("chat", model=folder, prompt="Once upon a time", n_predict=5, temp=0)
    assert once["tokens"] == first.tokens


def test_sampling_defaults_to_the_models_own(folder, model):
    greedy = model.chat("a", n_predict=20, temp=0).tokens
    assert model.chat("a", n_predict=20, seed=1).tokens != greedy
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    assert tileq.LanguageModel(folder).chat("a", n_predict=20, seed=1).tokens == greedy
    varied = model.generate("a", n_predict=40, repeat_penalty=100).tokens
    assert len(set(varied)) == len(varied) > len(set(model.generate("a", n_predict=40).tokens))


def test_the_command_through_pipes(folder, model):
    options = ("chat", "-m", folder, "-n", 4, "--temp", 0, "-sys", "Be brief", "--jinja", "-t", 1)
    result = tileq_command(*options, text="\ufeffOne\r\n\nTwo\\\nlines\n/clear\nOne")
    assert result.returncode == 0, result.stderr
    messages = [{"role": "system", "content": "Be brief"}, user("One")]
    first = model.chat(messages, n_predict=4, temp=0)
    second = model.chat([*messages, first.message, user("Two\nlines")], n_predict=4, temp=0)
    counts = re.findall(r"of the prompt's (\d+)", result.stderr)
    assert counts == [str(second.prompt_tokens), str(first.prompt_tokens)]
    assert not re.search("[\0-\b\v-\x1f]", result.stdout)
    assert result.stdout.startswith(tileq_command(*options, "-st", "-p", "One").stdout)
    empty = tileq_command(*options, "-st", text="\n")
    assert (empty.returncode, "no message" in empty.stderr) == (1, True)


def test_a_full_context_forgets_the_oldest_turns(folder):
    options = ("chat", "-m", folder, "-n", 4, "-c", 128, "-t", 1)
    result = tileq_command(*options, text="Once upon a time\n" * 12)
    assert (result.returncode, result.stderr.count(" tokens in ")) == (0, 12)
    assert 0 < result.stderr.count("turns are forgotten") < 8
    result = tileq_command(*options, text="word " * 200)
    assert (result.returncode, "but the context is 128" in result.stderr) == (1, True)


def test_on_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_ends(folder):
    keyboard, terminal = pty.openpty()
    words = ["tileq", "chat", "-m", folder, "-c", "100000", "--temp", "0", "-t", "1"]
    with subprocess.Popen(
        words, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            os.write(keyboard, b"\xff\nOne\n")
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            os.write(keyboard, b"\x04")
            log = process.communicate(timeout=30)[1].decode()
        finally:
            process.kill()
    assert process.returncode == 0, log
    assert "tileq: the message: " in log
    assert " tokens in " not in log


def test_a_cancel_stops_a_template_at_once(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    endless = "{% for i in range(99999 * (messages | length - 1)) %}"
    endless += "{% for j in range(99999) %}{% endfor %}{% endfor %}fine"
    assert model.render_chat("a", chat_template=endless) == "fine"
    previous, start = signal.signal(signal.SIGALRM, interrupt), time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        model.render_chat([user("a"), user("b")], chat_template=endless)
    signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 4
    assert model.render_chat("a", chat_template=endless) == "fine"


def test_calls_and_reasoning_as_data_sets_save_them(model):
    call = {"name": "f", "arguments": {"a": 1}}
    as_string = {"function": {**call, "arguments": '{"a": 1}'}}
    source = "{{ messages[0].tool_calls[0].function.arguments.a }}"
    for message in (
        {"role": "assistant", "content": None, "tool_calls": [as_string]},
        {"from": "function_call", "value": json.dumps(call)},
    ):
        assert model.render_chat([message], chat_template=source) == "1"
    message = {"role": "assistant", "content": None, "tool_calls": [as_string]}
    source = "{{ messages[0].content + messages[0].tool_calls[0].function.arguments }}"
    assert model.render_chat([message], chat_template=source) == '{"a": 1}'
    parts = [{"type": "thinking", "thinking": "Why"}, {"type": "output_text", "text": "So"}]
    source = "{{ messages[0].reasoning_content }} {{ messages[0].content }}"
    assert model.render_chat([user(parts)], chat_template=source) == "Why So"


@pytest.mark.parametrize(
    ("turn", "marks"),
    [
        ("{{ '[a]' + m.thinking + '[b]' if m.thinking }}{{ m.content }}", ("[a]", "[b]")),
        ("{{ '<a>' + m.thinking + '<b><call>' if m.tool_calls }}{{ m.content }}", ("<a>", "<b>")),
        ("{{ m.content.split('</think>')[-1] }}", ("<think>", "</think>")),
        ("{{ m.content }}", (None, None)),
    ],
)
def test_the_marks_of_a_reply_are_learned_from_the_template(turn, marks):
    source = "{% for m in messages %}{{ m.role }}:" + turn + "<stop>{% endfor %}"
    source += "{{ 'assistant:' if add_generation_prompt }}"
    form = _reply_form(source, {})
    assert (form.get("before_reasoning"), form.get("between"), form["after"]) == (*marks, "<stop>")


@pytest.mark.parametrize(
    ("opening", "marks"),
    [("", ("<r>", "</r>")), ("<r>\n", ("", "</r>")), ("<r></r>", (None, None))],
)
def test_a_prompt_may_open_or_close_the_reasoning(opening, marks):
    source = "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    source += "{{ '<r>' + m.thinking if m.thinking }}</r>{% endif %}{{ m.content }}{% endfor %}"
    source += "{{ '<assistant>' + opening if add_generation_prompt }}"
    form = _reply_form(source, {"opening": opening})
    assert (form.get("before_reasoning"), form.get("between")) == marks
    assert (form["before_content"], form["after"]) == ("</r>", "<user>")


def test_a_template_that_takes_only_parts_gets_them(model):
    source = "{% for m in messages %}{% for part in m.content %}"
    source += "{{ part.text if part.type == 'text' }}{% endfor %};{% endfor %}"
    messages = [user("One"), user([{"type": "text", "text": "Two"}])]
    assert model.render_chat(messages, chat_template=source) == "One;Two;"


@pytest.mark.parametrize("result", [{"a": 1}, [{"a": 1}], 7])
def test_a_tools_result_may_be_any_json(model, result):
    messages, source = [{"role": "tool", "content": result}], "{{ messages[0].content | tojson }}"
    assert model.render_chat(messages, chat_template=source) == json.dumps(result)


def saved_conversations(count):
    """Lines of JSON in a mixture of forms, and the text that they should give."""
    generator, lines, text = random.Random(1), [], ""
    for _ in range(count):
        question, answer = (" ".join(generator.choices(WORDS, k=30)) for _ in range(2))
        messages = [user(question), {"role": "assistant", "content": answer}]
        parts = [{"type": "text", "text": part} for part in (question[:9], question[9:])]
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        forms = [
            messages,
            {"id": 1, "messages": messages},
            {"messages": [user(parts), {**messages[1], "tool_calls": None}]},
            {"prompt": messages[:1], "completion": messages[1:]},
            {"conversations": turns, "system": "", "tools": ""},
        ]
        line = json.dumps(generator.choice(forms), ensure_ascii=generator.random() < 0.5)
        lines.append(line + generator.choice(["\n", "\r\n", "\n \r\n"]))
        text += f"<|begin|>user: {question}<|end|>assistant: {answer}<|end|>"
    return "\ufeff" + "".join(lines).rstrip(), text


def test_conversations_give_the_imatrix_of_their_rendered_text(folder, tmp_path):
    lines, text = saved_conversations(150)
    (tmp_path / "chats.jsonl").write_bytes(lines.encode())
    # The plain file gets its first BOS from the tokenizer.
    adds_bos = tileq.LanguageModel(folder).tokenize("") != []
    (tmp_path / "plain.txt").write_text(text.removeprefix("<|begin|>" * adds_bos))

    def sums(name, **options):
        out = tmp_path / f"{name}.gguf"
        tileq.make_imatrix(folder, tmp_path / name, out, ctx_size=128, threads=1, **options)
        return {name: each.data.tobytes() for name, each in tileq.read(out).tensors.items()}

    assert sums("chats.jsonl") == sums("plain.txt", parse_special=True)
    assert sums("chats.jsonl", chunks=2) == sums("plain.txt", parse_special=True, chunks=2)
    assert sums("chats.jsonl", chunks=2, conversations=False, strip_cr=True) != sums(
        "chats.jsonl", chunks=2
    )

    out = tmp_path / "out.gguf"
    words = ("quantize", folder, out, "Q4_0", "--calibration", "/dev/stdin", "--chunks", 64)
    result = tileq_command(*words, "-t", 1, text=lines)
    assert (result.returncode, "conversations of /dev/stdin" in result.stderr) == (0, True)
    options = {"ctx_size": 128, "chunks": 2, "threads": 1}
    base, quant = tileq.compare(folder, [out], tmp_path / "chats.jsonl", **options)
    alone = tileq.perplexity(out, tmp_path / "chats.jsonl", precision="exact", **options)
    assert alone.perplexity == pytest.approx(quant.perplexity) != base.perplexity


@pytest.mark.parametrize("name", ["mail.jsonl", "mail.txt"])
def test_other_json_lines_stay_plain_text(folder, tmp_path, name):
    mail = {"from": "Ann", "role": "editor", "messages": 2, "text": " ".join(WORDS[:200])}
    (tmp_path / name).write_text(json.dumps(mail) + "\n")
    words = ("perplexity", "-m", folder, "-f", tmp_path / name, "-c", 32, "--chunks", 2, "-t", 1)
    result = tileq_command(*words)
    assert result.returncode == 0, result.stderr
    assert result.stdout == tileq_command(*words, "--no-conversations").stdout


def test_a_model_without_a_template_says_how_to_read_conversations_as_text(data, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps([user("a")]))
    with pytest.raises(tileq.Error, match=r"--no-conversations .* has no chat template"):
        tileq.perplexity(data / "checkpoints" / "llama", tmp_path / "chats.jsonl")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "it is not JSON"),
        ("[" * 100000, "it is nested too deeply"),
        ('{"text": "a"}', "it has no list of 'messages'"),
        ('{"messages": []}', "it has no messages"),
        ('[{"messages": []}]', "conversations must stand one to a line"),
        ('[{"content": "a"}]', "message 1: it has no 'role'"),
        ('[{"role": "user", "content": 1}]', "message 1: its content is neither"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "message 1: .* type 'image'"),
        ('[{"role": "user", "content": "\\ud800"}]', "it has half of a surrogate pair"),
        ('[{"role": "judge", "content": "a"}]', "the chat template: no role judge"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(folder, tmp_path, line, cause):
    path = tmp_path / "chats.jsonl"
    path.write_text(f"{json.dumps([user('a')])}\n\n{line}\n")
    with pytest.raises(tileq.Error, match=f"chats.jsonl, line 3: {cause}"):
        tileq.make_imatrix(folder, path, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["chats.jsonl", "llama"]
