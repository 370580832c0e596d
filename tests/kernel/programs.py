"""Compiles named programs for one absent GPU and prints what came of each, as JSON.

python -m tests.kernel.programs h100 decode paged
"""

import contextlib
import dataclasses
import functools
import json
import re
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from jax_kv.attention.api import backend_for
from jax_kv.backends.mosaic import tiles
from jax_kv.backends.operands import Store
from jax_kv.cache import placement
from tests import hlo
from tests.checkpoints import write_checkpoint
from tests.kernel import absent_gpu

INSTRUCTION = re.compile(
    r"\b(?:wgmma|mma|cp\.async|fence\.proxy|bar|stmatrix|ldmatrix|st\.shared)\.[\w.]*(?:\s+\d+)?"
)
OPTIONS = {"window": 999, "softcap": 30.0, "alibi_slopes": np.ones(32), "sinks": np.ones(32)}
STEPS = {
    "decode": {},
    "one row": {"batch": 1},
    "options": {"dtype": jnp.float16, "options": OPTIONS, "ring": True, "num_layers": 80},
    "four tokens": {"tokens": 4, "dim": 64},
    "sixteen tokens": {"tokens": 16, "options": OPTIONS},
    "mqa": {"kv_heads": 1, "dim": 96, "batch": 1},
    "dim 80": {"dim": 80},
    "sixteen tokens dim 80": {"tokens": 16, "dim": 80, "batch": 1},
    "dim 256": {"dim": 256},
    "wide prefill": {"tokens": 100, "dim": 256},
    "paged": {"page_size": 16, "batch": 1},
    "paged int8": {"page_size": 16, "quantize": "int8", "options": OPTIONS},
    "int8 sixteen tokens": {"tokens": 16, "quantize": "int8"},
    "fp8": {"quantize": "fp8", "ring": True, "dtype": jnp.float16},
    "prefill": {"tokens": 512, "masked": True},
    "ring prefill": {"tokens": 100, "ring": True, "quantize": "int8", "dim": 96},
    "float32": {"dtype": jnp.float32},
    "x64": {"dim": 32, "page_size": 32},
}


