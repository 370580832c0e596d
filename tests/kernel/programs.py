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
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from jax_kv import checks
from jax_kv.attention.attend import attend_chunk, choose_backend
from jax_kv.backends.gpu import support
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.state import State
from jax_kv.rope import Rotation
from tests import hlo
from tests.kernel import absent_gpu
from tests.ptxsim import cards

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%[\w.-]+) = .+? ([a-z][a-z-]*)\(([^)]*)\)(.*)", re.MULTILINE)
OPTIONS = {"window": 999, "softcap": 30.0, "alibi_slopes": np.ones(32), "sinks": np.ones(32)}
EVERYTHING = {"options": OPTIONS, "masked": True, "num_layers": 80}
WINDOWED = {"window": 999, "softcap": 30.0}
MLA = {"dim": 576, "kv_heads": 1, "value_dim": 512, "values_in_keys": True}
PACKED = {"form": "packed", "tokens": 575, "batch": 64, "capacity": 4096, "page_size": 16}
STEPS = {
    "decode": {},
    "one row": {"batch": 1},
    "256 rows": {"batch": 256, "capacity": 1024, **EVERYTHING},
    "ring": {"dtype": jnp.float16, "ring": True, "batch": 1, **EVERYTHING},
    "traced options": {"traced": True, "batch": 1, "num_layers": 2},
    "watched": {"form": "watched"},
    "watched pages": {"form": "watched", "page_size": 16, "quantize": "int8"},
    "four tokens": {"tokens": 4, "dim": 64},
    "sixteen tokens": {"tokens": 16, **EVERYTHING},
    "sixteen narrow tokens": {"tokens": 16, **EVERYTHING, "dim": 64, "page_size": 16},
    "mqa": {"kv_heads": 1, "dim": 96, "batch": 1},
    "dim 80": {"dim": 80},
    "dim 256": {"dim": 256, "tokens": 4},
    "paged": {"page_size": 16, "batch": 1},
    "paged stack": {"page_size": 64, "batch": 256, "capacity": 1024, **EVERYTHING},
    "paged int8": {"page_size": 16, "quantize": "int8", "options": OPTIONS},
    "int8": {"quantize": "int8"},
    "int8 sixteen tokens": {"tokens": 16, "dtype": jnp.float16, "quantize": "int8"},
    "fp8": {"quantize": "fp8", "ring": True, "dtype": jnp.float16},
    "prefill 20 tokens": {"tokens": 20, "batch": 1, "masked": True},
    "prefill": {"tokens": 2048, "batch": 1},
    "prefill rows": {"tokens": 512, "num_layers": 2},
    "prefill options": {"tokens": 512, **EVERYTHING},
    "prefill wide": {"tokens": 300, "dim": 256},
    "prefill wide fp8": {
        "tokens": 300,
        "dtype": jnp.float16,
        "dim": 256,
        "quantize": "fp8",
        "options": OPTIONS,
    },
    "prefill paged": {"tokens": 512, "page_size": 16, "dim": 80},
    "prefill int8": {"tokens": 512, "dtype": jnp.float16, "quantize": "int8"},
    "prefill ring": {"tokens": 300, "ring": True, "quantize": "fp8", "dim": 96},
    "read": {"form": "read", "num_layers": 2},
    "read ring": {"form": "read", "tokens": 4, "ring": True, **EVERYTHING},
    "cross-attention": {"form": "read", "options": {"causal": False, "return_lse": True}, "page_size": 16},
    "invariant": {"options": {"batch_invariant": True}},
    "tree": {"form": "chunk_mask", "tokens": 8},
    "tree options": {"form": "chunk_mask", "tokens": 16, **EVERYTHING, "page_size": 16},
    "narrow values": {"dim": 192, "value_dim": 128},
    "mla int8": {"dim": 256, "kv_heads": 1, "value_dim": 224, "values_in_keys": True, "quantize": "int8"},
    "mla 576": MLA,
    "mla 16 heads": {**MLA, "heads": 16, "batch": 1},
    "mla 64 heads": {**MLA, "heads": 64, "page_size": 64},
    "mla 128 heads, options": {**MLA, "heads": 128, "tokens": 2, "masked": True, "options": WINDOWED},
    "mla fp8": {**MLA, "heads": 64, "quantize": "fp8", "dtype": jnp.float16, "page_size": 16},
    "dim 512": {"dim": 512, "kv_heads": 4},
    "dim 512, tree options": {
        "form": "chunk_mask",
        "dim": 512,
        "tokens": 16,
        **EVERYTHING,
        "kv_heads": 2,
        "batch": 2,
    },
    "dim 576, int8": {"dim": 576, "quantize": "int8", "tokens": 4},
    "prefill mla": {**MLA, "tokens": 2048, "batch": 1},
    "prefill 512": {"dim": 512, "kv_heads": 4, "tokens": 512},
    "prefill 512, options": {
        "form": "chunk_mask",
        "dim": 512,
        "tokens": 512,
        **EVERYTHING,
        "kv_heads": 2,
        "batch": 2,
    },
    "prefill mla int8": {**MLA, "tokens": 512, "quantize": "int8"},
    "prefill packed mla": {**MLA, "form": "packed", "tokens": 575, "batch": 64, "page_size": 64},
    "rope": {"rope": True},
    "rope, sixteen tokens": {"rope": True, "tokens": 16, **EVERYTHING},
    "rope, four tokens": {"rope": True, "tokens": 4, **EVERYTHING},
    "rope, dim 256, sixteen tokens": {"rope": True, "dim": 256, "tokens": 16, "options": WINDOWED},
    "rope, int8, eight tokens": {"rope": True, "dim": 64, "tokens": 8, "quantize": "int8"},
    "mla tree": {**MLA, "form": "chunk_mask", "tokens": 8, "heads": 16, "page_size": 64},
    "rope, dim 256, int8": {"rope": True, "dim": 256, "quantize": "int8"},
    "prefill packed, three layers": {**PACKED, "num_layers": 3, "layers_run": 3},
    "prefill four heads": {"tokens": 512, "batch": 1, "heads": 4, "kv_heads": 1},
    "prefill prefix options": {"form": "chunk_mask", "tokens": 512, **EVERYTHING},
    "prefill prefix wide": {"form": "chunk_mask", "tokens": 512, "dim": 256},
    "prefill narrow values": {"tokens": 512, "dim": 192, "value_dim": 128},
    "prefill packed": PACKED,
    "prefill packed ring": {"form": "packed", "tokens": 575, "ring": True, "dim": 256, "options": OPTIONS},
    "float32": {"dtype": jnp.float32},
    "x64": {"dim": 32, "page_size": 32},
}


