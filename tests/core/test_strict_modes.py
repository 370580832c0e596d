"""JAX's strict modes and debugging tools, around every function and each kind of cache."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_kv
from jax_kv import KVCache
from tests.core import forms
from tests.core.array_calls import CALLS, assert_as_expected, calls
from tests.core.forms import ROWS, inputs_for, random_chunk
from tests.core.helpers import poisoned, ramp, stored, tokens
from tests.core.pair import Pair
from tests.marks import exhaustive, only

KINDS = {
    "plain": {},
    "ring": {"ring": True, "quantize": "fp8"},
    "paged": {"page_size": 16, "quantize": "int8"},
}
kinds = pytest.mark.parametrize("kind", only(["paged"], KINDS))


def create(kind, **options):
    shape = {"batch_size": 2, "capacity": 32, "num_kv_heads": 1, "head_dim": 32, "num_layers": 2}
    return jax_kv.KVCache.create(**shape | KINDS[kind] | options)


def inputs(count, rows=2):
    return jax.device_put(tokens(np.random.default_rng(0), rows, count, 2, 1, 32))


def every_form(implementation, cache):
    attend = functools.partial(jax_kv.attend, layer=1, implementation=implementation, return_lse=True)
    heads, mask = np.ones(2, np.float32), np.arange(40) < np.array([[30], [2]])
    scoring = {"window": 8, "softcap": 5.0, "alibi_slopes": heads, "sinks": heads}
    return [
        attend(*inputs(1), cache, mask=mask[:, :1], **scoring),
        attend(*inputs(40), cache, mask=mask, **scoring),
        attend(*inputs(3), cache, mask=mask[:, :3], chunk_mask=np.ones((2, 3, 3), bool), **scoring),
        attend(*inputs(70, rows=1), cache, cu_seqlens=jnp.array([0, 1, 9]), **scoring),
        attend(inputs(1)[0], None, None, cache, **scoring),
    ]


def every_operation(cache, other):
    _, key, value = inputs(3)
    marks = np.array([[True, False, True], [False, True, True]])
    for layer in range(2):
        cache = cache.append(key, value, mask=marks, layer=layer)
    cache = cache.keep(marks[:, :2]).rewind([0, 1]).resume().take([0, 0]).put([1], other).reset([False, True])
    return cache.positions(2), cache.positions(marks), cache.read(0), cache.overflowed, cache.free_pages


@kinds
def test_ranks_are_never_promoted(kind):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = jax.eval_shape(functools.partial(every_form, "xla"), create(kind))
        jax.eval_shape(functools.partial(every_form, None), create(kind))
        operations = jax.eval_shape(every_operation, create(kind), create("plain", batch_size=1))
    assert [out.shape[:2] for out, _, _ in results] == [(2, 1), (2, 40), (2, 3), (1, 70), (2, 1)]
    assert operations[0].shape == (2, 2)


def test_x64_with_strict_promotion(implementation):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        extras = {"window": 3, "softcap": 9.0, "alibi_slopes": np.zeros(1), "sinks": np.full(1, -99.0)}
        _, cache = ramp(poisoned(page_size=16, quantize="int8"), [3, 1], 70, **extras)
        cache = cache.take([1, 0]).put([0, 1], cache).rewind(1).reset(np.array([False, True])).resume()
        outs, cache = ramp(cache, [1, 1], 1, implementation=implementation, **extras)
        assert (outs, stored(cache), cache.lengths.dtype) == ([[1], [0]], [[0, 1, 2], [0]], jnp.int32)


@pytest.mark.kernel
def test_the_interpreter_ignores_strict_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        assert ramp(poisoned(), [1, 1], 1, implementation="pallas_interpret")[0] == [[0], [0]]


def test_float32_products_follow_the_default_precision():
    token = np.zeros((2, 1, 1, 32), np.float32)
    step = jax.jit(functools.partial(jax_kv.attend, implementation="xla"))
    with jax.default_matmul_precision("highest"):
        lines = step.lower(token, token, token, poisoned(dtype=jnp.float32)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


@pytest.mark.parametrize(
    ("form", "kind"), [exhaustive("chunk_mask", "plain mla"), exhaustive("packed", "ring narrow fp8")]
)
def test_forms_in_x64(implementation, form, kind):
    rng = np.random.default_rng(0)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        pair = Pair(kind).fill(rng, [37, 0, 70, 5])
        chunk = random_chunk(rng, form, 37, (0.7,))
        chunk |= {"cu_seqlens": np.array([0, 1, 30, 30, 35], np.int64)} if form == "packed" else {}
        pair.check_positions(37, **chunk)
        pair.attend(rng, 37, implementation, layer=pair.layers[-1], window=20, **chunk, **forms.SCORING)
        pair.keep(rng.random((ROWS, 9)) < 0.5)
        pair.check()
        assert pair.cache.lengths.dtype == jnp.int32


@pytest.mark.parametrize("form", ["chunk_mask", "packed"])
@pytest.mark.parametrize("kind", [exhaustive("ring"), "paged wide int8 stacked"])
def test_every_form_traces_in_the_strictest_modes(form, kind):
    rng = np.random.default_rng(0)
    chunk, layer = random_chunk(rng, form, 70), {"layer": 1} if "stacked" in kind else {}

    def everything(query, key, value, chunk, ids):
        cache = KVCache.create(batch_size=ROWS, **forms.KINDS[kind])
        cache = cache.append(key, value, **layer, **{k: v for k, v in chunk.items() if k != "chunk_mask"})
        options = {"return_lse": True, "window": 9, **forms.SCORING, **chunk}
        results = [
            jax_kv.attend(query, *new, cache, **layer, **options) for new in ((key, value), (None, None))
        ]
        if form != "packed":
            results.append(jax_kv.attend(query, key, value, None, segment_ids=ids, **options))
        places = cache.positions(chunk.pop("mask", 70), **chunk)
        return results, places, cache.keep(ids > 0)

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        types = jax.eval_shape(
            everything, *inputs_for(rng, forms.KINDS[kind], 70, chunk), chunk, np.ones((ROWS, 70), int)
        )
    assert all(leaf.dtype.itemsize <= 4 for leaf in jax.tree.leaves(types))


@calls("with_kvcache", "varlen", "bert_padding", "rope", "nnx")
def test_strict_modes_find_no_promotion_and_no_transfer(name):
    function, *arguments = CALLS[name]
    if name not in ("nnx", "linen"):  # Flax itself promotes between the input and the parameters.
        arguments = [
            array.astype(jnp.bfloat16) if array.dtype == np.float32 else array for array in arguments
        ]
    arguments = jax.device_put(arguments)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        lowered = jax.jit(function).lower(*arguments)
    assert jax.tree.leaves(lowered.out_info)[0].dtype == arguments[0].dtype


@calls("rope")
def test_checkify_finds_nothing_to_report(name):
    function, *arguments = CALLS[name]
    checked, arguments = (
        jax.jit(checkify.checkify(function, checkify.float_checks)),
        jax.device_put(arguments),
    )
    with jax.transfer_guard("disallow"):
        error, results = checked(*arguments)
    assert error.get() is None
    assert_as_expected(name, results)


@pytest.mark.exhaustive
def test_checkify_traces_packed_steps_and_row_operations():
    def step(cache, other):
        packed = inputs(3, rows=1)
        _, cache = jax_kv.attend(*packed, cache, layer=0, cu_seqlens=[0, 1, 3], implementation="xla")
        return every_operation(cache, other)

    _, results = jax.eval_shape(checkify.checkify(step), create("paged"), create("plain", batch_size=1))
    assert results[0].shape == (2, 2)


@pytest.mark.parametrize(("kind", "name"), [("plain", "xla"), exhaustive("paged", None)])
def test_checkify_reports_only_the_callers_checks(kind, name):
    mask, counts = np.arange(3) < np.array([[3], [0]]), [3, 0]

    def step(cache, most):
        out, cache = jax_kv.attend(*inputs(3), cache, mask=mask, layer=1, implementation=name)
        checkify.check(cache.lengths.max() <= most, "too long")
        return out, cache.lengths

    checked = jax.jit(checkify.checkify(step, checkify.user_checks | checkify.float_checks))
    error, (out, lengths) = checked(create(kind), 3)
    assert (error.get(), lengths.tolist()) == (None, counts)
    np.testing.assert_array_equal(
        out[0, 0, 0], create(kind).append(*inputs(3)[1:], layer=0).read(0)[1][0, 0, 0]
    )
    assert "too long" in checked(create(kind), 2)[0].get()


@contextlib.contextmanager
def hunting_nans():
    """Every operation runs alone, and raises if its result holds a NaN."""
    with jax.disable_jit(), jax.debug_nans(True):
        yield


SCORING = {"window": 4, "softcap": 5.0, "alibi_slopes": np.ones(2), "sinks": np.array([0, -np.inf])}
SOME = np.array([[False, True, True], [False, False, False]])  # Padding, and a row with no tokens.


@pytest.mark.parametrize("implementation", [None, exhaustive("xla")])
def test_a_hunt_for_nans_finds_none_in_a_cached_step(implementation):
    query, key, value = inputs(3)
    attend = functools.partial(jax_kv.attend, layer=1, implementation=implementation, **SCORING)
    cache = create("plain")
    with hunting_nans():
        blind, _ = attend(query, None, None, cache)
        out, cache = attend(query, key, value, cache, mask=SOME)
    assert not blind.any()
    assert np.asarray(out).any((2, 3)).tolist() == SOME.tolist()


@pytest.mark.exhaustive
def test_a_hunt_for_nans_finds_none_in_a_quantised_cache():
    query, key, value = jax.device_get(inputs(3, rows=1))
    cache = create("paged")
    with hunting_nans():
        out, cache = jax_kv.attend(
            query, key * query.dtype.type(1e12), value, cache, cu_seqlens=[0, 2, 2], layer=1
        )
        _, values = cache.read(1)
    assert np.asarray(out).any((2, 3)).tolist() == [[True, True, False]]
    assert np.asarray(values).any((2, 3)).sum(1).tolist() == [2, 0]


def test_a_hunt_for_nans_finds_none_in_training():
    def loss(query, key, value):
        options = {"mask": SOME, "segment_ids": np.array([[0, 0, 1]] * 2), **SCORING}
        return jax_kv.attend(query, key, value, None, **options)[0].sum()

    with hunting_nans():
        d_value = jax.grad(loss, (0, 1, 2))(*inputs(3))[2]
    assert np.asarray(d_value).any((2, 3)).tolist() == SOME.tolist()


@pytest.mark.exhaustive
def test_a_hunt_for_nans_finds_none_in_flash_attns_functions():
    query, key, value = inputs(3)

    def loss(query, key, value, softcap):
        q, indices, cu_seqlens, longest, _ = jax_kv.bert_padding.unpad_input(query, SOME.astype(int))
        k, v = (jax_kv.bert_padding.unpad_input(x, SOME)[0] for x in (key, value))
        # With one key for two queries, the first query sees nothing.
        out = jax_kv.flash_attn_varlen_func(
            q, k, v, cu_seqlens, [0, 1, 1], longest, longest, causal=True, softcap=softcap
        )
        return jax_kv.bert_padding.pad_input(out, indices, 2, 3).sum()

    with hunting_nans():
        d_value = jax.grad(loss, (0, 1, 2, 3))(query, key, value, 5.0)[2]
        out, *_ = jax_kv.flash_attn_with_kvcache(
            query, key, value, cache_seqlens=np.array([2, 0]), block_table=np.array([[1], [0]])
        )
    assert np.asarray(d_value).any((2, 3)).tolist() == [[False, True, False], [False] * 3]
    assert np.asarray(out).any((1, 2, 3)).tolist() == [True, False]


def test_nothing_is_transferred_implicitly():
    def step(query, key, value, cache):
        out, cache = jax_kv.attend(query, key, value, cache, layer=1, window=8, scale=0.5)
        return out, cache.rewind([1, 0]).lengths

    arguments = inputs(3)
    with jax.transfer_guard("disallow"):
        assert jax.device_get(jax.jit(step)(*arguments, create("plain"))[1]).tolist() == [2, 3]
