"""A checkpoint's tokenizer and chat template."""

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence

from jax_kv.errors import UnsupportedError
from jax_kv.models.chat_template import render_chat, template_values
from jax_kv.models.hub import Source
from jax_kv.models.tokenizer_files import load_codec, read_settings, read_templates


class Tokenizer:
    """Text to token ids and back, as `load_tokenizer` gives it. It can be pickled and copied."""

    def __init__(self, source: Source) -> None:
        config = read_settings(source, "tokenizer_config.json")
        self._name = source.name
        self._codec, self._special_tokens = load_codec(source, config)
        self._templates: dict[str, str] = {}
        self._template_fault: str | None = None
        try:
            self._templates = read_templates(source, config)
        except ValueError as error:  # Only `chat` raises the error, since plain text needs no template.
            self._template_fault = str(error)
        self._sanitize = config.flag("sanitize_control_tokens")

    def __setstate__(self, state: dict[str, object]) -> None:
        if "_template_text" in state:  # Pickled by version 0.1.0.
            state["_templates"] = {"default": state.pop("_template_text")}
            state |= {"_template_fault": None, "_sanitize": False}
        vars(self).update(state)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The id of the tokenizer's own end token, if it has one. The model's `stop_tokens` may lack it."""
        end = self._special_tokens.get("eos_token")
        token = self._codec.token_to_id(end) if end else None
        return () if token is None else (token,)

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
          variables: More for the template to read, such as `tools` or `enable_thinking`. As in transformers,
            `tools` selects a template named "tool_use", `chat_template` selects one by name or is its text,
            and `continue_final_message` leaves the last message open.
        """
        if self._template_fault is not None:
            raise ValueError(self._template_fault)
        values = template_values(messages, variables)
        if values.pop("sanitize_control_tokens", self._sanitize):
            for spelling in special_tokens_in(self, json.dumps(values, ensure_ascii=False)).values():
                raise UnsupportedError(
                    f"The messages hold the special token {spelling}, and sanitize_control_tokens asks "
                    "for it to be encoded as plain text, which jax_kv does not support. Take it out, or pass "
                    "variables={'sanitize_control_tokens': False} to have it read as that token."
                )
        text = render_chat(self._name, self._templates, self._special_tokens | values)
        return self.encode(text, add_special_tokens=False)


def special_tokens_in(tokenizer: Tokenizer, text: str) -> dict[int, str]:
    """The special tokens that `text` spells out: each id, with its spelling."""
    found = {}
    for token in dict.fromkeys(tokenizer.encode(text, add_special_tokens=False)):
        spelling = tokenizer.decode([token], skip_special_tokens=False).strip()
        if spelling and spelling in text and not tokenizer.decode([token]):
            found[token] = spelling
    return found


def load_tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of a hub repository or a folder. None of the checkpoint's code is run.

    Args:
      name_or_folder: As for `load_model`. It must have a `tokenizer.json`.
      revision: A branch, tag or commit on the hub.
    """
    return Tokenizer(Source(name_or_folder, revision=revision, main_file="tokenizer.json"))
