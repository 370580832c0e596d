"""From a checkpoint's `config.json` to the decoder's settings.

A key means what it means to transformers for that family. A file that contradicts itself is refused.
"""

import dataclasses
import functools
from typing import Any

import jax

from jax_kv.layer import Attention, Transform
from jax_kv.models.families import FAMILIES, Family
from jax_kv.models.generation_config import GenerationConfig, read_generation_config
from jax_kv.models.hub import Source
from jax_kv.models.rope_config import context_of, read_ropes
from jax_kv.models.settings import MAX_COUNT, Settings
from jax_kv.rope import RoPE

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
ACTIVATIONS: dict[str, Transform] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(_TANH_GELUS, jax.nn.gelu),
}

# Keys for features that the decoder lacks, each with the value that turns the feature off. So does null.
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
    "configuration_files": [],  # Other files, which transformers reads in place of this one.
}

_QUANTISATION_KEYS = "quantization_config", "quantization", "compression_config"
_CLASS_ENDINGS = "ForCausalLM", "Model", "TextModel", "ForConditionalGeneration"
_CLASSES = tuple(
    f"{family.architecture}{ending}".lower() for family in FAMILIES.values() for ending in _CLASS_ENDINGS
)
_LAYER_TYPES = "full_attention", "sliding_attention"
_MAX_LAYERS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder's architecture and sizes. It is hashable, so that compiled programs can be keyed on it."""

    model_type: str
    vocab_size: int
    max_length: int
    attention: Attention  # With no window or RoPE: each layer has its own.
    windows: tuple[int | None, ...]
    ropes: tuple[RoPE | None, ...]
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


def read_config(source: Source, implementation: str | None) -> tuple[Config, GenerationConfig]:
    """Reads `config.json` and `generation_config.json`, and refuses what the decoder does not support."""
    outer = Settings(f"config.json of {source.name}", source.read_json("config.json"))
    model_type = outer.choice("model_type", FAMILIES)
    family = FAMILIES[model_type]
    values = _text_values(outer) if family.multimodal else outer.values
    values = {key: value for key, value in values.items() if key not in family.aliases}
    settings = Settings(outer.where, values, family.defaults, family.aliases)
    _refuse_unsupported(settings)
    _check_classes(outer, family)

    def has_bias(bias: bool | str) -> bool:
        return bias if isinstance(bias, bool) else settings.flag(bias)

    layers = settings.count("num_hidden_layers", most=_MAX_LAYERS)
    attention = _attention(settings, family, implementation)
    ropes = read_ropes(settings, family, attention.head_dim)
    max_length = min(context_of(settings, rope) for rope in ropes)
    rotated = _layers_with_rope(settings, family, layers)
    sliding = _sliding_layers(settings, family, rotated)
    _check_window(settings, family, sliding)
    window = _window(settings, family)
    activation = settings.choice("hidden_act", ACTIVATIONS)
    may_be_parallel = "use_parallel_residual" in family.defaults
    config = Config(
        model_type=model_type,
        vocab_size=settings.count("vocab_size"),
        max_length=max_length,
        attention=attention,
        windows=tuple(window if slides else None for slides in sliding),
        ropes=tuple(
            ropes[slides] if rotates else None for slides, rotates in zip(sliding, rotated, strict=True)
        ),
        mlp_features=settings.count("intermediate_size"),
        activation=family.activations.get(activation, activation),
        epsilon=settings.positive("rms_norm_eps"),
        qkv_bias=has_bias(family.qkv_bias),
        out_bias=has_bias(family.out_bias),
        mlp_bias=has_bias(family.mlp_bias),
        parallel_residual=may_be_parallel and settings.flag("use_parallel_residual"),
        tied_head=settings.flag("tie_word_embeddings"),
        logit_softcap=_softcap(settings, "final_logit_softcapping"),
    )
    return config, read_generation_config(source, settings)


def _text_values(outer: Settings) -> dict[str, Any]:
    """The settings of a multimodal checkpoint's text model. Some top-level keys override `text_config`."""
    text = Settings(f"text_config in {outer.where}", outer.section("text_config"))
    if text.get("model_type") not in (None, f"{outer.get('model_type')}_text"):
        raise text.unsupported("model_type", "Load the text model alone, if its family is supported")
    shared = "eos_token_id", "configuration_files", *_QUANTISATION_KEYS
    stated = {key: outer.get(key) for key in shared if outer.get(key) is not None}
    return {**text.values, **stated, "tie_word_embeddings": outer.get("tie_word_embeddings")}


def _refuse_unsupported(settings: Settings) -> None:
    for key in _QUANTISATION_KEYS:
        if settings.get(key):
            raise settings.unsupported(key, "The checkpoint is quantised: load the one that it was made from")
    for key, off in _ABSENT_FEATURES.items():
        if settings.get(key) not in (None, off):
            raise settings.unsupported(key, "Ignoring it would change the model's results")


