"""Each form on caches that are split over four CPU devices, against the oracle."""

import contextlib

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import jax_kv
from tests import hlo
from tests.core.forms import KINDS, ROWS, SCORING, Forms, inputs_for, offsets, random_chunk
from tests.core.test_sharded import BOTH, KERNELS, mesh_of

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
MORE = pytest.mark.exhaustive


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
        (EXPLICIT, BOTH, True, "paged", ["packed", "chunk_mask"]),
        pytest.param(EXPLICIT, P("data"), False, "plain mla", ["packed", "reads non-causal"], marks=MORE),
        pytest.param(
            AUTO, BOTH, True, "paged wide int8 stacked", ["reads packed", "packed append"], marks=MORE
        ),
        pytest.param((AxisType.Explicit, AxisType.Auto), BOTH, True, "plain", ["chunk_mask"], marks=MORE),
        pytest.param(EXPLICIT, P(None, None, "model"), False, "ring", ["packed"], marks=MORE),
    ],
)
def test_forms_on_a_mesh(types, axes, context, kind, forms):
    mesh = mesh_of(*types)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        story(Forms(kind, sharding=NamedSharding(mesh, axes)), "xla", forms)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", ["ring narrow fp8", pytest.param("paged", marks=MORE)])
def test_kernel_takes_packed_rows_on_each_shard(name, kind):
    story(Forms(kind, sharding=NamedSharding(mesh_of(*AUTO), BOTH)), name, ["packed"])


@pytest.mark.parametrize(
    ("types", "kind", "form"),
    [
        (AUTO, "paged", "packed"),
        (EXPLICIT, "plain", "chunk_mask"),
        pytest.param(EXPLICIT, "ring", "packed", marks=MORE),
        pytest.param(AUTO, "paged", "chunk_mask", marks=MORE),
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
    assert not hlo.moves(program.as_text(), cache._state.storage.data.size // 8)
