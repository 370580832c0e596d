"""A checkpoint's stop tokens and sampling settings."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

from jax_kv.models.hub import Source
from jax_kv.models.settings import MAX_FLOAT, Settings

_log = logging.getLogger(__name__)

_FILE = "generation_config.json"
# For each setting: its range in words, the test of that range, and the value that switches the setting off.
_SETTINGS: dict[str, tuple[str, Callable[[float], bool], float | None]] = {
    "temperature": ("a number from 0", lambda value: 0 <= value <= MAX_FLOAT, None),
    "top_k": ("a whole number from 0", lambda value: value >= -1 and value % 1 == 0, 0),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1, 1),
    "repetition_penalty": ("a positive number", lambda value: 0 < value <= MAX_FLOAT, 1),
}


class SamplingDefaults(TypedDict, total=False):
    """Keyword arguments of `generate`, `stream` and `rollout`."""

    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float


class GenerationConfig(NamedTuple):
    stop_tokens: tuple[int, ...]
    sampling: tuple[tuple[str, float], ...]  # The items of a `SamplingDefaults`, which is not hashable.


def read_generation_config(source: Source, config: Settings) -> GenerationConfig:
    """Reads `generation_config.json`. Older checkpoints have these settings in `config.json`."""
    generation = source.read_settings(_FILE) if source.has(_FILE) else config
    if generation is not config and generation.get("eos_token_id") is not None:
        stop_tokens = _token_ids(generation)
    else:
        stop_tokens = _token_ids(config) if config.is_on("eos_token_id") else []
    try:  # Many chat models' configs still name their base model's end token, not the one that ends a turn.
        stop_tokens += _read_tokenizer_end(source)
    except ValueError as error:  # A model can be used without its tokenizer.
        _log.warning("%s. The tokenizer's end token is left out of stop_tokens.", error)
    # A family's default can lie outside a smaller vocabulary, where it can never be produced.
    reachable = tuple(
        token for token in dict.fromkeys(stop_tokens) if 0 <= token < config.count("vocab_size")
    )
    return GenerationConfig(reachable, tuple(_sampling(generation).items()))


def _token_ids(settings: Settings) -> list[int]:
    value = settings.get("eos_token_id")
    ids = value if isinstance(value, list) else [value]
    if any(type(token) not in (int, float) or token % 1 for token in ids):
        raise settings.invalid("eos_token_id", "a token id or a list of them")
    return [int(token) for token in ids]


def _read_tokenizer_end(source: Source) -> list[int]:
    """The id of the tokenizer's `eos_token`, if it has one. This spares `load_model` the whole tokenizer."""
    config = source.read_settings("tokenizer_config.json")
    listed = config.section("added_tokens_decoder")
    # Older checkpoints list their tokens in files instead, which outrank the config.
    older = config if listed else source.read_settings("special_tokens_map.json")
    settings = older if "eos_token" in older.values else config
    end = _token_text(settings.get("eos_token"))
    if settings.get("eos_token") is None:
        return []
    if not isinstance(end, str):
        raise settings.invalid("eos_token", 'text, or an object with that text as its "content"')
    ids: list[Any] = [int(key) for key, token in listed.items() if _token_text(token) == end]
    ids = ids or _find_token(source.read_settings("tokenizer.json"), end)
    if not ids and not listed:
        ids = [source.read_settings("added_tokens.json").get(end)]
    return [token for token in ids if type(token) is int]


def _find_token(spec: Settings, text: str) -> list[Any]:
    """Looks a token up in `tokenizer.json`, whose vocabulary maps texts to ids or lists texts with scores."""
    try:
        ids = [token["id"] for token in spec.get("added_tokens") or [] if token["content"] == text]
        vocabulary = spec.section("model").get("vocab", {})
        if isinstance(vocabulary, list):
            vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
        return ids or ([vocabulary[text]] if text in vocabulary else [])
    except (KeyError, TypeError):
        raise ValueError(f"{spec.where} has a malformed vocabulary") from None


def _token_text(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _sampling(settings: Settings) -> dict[str, float]:
    """As in transformers, only the penalty counts without `do_sample`. A bad value does not stop a load."""
    samples = settings.get("do_sample")
    if samples not in (None, True, False):
        _log.warning("%s. It is taken as false.", settings.invalid("do_sample", "true or false"))
        samples = False
    found: dict[str, float] = {"temperature": 1.0} if samples else {}
    for key, (expected, allowed, off) in _SETTINGS.items():
        if (value := settings.get(key)) is None or not (samples or key == "repetition_penalty"):
            continue
        if type(value) not in (int, float) or not allowed(value):
            outcome = "It is taken as 1 in" if key == "temperature" else "It is left out of"
            _log.warning("%s. %s sampling_defaults.", settings.invalid(key, expected), outcome)
        elif value not in (off, -1):  # vLLM switches top_k off with -1.
            found[key] = int(value) if key == "top_k" else float(value)
    return found
