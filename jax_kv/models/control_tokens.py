"""Encodes a conversation so that only its template, and no message, can write a control token.

Before the template runs, a mark is put into each control token that the caller's texts spell. The marks then
show which characters of the template's output came from the caller.

transformers' `sanitize_control_tokens` has the same aim. But 5.17 lacks it, and it passes over the keys of a
dict and a token that is split between two parts of a message.
"""

import collections
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import tokenizers

# Digits pass unchanged through a template's filters and a normaliser, and these cannot be guessed.
_MARK = str(10**30 + secrets.randbelow(10**30))
# Templates put tokens of these forms together from pieces, as in `'<|' + role + '|>'`.
_CONTROL_FORM = re.compile(r"<[|\uff5c].+[|\uff5c]>|\W+(system|user|assistant|tool)\W+", re.IGNORECASE)


class _Rendered(NamedTuple):
    """A template's output with the marks taken out, and the index of the character before each mark."""

    text: str
    marked: frozenset[int]


class _Reply(str):
    """A text of the assistant's own."""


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

    def __init__(self, codec: Any, named: Collection[str], templates: Iterable[str]) -> None:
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
        self._normalizes = codec.normalizer and any(self._added[index].normalized for index in self._control)

    def encode(self, values: dict[str, Any], render: Callable[[dict[str, Any]], str]) -> list[int]:
        """The ids of `render(values)`, in which a control token that `values` spell is plain text."""
        rendered = self._render_marked(values, render)
        encoding = self._codec.encode(rendered.text, add_special_tokens=False)
        spans = self._find_tokens(rendered.text, encoding)
        genuine = _select_unmarked(spans, rendered)
        return encoding.ids if genuine == spans else self._encode_with_only(genuine, rendered.text)

    def _render_marked(self, values: dict[str, Any], render: Callable[[dict[str, Any]], str]) -> _Rendered:
        plain = render(values)
        texts: list[Any] = []
        conversation = [
            _map_texts(message, _Reply) if message["role"] == "assistant" else message
            for message in values["conversation"]
        ]
        _map_texts(values | {"conversation": conversation}, texts.append)
        marks = {index: marked for index, text in enumerate(texts) if (marked := self._mark(text)) != text}
        if not marks:
            return _Rendered(plain, frozenset())

        def render_with(marks: dict[int, str]) -> _Rendered:
            indices = itertools.count()
            pieces = render(_map_texts(values, lambda text: marks.get(next(indices), text))).split(_MARK)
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

    def _mark(self, text: str) -> str:
        """Marks each control token, and each beginning that a template could join or cut into one."""
        starts = {match.start() for match in self._pattern.finditer(text)}
        if self._normalizes:  # Other spellings, such as capitals, may then give the token too.
            encoding = self._codec.encode(text, add_special_tokens=False)
            starts.update(span.start for span in self._find_tokens(text, encoding))
        if isinstance(text, _Reply):
            starts = {start for start in starts if not text.startswith(self._markup, start)}
        return _insert_marks(text, starts)

    def _find_tokens(self, text: str, encoding: Any) -> list[_Span]:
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


def _map_texts(value: Any, change: Callable[[str], object]) -> Any:
    """Changes every text in JSON data, keys included, always in the same order."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_texts(item, change) for item in value)
    return value