def shaped(shape, dtype, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def step(
    devices, tokens=1, batch=8, kv_heads=8, dim=128, dtype=jnp.bfloat16, options=None, masked=False, **kind
):
    shape = {
        "batch_size": batch,
        "capacity": 16_384,
        "num_kv_heads": kv_heads,
        "head_dim": dim,
        "dtype": dtype,
    }
    create = functools.partial(jax_kv.KVCache.create, **shape, **kind)
    with jax.default_device(devices[0]):
        cache = jax.eval_shape(create)
    sharding = kind.get("sharding")
    if sharding:
        layout = placement.shardings(cache._spec, placement.partition(cache._spec))
        cache = dataclasses.replace(
            cache, _state=jax.tree.map(lambda x, s: shaped(x.shape, x.dtype, s), cache._state, layout)
        )
    query, key = (shaped((batch, tokens, heads, dim), dtype, sharding) for heads in (32, kv_heads))
    extras = {"mask": shaped((batch, tokens), bool)} if masked else {}
    if "num_layers" in kind:
        extras["layer"] = shaped((), jnp.int32)

    def attend(cache, query, key, value, extras):
        return jax_kv.attend(query, key, value, cache, **extras, **(options or {}))

    report = summarise(absent_gpu.build(attend, (cache, query, key, key, extras), devices[0], 0), cache)
    with jax.default_device(devices[0]):
        backend = backend_for(cache, None, query).backend
        try:
            backend_for(cache, "pallas", query)
        except jax_kv.UnsupportedError as error:
            return {**report, "refusal": str(error)}
    stored, metadata = cache._state
    store = Store.of(stored, 0, metadata.pool and metadata.pool.table)
    return {**report, "shared_estimate": tiles.shared_bytes(tiles.choose(backend.gpu, query, store), store)}


def sharded_step(devices):
    mesh = jax.sharding.Mesh(np.array(devices), ("model",))
    return step(devices, sharding=jax.NamedSharding(mesh, jax.P(None, None, "model")))


def flash(devices, paged):
    cache = shaped((512, 256, 8, 80) if paged else (8, 16_376, 8, 80), jnp.float16)
    query, new = (shaped((8, 1, heads, 80), jnp.float16) for heads in (32, 8))
    rows = shaped((8,), jnp.int32)
    extras = (
        {"block_table": shaped((8, 64), jnp.int32)}
        if paged
        else {"cache_leftpad": rows, "cache_batch_idx": rows}
    )

    def attend(caches, query, new, lengths, extras):
        return jax_kv.flash_attn_with_kvcache(query, *caches, new, new, cache_seqlens=lengths, **extras)

    return summarise(
        absent_gpu.build(attend, ((cache, cache), query, new, rows, extras), devices[0], 0), (cache, cache)
    )


def model_step(devices, sharded):
    """A decoder is loaded onto CPU devices, and its shapes and shardings are then moved to the GPUs."""
    config = {
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
    }
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",)) if sharded else None
    with tempfile.TemporaryDirectory() as folder:
        model = jax_kv.load_model(write_checkpoint(folder, **config), dtype=jnp.bfloat16, mesh=mesh)
    cache, anywhere = model.init_cache(2, 8192), None
    if sharded:
        mesh = jax.sharding.Mesh(np.array(devices), ("model",))
        anywhere = jax.NamedSharding(mesh, jax.P())
        model._placement = type(model._placement)(mesh)
        sharding = jax.NamedSharding(mesh, cache._spec.sharding.spec)
        cache = dataclasses.replace(cache, _spec=dataclasses.replace(cache._spec, sharding=sharding))
    args = jax.tree.map(
        lambda x: shaped(x.shape, x.dtype, mesh and jax.NamedSharding(mesh, x.sharding.spec)), (cache, model)
    )
    tokens = shaped((2, 1), jnp.int32, anywhere)
    return summarise(absent_gpu.build(lambda c, m, t: m(t, c), (*args, tokens), devices[0], 0), cache)


def summarise(build, cache):
    leaves = jax.tree.leaves(cache)
    data = max(leaves, key=lambda leaf: leaf.size)
    shards = data.size // np.prod(data.sharding.shard_shape(data.shape)) if data.sharding else 1
    layer = data.size // (data.shape[1] if data.ndim == 5 else 1) // shards
    ptx = build.ptx.get("partial", "")
    return {
        "kernels": sorted(build.ptx),
        "instructions": [" ".join(op.split()) for op in INSTRUCTION.findall(ptx)],
        "spilled_bytes": build.spilled_bytes,
        "registers": build.registers,
        "shared_bytes": build.shared_bytes,
        "aliased": bool(
            build.aliased_bytes >= sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // shards
        ),
        "cache_sized_moves": hlo.moves(build.hlo, layer),
        "launches": len(hlo.launches(build.hlo)),
        "host_waits": hlo.host_waits(build.hlo),
        "collectives": hlo.collectives(build.hlo),
    }


PROGRAMS = {
    **{name: functools.partial(step, **settings) for name, settings in STEPS.items()},
    "sharded": sharded_step,
    "flash": functools.partial(flash, paged=False),
    "flash paged": functools.partial(flash, paged=True),
    "model": functools.partial(model_step, sharded=False),
    "sharded model": functools.partial(model_step, sharded=True),
}


def main(gpu, *names):
    jax.config.update("jax_num_cpu_devices", 4)
    reports = {}
    for name in names or PROGRAMS:
        devices = absent_gpu.devices(absent_gpu.GPUS[gpu], 4 if "sharded" in name else 1)
        with jax.enable_x64() if name == "x64" else contextlib.nullcontext():
            reports[name] = PROGRAMS[name](devices)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
