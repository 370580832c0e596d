"""What the compiled forms do with memory, and that they work under JAX's transformations and modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache
from tests import hlo
from tests.core.forms import KINDS, ROWS, SCORING, Forms, assert_results, inputs_for, random_chunk
from tests.core.helpers import BF16
from tests.core.in_place import LARGE, WITH_AND_WITHOUT_THE_KERNEL, assert_in_place
from tests.marks import exhaustive, extra

MLA = {"num_kv_heads": 1, "head_dim": 576, "value_dim": 512, "values_in_keys": True}
PAGED, RING = {"page_size": 64}, {"ring": True}


def compiled(form, count, implementation=None, **kind):
    """One call with traced options, on a donated cache that is never allocated."""
    kind = {**LARGE, "capacity": 2**18, **kind}
    cache, shape = jax.eval_shape(lambda: KVCache.create(**kind)), jax.ShapeDtypeStruct
    rows, heads, dim = kind["batch_size"], kind["num_kv_heads"], kind["head_dim"]
    tokens = 1 if "packed" in form else rows, count
    query, key = (
        shape((*tokens, 4, dim), BF16),
        None if "reads" in form else shape((*tokens, heads, dim), BF16),
    )
    value = shape((*tokens, heads, kind.get("value_dim", dim)), BF16)
    value = None if "reads" in form or "values_in_keys" in kind else value
    options = (
        {"cu_seqlens": shape((rows + 1,), jnp.int32)} if "packed" in form else {"mask": shape(tokens, bool)}
    )
    options |= {"chunk_mask": shape((*tokens, count), bool)} if "chunk_mask" in form else {}
    options |= {"layer": shape((), jnp.int32)} if "num_layers" in kind else {}

    def call(cache, query, key, value, options):
        if form == "keep":
            return cache.keep(options["mask"])
        if "append" in form:
            return cache.append(key, value, **options)
        flags = {
            "causal": "non-causal" not in form,
            "batch_invariant": "invariant" in form,
            "return_lse": True,
        }
        out, cache, lse = jax_kv.attend(
            query, key, value, cache, implementation=implementation, **flags, **options
        )
        return out, cache.keep(options["mask"]) if "keep" in form else cache, lse

    return jax.jit(call, donate_argnums=0).lower(cache, query, key, value, options).compile(), cache


@pytest.mark.parametrize(
    ("form", "count", "kind"),
    [
        exhaustive("reads non-causal", 9, {}),
        ("chunk_mask keep", 9, {**PAGED, "num_layers": 2}),
        ("packed invariant", 70, RING),
        exhaustive("packed", 70, PAGED),
        exhaustive("causal", 1, MLA),
        extra("reads", 1, {**RING, "quantize": "int8", "capacity": 2**20}),
        extra("reads packed", 70, PAGED),
        extra("non-causal", 70, {"value_dim": 128}),
        extra("chunk_mask keep", 9, {}),
        extra("chunk_mask keep", 70, RING),
        extra("packed", 70, {}),
        extra("packed", 9, {**MLA, **PAGED, "quantize": "fp8"}),
        extra("causal", 70, {**MLA, **RING}),
    ],
    ids=str,
)
@WITH_AND_WITHOUT_THE_KERNEL
def test_no_form_copies_the_cache(name, form, count, kind):
    assert_in_place(*compiled(form, count, name, **kind))


@pytest.mark.parametrize(
    ("form", "count", "kind"),
    [
        exhaustive("append", 70, {}),
        ("packed append", 70, {**PAGED, **MLA}),
        exhaustive("keep", 9, {"num_layers": 2}),
        ("keep", 9, {**RING, "quantize": "int8"}),
        extra("append", 70, RING),
        extra("append", 1, {"value_dim": 32, "quantize": "fp8"}),
        extra("keep", 1, {"batch_size": 1}),
        extra("keep", 70, {**PAGED, **MLA}),
    ],
    ids=str,
)
def test_append_and_keep_work_in_place(form, count, kind):
    assert_in_place(*compiled(form, count, **kind))


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("kind", [{"page_size": 16, "num_pages": 2048}, extra(RING)], ids=str)
@WITH_AND_WITHOUT_THE_KERNEL
def test_packed_memory_follows_the_tokens_and_not_the_rows(name, kind):
    short, long = (
        compiled("packed", count, name, batch_size=rows, capacity=2048, **kind)[0]
        for rows, count in ((4, 2048), (500, 16_384))
    )
    assert temporaries(long) <= 10 * temporaries(short)
    # Nothing has an entry for each row and token, even inside a fusion.
    assert not [size for _, size in hlo.operations(long.as_text()) if size in (500 * 16_384, 499 * 16_384)]


@pytest.mark.parametrize("differentiated", [False, extra(True)])
def test_segments_take_memory_linear_in_the_tokens(differentiated):
    def loss(token, ids):
        return jax_kv.attend(token, token, token, None, segment_ids=ids)[0].sum()

    function, shape = jax.jit(jax.grad(loss) if differentiated else loss), jax.ShapeDtypeStruct
    short, long = (
        function.lower(shape((1, count, 2, 64), BF16), shape((1, count), jnp.int32)).compile()
        for count in (2048, 16_384)
    )
    assert temporaries(long) <= 10 * temporaries(short)
    assert max(size for _, size in hlo.operations(long.as_text())) < 16_384**2 / 8


@pytest.mark.parametrize(
    ("form", "kind"), [exhaustive("chunk_mask", "plain mla"), extra("packed", "ring narrow fp8")]
)
def test_x64_with_strict_promotion(implementation, form, kind):
    rng = np.random.default_rng(0)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        pair = Forms(kind).fill(rng, [37, 0, 70, 5])
        chunk = random_chunk(rng, form, 37, (0.7,))
        chunk |= {"cu_seqlens": np.array([0, 1, 30, 30, 35], np.int64)} if form == "packed" else {}
        pair.check_positions(37, **chunk)
        pair.attend(rng, 37, implementation, layer=pair.layers[-1], window=20, **chunk, **SCORING)
        pair.keep(rng.random((ROWS, 9)) < 0.5)
        pair.check()
        assert pair.cache.lengths.dtype == jnp.int32


@pytest.mark.parametrize("form", ["chunk_mask", "packed"])
@pytest.mark.parametrize("kind", [exhaustive("ring"), "paged wide int8 stacked"])
def test_every_form_traces_in_the_strictest_modes(form, kind):
    rng = np.random.default_rng(0)
    chunk, layer = random_chunk(rng, form, 70), {"layer": 1} if "stacked" in kind else {}

    def everything(query, key, value, chunk, ids):
        cache = KVCache.create(batch_size=ROWS, **KINDS[kind])
        cache = cache.append(key, value, **layer, **{k: v for k, v in chunk.items() if k != "chunk_mask"})
        options = {"return_lse": True, "window": 9, **SCORING, **chunk}
        results = [
            jax_kv.attend(query, *new, cache, **layer, **options) for new in ((key, value), (None, None))
        ]
        if form != "packed":
            results.append(jax_kv.attend(query, key, value, None, segment_ids=ids, **options))
        places = cache.positions(chunk.pop("mask", 70), **chunk)
        return results, places, cache.keep(ids > 0)

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        types = jax.eval_shape(
            everything, *inputs_for(rng, KINDS[kind], 70, chunk), chunk, np.ones((ROWS, 70), int)
        )
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves(types))


@pytest.mark.parametrize(("form", "kind"), [("packed", "plain mla"), extra("chunk_mask", "paged")])
@WITH_AND_WITHOUT_THE_KERNEL
def test_vmap_over_caches_and_their_options(name, form, kind):
    rng = np.random.default_rng(0)
    pairs = [Forms(kind).fill(rng, lengths) for lengths in ([37, 0, 70, 5], [1, 16, 0, 3])]
    chunks = [random_chunk(rng, form, 13) for _ in pairs]
    calls = [
        (inputs_for(rng, KINDS[kind], 13, chunk), chunk, rng.random((ROWS, 9)) < 0.5) for chunk in chunks
    ]

    def step(cache, call):
        attend = functools.partial(jax_kv.attend, return_lse=True, implementation=name)
        out, cache, lse = attend(*call[0], cache, **call[1])
        return (out, lse), cache.keep(call[2], real=np.ones((ROWS, 9), bool))

    stacked = jax.tree.map(lambda *x: np.stack(x), *zip([pair.cache for pair in pairs], calls, strict=True))
    batched = jax.device_get(jax.jit(jax.vmap(step))(*stacked))
    for nth, (pair, (inputs, chunk, marks)) in enumerate(zip(pairs, calls, strict=True)):
        results, pair.cache = jax.tree.map(lambda x, nth=nth: jnp.asarray(x[nth]), batched)
        assert_results(results, pair.oracle.attend(*inputs, return_lse=True, **chunk))
        pair.oracle.keep(marks)
        pair.check()
