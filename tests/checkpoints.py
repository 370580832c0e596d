"""Tiny random Llama checkpoints, written without torch."""

import json
from pathlib import Path

import numpy as np
from flax import nnx
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}


def random_tensors(*, seed=0, dtype=np.float32, **changes):
    """Weights for `CONFIG` with those changes, by their names in a checkpoint."""
    config = CONFIG | changes
    vocab, width, inner = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocab, width)
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": (rng.normal(size=shape) / shape[-1] ** 0.5 + (len(shape) == 1)).astype(dtype)
        for name, shape in shapes.items()
    }


NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attention/{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value", "out")},
    **{f"mlp/{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def as_stored(model):
    """The arrays of a Llama or its gradient, found by their documented paths, and laid out as in a file."""
    outer = {
        "embedding/embedding": "model.embed_tokens",
        "final_norm/scale": "model.norm",
        "head/kernel": "lm_head",
    }
    tensors = {}
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        text, array = "/".join(map(str, path)), np.asarray(param[...])
        name = outer.get(text) or f"model.layers.{path[1]}.{NAMES['/'.join(path[2:-1])]}"
        if "attention" in path:
            array = (
                array.reshape(-1, array.shape[-1]).T if path[-2] == "out" else array.reshape(len(array), -1).T
            )
        tensors[f"{name}.weight"] = array
    return tensors


def write_checkpoint(folder, *, seed=0, dtype=np.float32, shards=1, tensors=None, **changes):
    """Writes `CONFIG` with those changes, and `tensors` or random ones. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes, indent=2))
    if tensors is None:
        tensors = random_tensors(seed=seed, dtype=dtype, **changes)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
