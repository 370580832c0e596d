"""Encodes a conversation so that only its template, and no message, can write a control token.

The template is given a copy of the caller's messages and variables, as JSON data. Before it runs, a mark is
put into each control token that those texts spell. The marks then show which characters of the template's
output came from the caller.

transformers' `sanitize_control_tokens` has the same aim. But 5.17 lacks it, and it passes over the keys of a
dict and a token that is split between two parts of a message.
"""

import collections
import dataclasses
import inspect
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from jax_kv.models.settings import Json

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
# Digits pass unchanged through a template's filters and a normaliser, and these cannot be guessed.
_MARK = str(10**30 + secrets.randbelow(10**30))
# Templates put tokens of these forms together from pieces, as in `'<|' + role + '|>'`.
_CONTROL_FORM = re.compile(r"<[|\uff5c].+[|\uff5c]>|\W+(system|user|assistant|tool)\W+", re.IGNORECASE)


class Conversation(NamedTuple):
    """What a template reads. It is JSON data, so that a template cannot reach a caller's objects."""

    messages: Sequence[Mapping[str, Json]]
    variables: Mapping[str, Json]


def copy_messages(messages: object) -> list[dict[str, Json]]:
    """The messages as JSON data, less the keys whose value is None."""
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


def copy_variables(variables: object) -> dict[str, Json]:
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
    return _copy_mapping(values)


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


def _alias_reasoning(message: dict[str, Json]) -> dict[str, Json]:
    """Gives a message's reasoning the names that templates read, whichever name it came under."""
    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _copy_mapping(mapping: Mapping) -> dict:
    return {_copy_data(key): _copy_data(item) for key, item in mapping.items()}


