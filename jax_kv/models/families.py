"""The model families, as data: what each one's `config.json` means, and what it calls its tensors.

A new family is one entry in `FAMILIES`, and one in the `CASES` of `parity_tests/test_transformers.py`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from jax_kv.models.settings import Json

LAYER_TYPES = "full_attention", "sliding_attention"
_ROPE_TYPES = {name: name for name in ("default", "linear", "llama3", "yarn", "dynamic", "longrope")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Names:
    """Tensor names, less `.weight` and `.bias`. None: the family has no such part. Llama's by default."""

    roots: tuple[str, ...] = ("model.",)  # The possible prefixes. A model saved headless may have none.
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    heads: tuple[str, ...] = ("lm_head",)  # The head's possible names, which take no root.
    not_text: tuple[str, ...] = ()  # The modules of a multimodal checkpoint that are left unread.

    # Within a layer. Parts with the same name are fused in one tensor, in the order here.
    fused_by_head: bool = False  # Whether query, key and value alternate head by head in their tensor.
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    out: str = "self_attn.o_proj"
    query_norm: str | None = None
    key_norm: str | None = None
    attention_post_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_post_norm: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How a family differs from Llama.

    Attributes:
        architecture: The start of its class names in `architectures`.
        multimodal: Whether its settings stand under `text_config`.
        defaults: The keys that it reads, each with the value that transformers gives it when omitted.
        aliases: Its own spellings of those keys. As in transformers, the usual spelling is then ignored.
        activations: Activation names that mean another in this family.
        qkv_bias: Whether the projections have a bias, or the key that says so; likewise the next two.
        norm: RMS norm; RMS norm whose stored scale is 1 less than the one applied; or layer norm.
        scale_embedding: Whether embeddings are multiplied by the root of their width.
        rope_types: The names that it takes for a scaling of RoPE, each with the scaling that it means.
        windowed: The layers that `sliding_window` applies to, unless it reads `layer_types` and that lists
            them. "pattern" is all but every `sliding_window_pattern`-th. If `use_sliding_window` is set,
            "upper" is those from `max_window_layers` on, and "unrotated" those without RoPE.
    """

    architecture: str
    multimodal: bool = False
    defaults: Mapping[str, Json]
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    activations: Mapping[str, str] = dataclasses.field(default_factory=dict)
    names: Names = Names()
    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    norm: Literal["rms", "rms_offset", "layer"] = "rms"
    scale_embedding: bool = False
    rope_types: Mapping[str, str] = dataclasses.field(default_factory=_ROPE_TYPES.copy)
    windowed: Literal["none", "all", "even", "pattern", "upper", "unrotated"] = "none"

    def reads(self, key: str) -> bool:
        return key in self.defaults


_LLAMA: dict[str, Json] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
    "attention_bias": False,
}
_mistral = Family(
    architecture="Mistral",
    defaults=_LLAMA
    | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "layer_types": None,
    },
    qkv_bias=False,
    out_bias=False,
    windowed="all",
)
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA: dict[str, Json] = _LLAMA | {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_gemma = Family(
    architecture="Gemma",
    defaults=_GEMMA,
    activations={"gelu": "gelu_pytorch_tanh"},  # The first releases say "gelu" and mean the approximation.
    norm="rms_offset",
    scale_embedding=True,
)
_GEMMA2: dict[str, Json] = _GEMMA | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "layer_types": None,
    "query_pre_attn_scalar": 256,
}
_gemma2 = dataclasses.replace(
    _gemma,
    architecture="Gemma2",
    defaults=_GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    aliases={"hidden_act": "hidden_activation"},
    activations={},
    names=Names(
        attention_post_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_post_norm="post_feedforward_layernorm",
    ),
    windowed="even",
)
# transformers never caps Gemma 3's attention scores, and caps its logits only in the model for text alone.
_GEMMA3: dict[str, Json] = _GEMMA2 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}
_gemma3 = dataclasses.replace(
    _gemma2,
    architecture="Gemma3",
    defaults=_GEMMA3 | {"final_logit_softcapping": None},
    names=dataclasses.replace(
        _gemma2.names,
        roots=("model.", "language_model.model.", "model.language_model.", "language_model."),
        heads=("lm_head", "language_model.lm_head"),
        not_text=("vision_tower", "multi_modal_projector"),
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
    ),
    windowed="pattern",
)

FAMILIES = {
    "llama": Family(architecture="Llama", defaults=_LLAMA | {"mlp_bias": False}, mlp_bias="mlp_bias"),
    "mistral": _mistral,
    # transformers gives this name to a Mistral that has `layer_types`, and saves it so.
    "ministral": dataclasses.replace(_mistral, architecture="Ministral"),
    "qwen2": Family(architecture="Qwen2", defaults=_QWEN, qkv_bias=True, out_bias=False, windowed="upper"),
    "qwen3": Family(
        architecture="Qwen3",
        defaults=_QWEN | {"head_dim": 128},
        names=Names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
        windowed="upper",
    ),
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": dataclasses.replace(_gemma3, multimodal=True, defaults=_GEMMA3),
    "phi3": Family(
        architecture="Phi3",
        defaults=_LLAMA
        | {
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "eos_token_id": 32000,
            "sliding_window": None,
            "partial_rotary_factor": 1.0,
        },
        names=Names(
            query="self_attn.qkv_proj",
            key="self_attn.qkv_proj",
            value="self_attn.qkv_proj",
            gate="mlp.gate_up_proj",
            up="mlp.gate_up_proj",
        ),
        qkv_bias=False,
        out_bias=False,
        rope_types={"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"},
        windowed="all",
    ),
    "smollm3": Family(
        architecture="SmolLM3",
        defaults=_LLAMA
        | {
            "vocab_size": 128256,
            "hidden_size": 2048,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "eos_token_id": 128001,
            "mlp_bias": False,
            "use_sliding_window": False,
            "sliding_window": None,
            "layer_types": None,
            "no_rope_layer_interval": 4,
        },
        mlp_bias="mlp_bias",
        windowed="unrotated",
    ),
    "starcoder2": Family(
        architecture="Starcoder2",
        defaults=_LLAMA
        | {
            "vocab_size": 49152,
            "hidden_size": 3072,
            "intermediate_size": 12288,
            "num_hidden_layers": 30,
            "num_attention_heads": 24,
            "num_key_value_heads": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "eos_token_id": 50256,
            "sliding_window": None,
            "use_bias": True,
        },
        aliases={"rms_norm_eps": "norm_epsilon"},
        names=Names(gate=None, up="mlp.c_fc", down="mlp.c_proj"),
        qkv_bias="use_bias",
        out_bias="use_bias",
        mlp_bias="use_bias",
        norm="layer",
        windowed="all",
    ),
    "gpt_neox": Family(
        architecture="GPTNeoX",
        defaults={key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"}
        | {
            "vocab_size": 50432,
            "hidden_size": 6144,
            "intermediate_size": 24576,
            "num_hidden_layers": 44,
            "num_attention_heads": 64,
            "hidden_act": "gelu",
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "partial_rotary_factor": 0.25,
            "use_parallel_residual": True,
        },
        aliases={
            "rms_norm_eps": "layer_norm_eps",
            "rope_theta": "rotary_emb_base",
            "partial_rotary_factor": "rotary_pct",
        },
        names=Names(
            roots=("gpt_neox.",),
            embedding="embed_in",
            final_norm="final_layer_norm",
            heads=("embed_out", "lm_head"),
            fused_by_head=True,
            query="attention.query_key_value",
            key="attention.query_key_value",
            value="attention.query_key_value",
            out="attention.dense",
            gate=None,
            up="mlp.dense_h_to_4h",
            down="mlp.dense_4h_to_h",
        ),
        mlp_bias=True,
        norm="layer",
    ),
}
