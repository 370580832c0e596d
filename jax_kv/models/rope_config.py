"""From a checkpoint's `config.json` to its RoPE, and the context that a scaling gives it."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

from jax_kv.models.families import Family
from jax_kv.models.settings import Settings
from jax_kv.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRoPEScaling,
    RoPE,
    Scaling,
    YaRNScaling,
    yarn_gain,
)

_log = logging.getLogger(__name__)

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", _ORIGINAL_LENGTH}
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
    "dynamic": {"factor"},
    "longrope": {"factor", "short_factor", "long_factor", "attention_factor"},
}
_LAYER_KINDS = "full_attention", "sliding_attention"
_UNSUPPORTED_KEYS = "mrope_section", *_LAYER_KINDS


def read_ropes(settings: Settings, family: Family, head_dim: int) -> tuple[RoPE, RoPE]:
    """The RoPE of the full-attention layers, and of the sliding-window layers. Only Gemma 3's differ.

    transformers 5 has everything in `rope_parameters`; 4 has `rope_scaling` and keys at the top.
    """
    if "rope_local_base_freq" in family.defaults:
        full, sliding = _read_sections_by_kind(settings, family)
        return _rope(settings, family, head_dim, full), _rope(settings, family, head_dim, sliding)
    rope = _rope(settings, family, head_dim, _read_only_section(settings))
    return rope, rope


def context_of(settings: Settings, rope: RoPE) -> int:
    """The longest context under `rope`.

    A scaling is commonly switched on by hand, with `max_position_embeddings` left as it was.
    """
    stated = settings.count("max_position_embeddings")
    if isinstance(rope.scaling, YaRNScaling):
        return max(stated, int(rope.scaling.factor * rope.scaling.original_length))
    if isinstance(rope.scaling, LinearScaling):
        return max(stated, int(rope.scaling.factor * stated))
    if isinstance(rope.scaling, LongRoPEScaling):
        return min(stated, rope.scaling.original_length)
    return stated


def _read_only_section(settings: Settings) -> Settings:
    """The settings of a RoPE that all layers share. `rope_scaling` replaces `rope_parameters` as a whole."""
    parameters = _section(settings, "rope_parameters")
    section = _section(settings, "rope_scaling") or parameters
    if settings.get(_ORIGINAL_LENGTH) is not None:  # Of the keys at the top, this one alone wins.
        section = section | {_ORIGINAL_LENGTH: settings.count(_ORIGINAL_LENGTH)}
    rope = _add_defaults(settings, section, "rope_theta")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in parameters and parameters[key] != rope.get(key):
            raise settings.unsupported(
                "rope_scaling",
                f"It replaces rope_parameters, whose {key} would be lost: move its keys into rope_parameters",
            )
    return rope


def _read_sections_by_kind(settings: Settings, family: Family) -> tuple[Settings, Settings]:
    """The settings for full attention, to which `rope_scaling` adds, and for sliding windows."""
    by_kind = Settings(f"rope_parameters in {settings.where}", _section(settings, "rope_parameters"))
    for key in sorted(by_kind.values.keys() - _LAYER_KINDS):
        raise by_kind.unsupported(
            key, f"{family.architecture} has a section for each of {' and '.join(_LAYER_KINDS)}"
        )
    full, sliding = (_section(by_kind, kind) for kind in _LAYER_KINDS)
    scaling = _section(settings, "rope_scaling")
    ignored = f"transformers ignores that for {family.architecture}"
    if "type" in scaling and settings.section("rope_scaling").get("rope_type") is None:
        raise settings.unsupported("rope_scaling", f"It has the key type, and {ignored}: rename it rope_type")
    ropes = (
        _add_defaults(settings, full | scaling, "rope_theta"),
        _add_defaults(settings, sliding, "rope_local_base_freq"),
    )
    for rope in ropes:
        if not rope.flag("truncate", True):
            raise rope.unsupported("truncate", f"Remove it, since {ignored}")
    return ropes


def _section(settings: Settings, key: str) -> dict[str, Any]:
    """An object's entries that are not null, with the older key `type` also given as `rope_type`."""
    stated = settings.section(key)
    section = {name: value for name, value in stated.items() if value is not None}
    if "truncate" in stated:  # transformers takes this one's null for false.
        section.setdefault("truncate", False)
    return ({"rope_type": section["type"]} if "type" in section else {}) | section


