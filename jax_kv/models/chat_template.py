"""A conversation as text: which template is used, and what it is given."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from jax_kv.errors import UnsupportedError
from jax_kv.models import chat_sandbox

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_END_MARK = "JAX_KV_END_OF_MESSAGE"


def template_values(messages: object, variables: Mapping[str, object] | None) -> dict[str, Any]:
    """The messages and variables, copied as JSON data so that a template cannot reach a caller's objects."""
    if not isinstance(variables, Mapping | None):
        raise TypeError(
            f"variables is a {type(variables).__name__}; expected a dict such as {{'tools': tools}}."
        )
    values = _plain_data(variables or {})
    return values | {"messages": [_with_reasoning(message) for message in _checked_messages(messages)]}


def render_chat(name: str, templates: Mapping[str, str], values: dict[str, Any]) -> str:
    """Chooses one of `templates` and renders it with `values`. `name` is the checkpoint's, for messages."""
    values = {"tools": None, "documents": None, **values}
    source = _choose_template(name, templates, values.pop("chat_template", None), values["tools"])
    try:
        template = chat_sandbox.compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"The chat template of {name} is broken at line {error.lineno}: {error.message}"
        ) from None
    except RecursionError:
        raise ValueError(f"The chat template of {name} is nested too deeply to be compiled.") from None
    continued = values.pop("continue_final_message", False)
    values.setdefault("add_generation_prompt", not continued)
    if continued:
        _mark_end(values, continued if isinstance(continued, str) else "content")
    try:
        text = chat_sandbox.render(template, values)
    except Exception as error:  # A template is a program, and can fail in any way.
        reason = str(error) or type(error).__name__
        raise ValueError(f"The chat template of {name} refused these messages: {reason}") from error
    if not continued:
        return text
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise ValueError(
            f"The chat template of {name} leaves out the last message, so it cannot be continued."
        )
    trims_messages = not after.startswith(" ")
    return before.rstrip() if trims_messages else before


def _choose_template(name: str, templates: Mapping[str, str], chosen: object, tools: object) -> str:
    if chosen is not None:
        if not isinstance(chosen, str) or not (chosen in templates or "{" in chosen):
            raise ValueError(
                f"chat_template is {chosen!r}; expected a template's text, or one of the names that {name} "
                f"has: {sorted(templates)}."
            )
        return templates.get(chosen, chosen)
    if tools is not None and "tool_use" in templates:
        return templates["tool_use"]
    if templates.get("default"):
        return templates["default"]
    if templates == {"default": ""}:
        raise UnsupportedError(f"The chat template of {name} is empty. Download it again.")
    if others := sorted(templates.keys() - {"default"}):
        raise UnsupportedError(
            f"{name} has no chat template named default. Choose among {others} with "
            "variables={'chat_template': name}."
        )
    raise UnsupportedError(
        f"{name} has no chat template, so it was probably not trained to chat. Use its "
        "instruction-tuned version, or have it continue plain text."
    )


def _mark_end(values: dict[str, Any], key: str) -> None:
    """Marks where the last message's text ends. The space after the mark shows whether the template trims."""
    if values["add_generation_prompt"]:
        raise ValueError("add_generation_prompt starts a new message, so continue_final_message excludes it.")
    message = values["messages"][-1]
    # The text is in the last of a list of blocks, or under `key` and any other name of the same reasoning.
    if isinstance(content := message.get(key), list | tuple):
        places = [(block, "text") for block in content if isinstance(block, dict) and "text" in block][-1:]
    else:
        aliases = _REASONING_KEYS if key in _REASONING_KEYS else (key,)
        places = [(message, alias) for alias in aliases if message.get(alias) == content]
    if not places or not all(isinstance(holder.get(field), str) for holder, field in places):
        raise ValueError(f"continue_final_message needs text in the last message's {key!r}.")
    for holder, field in places:
        holder[field] += f"{_END_MARK} "


def _checked_messages(messages: object) -> list[dict[str, Any]]:
    example = "{'role': 'user', 'content': text}"
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TypeError(f"messages is a {type(messages).__name__}; expected a list such as [{example}].")
    if not messages:
        raise ValueError(f"messages is empty; expected at least one, such as {example}.")
    copies = [_plain_data(message) for message in messages]
    for index, message in enumerate(copies):
        if (
            not isinstance(message, dict)
            or "role" not in message
            or message.keys().isdisjoint({"content", "tool_calls", *_REASONING_KEYS})
        ):
            raise TypeError(f"messages[{index}] is {message!r}; expected a dict such as {example}.")
    return [{key: value for key, value in message.items() if value is not None} for message in copies]


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Gives a message's reasoning the names that templates read, whichever name it came under."""
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _plain_data(value: Any) -> Any:
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)  # An enum's value, where str() would give its name.
        case int():
            return int(value)
        case float():
            return float(value)
        case np.bool_() | np.number():
            return value.item()
        case Mapping():
            return {_plain_data(key): _plain_data(item) for key, item in value.items()}
        case list() | tuple():
            return (list if isinstance(value, list) else tuple)(map(_plain_data, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):  # Pydantic, as in OpenAI's client.
        return _plain_data(value.model_dump())
    cure = " Describe a tool by its JSON schema." * callable(value)
    raise TypeError(f"messages and variables may hold only JSON data, not a {type(value).__name__}.{cure}")
