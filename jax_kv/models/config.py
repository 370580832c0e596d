"""From a checkpoint's `config.json` to the decoder's settings.

A key means what it means to transformers for that family, so another family's key is ignored. One that is
omitted or null takes the family's default, except that null turns off a window, a soft cap, grouped heads or
the stop token. A file that contradicts itself is refused.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax

from jax_kv.layer import Attention, Transform
from jax_kv.models.families import FAMILIES, LAYER_TYPES, Family
from jax_kv.models.generation_config import GenerationConfig, read_generation_config
from jax_kv.models.hub import Source
from jax_kv.models.rope_config import max_length_of, read_ropes
from jax_kv.models.settings import MAX_COUNT, Json, Settings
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
_ABSENT_FEATURES: dict[str, Json] = {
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
    outer = source.read_settings("config.json", required=True)
    model_type = outer.get_choice("model_type", FAMILIES)
    family = FAMILIES[model_type]
    values = _select_text_model(outer) if family.multimodal else outer.values
    values = {key: value for key, value in values.items() if key not in family.aliases}
    settings = Settings(outer.where, values, family.defaults, family.aliases)
    _check_features(settings)
    _check_classes(outer, family)
    return _read_architecture(settings, model_type, implementation), read_generation_config(source, settings)


def _read_architecture(settings: Settings, model_type: str, implementation: str | None) -> Config:
    family = FAMILIES[model_type]

    def has_bias(bias: bool | str) -> bool:
        return bias if isinstance(bias, bool) else settings.get_bool(bias)

    attention = _read_attention(settings, family, implementation)
    full_rope, sliding_rope = read_ropes(settings, family, attention.head_dim)
    rotates = _read_rope_layers(settings, family)
    slides = _read_sliding_layers(settings, family, rotates)
    _check_sliding_layers(settings, family, slides)
    window = _read_window(settings, family)
    ropes = [sliding_rope if layer_slides else full_rope for layer_slides in slides]
    activation = settings.get_choice("hidden_act", ACTIVATIONS)
    return Config(
        model_type=model_type,
        vocab_size=settings.get_int("vocab_size"),
        max_length=min(max_length_of(settings, full_rope), max_length_of(settings, sliding_rope)),
        attention=attention,
        windows=tuple(window if layer_slides else None for layer_slides in slides),
        ropes=tuple(rope if rotates[layer] else None for layer, rope in enumerate(ropes)),
        mlp_features=settings.get_int("intermediate_size"),
        activation=family.activations.get(activation, activation),
        epsilon=settings.get_positive("rms_norm_eps"),
        qkv_bias=has_bias(family.qkv_bias),
        out_bias=has_bias(family.out_bias),
        mlp_bias=has_bias(family.mlp_bias),
        parallel_residual=family.reads("use_parallel_residual")
        and settings.get_bool("use_parallel_residual"),
        tied_head=settings.get_bool("tie_word_embeddings"),
        logit_softcap=_read_softcap(settings, "final_logit_softcapping"),
    )


def _select_text_model(outer: Settings) -> Mapping[str, Json]:
    """The settings of a multimodal checkpoint's text model. Some top-level keys override `text_config`."""
    text = Settings(f"text_config in {outer.where}", outer.get_object("text_config"))
    if text.get("model_type") not in (None, f"{outer.get('model_type')}_text"):
        raise text.unsupported("model_type", "Load the text model alone, if its family is supported")
    shared = "eos_token_id", "configuration_files", *_QUANTISATION_KEYS
    stated = {key: outer.get(key) for key in shared if outer.get(key) is not None}
    return {**text.values, **stated, "tie_word_embeddings": outer.get("tie_word_embeddings")}


def _check_features(settings: Settings) -> None:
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
    own_classes = {str(path).rpartition(".")[2].lower() for path in settings.get_object("auto_map").values()}
    names = [str(name).lower() for name in (classes if isinstance(classes, list) else [classes])]
    if not any(name in _CLASSES or (name.endswith(_CLASSES) and name not in own_classes) for name in names):
        raise settings.unsupported("architectures", f"Load a {causal} checkpoint; its own code is never run")


