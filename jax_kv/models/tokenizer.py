"""A checkpoint's tokenizer and chat template."""

import functools
import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import tokenizers

from jax_kv.errors import UnsupportedError
from jax_kv.models.hub import Source

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """Text to token ids and back, as `load_tokenizer` gives it."""

    def __init__(self, source: Source) -> None:
        config = _read_if_present(source, "tokenizer_config.json")
        if not config.get("added_tokens_decoder"):  # Before that key, this file had the last word.
            config |= _read_if_present(source, "special_tokens_map.json")
        self._name = source.name
        self._special_tokens = {
            role: token["content"] if isinstance(token, dict) else token
            for role in _ROLES
            if (token := config.get(role)) is not None
        }
        self._codec = _load_codec(source, config, self._special_tokens.values())
        self._template_text = _template_text(source, config)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. To go on from a cache with no second BOS, pass `add_special_tokens=False`."""
        if not isinstance(text, str):
            raise TypeError(
                f"text is a {type(text).__name__}; expected one str. Encode each text on its own."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"text is not valid Unicode: character {error.start} is {text[error.start]!r}. "
                "It was probably read with the wrong encoding."
            ) from None
        return self._codec.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of one row of ids. Ids that only pad a model's vocabulary have no text."""
        try:
            row = [operator.index(token) for token in ids]
        except TypeError as error:
            raise TypeError(f"ids must be one row of integers, such as result.tokens[0]: {error}.") from None
        if wrong := [token for token in row if not 0 <= token < 2**31]:
            raise ValueError(f"ids holds {wrong[0]}, which is no token id. Leave out padding.")
        return self._codec.decode(row, skip_special_tokens=skip_special_tokens)

    def chat(
        self, messages: Sequence[Mapping[str, object]], *, variables: Mapping[str, object] | None = None
    ) -> list[int]:
        """The ids of a whole conversation in the checkpoint's template, ready for the reply.

        Args:
          messages: Such as `[{"role": "user", "content": "Hello"}]`.
          variables: More for the template to read, such as `tools` or `enable_thinking`.
        """
        template = self._template
        values = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special_tokens}
        values |= _plain_data({**(variables or {}), "messages": _checked_messages(messages)})
        try:
            text = template.render(values)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"The chat template of {self._name} refused these messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if not self._template_text:
            raise UnsupportedError(
                f"{self._name} has no chat template, so it was probably not trained to chat. Use its "
                "instruction-tuned version, or have it continue plain text."
            )
        try:
            return _sandbox().from_string(self._template_text)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"The chat template of {self._name} is broken at line {error.lineno}: {error.message}"
            ) from None


def load_tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of a hub repository or a folder. None of the checkpoint's code is run.

    Args:
      name_or_folder: As for `load_model`. It must have a `tokenizer.json`.
      revision: A branch, tag or commit on the hub.
    """
    return Tokenizer(Source(name_or_folder, revision=revision))


def _read_if_present(source: Source, filename: str) -> dict[str, Any]:
    return source.read_json(filename) if filename in source.files else {}


def _load_codec(source: Source, config: dict[str, Any], special_tokens: Iterable[str]) -> Any:
    if "tokenizer.json" not in source.files and source.files & {"tokenizer.model", "vocab.json"}:
        raise UnsupportedError(
            f"{source.name} has its tokenizer only in an older format. Convert it to tokenizer.json with "
            "transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    # Padding and truncation left over from training would change prompts silently.
    spec = source.read_json("tokenizer.json") | {"padding": None, "truncation": None}
    try:
        codec: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # The configuration may name tokens that tokenizer.json lacks.
        known = {token["content"] for token in spec.get("added_tokens") or ()}
        listed = config.get("added_tokens_decoder") or {}
        named: list[Any] = [
            {"content": text, "special": True, "normalized": False} for text in special_tokens
        ]
        for token in [*(listed[index] for index in sorted(listed, key=int)), *named]:
            if token["content"] not in known:
                known.add(token["content"])
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                codec.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
        return codec.compile() if hasattr(codec, "compile") else codec  # A step that tokenizers 1.0 added.
    except Exception as error:  # Before 1.0, tokenizers raises plain Exceptions.
        raise ValueError(
            f"The tokenizer.json of {source.name} cannot be used ({error}). Download it again, or upgrade "
            "the tokenizers package."
        ) from error


def _template_text(source: Source, config: dict[str, Any]) -> str | None:
    if "chat_template.jinja" in source.files:
        return source.fetch("chat_template.jinja").read_text(encoding="utf-8-sig")
    template = config.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _checked_messages(messages: Any) -> list[dict[str, Any]]:
    example = "{'role': 'user', 'content': text}"
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TypeError(f"messages is a {type(messages).__name__}; expected a list such as [{example}].")
    if not messages:
        raise ValueError(f"messages is empty; expected at least one, such as {example}.")
    for index, message in enumerate(messages):
        if (
            not isinstance(message, Mapping)
            or "role" not in message
            or not {"content", "tool_calls"} & {*message}
        ):
            raise TypeError(f"messages[{index}] is {message!r}; expected a dict such as {example}.")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _plain_data(values: dict[str, Any]) -> dict[str, Any]:
    """A copy made of JSON types, so that a template reaches no object of the caller's."""
    try:
        return json.loads(json.dumps(values))
    except TypeError as error:
        raise TypeError(f"messages and variables may hold only JSON data: {error}.") from None


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _sandbox() -> jinja2.Environment:
    """The dialect that the hub's templates are written in."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(
        raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return sandbox
