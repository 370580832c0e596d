"""A checkpoint's stop tokens and sampling settings."""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypedDict

from jax_kv.models.hub import Source
from jax_kv.models.settings import MAX_FLOAT, Json, Settings, to_number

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
        stop_tokens = _read_end_ids(generation)
    else:
        stop_tokens = _read_end_ids(config) if config.is_on("eos_token_id") else []
    try:  # Many chat models' configs still name their base model's end token, not the one that ends a turn.
        stop_tokens += _read_tokenizer_end(source)
    except ValueError as error:  # A model can be used without its tokenizer.
        _log.warning("%s. The tokenizer's end token is left out of stop_tokens.", error)
    # A family's default can lie outside a smaller vocabulary, where it can never be produced.
    vocab_size = config.get_int("vocab_size")
    reachable = tuple(token for token in dict.fromkeys(stop_tokens) if 0 <= token < vocab_size)
    return GenerationConfig(reachable, tuple(_read_sampling(generation).items()))


def _read_end_ids(settings: Settings) -> list[int]:
    value = settings.get("eos_token_id")
    ids = []
    for token in map(to_number, value if isinstance(value, list) else [value]):
        if token is None or token % 1:
            raise settings.invalid("eos_token_id", "a token id or a list of them")
        ids.append(int(token))
    return ids


def _read_tokenizer_end(source: Source) -> list[int]:
    """The id of the tokenizer's `eos_token`, if it has one, found without importing transformers."""
    config = source.read_settings("tokenizer_config.json")
    listed = config.get_object("added_tokens_decoder")
    # Older checkpoints list their tokens in files instead, which outrank the config.
    older = config if listed else source.read_settings("special_tokens_map.json")
    settings = older if "eos_token" in older.values else config
    if settings.get("eos_token") is None:
        return []
    end = _text_of(settings.get("eos_token"))
    if not isinstance(end, str):
        raise settings.invalid("eos_token", 'text, or an object with that text as its "content"')
    if ids := [int(key) for key, token in listed.items() if _text_of(token) == end]:
        return ids
    token = _find_token(source.read_settings("tokenizer.json"), end)
    if token is None and not listed:
        token = source.read_settings("added_tokens.json").get(end)
    return [token] if type(token) is int else []


def _find_token(tokenizer: Settings, text: str) -> Json:
    """Looks an id up in `tokenizer.json`, whose vocabulary maps texts to ids or lists texts with scores."""
    added = tokenizer.get("added_tokens") or []
    if not isinstance(added, list) or not all(isinstance(token, dict) for token in added):
        raise tokenizer.invalid("added_tokens", "a list of objects")
    for token in added:
        if isinstance(token, dict) and token.get("content") == text:
            return token.get("id")
    vocabulary = tokenizer.get_object("model").get("vocab")
    if isinstance(vocabulary, list):
        pieces = [entry[0] if isinstance(entry, list) and entry else None for entry in vocabulary]
        return pieces.index(text) if text in pieces else None
    return vocabulary.get(text) if isinstance(vocabulary, dict) else None


def _text_of(token: Json) -> Json:
    return token.get("content") if isinstance(token, dict) else token


def _read_sampling(settings: Settings) -> dict[str, float]:
    """As in transformers, only the penalty counts without `do_sample`. A bad value does not stop a load.

    No value is assumed that the file does not state, not even transformers' `top_k` of 50.
    """
    samples = settings.get("do_sample")
    if samples not in (None, True, False):
        _log.warning("%s. It is taken as false.", settings.invalid("do_sample", "true or false"))
        samples = False
    found: dict[str, float] = {"temperature": 1.0} if samples else {}
    for key, (expected, allowed, off) in _SETTINGS.items():
        if settings.get(key) is None or not (samples or key == "repetition_penalty"):
            continue
        value = to_number(settings.get(key))
        if value is None or not allowed(value):
            outcome = "It is taken as 1 in" if key == "temperature" else "It is left out of"
            _log.warning("%s. %s sampling_defaults.", settings.invalid(key, expected), outcome)
        elif value not in (off, -1):  # vLLM switches top_k off with -1.
            found[key] = int(value) if key == "top_k" else float(value)
    return found
