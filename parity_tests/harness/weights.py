"""Random weights for torch_ref's modules, and the same weights in the forms that jax_kv loads."""

import json
from pathlib import Path
from typing import Any, TypeVar

import jax
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from parity_tests.harness.devices import Random, device, to_jax
from torch_ref import Config
from torch_ref.blocks import Attention, Decoder

Module = TypeVar("Module", bound=nn.Module)

# From torch_ref's module names to transformers'.
_NAMES = {
    "embed": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
_FAMILY_NAMES = {
    "starcoder2": {"up": "c_fc", "down": "c_proj"},
    "gpt_neox": {
        "embed": "gpt_neox.embed_in",
        "blocks": "gpt_neox.layers",
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
        "attention": "attention",
        "out": "dense",
        "up": "dense_h_to_4h",
        "down": "dense_4h_to_h",
    },
}


def small_config(family: str, **changes: Any) -> Config:
    sizes = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 128, "num_layers": 2}
    heads = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 64}
    if family == "gpt_neox":
        heads |= {"num_kv_heads": 4, "rotary_fraction": 0.25}
    return Config(family=family, **sizes | heads | {"block_size": 192} | changes)


def randomised(module: Module, stored: torch.dtype, dtype: torch.dtype | None = None) -> Module:
    """Fills a new module with seeded weights, rounds them to dtype `stored`, then casts them to `dtype`.

    Biases and norm scales vary too. Large queries make attention peaked, so that one wrong key shows.
    """
    rng = Random(2)
    for name, weight in module.to(device()).named_parameters():
        noise = rng.normal(*weight.shape)
        if weight.ndim == 2:
            weight.data = noise * weight.shape[1] ** -0.5 * (2 if "query" in name else 1)
        else:
            weight.data = 0.1 * noise + (weight.data if "norm" in name else 0)
    return module.to(stored).to(dtype or stored)


def flax_parameters(attention: Attention) -> dict[str, dict[str, jax.Array]]:
    """The parameters of Flax's multi-head attention."""
    split = (-1, attention.config.head_dim)
    tree = {"out": {"kernel": attention.out.weight.T.unflatten(0, split), "bias": attention.out.bias}}
    for name in ("query", "key", "value"):
        linear = getattr(attention, name)
        bias = None if linear.bias is None else linear.bias.unflatten(0, split)
        tree[name] = {"kernel": linear.weight.T.unflatten(1, split), "bias": bias}
    return {name: {k: to_jax(x) for k, x in part.items() if x is not None} for name, part in tree.items()}


def _hub_config(config: Config, tied: bool) -> dict[str, Any]:
    grouped = {"num_key_value_heads": config.num_kv_heads, "rope_theta": config.rope_theta}
    llama_like = grouped | {"head_dim": config.head_dim, "rms_norm_eps": config.norm_eps}
    tanh_gelu = {"hidden_act": "gelu_pytorch_tanh"}
    family = {
        "llama": llama_like,
        "gemma": llama_like | tanh_gelu,
        "starcoder2": grouped
        | tanh_gelu
        | {"norm_epsilon": config.norm_eps, "sliding_window": config.window},
        "gpt_neox": {
            "rotary_emb_base": config.rope_theta,
            "rotary_pct": config.rotary_fraction,
            "layer_norm_eps": config.norm_eps,
        },
    }[config.family]
    return family | {
        "model_type": config.family,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "max_position_embeddings": config.block_size,
        "tie_word_embeddings": tied,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def save_checkpoint(model: Decoder, folder: Path) -> Path:
    """Writes the model as transformers would."""
    config = model.config
    names = _NAMES | _FAMILY_NAMES.get(config.family, {})
    tensors: dict[str, Tensor] = {
        ".".join(names.get(part, part) for part in name.split(".")): weight.detach().cpu()
        for name, weight in model.named_parameters()
    }
    if config.family == "gpt_neox":  # GPT-NeoX fuses each head's query, key and value in one matrix.
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            fused = torch.stack([part.unflatten(0, (config.num_heads, -1)) for part in parts], dim=1)
            tensors[name.replace("q_proj", "query_key_value")] = fused.flatten(0, 2)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    tied = model.head.weight is model.embed.weight
    (folder / "config.json").write_text(json.dumps(_hub_config(config, tied)), encoding="utf-8")
    return folder
