"""From a checkpoint's `config.json` to its RoPE, and the context that a scaling gives it."""

import json
import logging
import math
from collections.abc import Mapping

from jax_kv.models.families import LAYER_TYPES, Family
from jax_kv.models.settings import Json, Settings
from jax_kv.rope import LinearScaling, Llama3Scaling, LongRoPEScaling, RoPE, Scaling, YaRNScaling, yarn_gain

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
_UNSUPPORTED_KEYS = "mrope_section", *LAYER_TYPES


def read_ropes(settings: Settings, family: Family, head_dim: int) -> tuple[RoPE, RoPE]:
    """The RoPE of the full-attention layers, and of the sliding-window layers. Only Gemma 3's differ.

    transformers 5 has everything in `rope_parameters`; 4 has `rope_scaling` and keys at the top.
    """
    if family.reads("rope_local_base_freq"):
        full, sliding = _read_sections_by_type(settings, family)
        return _read_rope(settings, family, head_dim, full), _read_rope(settings, family, head_dim, sliding)
    rope = _read_rope(settings, family, head_dim, _read_shared_section(settings))
    return rope, rope


def max_length_of(settings: Settings, rope: RoPE) -> int:
    """The longest context under `rope`.

    A scaling is commonly switched on by hand, with `max_position_embeddings` left as it was.
    """
    stated = settings.get_int("max_position_embeddings")
    if isinstance(rope.scaling, YaRNScaling):
        return max(stated, int(rope.scaling.factor * rope.scaling.original_length))
    if isinstance(rope.scaling, LinearScaling):
        return max(stated, int(rope.scaling.factor * stated))
    if isinstance(rope.scaling, LongRoPEScaling):
        return min(stated, rope.scaling.original_length)
    return stated


def _read_shared_section(settings: Settings) -> Settings:
    """The settings of a RoPE that all layers share. `rope_scaling` replaces `rope_parameters` as a whole."""
    parameters = _read_section(settings, "rope_parameters")
    section = _read_section(settings, "rope_scaling") or parameters
    if settings.get(_ORIGINAL_LENGTH) is not None:  # Of the keys at the top, this one alone wins.
        section = section | {_ORIGINAL_LENGTH: settings.get_int(_ORIGINAL_LENGTH)}
    rope = _add_defaults(settings, section, "rope_theta")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in parameters and parameters[key] != rope.get(key):
            raise settings.unsupported(
                "rope_scaling",
                f"It replaces rope_parameters, whose {key} would be lost: move its keys into rope_parameters",
            )
    return rope


def _read_sections_by_type(settings: Settings, family: Family) -> tuple[Settings, Settings]:
    """The settings for full attention, to which `rope_scaling` adds, and for sliding windows."""
    by_type = Settings(f"rope_parameters in {settings.where}", _read_section(settings, "rope_parameters"))
    for key in sorted(by_type.values.keys() - LAYER_TYPES):
        raise by_type.unsupported(
            key, f"{family.architecture} has a section for each of {' and '.join(LAYER_TYPES)}"
        )
    full = _read_section(by_type, "full_attention")
    sliding = _read_section(by_type, "sliding_attention")
    scaling = _read_section(settings, "rope_scaling")
    ignored = f"transformers ignores that for {family.architecture}"
    if "type" in scaling and settings.get_object("rope_scaling").get("rope_type") is None:
        raise settings.unsupported("rope_scaling", f"It has the key type, and {ignored}: rename it rope_type")
    ropes = (
        _add_defaults(settings, full | scaling, "rope_theta"),
        _add_defaults(settings, sliding, "rope_local_base_freq"),
    )
    for rope in ropes:
        if not rope.get_bool("truncate", True):
            raise rope.unsupported("truncate", f"Remove it, since {ignored}")
    return ropes


def _read_section(settings: Settings, key: str) -> dict[str, Json]:
    """An object's entries that are not null, with the older key `type` also given as `rope_type`."""
    stated = settings.get_object(key)
    section: dict[str, Json] = {name: value for name, value in stated.items() if value is not None}
    if "truncate" in stated:  # transformers takes this one's null for false.
        section.setdefault("truncate", False)
    if "type" in section:
        section.setdefault("rope_type", section["type"])
    return section