def _copy_data(value: object) -> Json:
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
            return _copy_mapping(value)
        case list():
            return list(map(_copy_data, value))
        case tuple():
            return tuple(map(_copy_data, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _copy_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):  # Pydantic, as in OpenAI's client.
        return _copy_data(value.model_dump())
    cure = " A tool is a Python function or its JSON schema, in 'tools'." if callable(value) else ""
    raise TypeError(f"messages and variables may hold only JSON data, not a {type(value).__name__}.{cure}")


class _Rendered(NamedTuple):
    """A template's output with the marks taken out, and the index of the character before each mark."""

    text: str
    marked: frozenset[int]


class _Span(NamedTuple):
    """A control token in a text, without the whitespace that the token absorbs."""

    token: int
    start: int
    stop: int


class ChatEncoder:
    """Knows the control tokens of a tokenizer.

    They are its special tokens, those `named` in its settings, and the added tokens that look like markup and
    that one of its `templates` can write. Other added tokens, such as words and runs of spaces, are text.
    """

    def __init__(self, codec: tokenizers.Tokenizer, named: Collection[str], templates: Iterable[str]) -> None:
        self._codec = codec
        self._added = codec.get_added_tokens_decoder()
        source = "\0".join(templates)
        self._control = {
            index: token.content.strip()
            for index, token in self._added.items()
            if token.content.strip()
            and (token.special or token.content in named or _is_markup(token.content.strip(), source))
        }
        spellings = self._control.values()
        # A model writes markup such as <tool_call> into its replies, and `decode` leaves that in their text.
        self._markup = tuple(
            spelling
            for index, spelling in self._control.items()
            if not (self._added[index].special or spelling in named or _CONTROL_FORM.fullmatch(spelling))
        )
        # Each spelling up to its first punctuation.
        beginnings = {re.escape(re.sub(r"(?s)(\W).*", r"\1", spelling)) for spelling in spellings}
        self._pattern = re.compile(f"(?={'|'.join(beginnings) or '(?!)'})")
        normalized = any(self._added[index].normalized for index in self._control)
        self._normalizes = normalized and codec.normalizer is not None

    def encode(self, conversation: Conversation, render: Callable[[Conversation], str]) -> list[int]:
        """The ids of `render(conversation)`, with a control token that the conversation spells as text."""
        rendered = self._render_with_marks(conversation, render)
        encoding = self._codec.encode(rendered.text, add_special_tokens=False)
        spans = self._find_tokens(rendered.text, encoding)
        genuine = _select_unmarked(spans, rendered)
        return encoding.ids if genuine == spans else self._encode_with_only(genuine, rendered.text)

    def _render_with_marks(
        self, conversation: Conversation, render: Callable[[Conversation], str]
    ) -> _Rendered:
        plain = render(conversation)
        marks = {}
        for index, (text, is_reply) in enumerate(_list_texts(conversation)):
            if starts := self._find_spellings(text, is_reply):
                marks[index] = _insert_marks(text, starts)
        if not marks:
            return _Rendered(plain, frozenset())

        def render_with(marks: dict[int, str]) -> _Rendered:
            indices = itertools.count()
            marked = _map_texts(conversation, lambda text, _: marks.get(next(indices), text))
            pieces = render(marked).split(_MARK)
            ends = itertools.accumulate(map(len, pieces[:-1]))
            return _Rendered("".join(pieces), frozenset(end - 1 for end in ends))

        # A template may look for a token in a message, as Qwen3's cuts an earlier reply at </think>, and a
        # mark hides the token from it. Such a text goes unmarked, if the output then gains no control token.
        rendered = render_with(marks)
        for index in list(marks):
            if rendered.text == plain:
                break
            fewer = {other: marked for other, marked in marks.items() if other != index}
            trial = render_with(fewer)
            if trial.text != rendered.text and self._count_tokens(trial) <= self._count_tokens(rendered):
                marks = fewer
                rendered = trial
        return rendered

    def _find_spellings(self, text: str, is_reply: bool) -> set[int]:
        """Where each control token starts, and each beginning that a template could join or cut into one."""
        starts = {match.start() for match in self._pattern.finditer(text)}
        if self._normalizes:  # Other spellings, such as capitals, may then give the token too.
            encoding = self._codec.encode(text, add_special_tokens=False)
            starts.update(span.start for span in self._find_tokens(text, encoding))
        return {start for start in starts if not (is_reply and text.startswith(self._markup, start))}

    def _find_tokens(self, text: str, encoding: tokenizers.Encoding) -> list[_Span]:
        spans = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            # The token for unknown characters is a special token too, but those characters do not spell it.
            if token in self._control and self._spells(text[start:stop], self._control[token]):
                start = stop - len(text[start:stop].lstrip())
                spans.append(_Span(token, start, start + len(text[start:stop].rstrip())))
        return spans

    def _spells(self, text: str, spelling: str) -> bool:
        if spelling in text or not self._normalizes:
            return spelling in text
        normalize = self._codec.normalizer.normalize_str
        return normalize(text.strip()) == normalize(spelling)

    def _count_tokens(self, rendered: _Rendered) -> collections.Counter[int]:
        """How often each control token would be encoded as such."""
        encoding = self._codec.encode(rendered.text, add_special_tokens=False)
        spans = _select_unmarked(self._find_tokens(rendered.text, encoding), rendered)
        return collections.Counter(span.token for span in spans)

    def _encode_with_only(self, genuine: list[_Span], text: str) -> list[int]:
        """Encodes `text` in one piece, by a twin of the tokenizer that knows only marked control tokens."""
        twin = tokenizers.Tokenizer(self._codec.model)
        twin.normalizer = self._codec.normalizer
        twin.pre_tokenizer = self._codec.pre_tokenizer
        twin.encode_special_tokens = self._codec.encode_special_tokens
        added = {}
        for index, token in self._added.items():
            starts = [token.content.index(self._control[index])] if index in self._control else []
            content = _insert_marks(token.content, starts)
            added[index] = tokenizers.AddedToken(**token.__getstate__() | {"content": content})
        twin.add_tokens(list(added.values()))
        original = {twin.token_to_id(token.content): index for index, token in added.items()}
        text = _insert_marks(text, [span.start for span in genuine])
        encoding = twin.encode(text, add_special_tokens=False)
        for span in self._find_tokens(text, encoding):
            raise ValueError(
                f"The messages spell the control token {self._control[span.token]}, and this tokenizer has "
                "no other ids for that text. Take it out, or pass allow_special=True to have it read as such."
            )
        return [original.get(token, token) for token in encoding.ids]


def _is_markup(spelling: str, templates: str) -> bool:
    if _CONTROL_FORM.fullmatch(spelling):
        return True
    return bool(re.search(r"[^\W_]", spelling) and re.search(r"[^\w\s]", spelling)) and spelling in templates


def _select_unmarked(spans: list[_Span], rendered: _Rendered) -> list[_Span]:
    return [span for span in spans if rendered.marked.isdisjoint(range(span.start, span.stop))]


def _insert_marks(text: str, indices: Iterable[int]) -> str:
    """Puts a mark after the character at each index."""
    cuts = [0, *sorted(index + 1 for index in indices), len(text)]
    return _MARK.join(text[start:stop] for start, stop in itertools.pairwise(cuts))


def _list_texts(conversation: Conversation) -> list[tuple[str, bool]]:
    texts = []

    def collect(text: str, is_reply: bool) -> str:
        texts.append((text, is_reply))
        return text

    _map_texts(conversation, collect)
    return texts


def _map_texts(conversation: Conversation, change: Callable[[str, bool], str]) -> Conversation:
    """Calls `change(text, is_reply)` on every text, keys included, always in the same order."""

    def map_value(value: Json, is_reply: bool) -> Json:
        if isinstance(value, str):
            return change(value, is_reply)
        if isinstance(value, dict):
            return map_object(value, is_reply)
        if isinstance(value, list | tuple):
            return type(value)(map_value(item, is_reply) for item in value)
        return value

    def map_object(items: Mapping[str, Json], is_reply: bool) -> dict:
        return {map_value(key, is_reply): map_value(item, is_reply) for key, item in items.items()}

    variables = map_object(conversation.variables, False)
    messages = [map_object(message, message["role"] == "assistant") for message in conversation.messages]
    return Conversation(messages, variables)
