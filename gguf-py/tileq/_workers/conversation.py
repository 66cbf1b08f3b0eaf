"""Reads a conversation in any of its usual forms, as the variables that a chat template gets."""

import json
from typing import Any

Message = dict[str, Any]

LIST_KEYS = ("messages", "conversations", "conversation")
SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def parse_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{subject} is not JSON: {error.msg}, at column {error.colno}") from None
    except RecursionError:
        raise ValueError(f"{subject} is nested too deeply") from None


def _unpacked(value: Any, subject: str) -> Any:
    """Data sets often store a nested value as a string of JSON."""
    return parse_json(value or "null", subject) if isinstance(value, str) else value


def _from_sharegpt(turn: Message) -> Message:
    speaker, value = turn.pop("from"), turn.pop("value", None)
    if speaker == "function_call":
        calls = _unpacked(value, "its function call")
        listed = calls if isinstance(calls, list) else [calls]
        tool_calls = [{"type": "function", "function": call} for call in listed]
        return {"role": "assistant", "tool_calls": tool_calls}
    role = SPEAKERS.get(speaker, speaker) if isinstance(speaker, str) else None
    return {**turn, "role": role, "content": value}


def _join_parts(message: Message) -> None:
    """The templates of text models mostly take a string alone."""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for given in message["content"]:
        part = given if isinstance(given, dict) else {"text": given}
        kind = str(part.get("type", "text")).removeprefix("input_").removeprefix("output_")
        if kind not in texts:
            raise ValueError(f"it has a part of the type '{kind}', but tileq runs only text")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"one of its parts has no '{kind}' string")
        texts[kind].append(part[kind])
    message["content"] = "".join(texts["text"])
    if texts["thinking"]:
        message.setdefault("reasoning_content", "".join(texts["thinking"]))


def _is_data(content: Any) -> bool:
    """A tool's result may be any JSON, which the template then writes."""
    if isinstance(content, list):
        return not any(isinstance(part, dict) and "type" in part for part in content)
    return not isinstance(content, str)


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise ValueError("it is not an object")
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise ValueError("it has no 'role' string")
    if message["role"] == "tool" and _is_data(message.get("content", "")):
        return message
    if isinstance(message.get("content"), list):
        _join_parts(message)
    # Templates disagree on the name.
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            message.setdefault("reasoning_content", message[name])
            message.setdefault("thinking", message[name])
            break
    needs_content = "tool_calls" not in message and "thinking" not in message
    if not isinstance(message.get("content", None if needs_content else ""), str):
        raise ValueError("its content is neither a string nor a list of parts")
    return message


def _turns(record: dict[str, Any]) -> list[Any]:
    turns = next((record[key] for key in LIST_KEYS if record.get(key) is not None), None)
    prompt, completion = record.get("prompt"), record.get("completion") or []
    if turns is None and isinstance(prompt, list) and isinstance(completion, list):
        turns = prompt + completion
    if not isinstance(turns, list):
        raise ValueError("it has no list of 'messages' or 'conversations'")
    if not turns:
        raise ValueError("it has no messages")
    if isinstance(turns[0], dict) and any(isinstance(turns[0].get(key), list) for key in LIST_KEYS):
        raise ValueError("conversations must stand one to a line, as `jq -c '.[]'` writes them")
    return turns


def read_conversation(text: str) -> dict[str, Any]:
    given = parse_json(text, "it")
    record = given if isinstance(given, dict) else {"messages": given}
    messages = []
    for number, turn in enumerate(_turns(record), 1):
        try:
            messages.append(_message(turn))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})

    variables = _unpacked(record.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise ValueError("'chat_template_kwargs' is not an object")
    for key in ("tools", "documents"):
        if listed := _unpacked(record.get(key), f"'{key}'"):
            if not isinstance(listed, list):
                raise ValueError(f"'{key}' is not a list")
            variables[key] = listed
    return {**variables, "messages": messages}


def in_parts(messages: list[Message]) -> list[Message]:
    """With each text as a list of one part."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _with_arguments_parsed(message: Message) -> Message:
    def parsed(call: Any) -> Any:
        try:
            arguments = json.loads(call["function"]["arguments"])
        except (KeyError, TypeError, ValueError):
            return call
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return message
    return {**message, "tool_calls": [parsed(call) for call in calls]}


def spellings(messages: list[Message]) -> list[list[Message]]:
    """The ways to give messages with tool calls to a template, the likeliest to suit it first.

    OpenAI's API has a call's arguments as a string, where most templates want an object. Beside the
    calls it has no content, where some want an empty one.
    """
    found = []
    for each in ([_with_arguments_parsed(message) for message in messages], messages):
        for spelling in (
            each,
            [{**message, "content": message.get("content", "")} for message in each],
        ):
            if spelling not in found:
                found.append(spelling)
    return found
