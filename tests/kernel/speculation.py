"""Compiles `append`, `keep` and rounds of tree speculation for one absent GPU, as `programs.py` does steps.

python -m tests.kernel.speculation h100 "keep" "round"
"""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from jax_kv.backends.gpu import support
from jax_kv.cache.state import State
from tests.kernel import absent_gpu
from tests.kernel.programs import shaped, summarise
from tests.ptxsim import cards


def append(cache, query, key, value, marks, offsets):
    for layer in range(cache.num_layers):
        cache = cache.append(key, value, mask=marks, layer=layer)
    return cache


def append_packed(cache, query, key, value, marks, offsets):
    key, value = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), (key, value))
    for layer in range(cache.num_layers):
        cache = cache.append(key, value, cu_seqlens=offsets, layer=layer)
    return cache


def keep(cache, query, key, value, marks, offsets):
    return cache.keep(marks)


def speculate(cache, query, key, value, marks, offsets):
    """Grows a tree, verifies it, keeps a branch, and adds tokens. The marks do not wait for the outputs."""
    tree = marks[:, :, None] & marks[:, None]
    for grown in (False, True):
        for layer in range(cache.num_layers):
            query, cache = jax_kv.attend(query, key, value, cache, chunk_mask=tree, layer=layer)
        cache = cache.keep(marks) if grown else cache.rewind(marks.shape[1])
    return query, append(cache, query, key, value, marks, offsets)


def compile_call(call, devices, tokens=16, axes=None, **kind):
    kind = {"capacity": 4096, "num_kv_heads": 8, "head_dim": 128, "page_size": 16, "num_layers": 2, **kind}
    mesh = jax.sharding.Mesh(np.array(devices), ("model",))
    sharding = axes and jax.NamedSharding(mesh, axes)
    with jax.default_device(devices[0]):
        cache = jax.eval_shape(lambda: jax_kv.KVCache.create(batch_size=8, sharding=sharding, **kind))
    whole = jax.NamedSharding(mesh, jax.P())
    if sharding:
        layout = jax_kv.sharding.to_shardings(mesh, State.partition(cache._spec))
        state = jax.tree.map(lambda x, each: shaped(x.shape, x.dtype, each), cache._state, layout)
        cache = dataclasses.replace(cache, _state=state)
    heads = cache.num_kv_heads
    widths = [(32, cache.head_dim), (heads, cache.head_dim), (heads, cache.value_dim)]
    query, key, value = (shaped((8, tokens, *each), cache.dtype, sharding) for each in widths)
    value = None if "values_in_keys" in kind else value
    args = cache, query, key, value, shaped((8, tokens), bool, whole), shaped((9,), jnp.int32, whole)
    return summarise(absent_gpu.build(call, args, devices[0], 0), cache)


MLA = {"num_kv_heads": 1, "head_dim": 576, "value_dim": 512, "values_in_keys": True, "page_size": 64}
BY_HEAD = jax.P(None, None, "model")
PROGRAMS = {
    "append": (append, {}),
    "append, 4 layers": (append, {"num_layers": 4}),
    "append packed": (append_packed, {}),
    "append packed, 4 layers": (append_packed, {"num_layers": 4}),
    "append int8": (append, {"quantize": "int8"}),
    "append float32 mla": (append, {**MLA, "dtype": jnp.float32}),
    "append odd widths": (append, {"head_dim": 75, "value_dim": 130, "page_size": 256}),
    "keep": (keep, {}),
    "keep, 80 layers": (keep, {"num_layers": 80}),
    "keep float32 mla": (keep, {**MLA, "dtype": jnp.float32}),
    "keep unpaged": (keep, {"page_size": None}),
    "round": (speculate, {}),
    "round of 40 tokens, int8": (speculate, {"tokens": 40, "quantize": "int8"}),
    "round sharded": (speculate, {"axes": BY_HEAD}),
    "keep sharded by rows": (keep, {"axes": jax.P("model"), "quantize": "fp8"}),
}


def main(gpu, *names):
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program would dump nothing.
    support.TESTED += (jax.__version__,)
    reports = {}
    for name in names or PROGRAMS:
        call, kind = PROGRAMS[name]
        devices = cards.devices(cards.CARDS[gpu], 4 if "axes" in kind else 1)
        reports[name] = compile_call(call, devices, **kind)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
