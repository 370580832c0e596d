"""From a checkpoint's `config.json` to the decoder's settings."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from jax_kv.layers.attention import Attention, Transform
from jax_kv.layers.rope import LinearScaling, Llama3Scaling, RoPE, Scaling, YaRNScaling, yarn_gain
from jax_kv.models.families import FAMILIES, Family
from jax_kv.models.hub import Source
from jax_kv.models.settings import Settings

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
ACTIVATIONS: dict[str, Transform] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(_TANH_GELUS, jax.nn.gelu),
}

# Keys for what the decoder does not do, each with the value that turns it off, as null does.
_ABSENT_FEATURES: dict[str, Any] = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": {},
    "per_layer_config": {},
    "pruned_heads": {},
}

_ROPE_ALIASES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", _ORIGINAL_LENGTH}
_SCALING_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """All that sets one decoder apart from another, but for the values of its weights."""

    model_type: str
    vocab_size: int
    max_length: int
    attention: Attention  # With no window: each layer has its own.
    windows: tuple[int | None, ...]
    mlp_features: int
    activation: str
    epsilon: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    parallel_residual: bool
    tied_head: bool
    logit_softcap: float | None

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]


def read_config(source: Source, implementation: str | None) -> tuple[Config, tuple[int, ...]]:
    """A checkpoint's settings and its stop tokens."""
    where, values = f"config.json of {source.name}", source.read_json("config.json")
    model_type = Settings(where, values).choice("model_type", FAMILIES)
    family = FAMILIES[model_type]
    settings = Settings(where, values, family.defaults, {**_ROPE_ALIASES, **family.aliases})
    _refuse_unsupported(settings, family)

    def has(bias: bool | str) -> bool:
        return bias if isinstance(bias, bool) else settings.flag(bias)

    attention = _attention(settings, family, implementation)
    max_length = settings.count("max_position_embeddings")
    if attention.rope is not None and isinstance(scaling := attention.rope.scaling, YaRNScaling):
        # YaRN is commonly switched on by hand, with max_position_embeddings left as it was.
        max_length = max(max_length, int(scaling.factor * scaling.original_length))
    activation = settings.choice("hidden_act", ACTIVATIONS)
    config = Config(
        model_type=model_type,
        vocab_size=settings.count("vocab_size"),
        max_length=max_length,
        attention=attention,
        windows=_windows(settings, family, max_length),
        mlp_features=settings.count("intermediate_size"),
        activation=family.activations.get(activation, activation),
        epsilon=settings.positive("rms_norm_eps"),
        qkv_bias=has(family.qkv_bias),
        out_bias=has(family.out_bias),
        mlp_bias=has(family.mlp_bias),
        parallel_residual="use_parallel_residual" in family.defaults and has("use_parallel_residual"),
        tied_head=settings.flag("tie_word_embeddings"),
        logit_softcap=_softcap(settings, "final_logit_softcapping"),
    )
    return config, _stop_tokens(source, settings, config.vocab_size)


def _refuse_unsupported(settings: Settings, family: Family) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if settings.get(key):
            raise settings.unsupported(key, "The checkpoint is quantised: load the one that it was made from")
    for key, off in _ABSENT_FEATURES.items():
        if settings.get(key) not in (None, off):
            raise settings.unsupported(key, "Ignoring it would change the model's results")
    causal = f"{family.architecture}ForCausalLM"
    known = {causal.lower(), f"{family.architecture}Model".lower()}
    classes = settings.get("architectures") or [causal]
    if known.isdisjoint(str(name).lower() for name in (classes if isinstance(classes, list) else [classes])):
        raise settings.unsupported("architectures", f"Load a {causal} checkpoint; its own code is never run")