def shaped(shape, dtype, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def step(
    devices,
    tokens=1,
    batch=8,
    heads=32,
    kv_heads=8,
    dim=128,
    options=None,
    masked=False,
    traced=False,
    form=None,
    rope=False,
    layers_run=None,
    **kind,
):
    shape = {"batch_size": batch, "num_kv_heads": kv_heads, "head_dim": dim}
    kind = {"capacity": 16_384, "dtype": jnp.bfloat16, **kind}
    dtype = kind["dtype"]
    create = functools.partial(jax_kv.KVCache.create, **shape, **kind)
    with jax.default_device(devices[0]):
        cache = jax.eval_shape(create)
    sharding = kind.get("sharding")
    if sharding:
        layout = jax_kv.sharding.to_shardings(cache._spec.mesh, State.partition(cache._spec))
        cache = dataclasses.replace(
            cache, _state=jax.tree.map(lambda x, s: shaped(x.shape, x.dtype, s), cache._state, layout)
        )
    rows = 1 if form == "packed" else batch
    widths = [(heads, dim), (kv_heads, dim), (kv_heads, kind.get("value_dim", dim))]
    query, key, value = (shaped((rows, tokens, *each), dtype, sharding) for each in widths)
    key = None if form == "read" else key
    value = None if form == "read" or "values_in_keys" in kind else value
    extras = {"mask": shaped((batch, tokens), bool)} if masked else {}
    if form == "chunk_mask":
        extras["chunk_mask"] = shaped((batch, tokens, tokens), bool)
    if form == "packed":
        extras["cu_seqlens"] = shaped((batch + 1,), jnp.int32)
    if "num_layers" in kind:
        extras["layer"] = shaped((), jnp.int32)
    if traced:
        extras |= dict.fromkeys(["scale", "softcap"], shaped((), jnp.float32))
        extras |= dict.fromkeys(["alibi_slopes", "sinks"], shaped((32,), dtype))
        extras |= {"window": shaped((), jnp.int32), "mask": shaped((batch, tokens), jnp.int32)}

    if rope:
        extras["rotation"] = Rotation(*[shaped((batch, tokens, dim // 2), jnp.float32)] * 2, False)

    def attend(cache, query, key, value, extras):
        if rope:
            chunk = Chunk.create(query.shape, batch, mask=extras.pop("mask", None))
            return attend_chunk(query, key, value, cache, chunk, **extras, **(options or {}))
        if layers_run:
            for layer in range(layers_run):
                query, cache = jax_kv.attend(query, key, value, cache, **extras | {"layer": layer})
            return query, cache
        results = jax_kv.attend(query, key, value, cache, **extras, **(options or {}))
        if form == "watched":
            return results, results[1].overflowed.any(), results[1].free_pages
        return results

    report = summarise(absent_gpu.build(attend, (cache, query, key, value, extras), devices[0], 0), cache)
    with jax.default_device(devices[0]):
        try:
            choose_backend(cache, "pallas", query)
        except jax_kv.UnsupportedError as error:
            return {**report, "refusal": str(error)}
    return report


def sharded_step(devices, axes, **kind):
    mesh = jax.sharding.Mesh(np.array(devices), ("model",))
    return step(devices, sharding=jax.NamedSharding(mesh, axes), **kind)


def wrapped_step(devices, within):
    """A donated step of a stack of caches, inside what a caller may put around it."""
    mesh = jax.sharding.Mesh(np.array(devices), ("stack",))
    split = jax.NamedSharding(mesh, jax.P("stack"))
    create = functools.partial(
        jax_kv.KVCache.create, batch_size=2, capacity=16_384, num_kv_heads=8, head_dim=128
    )
    cache = jax.tree.map(lambda x: shaped((4, *x.shape), x.dtype, split), jax.eval_shape(create))
    function = jax.vmap(lambda cache, token: jax_kv.attend(token, token, token, cache))
    if within == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=split.spec, out_specs=split.spec)
    token = shaped((4, 2, 1, 8, 128), jnp.bfloat16, split)
    if within != "in_shardings":
        return summarise(absent_gpu.build(function, (cache, token), devices[0], 0), cache)
    with jax.default_device(devices[0]):
        unplaced = jax.tree.map(lambda x: shaped(x.shape, x.dtype), (cache, token))
        return {
            "uses_kernels": "mosaic_gpu" in jax.jit(function, in_shardings=split).lower(*unplaced).as_text()
        }


def flash(devices, paged, rows_named="cache_leftpad", watched=False):
    cache = shaped((512, 256, 8, 80) if paged else (8, 16_376, 8, 80), jnp.float16)
    query, new = (shaped((8, 1, heads, 80), jnp.float16) for heads in (32, 8))
    rows = shaped((8,), jnp.int32)
    extras = {"block_table": shaped((8, 64), jnp.int32)} if paged else {rows_named: rows}

    if paged:
        extras |= dict.fromkeys(["rotary_cos", "rotary_sin"], shaped((16_384, 32), jnp.float16))

    def attend(caches, query, new, lengths, extras):
        # Outside `jit`, the function checks on the host which rows fit. Here that is one more result.
        with mock.patch.object(checks, "concrete", wraps=checks.concrete) as concrete:
            results = jax_kv.flash_attn_with_kvcache(
                query, *caches, new, new, cache_seqlens=lengths, **extras
            )
        return results, concrete.call_args.args[0] if watched else None

    return summarise(
        absent_gpu.build(attend, ((cache, cache), query, new, rows, extras), devices[0], 0), (cache, cache)
    )


def varlen(devices):
    query, key = (shaped((4096, heads, 128), jnp.bfloat16) for heads in (32, 8))

    def attend(query, key, offsets):
        return jax_kv.flash_attn_varlen_func(query, key, key, offsets, offsets, 2048, 2048, causal=True)

    return summarise(absent_gpu.build(attend, (query, key, shaped((9,), jnp.int32)), devices[0], 0), query)


def model_step(devices, sharded, rollout=False, **kind):
    """A decoder is loaded onto CPU devices, and its shapes and shardings are then moved to the GPUs."""
    # The other programs need no Flax, which may not yet run on the newest JAX.
    from jax_kv.models.placement import Placement
    from tests.checkpoints import write_checkpoint

    config = {
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
    }
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",)) if sharded else None
    with tempfile.TemporaryDirectory() as folder:
        model = jax_kv.load_model(write_checkpoint(folder, **config), dtype=jnp.bfloat16, mesh=mesh)
    cache, anywhere = model.init_cache(2, 8192, **kind), None
    if sharded:
        mesh = jax.sharding.Mesh(np.array(devices), ("model",))
        anywhere = jax.NamedSharding(mesh, jax.P())
        model._setup = dataclasses.replace(model._setup, placement=Placement(mesh))
        sharding = jax.NamedSharding(mesh, cache._spec.sharding.spec)
        cache = dataclasses.replace(cache, _spec=dataclasses.replace(cache._spec, sharding=sharding))
    args = jax.tree.map(
        lambda x: shaped(x.shape, x.dtype, mesh and jax.NamedSharding(mesh, x.sharding.spec)), (cache, model)
    )
    if rollout:
        request = shaped((2, 8), jnp.int32), shaped((2,), jnp.float32), shaped((2, 2), jnp.uint32)
        return summarise(absent_gpu.build(sampled_rollout, (*args, *request), devices[0], 0), cache)
    tokens = shaped((2, 1), jnp.int32, anywhere)
    return summarise(absent_gpu.build(lambda c, m, t: m(t, c), (*args, tokens), devices[0], 0), cache)


def sampled_rollout(cache, model, tokens, temperature, keys):
    options = {"temperature": temperature, "top_p": 0.9, "key": keys, "repetition_penalty": 1.1}
    options["top_k"] = 50 if cache.page_size else None  # So the two rollouts take different methods.
    return jax_kv.rollout(model, tokens, max_new_tokens=64, cache=cache, **options)


def summarise(build, cache):
    leaves = jax.tree.leaves(cache)
    data = max(leaves, key=lambda leaf: leaf.size)
    shards = data.size // np.prod(data.sharding.shard_shape(data.shape)) if data.sharding else 1
    layer = data.size // (data.shape[-4] if data.ndim >= 5 else 1) // shards
    return {
        "kernels": sorted(build.ptx),
        "products": sorted(
            {name for name in ("wgmma.", "mma.sync") for ptx in build.ptx.values() if name in ptx}
        ),
        "overlaps_launches": sorted({"griddepcontrol.wait" in ptx for ptx in build.ptx.values()}),
        "warnings": build.warnings,
        "temporary_bytes": build.temporary_bytes,
        "thunks": build.thunks,
        "spilled_bytes": build.spilled_bytes,
        "registers": build.registers,
        "shared_bytes": build.shared_bytes,
        "aliased": bool(
            build.aliased_bytes >= sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // shards
        ),
        "cache_sized_moves": hlo.moves(build.hlo, layer),
        "launches": len(hlo.launches(build.hlo)),
        "early_readers": early_readers(build),
        "host_waits": hlo.host_waits(build.hlo),
        "collectives": hlo.collectives(build.hlo),
    }


def early_readers(build):
    """XLA's launches that read an output of `encode` or `decode` before the next of our kernels has run.

    Those two let the following launch start early, and XLA's kernels may load before they wait for it. A
    compiled module lists its instructions in the order in which they run.
    """
    triggering = ["decode", *["encode"] * ("jax_kv_admit" not in build.hlo)]  # Not before a long chunk.
    readers, unfinished = [], set()
    for name, opcode, operands, rest in _INSTRUCTION.findall(hlo.unwrap_kernels(build.hlo)):
        reads = unfinished.intersection(re.findall(r"%[\w.-]+", operands))
        if kernel := opcode == "custom-call" and re.search(r"jax_kv_([a-z]+)", rest):
            unfinished = {name} if kernel[1] in triggering else set()
        elif reads and opcode in ("get-tuple-element", "bitcast", "tuple"):
            unfinished.add(name)
        elif reads:
            readers.append(name)
    return readers


PROGRAMS = {
    **{name: functools.partial(step, **settings) for name, settings in STEPS.items()},
    "sharded": functools.partial(sharded_step, axes=jax.P(None, None, "model")),
    "sharded rows, paged": functools.partial(sharded_step, axes=jax.P("model"), page_size=64),
    "sharded by shard_map": functools.partial(wrapped_step, within="shard_map"),
    "sharded by in_shardings": functools.partial(wrapped_step, within="in_shardings"),
    "vmap": functools.partial(wrapped_step, within="vmap"),
    "flash": functools.partial(flash, paged=False),
    "flash indexed": functools.partial(flash, paged=False, rows_named="cache_batch_idx"),
    "flash watched": functools.partial(flash, paged=False, watched=True),
    "flash paged": functools.partial(flash, paged=True),
    "prefill varlen": varlen,
    "model": functools.partial(model_step, sharded=False),
    "paged model": functools.partial(model_step, sharded=False, page_size=64),
    "rollout": functools.partial(model_step, sharded=False, rollout=True),
    "paged rollout": functools.partial(model_step, sharded=False, rollout=True, page_size=64),
    "sharded model": functools.partial(model_step, sharded=True),
}


def main(gpu, *names):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program would dump nothing.
    support.TESTED += (jax.__version__,)  # This is how a newer JAX comes to be tested.
    reports = {}
    for name in names or PROGRAMS:
        devices = cards.devices(cards.CARDS[gpu], 4 if "sharded" in name else 1)
        with jax.enable_x64() if name == "x64" else contextlib.nullcontext():
            reports[name] = PROGRAMS[name](devices)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