def _read_attention(settings: Settings, family: Family, implementation: str | None) -> Attention:
    width = settings.get_int("hidden_size")
    heads = settings.get_int("num_attention_heads")
    if settings.get("head_dim") is None and width % heads:
        raise settings.invalid("hidden_size", f"a multiple of num_attention_heads ({heads})")
    head_dim = settings.get_int("head_dim", width // heads, most=MAX_COUNT // heads)
    kv_heads = settings.get_int("num_key_value_heads") if settings.is_on("num_key_value_heads") else heads
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    scaled = family.reads("query_pre_attn_scalar")
    return Attention.create(
        width,
        heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        rope=None,
        scale=settings.get_positive("query_pre_attn_scalar") ** -0.5 if scaled else None,
        window=None,
        softcap=_read_softcap(settings, "attn_logit_softcapping"),
        implementation=implementation,
    )


def _read_softcap(settings: Settings, key: str) -> float | None:
    return settings.get_positive(key) if settings.is_on(key) else None


def _read_rope_layers(settings: Settings, family: Family) -> list[bool]:
    """Whether each layer has RoPE. Despite its name, `no_rope_layers` has 1 for a layer with RoPE."""
    layers = settings.get_int("num_hidden_layers", most=_MAX_LAYERS)
    if not family.reads("no_rope_layer_interval"):
        return [True] * layers
    listed = settings.get("no_rope_layers")
    if listed is None:
        return _skip_every(settings.get_int("no_rope_layer_interval"), layers)
    if not isinstance(listed, list) or len(listed) < layers or any(each not in (0, 1) for each in listed):
        raise settings.invalid("no_rope_layers", f"a list with 0 or 1 for each of the {layers} layers")
    return [bool(each) for each in listed[:layers]]


def _read_sliding_layers(settings: Settings, family: Family, rotates: list[bool]) -> list[bool]:
    """Whether each layer is a sliding-window layer. The window itself may still be turned off."""
    layers = len(rotates)
    if family.reads("layer_types") and (listed := _read_layer_types(settings, layers)):
        return listed
    match family.windowed:
        case "even":
            return _skip_every(2, layers)
        case "pattern":
            return _skip_every(settings.get_int("sliding_window_pattern"), layers)
        case "upper":
            first = settings.get_int("max_window_layers", least=0)
            return [layer >= first for layer in range(layers)]
        case "unrotated":
            return [settings.get_bool("use_sliding_window") and not each for each in rotates]
    return [family.windowed == "all"] * layers


def _skip_every(nth: int, layers: int) -> list[bool]:
    return [(layer + 1) % nth != 0 for layer in range(layers)]


def _read_layer_types(settings: Settings, layers: int) -> list[bool] | None:
    """Whether `layer_types` calls each layer a sliding-window layer, or None without that key."""
    listed = settings.get("layer_types")
    if listed is None:
        return None
    if not isinstance(listed, list) or len(listed) != layers:
        raise settings.invalid("layer_types", f"a list with an entry for each of the {layers} layers")
    if unknown := [kind for kind in listed if kind not in LAYER_TYPES]:
        supported = ", ".join(LAYER_TYPES)
        raise settings.unsupported("layer_types", f"It has {unknown[0]!r}. Supported: {supported}")
    return [kind == "sliding_attention" for kind in listed]


def _check_sliding_layers(settings: Settings, family: Family, sliding: list[bool]) -> None:
    """Refuses a window in other layers than those in which the family has one, if a text can outgrow it.

    transformers' cache follows `layer_types` and `sliding_window` in every family, but its masks do not.
    """
    if family.reads("layer_types"):
        return
    stated = _read_layer_types(settings, len(sliding)) or [True] * len(sliding)
    context = settings.get_int("max_position_embeddings")
    if stated == sliding or settings.get_int("sliding_window", context) >= context:
        return
    if family.windowed == "none":
        raise settings.unsupported("sliding_window", f"{family.architecture} has no window: set it to null")
    raise settings.unsupported(
        "layer_types",
        f"{family.architecture} has its sliding_window in every layer: remove layer_types, or set "
        "sliding_window to null for no window",
    )


def _read_window(settings: Settings, family: Family) -> int | None:
    enabled = family.windowed != "upper" or settings.get_bool("use_sliding_window")
    return settings.get_int("sliding_window") if enabled and settings.is_on("sliding_window") else None
