"""Compiles decode through whole layers for one absent GPU, from shapes alone, and prints the counts as JSON.

python -m tests.kernel.layers h100 llama-8b:1 nnx:32

Each argument is a model and a batch size. XLA's autotuner needs a card, so it does not run.
"""

import dataclasses
import json
import re
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import jax_kv
import jax_kv.linen
import jax_kv.nnx
from jax_kv.backends.gpu import support
from jax_kv.cache.state import State
from jax_kv.models.config import read_config
from jax_kv.models.decoder import Decoder
from jax_kv.models.hub import Source
from jax_kv.models.loading import _choose_mesh_axes
from jax_kv.models.modules import blank_modules, paths_of
from jax_kv.models.placement import Placement
from tests import hlo
from tests.checkpoints import write_checkpoint
from tests.kernel import absent_gpu
from tests.kernel.programs import early_readers, shaped
from tests.models.helpers import Wrapper
from tests.ptxsim import cards

BF16 = jnp.dtype(jnp.bfloat16)
CAPACITY = 8192
LAYERS = 3
VOCAB = 128_256
LLAMA_8B = {
    "vocab_size": VOCAB,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": CAPACITY,
}
ATTENTION = {"num_kv_heads": 8, "rope": jax_kv.RoPE(), "use_bias": False}
TIED = {"tie_word_embeddings": True}
CONFIGS = {
    "llama-8b": LLAMA_8B,
    "llama-1b": LLAMA_8B | TIED | {"hidden_size": 2048, "intermediate_size": 8192},
    "llama-135m": LLAMA_8B
    | TIED
    | {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
    "qwen2": LLAMA_8B | {"model_type": "qwen2"},  # Biases.
    "qwen3": LLAMA_8B | {"model_type": "qwen3", "head_dim": 128},
    "gemma3": LLAMA_8B | TIED | {"model_type": "gemma3_text", "head_dim": 128},
    "sharded": LLAMA_8B,
    "changed": LLAMA_8B,
}


def decoder_step(name, devices, batch):
    """A step of the decoder that `load_model` would return, and the shapes of its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, tensors={}, num_hidden_layers=LAYERS, **CONFIGS[name])
        config, generation = read_config(Source(folder), None)
    mesh = jax.sharding.Mesh(np.array(devices), ("model",)) if len(devices) > 1 else None
    placement = Placement(mesh)
    blank = blank_modules(config, BF16)
    leaves, structure = jax.tree.flatten(blank)
    weights = [
        shaped(leaf.shape, BF16, placement.sharding(*_choose_mesh_axes(config, placement, *path[-2:])))
        for path, leaf in zip(paths_of(blank), leaves, strict=True)
    ]
    model = Decoder(config, jax.tree.unflatten(structure, weights), placement, generation)
    cache = jax.eval_shape(lambda: model.init_cache(batch, CAPACITY))
    if mesh:
        layout = jax_kv.sharding.to_shardings(mesh, State.partition(cache._spec))
        state = jax.tree.map(lambda x, sharding: shaped(x.shape, x.dtype, sharding), cache._state, layout)
        cache = dataclasses.replace(cache, _state=state)
    tokens = shaped((batch, 1), jnp.int32, placement.sharding())
    if name == "changed":
        model.layers[0].attention = Wrapper(model.layers[0].attention)
    return lambda cache, model, tokens: model(tokens, cache), (cache, model, tokens)


class NnxBlock(nnx.Module):
    """Llama-3-8B's layer, as a user writes it around our attention."""

    def __init__(self):
        options = {"param_dtype": BF16, "rngs": nnx.Rngs(0)}
        self.attention_norm = nnx.RMSNorm(4096, **options)
        self.attention = jax_kv.nnx.CachedAttention(4096, 32, **ATTENTION, **options)
        self.mlp_norm = nnx.RMSNorm(4096, **options)
        self.gate = nnx.Linear(4096, 14_336, use_bias=False, **options)
        self.up = nnx.Linear(4096, 14_336, use_bias=False, **options)
        self.down = nnx.Linear(14_336, 4096, use_bias=False, **options)

    def __call__(self, x, cache, layer):
        attended, cache = self.attention(self.attention_norm(x), cache, layer=layer)
        x += attended
        y = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y)), cache


class LinenBlock(nn.Module):
    def setup(self):
        self.attention_norm = nn.RMSNorm(param_dtype=BF16)
        self.attention = jax_kv.linen.CachedAttention(4096, 32, **ATTENTION, param_dtype=BF16)
        self.mlp_norm = nn.RMSNorm(param_dtype=BF16)
        self.gate = nn.Dense(14_336, use_bias=False, param_dtype=BF16)
        self.up = nn.Dense(14_336, use_bias=False, param_dtype=BF16)
        self.down = nn.Dense(4096, use_bias=False, param_dtype=BF16)

    __call__ = NnxBlock.__call__


def flax_step(name, _, batch):
    """A step of a stack of those layers, and the shapes of its arguments."""
    x = shaped((batch, 1, 4096), BF16)
    block = jax.eval_shape(NnxBlock)
    cache = jax.eval_shape(lambda: block.attention.init_cache(batch, CAPACITY, num_layers=LAYERS))
    if name == "nnx":
        weights = block
        call = NnxBlock.__call__
    else:
        weights = jax.eval_shape(lambda x: LinenBlock().init(jax.random.key(0), x, None, None), x)
        call = LinenBlock().apply

    def step(cache, stack, x):
        for layer, weights in enumerate(stack):
            x, cache = call(weights, x, cache, layer)
        return x, cache

    return step, (cache, [weights] * LAYERS, x)


def build(card, name, batch):
    devices = cards.devices(cards.CARDS[card], 4 if name == "sharded" else 1)
    with jax.default_device(devices[0]):
        step, args = (decoder_step if name in CONFIGS else flax_step)(name, devices, batch)
    return absent_gpu.build(step, args, devices[0], 0)


def count(card, name, batch):
    """A layer's launches are those from one decode kernel to the next."""
    built = build(card, name, batch)
    program = hlo.unwrap_kernels(built.hlo)
    entry = program[program.index("\nENTRY") :].split("\n}")[0].splitlines()
    kernels = [re.search(r"custom-call\(.*jax_kv_([a-z]+)", line) for line in entry]
    *_, start, stop = (nth for nth, kernel in enumerate(kernels) if kernel and kernel[1] == "decode")
    launches = len(hlo.launches("\n".join(["\nENTRY", *entry[start:stop]])))
    of_xla = "\n".join(line for line, kernel in zip(entry, kernels, strict=True) if not kernel)
    views = "parameter", "bitcast", "tuple", "get-tuple-element"
    sizes = {size for opcode, size in hlo.operations(of_xla) if opcode not in views}
    logits = {batch * VOCAB, 2 * VOCAB}  # One row may run as two.
    return {
        "launches": launches,
        "other_launches": len(hlo.launches(program)) - LAYERS * launches,
        "largest_array": max(sizes - logits),  # In numbers.
        "thunks": built.thunks,
        "early_readers": early_readers(built),
    }


def main(card, *cases):
    jax.config.update("jax_num_cpu_devices", 4)
    support.TESTED += (jax.__version__,)
    jax.config.update("jax_enable_compilation_cache", False)
    parts = (case.partition(":") for case in cases)
    print(json.dumps({f"{name}:{batch}": count(card, name, int(batch)) for name, _, batch in parts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