def _add_defaults(settings: Settings, section: Mapping[str, Json], theta_key: str) -> Settings:
    outer: dict[str, Json] = {
        "rope_type": "default",
        "rope_theta": settings.get_positive(theta_key),
        "partial_rotary_factor": settings.get_positive("partial_rotary_factor", 1.0),
        _ORIGINAL_LENGTH: settings.get_int("max_position_embeddings"),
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


def _read_rope(settings: Settings, family: Family, head_dim: int, rope: Settings) -> RoPE:
    kind = family.rope_types[rope.get_choice("rope_type", family.rope_types)]
    _check_keys(rope, kind)
    fraction = rope.get_positive("partial_rotary_factor")
    if fraction != 1 and not family.reads("partial_rotary_factor"):
        raise rope.unsupported("partial_rotary_factor", f"{family.architecture} rotates whole heads")
    rotary_dim = int(head_dim * fraction)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise rope.invalid(
            "partial_rotary_factor", f"such that an even part of head_dim ({head_dim}) is rotated"
        )
    theta = rope.get_positive("rope_theta")
    scaling = _read_scaling(rope, kind, settings.get_int("max_position_embeddings"), rotary_dim // 2)
    return RoPE(theta=theta, rotary_dim=rotary_dim, scaling=scaling)


def _read_scaling(rope: Settings, kind: str, max_length: int, pairs: int) -> Scaling | None:
    match kind:
        case "linear":
            return LinearScaling(rope.get_positive("factor"))
        case "llama3":
            return _read_llama3(rope)
        case "yarn":
            return _read_yarn(rope, max_length)
        case "longrope":
            return _read_longrope(rope, max_length, pairs)
        case "dynamic":  # Like LongRoPE, it changes every position past the context and none within it.
            return LongRoPEScaling((1.0,) * pairs, max_length, attention_factor=1.0)
    return None


def _read_llama3(rope: Settings) -> Llama3Scaling:
    low = rope.get_positive("low_freq_factor")
    high = rope.get_positive("high_freq_factor")
    if low >= high:
        raise rope.invalid("low_freq_factor", f"less than high_freq_factor ({high})")
    return Llama3Scaling(rope.get_positive("factor"), rope.get_int(_ORIGINAL_LENGTH), low, high)


def _read_yarn(rope: Settings, max_length: int) -> YaRNScaling:
    if rope.get_positive("rope_theta") <= 1:
        raise rope.invalid("rope_theta", "above 1 for YaRN")
    original = rope.get_int(_ORIGINAL_LENGTH)
    factor = rope.get_positive("factor", max_length / original if max_length > original else None)
    gain = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, rope.get_positive("mscale"))
        gain /= yarn_gain(factor, rope.get_positive("mscale_all_dim"))
    return YaRNScaling(
        factor,
        original,
        beta_fast=rope.get_positive("beta_fast", YaRNScaling.beta_fast),
        beta_slow=rope.get_positive("beta_slow", YaRNScaling.beta_slow),
        attention_factor=rope.get_positive("attention_factor", gain),
        truncate=rope.get_bool("truncate", YaRNScaling.truncate),
    )


def _read_longrope(rope: Settings, max_length: int, pairs: int) -> LongRoPEScaling:
    listed = rope.get("short_factor")
    if not isinstance(listed, list) or len(listed) != pairs:
        raise rope.invalid("short_factor", f"a list with a number for each of the {pairs} rotated pairs")
    entries = Settings(rope.where, {f"short_factor[{pair}]": each for pair, each in enumerate(listed)})
    factors = tuple(map(entries.get_positive, entries.values))
    original = rope.get_int(_ORIGINAL_LENGTH, least=2)
    stretch = max(rope.get_positive("factor", max_length / original), 1.0)
    gain = math.sqrt(1 + math.log(stretch, original))
    return LongRoPEScaling(factors, original, rope.get_positive("attention_factor", gain))