def _add_defaults(settings: Settings, section: Mapping[str, Any], theta_key: str) -> Settings:
    outer = {
        "rope_type": "default",
        "rope_theta": settings.positive(theta_key),
        "partial_rotary_factor": settings.positive("partial_rotary_factor", 1.0),
        _ORIGINAL_LENGTH: settings.count("max_position_embeddings"),
    }
    return Settings(f"RoPE in {settings.where}", section, outer)


def _check_keys(rope: Settings, kind: str) -> None:
    """As in transformers, a key that is no setting of the scaling is ignored with a warning."""
    unread = sorted(rope.values.keys() - _ROPE_KEYS - _SCALING_KEYS[kind])
    for key in unread:
        lacks_type = key == "factor" and rope.get(key) != 1 and "rope_type" not in rope.values
        if lacks_type or key in _UNSUPPORTED_KEYS:
            raise rope.unsupported(key, f"It is no setting of rope_type {kind!r}")
    if unread:
        _log.warning("%s: rope_type %r does not read %s.", rope.where, kind, json.dumps(unread))


def _rope(settings: Settings, family: Family, head_dim: int, rope: Settings) -> RoPE:
    kind = family.rope_types[rope.choice("rope_type", family.rope_types)]
    _check_keys(rope, kind)
    fraction = rope.positive("partial_rotary_factor")
    if fraction != 1 and "partial_rotary_factor" not in family.defaults:
        raise rope.unsupported("partial_rotary_factor", f"{family.architecture} rotates whole heads")
    rotary_dim = int(head_dim * fraction)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise rope.invalid(
            "partial_rotary_factor", f"such that an even part of head_dim ({head_dim}) is rotated"
        )
    theta = rope.positive("rope_theta")
    if kind == "yarn" and theta <= 1:
        raise rope.invalid("rope_theta", "above 1 for YaRN")
    scaling = _scaling(rope, kind, settings.count("max_position_embeddings"), rotary_dim // 2)
    return RoPE(theta=theta, rotary_dim=rotary_dim, scaling=scaling)


def _scaling(rope: Settings, kind: str, max_length: int, pairs: int) -> Scaling | None:
    if kind == "default":
        return None
    if kind == "dynamic":  # Like LongRoPE it turns every position anew past the context, and none before.
        return LongRoPEScaling((1.0,) * pairs, max_length, attention_factor=1.0)
    if kind == "longrope":
        return _read_longrope(rope, max_length, pairs)
    if kind == "linear":
        return LinearScaling(rope.positive("factor"))
    original = rope.count(_ORIGINAL_LENGTH)
    if kind == "llama3":
        low = rope.positive("low_freq_factor")
        high = rope.positive("high_freq_factor")
        if low >= high:
            raise rope.invalid("low_freq_factor", f"less than high_freq_factor ({high})")
        return Llama3Scaling(rope.positive("factor"), original, low, high)
    factor = rope.positive("factor", max_length / original if max_length > original else None)
    gain = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, rope.positive("mscale")) / yarn_gain(factor, rope.positive("mscale_all_dim"))
    return YaRNScaling(
        factor,
        original,
        beta_fast=rope.positive("beta_fast", YaRNScaling.beta_fast),
        beta_slow=rope.positive("beta_slow", YaRNScaling.beta_slow),
        attention_factor=rope.positive("attention_factor", gain),
        truncate=rope.flag("truncate", YaRNScaling.truncate),
    )


def _read_longrope(rope: Settings, max_length: int, pairs: int) -> LongRoPEScaling:
    listed = rope.get("short_factor")
    if not isinstance(listed, list) or len(listed) != pairs:
        raise rope.invalid("short_factor", f"a list with a number for each of the {pairs} rotated pairs")
    entries = Settings(rope.where, {f"short_factor[{pair}]": each for pair, each in enumerate(listed)})
    factors = tuple(map(entries.positive, entries.values))
    original = rope.count(_ORIGINAL_LENGTH, least=2)
    stretch = max(rope.positive("factor", max_length / original), 1.0)
    gain = math.sqrt(1 + math.log(stretch, original))
    return LongRoPEScaling(factors, original, rope.positive("attention_factor", gain))
