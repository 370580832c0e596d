"""The functions and layers that take plain arrays, when those are split over devices."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import jax_kv
from jax_kv import flash_attn_with_kvcache
from jax_kv.bert_padding import pad_input
from tests import hlo
from tests.core.array_calls import (
    CALLS,
    HEADS,
    IDS,
    MASK,
    QUERY,
    ROPE,
    ROWS,
    SECOND,
    WHOLE,
    assert_as_expected,
    calls,
    split,
    unpad_and_pad,
)
from tests.core.helpers import assert_close, jitted, tokens
from tests.core.oracle import ListCache
from tests.marks import exhaustive

# How each argument is split. The first of each list is run, and all are traced.
SPLITS = {
    "with_kvcache": [(ROWS, ROWS, ROWS, ROWS), (HEADS, HEADS, HEADS, ROWS), (WHOLE, ROWS, WHOLE, WHOLE)],
    "varlen": [(SECOND, SECOND, WHOLE), (ROWS, ROWS, ROWS)],
    "varlen in pages": [(SECOND, HEADS, WHOLE), (ROWS, ROWS, ROWS)],
    "bert_padding": [(ROWS, ROWS), (HEADS, WHOLE), (WHOLE, ROWS), (SECOND, SECOND)],
    "rope": [(HEADS, ROWS), (ROWS, ROWS), (WHOLE, ROWS), (P(None, None, None, "x"), WHOLE)],
    "uncached": [(HEADS, HEADS, ROWS, ROWS, WHOLE), (ROWS,) * 5, (ROWS, WHOLE, WHOLE, WHOLE, WHOLE)],
    "nnx": [(ROWS, ROWS, ROWS), (WHOLE, ROWS, WHOLE), (SECOND, SECOND, SECOND)],
    "linen": [(WHOLE, ROWS), (ROWS, ROWS)],
}
ANGLES = np.arange(4096 * 8, dtype=np.float32).reshape(4096, 8)
LAYOUTS = {
    "own rows": {"rotary_cos": np.cos(ANGLES), "rotary_sin": np.sin(ANGLES), "cache_leftpad": np.arange(4)},
    "cache_batch_idx": {"cache_batch_idx": np.array([2, 0, 3, 1])},
    "block_table": {"block_table": np.array([[3], [2], [0], [1]])},
}


@calls("bert_padding", "rope")
def test_arguments_may_be_split_over_explicit_axes(name):
    function, *arguments = CALLS[name]
    placed = [jax.device_put(arguments, list(map(split, specs))) for specs in SPLITS[name]]
    results = jax.jit(function)(*placed[0])
    assert_as_expected(name, results)
    with jax.set_mesh(split(WHOLE).mesh):
        for others in placed[1:]:
            shapes = jax.eval_shape(function, *others)
            assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, results)


def test_results_are_split_like_their_arguments_without_jit_too():
    x, mask, positions = jax.device_put((QUERY, MASK, IDS), split(ROWS))
    packed, *_, padded = results = unpad_and_pad(x, mask)
    assert_as_expected("bert_padding", results)
    for result in (packed, padded, ROPE(x, positions)):
        assert result.sharding.is_equivalent_to(split(ROWS), result.ndim)


def test_rows_that_the_devices_cannot_share_evenly_are_padded_whole():
    packed = jax.device_put(np.float32([1, 2, 3, 4]), split(ROWS))
    assert pad_input(packed, [0, 1, 3, 6], 3, 2).tolist() == [[1, 2], [0, 3], [0, 0]]


@pytest.mark.parametrize("axes", [jax.P("x"), jax.P(None, None, "x")], ids=["rows", "heads"])
def test_split_inputs_need_a_cache_that_was_told_of_the_explicit_mesh(axes):
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        cache = jax_kv.KVCache.create(batch_size=2, capacity=32, num_kv_heads=2, head_dim=32, num_layers=2)
        x = jax.device_put(np.ones((2, 3, 2, 32), jnp.bfloat16), axes)
        marks = jax.device_put(np.ones((2, 3), bool), jax.P("x"))
        assert cache.positions(marks).tolist() == [[0, 1, 2]] * 2
        for call in (
            lambda: jax_kv.attend(x, x, x, cache, layer=0),
            lambda: jax.jit(jax_kv.attend)(x, None, None, cache, layer=0),
            lambda: cache.append(x, x, layer=0),
            lambda: cache.keep(marks),
        ):
            with pytest.raises(ValueError, match=r"created without sharding=.*shard_map"):
                call()


@pytest.mark.parametrize(("context", "name"), [(False, "segment_ids"), exhaustive(True, "mask")])
def test_segments_on_explicit_axes(context, name):
    rng = np.random.default_rng(0)
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    inputs = tokens(rng, 4, 40, 4, 2, 8, np.float32)
    options = {"segment_ids": rng.integers(0, 3, (4, 40)), "mask": rng.random((4, 40)) < 0.8}
    placed = options | {name: jax.device_put(options[name], NamedSharding(mesh, P("data")))}
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        split_inputs = jax.device_put(inputs, NamedSharding(mesh, P("data", None, "model")))
        out, _ = jitted(*split_inputs, None, **placed)
    assert_close(out, ListCache(4, 40).attend(*inputs, **options))


def flash_step(q, k_cache, v_cache, k, v, layout, implementation=None):
    return flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cache_seqlens=np.array([5, 4000, 130, 3]),
        window_size=(3000, 0),
        alibi_slopes=np.arange(8).reshape(4, 2) / 1000,
        return_softmax_lse=True,
        implementation=implementation,
        **LAYOUTS[layout],
    )


@functools.cache
def arrays_and_results(layout):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((4, tokens, 2, 16), np.float32) for tokens in (1, 4096, 4096, 1, 1)]
    return arrays, jax.jit(functools.partial(flash_step, layout=layout))(*arrays)


@pytest.mark.parametrize(
    ("layout", "spec", "told_by", "name"),
    [
        ("own rows", ROWS, "in_shardings", None),
        exhaustive("cache_batch_idx", ROWS, "automatic arrays", None),
        exhaustive("own rows", ROWS, "explicit arrays", None),
        exhaustive("block_table", HEADS, "explicit arrays", None),
        exhaustive("own rows", ROWS, "in_shardings", "xla"),
        exhaustive("own rows", HEADS, "in_shardings", None),
        exhaustive("block_table", ROWS, "in_shardings", None),
    ],
)
def test_flash_attns_split_caches_stay_where_they_are(layout, spec, told_by, name):
    arrays, expected = arrays_and_results(layout)
    kind = AxisType.Explicit if told_by == "explicit arrays" else AxisType.Auto
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), spec)
    options = {"in_shardings": sharding} if told_by == "in_shardings" else {}
    jitted = jax.jit(
        functools.partial(flash_step, layout=layout, implementation=name), donate_argnums=(1, 2), **options
    )
    placed = [jax.device_put(array.copy(), sharding) for array in arrays]
    compiled = jitted.lower(*(arrays if options else placed)).compile()

    exchanged = hlo.collectives(compiled.as_text())
    if layout == "own rows" or spec == HEADS:  # Devices only agree on when a loop ends.
        assert set(exchanged) <= {("all-reduce", 1)}
    else:  # And exchange a block of keys at a time.
        assert max(size for _, size in exchanged) <= arrays[1].size / 4
    assert compiled.memory_analysis().alias_size_in_bytes == arrays[1].nbytes
    results = compiled(*placed)
    assert all(result.sharding.is_equivalent_to(sharding, 4) for result in results[:3])
    for result, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, want, atol=1e-5)
