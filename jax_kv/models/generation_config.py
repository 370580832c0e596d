"""A checkpoint's stop tokens and sampling settings."""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypedDict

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
    generation = config
    if _FILE in source.files:
        generation = Settings(f"{_FILE} of {source.name}", source.read_json(_FILE))
    if generation is not config and generation.get("eos_token_id") is not None:
        stop_tokens = _token_ids(generation)
    else:
        stop_tokens = _token_ids(config) if config.is_on("eos_token_id") else []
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
            _log.warning("%s. It is left out of sampling_defaults.", settings.invalid(key, expected))
        elif value not in (off, -1):  # vLLM switches top_k off with -1.
            found[key] = int(value) if key == "top_k" else float(value)
    return found
