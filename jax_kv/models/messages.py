"""What a chat template is given: a checked copy of the caller's messages and variables."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# `apply_chat_template` takes these for itself, so they would never reach a template.
_RESERVED = (
    "conversation",
    "conversations",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "sanitize_control_tokens",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
)


def copy_messages(messages: object) -> list[dict[str, Any]]:
    """The messages as JSON data, so that a template cannot reach a caller's objects."""
    example = "{'role': 'user', 'content': text}"
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TypeError(f"messages is a {type(messages).__name__}; expected a list such as [{example}].")
    if not messages:
        raise ValueError(f"messages is empty; expected at least one, such as {example}.")
    copies = []
    for index, message in enumerate(map(_copy_data, messages)):
        if (
            not isinstance(message, dict)
            or "role" not in message
            or message.keys().isdisjoint({"content", "tool_calls", *_REASONING_KEYS})
        ):
            raise TypeError(f"messages[{index}] is {message!r}; expected a dict such as {example}.")
        copies.append(_alias_reasoning({key: value for key, value in message.items() if value is not None}))
    return copies


def copy_variables(variables: object) -> dict[str, Any]:
    """The variables as JSON data, with a schema in place of each function among the `tools`."""
    if not isinstance(variables, Mapping | None):
        raise TypeError(
            f"variables is a {type(variables).__name__}; expected a dict such as {{'tools': tools}}."
        )
    values = dict(variables or {})
    if reserved := [name for name in _RESERVED if name in values]:
        raise ValueError(
            f"variables has {reserved[0]!r}, an option of transformers that no template can read. Leave it "
            "out: chat gives one whole list of ids, and allow_special says what becomes of control tokens."
        )
    if isinstance(tools := values.get("tools"), list | tuple):
        values["tools"] = [_describe_tool(tool) for tool in tools]
    return _copy_data(values)


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode: character {error.start} is {text[error.start]!r}. "
            "It was probably read with the wrong encoding."
        ) from None


def _describe_tool(tool: object) -> object:
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers' errors for hints and docstrings derive from Exception alone.
        raise ValueError(
            f"The tool {tool.__name__} cannot be described ({error}). Give it type hints, and a docstring "
            "with an 'Args:' section, or pass its JSON schema."
        ) from error


def _alias_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Gives a message's reasoning the names that templates read, whichever name it came under."""
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _copy_data(value: Any) -> Any:
    match value:
        case None | bool():
            return value
        case str():
            check_unicode("A text in messages or variables", value)
            return str.__str__(value)  # An enum's value, where str() would give its name.
        case int():
            return int(value)
        case float():
            return float(value)
        case np.bool_() | np.number():
            return value.item()
        case Mapping():
            return {_copy_data(key): _copy_data(item) for key, item in value.items()}
        case list() | tuple():
            return (list if isinstance(value, list) else tuple)(map(_copy_data, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _copy_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):  # Pydantic, as in OpenAI's client.
        return _copy_data(value.model_dump())
    cure = " A tool is a Python function or its JSON schema, in 'tools'." * callable(value)
    raise TypeError(f"messages and variables may hold only JSON data, not a {type(value).__name__}.{cure}")
