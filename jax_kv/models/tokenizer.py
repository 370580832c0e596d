"""A checkpoint's tokenizer and chat templates, on transformers' `PreTrainedTokenizerFast`."""

import functools
import json
import logging
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from jax_kv.errors import UnsupportedError
from jax_kv.escapes import escape_errors
from jax_kv.models.chat import ChatEncoder, Conversation, check_unicode, copy_messages, copy_variables
from jax_kv.models.hub import TEMPLATE_FOLDER, Source, read_checkpoint
from jax_kv.models.settings import Json, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Tokenizer:
    """Text to token ids and back, as `load_tokenizer` gives it. It can be pickled and copied."""

    def __init__(self, source: Source) -> None:
        if "tokenizer.json" not in source.files and source.files & {"tokenizer.model", "vocab.json"}:
            raise UnsupportedError(
                f"{source.name} has its tokenizer only in an older format. Convert it to tokenizer.json with "
                "transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            )
        config = source.read_settings("tokenizer_config.json")
        self._name = source.name
        self._pretrained = _load_pretrained(source, config)
        self._codec = self._pretrained.backend_tokenizer
        # Padding and truncation left over from training would change prompts silently.
        self._codec.no_padding()
        self._codec.no_truncation()
        listed = config.get("chat_control_tokens") or []
        if not isinstance(listed, list):
            raise config.invalid("chat_control_tokens", "a list of tokens")
        self._named_tokens = [*self._pretrained.all_special_tokens, *listed]
        self._templates: dict[str, str] = {}
        self._template_fault: str | None = None
        try:
            self._templates = _read_templates(source, config)
        except ValueError as error:  # Only `chat` raises the error, since plain text needs no template.
            self._template_fault = str(error)

    def __reduce__(self) -> tuple[object, ...]:
        return _create_blank_tokenizer, (), vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._codec.encode_special_tokens = self._pretrained.split_special_tokens  # A pickle loses this.

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The id of the tokenizer's own end token, if it has one."""
        end = self._pretrained.special_tokens_map.get("eos_token")
        token = self._codec.token_to_id(end) if end else None
        return () if token is None else (token,)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. To go on from a cache with no second BOS, pass `add_special_tokens=False`."""
        if not isinstance(text, str):
            raise TypeError(
                f"text is a {type(text).__name__}; expected one str. Encode each text on its own."
            )
        check_unicode("text", text)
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

    @escape_errors()
    def chat(
        self,
        messages: Sequence[Mapping[str, object]],
        *,
        variables: Mapping[str, object] | None = None,
        allow_special: bool = False,
    ) -> list[int]:
        """The ids of a whole conversation in the checkpoint's template, ready for the reply.

        Args:
          messages: Such as `[{"role": "user", "content": "Hello"}]`. A message's `reasoning` or `thinking`
            reaches the template as `reasoning_content` too.
          variables: More for the template to read, such as `tools` or `enable_thinking`. As in transformers,
            `tools` selects a template named "tool_use", `chat_template` selects one by name or is its text,
            and `continue_final_message` leaves the last message open. A tool may be a Python function.
            A variable that names a token, such as `eos_token`, is always that token.
          allow_special: Whether a control token that the messages or variables spell is encoded as that
            token. By default it is text, so that a message cannot forge a turn.
        """
        if not isinstance(allow_special, bool):
            raise TypeError(f"allow_special is {allow_special!r}; expected True or False.")
        if self._template_fault is not None:
            raise ValueError(self._template_fault)
        values = copy_variables(variables)
        values.pop("messages", None)
        values.setdefault("add_generation_prompt", not values.get("continue_final_message"))
        roles = {*self._pretrained.SPECIAL_TOKENS_ATTRIBUTES, *self._pretrained.special_tokens_map}
        tokens = {role: values.pop(role) for role in roles & values.keys()}
        chosen = values.pop("chat_template", None)
        conversation = Conversation(copy_messages(messages), values)
        template = self._choose_template(chosen, has_tools=values.get("tools") is not None)
        render = functools.partial(self._render, template, tokens)
        if allow_special:
            return self.encode(render(conversation), add_special_tokens=False)
        if template in self._templates.values():
            return self._chat_encoder.encode(conversation, render)
        # A caller's own template may write control tokens that the checkpoint's templates do not.
        encoder = ChatEncoder(self._codec, self._named_tokens, [template, *self._templates.values()])
        return encoder.encode(conversation, render)

    @functools.cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._codec, self._named_tokens, self._templates.values())

    def _choose_template(self, chosen: Json, has_tools: bool) -> str:
        names = sorted(self._templates)
        if chosen is None:
            if not names:
                raise UnsupportedError(
                    f"{self._name} has no chat template, so it was probably not trained to chat. Use its "
                    "instruction-tuned version, or have it continue plain text."
                )
            chosen = "tool_use" if has_tools and "tool_use" in names else "default"
            if chosen not in names:
                raise UnsupportedError(
                    f"{self._name} has no chat template named default. Choose among {names} with "
                    "variables={'chat_template': name}."
                )
        if not isinstance(chosen, str) or not (chosen in names or "{" in chosen):
            raise ValueError(
                f"chat_template is {chosen!r}; expected a template's text, or one of the names that "
                f"{self._name} has: {names}."
            )
        template = self._templates.get(chosen, chosen)
        if not template:
            raise UnsupportedError(f"The chat template of {self._name} is empty. Download it again.")
        return template

    def _render(self, template: str, tokens: Mapping[str, Json], conversation: Conversation) -> str:
        apply: Callable = self._pretrained.apply_chat_template
        messages, variables = conversation
        try:
            text = apply(messages, chat_template=template, tokenize=False, **tokens, **variables)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"The chat template of {self._name} is broken at line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise ValueError(f"The chat template of {self._name} refused these messages: {reason}") from error
        check_unicode(f"What the chat template of {self._name} wrote", text)
        return text


def load_tokenizer(name_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Loads the tokenizer of a hub repository or a folder. None of the checkpoint's code is run.

    If its settings have `split_special_tokens`, special tokens are encoded as text, a chat template's too.

    Args:
      name_or_folder: As for `load_model`. It must have a `tokenizer.json`.
      revision: A branch, tag or commit on the hub.
    """
    return read_checkpoint(name_or_folder, revision, "tokenizer.json", Tokenizer)


def _import_transformers() -> "type[PreTrainedTokenizerFast]":
    """Gives `PreTrainedTokenizerFast`, without transformers' notices that torch is absent or too old."""

    def is_not_about_torch(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    loggers = logging.getLogger("transformers"), logging.getLogger("transformers.utils.import_utils")
    for logger in loggers:
        logger.addFilter(is_not_about_torch)
    try:
        from transformers import PreTrainedTokenizerFast
    finally:
        for logger in loggers:
            logger.removeFilter(is_not_about_torch)
    return PreTrainedTokenizerFast


def _create_blank_tokenizer() -> Tokenizer:
    """Starts an unpickling, which would otherwise import transformers with its notices."""
    _import_transformers()
    return object.__new__(Tokenizer)


def _load_pretrained(source: Source, config: Settings) -> "PreTrainedTokenizerFast":
    """Has transformers load a copy of the tokenizer's files.

    It reads nothing but UTF-8 with no byte-order mark, and in the copy it finds no other file to act on.
    """
    settings: dict[str, Json] = {}
    for key, value in config.values.items():
        if key.endswith("_token"):
            if isinstance(value, dict) and "content" in value:
                value = value | {"__type": "AddedToken"}
            settings[key] = value
        # The templates are read apart, and `fast_tokenizer_files` selects a file that is not in the copy.
        elif value not in (None, {}) and key not in ("chat_template", "fast_tokenizer_files"):
            settings[key] = value
    vocabulary = source.read_settings("tokenizer.json", required=True)
    files = {"tokenizer.json": vocabulary.values, "tokenizer_config.json": settings}
    if not config.get_object("added_tokens_decoder"):  # Older checkpoints list their tokens in files instead.
        for name in filter(source.has, ("special_tokens_map.json", "added_tokens.json")):
            files[name] = source.read_settings(name).values
    loader = _import_transformers()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content))
        try:
            return loader.from_pretrained(folder, local_files_only=True)
        except Exception as error:  # tokenizers raises plain Exceptions.
            reason = re.sub(r" at line \d+ column \d+", "", str(error))  # That is a place in the copy.
            suspects = " or ".join(name for name in files if name in source.files)
            raise ValueError(
                f"The tokenizer of {source.name} cannot be used ({type(error).__name__}: {reason}). Mend "
                f"{suspects}, or download it again."
            ) from error


