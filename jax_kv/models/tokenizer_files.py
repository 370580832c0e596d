"""Reading a tokenizer's files, with the precedence that transformers gives them."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from jax_kv.errors import UnsupportedError
from jax_kv.models.hub import TEMPLATE_FOLDER, Source
from jax_kv.models.settings import Settings

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_A_TOKEN = 'text, or an object with that text as its "content" and flags that are true or false'

Token = dict[str, Any]  # The arguments of `tokenizers.AddedToken`.


def read_settings(source: Source, filename: str) -> Settings:
    """A JSON file, which counts as empty if it is absent."""
    values = source.read_json(filename) if filename in source.files else {}
    return Settings(f"{filename} of {source.name}", values)


def load_codec(source: Source, config: Settings) -> tuple[Any, dict[str, str]]:
    """A `tokenizers.Tokenizer` with the tokens that other files add, and the text of each named token."""
    if "tokenizer.json" not in source.files and source.files & {"tokenizer.model", "vocab.json"}:
        raise UnsupportedError(
            f"{source.name} has its tokenizer only in an older format. Convert it to tokenizer.json with "
            "transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    spec = source.read_json("tokenizer.json")
    added, named = _added_tokens(source, config, Settings(f"tokenizer.json of {source.name}", spec))
    # Padding and truncation left over from training would change prompts silently.
    unset = {"padding": None, "truncation": None}
    spec = {key: value for key, value in spec.items() if key not in unset}
    # One key a line, since an error of `tokenizers` may give only a line and a column.
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (spec | unset).items())
    try:
        codec: Any = tokenizers.Tokenizer.from_str(f"{{{lines}}}")
        codec.add_tokens([tokenizers.AddedToken(**token) for token in added])
        codec = codec.compile() if hasattr(codec, "compile") else codec  # A step that tokenizers 1.0 added.
    except Exception as error:  # Before 1.0, tokenizers raises plain Exceptions.
        places = {str(line): f', under "{key}"' for line, key in enumerate(spec, start=1)}
        reason = re.sub(r" at line (\d+) column \d+", lambda match: places.get(match[1], ""), str(error))
        raise ValueError(
            f"The tokenizer.json of {source.name} cannot be used ({reason}). Download it again, or upgrade "
            "the tokenizers package."
        ) from error
    return codec, {name: token["content"] for name, token in named.items()}


def read_templates(source: Source, config: Settings) -> dict[str, str]:
    """The chat templates by name. A template that has no name is called "default"."""
    files = {"default": "chat_template.jinja"} if "chat_template.jinja" in source.files else {}
    matches = (re.fullmatch(rf"{TEMPLATE_FOLDER}/([^./][^/]*)\.jinja", name) for name in source.files)
    files |= {match[1]: match[0] for match in matches if match}
    templates = {name: _read_template(source.fetch(file)) for name, file in sorted(files.items())}
    if "default" in templates:
        return templates
    # chat_template.json is the processor's, in a multimodal checkpoint.
    return (_templates_in(config) or _templates_in(read_settings(source, "chat_template.json"))) | templates


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is binary, or UTF-16. Save it as UTF-8.")
    return text


def _templates_in(file: Settings) -> dict[str, str]:
    match value := file.get("chat_template"):
        case None | "":
            return {}
        case str():
            return {"default": value}
        case dict():
            pairs = list(value.items())
        case list() if all(isinstance(entry, dict) for entry in value):
            pairs = [(entry.get("name"), entry.get("template")) for entry in value]
        case _:
            pairs = [(None, None)]
    if not all(isinstance(name, str) and isinstance(text, str) for name, text in pairs):
        raise file.invalid("chat_template", 'text, or a list of objects with a "name" and a "template"')
    return dict(pairs)


def _added_tokens(source: Source, config: Settings, spec: Settings) -> tuple[list[Token], dict[str, Token]]:
    """The tokens to add to tokenizer.json, in the order of their new ids; and the named tokens by name.

    A token is "named" under a key such as `eos_token`, "unnamed" in a list of special tokens, and "listed"
    where a file gives its id.
    """
    built_in, named = _token_list(spec, "added_tokens"), _named_tokens(config)
    unnamed = _token_list(config, _EXTRA) or _token_list(config, _ADDITIONAL)
    if config.get("added_tokens_decoder"):
        listed = _listed_tokens(config)
    else:  # In older checkpoints, special_tokens_map.json and added_tokens.json override the config.
        legacy = read_settings(source, "special_tokens_map.json")
        named = {name: token for name, token in named.items() if legacy.values.get(name, "") is not None}
        for name, token in _named_tokens(legacy).items():
            if name in _ROLES or not isinstance(config.get(name), str):
                named[name] = _special(token)
        unnamed += map(_special, _token_list(legacy, _EXTRA))
        special = _texts([*(named[role] for role in _ROLES if role in named), *unnamed])
        listed = _legacy_listed_tokens(source, special, _texts(built_in)) + built_in
        if not unnamed and _ADDITIONAL not in config.values and config.get(_EXTRA) != []:
            unnamed += map(_special, _token_list(legacy, _ADDITIONAL))
    if (padding := spec.section("padding").get("pad_token")) and "pad_token" not in config.values:
        named.setdefault("pad_token", _token(spec, "padding", padding))
    in_order = [named[name] for name in dict.fromkeys([*_ROLES, *named]) if name in named]
    known, with_names = _texts([*built_in, *listed]), _texts(in_order)
    added = [*listed, *(token for token in [*in_order, *unnamed] if token["content"] not in known)]
    return [_special(token) if token["content"] in with_names else token for token in added], named


def _named_tokens(file: Settings) -> dict[str, Token]:
    """The tokens in the usual roles, and in roles that only some models have, such as `image_token`."""
    keys = [key for key, value in file.values.items() if key.endswith("_token") and value is not None]
    objects = [key for key in keys if isinstance(file.get(key), dict) and "content" in file.get(key)]
    texts = [key for key in keys if isinstance(file.get(key), str)]
    roles = [key for key in keys if key in _ROLES]
    named = {key: _token(file, key, file.get(key)) for key in [*roles, *objects, *texts]}
    for key in (_EXTRA, "model_specific_special_tokens"):
        if isinstance(section := file.get(key), dict):
            named = named | {name: _token(file, key, value, within=True) for name, value in section.items()}
    return named


def _token_list(file: Settings, key: str) -> list[Token]:
    values = file.get(key)
    if values in (None, {}) or (key == _EXTRA and isinstance(values, dict)):
        return []
    if not isinstance(values, list):
        raise file.invalid(key, "a list of tokens")
    return [_token(file, key, value, within=True) for value in values]


def _listed_tokens(config: Settings) -> list[Token]:
    """The tokens of `added_tokens_decoder`, in the order of their ids."""
    key = "added_tokens_decoder"
    listed = config.section(key)
    if not all(index.isdecimal() for index in listed):
        raise config.invalid(key, "an object whose keys are token ids")
    return [_token(config, key, listed[index], within=True) for index in sorted(listed, key=int)]


def _legacy_listed_tokens(source: Source, special: set[str], known: set[str]) -> list[Token]:
    """The tokens that only added_tokens.json has, in the order of their ids."""
    legacy = read_settings(source, "added_tokens.json")
    texts = sorted(legacy.values, key=lambda text: legacy.count(text, least=0))
    return [{"content": text, "special": text in special} for text in texts if text not in known]


def _token(file: Settings, key: str, value: object, *, within: bool = False) -> Token:
    """Parses `value`, which is the value of `key` in `file`, or with `within` one of that value's entries."""
    if isinstance(value, str):
        return {"content": value, "special": True}
    if isinstance(value, dict) and isinstance(value.get("content"), str):
        flags = {flag: value[flag] for flag in _TOKEN_FLAGS if value.get(flag) is not None}
        if all(isinstance(flag, bool) for flag in flags.values()):
            return {"content": value["content"], **flags}
    if within:
        raise Settings(file.where, {f"an entry of {key}": value}).invalid(f"an entry of {key}", _A_TOKEN)
    raise file.invalid(key, _A_TOKEN)


def _special(token: Token) -> Token:
    return token | {"special": True}


def _texts(tokens: list[Token]) -> set[str]:
    return {token["content"] for token in tokens}