def _attention(settings: Settings, family: Family, implementation: str | None) -> Attention:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    if settings.get("head_dim") is None and width % heads:
        raise settings.invalid("hidden_size", f"a multiple of num_attention_heads ({heads})")
    head_dim = settings.count("head_dim", width // heads)
    kv_heads = settings.count("num_key_value_heads") if settings.optional("num_key_value_heads") else heads
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    scaled = "query_pre_attn_scalar" in family.defaults
    return Attention.create(
        width,
        heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        rope=_rope(settings, family, head_dim),
        scale=settings.positive("query_pre_attn_scalar") ** -0.5 if scaled else None,
        window=None,
        softcap=_softcap(settings, "attn_logit_softcapping"),
        implementation=implementation,
    )


def _softcap(settings: Settings, key: str) -> float | None:
    return settings.positive(key) if settings.optional(key) else None


def _rope(settings: Settings, family: Family, head_dim: int) -> RoPE:
    """transformers 5 has everything in `rope_parameters`; 4 has `rope_scaling` and keys at the top."""
    sections = [_rope_section(settings, key) for key in ("rope_parameters", "rope_scaling")]
    outer = {
        "rope_type": "default",
        "rope_theta": settings.positive("rope_theta"),
        "partial_rotary_factor": settings.positive("partial_rotary_factor", 1.0),
        _ORIGINAL_LENGTH: settings.count(_ORIGINAL_LENGTH, settings.count("max_position_embeddings")),
    }
    rope = Settings(f"RoPE in {settings.where}", sections[0] | sections[1], outer)
    kind = rope.choice("rope_type", _SCALING_KEYS)
    for key in sorted(rope.values.keys() - _ROPE_KEYS - _SCALING_KEYS[kind]):
        if (key, rope.get(key)) != ("factor", 1):
            raise rope.unsupported(key, f"It is no setting of rope_type {kind!r}")

    share = rope.positive("partial_rotary_factor")
    if share != 1 and "partial_rotary_factor" not in family.defaults:
        raise rope.unsupported("partial_rotary_factor", f"{family.architecture} rotates whole heads")
    rotary_dim = int(head_dim * share)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise rope.invalid("partial_rotary_factor", f"such that an even part of head_dim ({head_dim}) turns")
    scaling = _scaling(rope, kind, settings.count("max_position_embeddings"))
    return RoPE(theta=rope.positive("rope_theta"), rotary_dim=rotary_dim, scaling=scaling)


def _rope_section(settings: Settings, key: str) -> dict[str, Any]:
    section = {name: value for name, value in settings.section(key).items() if value is not None}
    return ({"rope_type": section["type"]} if "type" in section else {}) | section


def _scaling(rope: Settings, kind: str, max_length: int) -> Scaling | None:
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(rope.positive("factor"))
    original = rope.count(_ORIGINAL_LENGTH)
    if kind == "llama3":
        return Llama3Scaling(
            rope.positive("factor"), original, *map(rope.positive, ("low_freq_factor", "high_freq_factor"))
        )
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


def _windows(settings: Settings, family: Family, max_length: int) -> tuple[int | None, ...]:
    """Each layer's window, or None where it sees everything."""
    layers = settings.count("num_hidden_layers")
    if family.windowed == "none" and settings.count("sliding_window", max_length) < max_length:
        raise settings.unsupported("sliding_window", f"{family.architecture} has no window: set it to null")
    enabled = family.windowed != "upper" or settings.flag("use_sliding_window")
    window = settings.count("sliding_window") if enabled and settings.optional("sliding_window") else None

    kinds: Mapping[str, int | None] = {"full_attention": None, "sliding_attention": window}
    listed = settings.get("layer_types")
    if listed is None:
        first = settings.count("max_window_layers", least=0) if family.windowed == "upper" else 0
        windowed = range(first, layers, 2 if family.windowed == "even" else 1)
        return tuple(window if layer in windowed else None for layer in range(layers))
    if not isinstance(listed, list) or len(listed) != layers:
        raise settings.invalid("layer_types", f"a list with an entry for each of the {layers} layers")
    if unknown := sorted(set(map(str, listed)) - kinds.keys()):
        raise settings.unsupported("layer_types", f"It has {unknown[0]}. Supported: {', '.join(kinds)}")
    return tuple(kinds[kind] for kind in listed)


def _stop_tokens(source: Source, settings: Settings, vocab_size: int) -> tuple[int, ...]:
    key, file = "eos_token_id", "generation_config.json"
    if file in source.files and (values := source.read_json(file)).get(key) is not None:
        settings = Settings(f"{file} of {source.name}", values)
    elif not settings.optional(key):
        return ()
    value = settings.get(key)
    ids = value if isinstance(value, list) else [value]
    if any(type(token) not in (int, float) or token % 1 for token in ids):
        raise settings.invalid(key, "a token id or a list of them")
    # A family's default can lie outside a smaller vocabulary, where it can never be produced.
    return tuple(int(token) for token in dict.fromkeys(ids) if 0 <= token < vocab_size)
