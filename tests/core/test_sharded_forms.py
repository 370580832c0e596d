"""Each form on caches that are split over four CPU devices, against the oracle."""

import contextlib

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import jax_kv
from tests import hlo, internals
from tests.core.forms import KINDS, ROWS, SCORING, Forms, inputs_for, offsets, random_chunk
from tests.core.helpers import assert_close, jitted, tokens
from tests.core.meshes import BOTH, KERNELS, mesh_of
from tests.core.oracle import ListCache
from tests.marks import exhaustive, extra

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2


def story(pair, implementation, forms):
    rng, layer = np.random.default_rng(0), pair.layers[-1]
    pair.fill(rng, [37, 0, 70, 5])
    before = [leaf.sharding for leaf in jax.tree.leaves(pair.cache)]
    pair.apply("take", np.array([2, 1, 0, 2]))
    for form in forms:
        # The last offsets fall, on the first device's rows.
        for counts in ([1, 20, 0, 3], [0, 0, 29, 1], [2, -1, 3, 3]):
            chunk = random_chunk(rng, form, 30) | (
                {"cu_seqlens": offsets(counts)} if "packed" in form else {}
            )
            if "append" in form:
                pair.store(rng, 30, layer=layer, **chunk)
            elif "non-causal" in form:
                pair.attend(rng, 30, implementation, "reads" in form, layer=layer, **chunk)
            else:
                if min(counts) >= 0:
                    pair.check_positions(30, **chunk)
                pair.attend(
                    rng, 30, implementation, "reads" in form, layer=layer, window=9, **chunk, **SCORING
                )
            pair.keep(rng.random((ROWS, 20)) < 0.5)
            pair.check()
        pair.apply("resume", np.ones(ROWS, bool))
    for leaf, was in zip(jax.tree.leaves(pair.cache), before, strict=True):
        assert leaf.sharding.is_equivalent_to(was, leaf.ndim)


@pytest.mark.parametrize(
    ("types", "axes", "context", "kind", "forms"),
    [
        (AUTO, BOTH, False, "ring narrow fp8", ["packed", "packed append"]),
        exhaustive(EXPLICIT, BOTH, True, "paged", ["packed", "chunk_mask"]),
        extra(EXPLICIT, P("data"), False, "plain mla", ["packed", "reads non-causal"]),
        extra(AUTO, BOTH, True, "paged wide int8 stacked", ["reads packed", "packed append"]),
        extra((AxisType.Explicit, AxisType.Auto), BOTH, True, "plain", ["chunk_mask"]),
        extra(EXPLICIT, P(None, None, "model"), False, "ring", ["packed"]),
    ],
)
def test_forms_on_a_mesh(types, axes, context, kind, forms):
    mesh = mesh_of(*types)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        story(Forms(kind, sharding=NamedSharding(mesh, axes)), "xla", forms)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", ["ring narrow fp8", extra("paged")])
def test_kernel_takes_packed_rows_on_each_shard(name, kind):
    story(Forms(kind, sharding=NamedSharding(mesh_of(*AUTO), BOTH)), name, ["packed"])


@pytest.mark.parametrize(
    ("types", "kind", "form"),
    [
        exhaustive(AUTO, "paged", "packed"),
        (EXPLICIT, "plain", "chunk_mask"),
        extra(EXPLICIT, "ring", "packed"),
        extra(AUTO, "paged", "chunk_mask"),
    ],
)
def test_no_collective_is_larger_than_the_new_tokens(types, kind, form):
    rng, mesh = np.random.default_rng(0), mesh_of(*types)
    options = {**KINDS[kind], "capacity": 1024, "num_pages": None, "sharding": NamedSharding(mesh, BOTH)}
    cache, chunk = jax_kv.KVCache.create(batch_size=ROWS, **options), random_chunk(rng, form, 9)
    inputs = inputs_for(rng, options, 9, chunk)

    def step(cache, inputs, chunk, marks):
        out, cache, lse = jax_kv.attend(*inputs, cache, return_lse=True, **chunk)
        chunk.pop("chunk_mask", None)
        marks &= (lse > 0).any()  # A write that need not wait for the read would be made to a copy.
        return out, lse, cache.keep(marks).append(*inputs[1:], **chunk)

    program = jax.jit(step, donate_argnums=0).lower(cache, inputs, chunk, np.ones((ROWS, 9), bool)).compile()
    assert max((size for _, size in hlo.collectives(program.as_text())), default=0) <= inputs[0].size
    assert not hlo.moves(program.as_text(), internals.storage_of(cache).size // 8)


@pytest.mark.parametrize("context", [False, exhaustive(True)])
@pytest.mark.parametrize("split", ["segment_ids", "mask"])
def test_segments_on_explicit_axes(context, split):
    rng, mesh = np.random.default_rng(0), mesh_of(*EXPLICIT)
    inputs = tokens(rng, ROWS, 40, 4, 2, 8, np.float32)
    options = {"segment_ids": rng.integers(0, 3, (ROWS, 40)), "mask": rng.random((ROWS, 40)) < 0.8}
    placed = options | {split: jax.device_put(options[split], NamedSharding(mesh, P("data")))}
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        out, _ = jitted(*jax.device_put(inputs, NamedSharding(mesh, BOTH)), None, **placed)
    assert_close(out, ListCache(ROWS, 40).attend(*inputs, **options))


@pytest.mark.parametrize(("kind", "form"), [("paged", "chunk_mask"), extra("ring", "packed")])
@pytest.mark.parametrize("name", [None, exhaustive("xla")])
def test_inside_a_shard_map_of_the_user(name, kind, form):
    """Each half of the data axis has a cache of its own. Its lengths must not come to vary over the heads."""
    rng, rows = np.random.default_rng(0), NamedSharding(mesh_of(*AUTO), P("data"))
    chunks, marks = [random_chunk(rng, form, 9) for _ in range(2)], rng.random((2, ROWS, 5)) < 0.5
    calls = [
        (inputs_for(rng, KINDS[kind], 9, chunk), chunk, each)
        for chunk, each in zip(chunks, marks, strict=True)
    ]

    def vary(leaf):
        return jax.lax.pcast(
            leaf, ("data", "model") if internals.holds_tokens(leaf) else "data", to="varying"
        )

    @jax.jit
    @jax.shard_map(mesh=rows.mesh, in_specs=(BOTH, rows.spec, rows.spec), out_specs=(BOTH, rows.spec))
    def local(inputs, chunk, marks):
        def step(cache, _=None):
            out, cache = jax_kv.attend(*inputs, cache, implementation=name, **chunk)
            return cache.keep(marks, real=np.ones(marks.shape, bool)), out

        cache = jax_kv.KVCache.create(batch_size=ROWS, **{**KINDS[kind], "num_kv_heads": 1})
        cache = jax.tree.map(vary, cache)
        cache, outs = jax.lax.scan(step, cache, length=2)
        return outs[1], cache.lengths

    out, lengths = local(*jax.tree.map(lambda *x: np.concatenate(x), *calls))
    for (inputs, chunk, each), *got in zip(
        calls, np.split(np.asarray(out), 2), lengths.reshape(2, -1), strict=True
    ):
        oracle = ListCache(ROWS, **KINDS[kind])
        for _ in range(2):
            expected = oracle.attend(*inputs, **chunk)
            oracle.keep(each)
        assert_close(got[0], expected)
        assert got[1].tolist() == [len(row.keys) for row in oracle.rows]