def _check_classes(settings: Settings, family: Family) -> None:
    """Refuses a model for another task, or one that needs its own code. `model_type` chooses the family.

    A trainer may save its wrapper's name, such as FSDPLlamaForCausalLM. A prefix is taken for one of those,
    unless `auto_map` shows that the checkpoint defines the class itself.
    """
    causal = f"{family.architecture}ForCausalLM"
    classes = settings.get("architectures") or [causal]
    own_classes = {str(path).rpartition(".")[2].lower() for path in settings.section("auto_map").values()}
    names = [str(name).lower() for name in (classes if isinstance(classes, list) else [classes])]
    if not any(name in _CLASSES or (name.endswith(_CLASSES) and name not in own_classes) for name in names):
        raise settings.unsupported("architectures", f"Load a {causal} checkpoint; its own code is never run")


def _attention(settings: Settings, family: Family, implementation: str | None) -> Attention:
    width = settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    if settings.get("head_dim") is None and width % heads:
        raise settings.invalid("hidden_size", f"a multiple of num_attention_heads ({heads})")
    head_dim = settings.count("head_dim", width // heads, most=MAX_COUNT // heads)
    kv_heads = settings.count("num_key_value_heads") if settings.is_on("num_key_value_heads") else heads
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    scaled = "query_pre_attn_scalar" in family.defaults
    return Attention.create(
        width,
        heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        rope=None,
        scale=settings.positive("query_pre_attn_scalar") ** -0.5 if scaled else None,
        window=None,
        softcap=_softcap(settings, "attn_logit_softcapping"),
        implementation=implementation,
    )


def _softcap(settings: Settings, key: str) -> float | None:
    return settings.positive(key) if settings.is_on(key) else None


def _layers_with_rope(settings: Settings, family: Family, layers: int) -> list[bool]:
    """Whether each layer has RoPE. Despite its name, `no_rope_layers` has 1 for a layer with RoPE."""
    if "no_rope_layer_interval" not in family.defaults:
        return [True] * layers
    listed = settings.get("no_rope_layers")
    if listed is None:
        return _all_but_every(settings.count("no_rope_layer_interval"), layers)
    if not isinstance(listed, list) or len(listed) < layers or any(each not in (0, 1) for each in listed):
        raise settings.invalid("no_rope_layers", f"a list with 0 or 1 for each of the {layers} layers")
    return [bool(each) for each in listed[:layers]]


def _sliding_layers(settings: Settings, family: Family, rotated: list[bool]) -> list[bool]:
    """Whether each layer is a sliding-window layer. The window itself may still be turned off."""
    layers = len(rotated)
    if "layer_types" in family.defaults and (listed := _read_layer_types(settings, layers)):
        return listed
    match family.windowed:
        case "even":
            return _all_but_every(2, layers)
        case "pattern":
            return _all_but_every(settings.count("sliding_window_pattern"), layers)
        case "upper":
            return [layer >= settings.count("max_window_layers", least=0) for layer in range(layers)]
        case "unrotated":
            return [settings.flag("use_sliding_window") and not each for each in rotated]
    return [family.windowed == "all"] * layers


def _all_but_every(nth: int, layers: int) -> list[bool]:
    return [(layer + 1) % nth != 0 for layer in range(layers)]


def _read_layer_types(settings: Settings, layers: int) -> list[bool] | None:
    """Whether `layer_types` calls each layer a sliding-window layer, or None without that key."""
    listed = settings.get("layer_types")
    if listed is None:
        return None
    if not isinstance(listed, list) or len(listed) != layers:
        raise settings.invalid("layer_types", f"a list with an entry for each of the {layers} layers")
    if unknown := [kind for kind in listed if kind not in _LAYER_TYPES]:
        supported = ", ".join(_LAYER_TYPES)
        raise settings.unsupported("layer_types", f"It has {unknown[0]!r}. Supported: {supported}")
    return [kind == "sliding_attention" for kind in listed]


def _check_window(settings: Settings, family: Family, sliding: list[bool]) -> None:
    """Refuses a window in other layers than those in which the family has one, if a text can outgrow it.

    transformers' cache follows `layer_types` and `sliding_window` in every family, but its masks do not.
    """
    if "layer_types" in family.defaults:
        return
    stated = _read_layer_types(settings, len(sliding)) or [True] * len(sliding)
    context = settings.count("max_position_embeddings")
    if stated == sliding or settings.count("sliding_window", context) >= context:
        return
    if family.windowed == "none":
        raise settings.unsupported("sliding_window", f"{family.architecture} has no window: set it to null")
    raise settings.unsupported(
        "layer_types",
        f"{family.architecture} has its sliding_window in every layer: remove layer_types, or set "
        "sliding_window to null for no window",
    )


def _window(settings: Settings, family: Family) -> int | None:
    enabled = family.windowed != "upper" or settings.flag("use_sliding_window")
    return settings.count("sliding_window") if enabled and settings.is_on("sliding_window") else None
