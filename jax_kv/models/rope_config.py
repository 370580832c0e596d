"""From a checkpoint's `config.json` to its RoPE, and the context that a scaling gives it."""

from collections.abc import Mapping
from typing import Any

from jax_kv.layers.rope import LinearScaling, Llama3Scaling, RoPE, Scaling, YaRNScaling, yarn_gain
from jax_kv.models.families import Family
from jax_kv.models.settings import Settings

ROPE_ALIASES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", _ORIGINAL_LENGTH}
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}


def read_ropes(settings: Settings, family: Family, head_dim: int) -> tuple[RoPE, RoPE]:
    """The RoPE of the full-attention layers, and of the sliding-window layers. Only Gemma 3's differ.

    transformers 5 has everything in `rope_parameters`; 4 has `rope_scaling` and keys at the top.
    """
    parameters, scaling = (_section(settings, key) for key in ("rope_parameters", "rope_scaling"))
    if "rope_local_base_freq" not in family.defaults:
        rope = _rope(settings, family, head_dim, parameters | scaling, "rope_theta")
        return rope, rope
    by_kind = Settings(f"rope_parameters in {settings.where}", parameters)
    kinds = "full_attention", "sliding_attention"
    for key in sorted(parameters.keys() - kinds):
        raise by_kind.unsupported(
            key, f"{family.architecture} has a section for each of {' and '.join(kinds)}"
        )
    full, sliding = (_section(by_kind, kind) for kind in kinds)
    return (
        _rope(settings, family, head_dim, full | scaling, "rope_theta"),
        _rope(settings, family, head_dim, sliding, "rope_local_base_freq"),
    )


def context_of(settings: Settings, rope: RoPE) -> int:
    """The longest context under `rope`.

    A scaling is commonly switched on by hand, with `max_position_embeddings` left as it was.
    """
    stated = settings.count("max_position_embeddings")
    if isinstance(rope.scaling, YaRNScaling):
        return max(stated, int(rope.scaling.factor * rope.scaling.original_length))
    if isinstance(rope.scaling, LinearScaling):
        return max(stated, int(rope.scaling.factor * stated))
    return stated


def _section(settings: Settings, key: str) -> dict[str, Any]:
    """An object's entries that are not null, with the older key `type` also given as `rope_type`."""
    section = {name: value for name, value in settings.section(key).items() if value is not None}
    return ({"rope_type": section["type"]} if "type" in section else {}) | section


def _rope(
    settings: Settings, family: Family, head_dim: int, section: Mapping[str, Any], theta_key: str
) -> RoPE:
    outer = {
        "rope_type": "default",
        "rope_theta": settings.positive(theta_key),
        "partial_rotary_factor": settings.positive("partial_rotary_factor", 1.0),
        _ORIGINAL_LENGTH: settings.count(_ORIGINAL_LENGTH, settings.count("max_position_embeddings")),
    }
    rope = Settings(f"RoPE in {settings.where}", section, outer)
    if rope.get("rope_type") in ("longrope", "su"):
        raise rope.unsupported(
            "rope_type",
            "It changes the keys in a cache as a text grows: load the model's short-context version",
        )
    kind = rope.choice("rope_type", family.rope_types)
    for key in sorted(rope.values.keys() - _ROPE_KEYS - _SCALING_KEYS[kind]):
        if (key, rope.get(key)) != ("factor", 1):
            raise rope.unsupported(key, f"It is no setting of rope_type {kind!r}")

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
    scaling = _scaling(rope, kind, settings.count("max_position_embeddings"))
    return RoPE(theta=theta, rotary_dim=rotary_dim, scaling=scaling)


def _scaling(rope: Settings, kind: str, max_length: int) -> Scaling | None:
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(rope.positive("factor"))
    original = rope.count(_ORIGINAL_LENGTH)
    if kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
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