def _read_templates(source: Source, config: Settings) -> dict[str, str]:
    """The chat templates by name. A template that has no name is called "default"."""
    matches = (re.fullmatch(rf"{TEMPLATE_FOLDER}/([^./][^/]*)\.jinja", name) for name in source.files)
    files = {match[1]: match[0] for match in matches if match}
    if source.has("chat_template.jinja"):
        files.setdefault("default", "chat_template.jinja")
    templates = dict(zip(files, map(_read_template, source.fetch(*files.values())), strict=True))
    if "default" in templates:
        return templates
    # chat_template.json is the processor's, in a multimodal checkpoint.
    listed = _list_templates(config) or _list_templates(source.read_settings("chat_template.json"))
    return listed | templates


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is binary, or UTF-16. Save it as UTF-8.")
    return text


def _list_templates(file: Settings) -> dict[str, str]:
    value = file.get("chat_template") or {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list):
        named = [entry for entry in value if isinstance(entry, dict) and "name" in entry]
        if len(named) == len(value):
            value = {str(entry["name"]): entry.get("template") for entry in named}
    if isinstance(value, dict):
        templates = {name: text for name, text in value.items() if isinstance(text, str)}
        if len(templates) == len(value):
            return templates
    raise file.invalid("chat_template", 'text, or a list of objects with a "name" and a "template"')
