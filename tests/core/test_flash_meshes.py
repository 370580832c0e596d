"""`flash_attn_with_kvcache` on caches that are split over devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

from jax_kv import flash_attn_with_kvcache
from tests import hlo
from tests.marks import exhaustive

ROWS, HEADS = P("x"), P(None, None, "x")
ANGLES = np.arange(4096 * 8, dtype=np.float32).reshape(4096, 8)
LAYOUTS = {
    "own rows": {"rotary_cos": np.cos(ANGLES), "rotary_sin": np.sin(ANGLES), "cache_leftpad": np.arange(4)},
    "cache_batch_idx": {"cache_batch_idx": np.array([2, 0, 3, 1])},
    "block_table": {"block_table": np.array([[3], [2], [0], [1]])},
}


def step(q, k_cache, v_cache, k, v, layout, implementation=None):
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
    return arrays, jax.jit(functools.partial(step, layout=layout))(*arrays)


@pytest.mark.parametrize(
    ("layout", "spec", "told_by", "name"),
    [
        ("own rows", ROWS, "in_shardings", None),
        exhaustive("cache_batch_idx", ROWS, "automatic arrays", None),
        exhaustive("own rows", ROWS, "automatic arrays", None),
        exhaustive("own rows", ROWS, "explicit arrays", None),
        exhaustive("block_table", HEADS, "explicit arrays", None),
        exhaustive("own rows", ROWS, "in_shardings", "xla"),
        exhaustive("own rows", HEADS, "in_shardings", None),
        exhaustive("block_table", ROWS, "in_shardings", None),
    ],
)
def test_split_caches_stay_where_they_are(layout, spec, told_by, name):
    arrays, expected = arrays_and_results(layout)
    kind = AxisType.Explicit if told_by == "explicit arrays" else AxisType.Auto
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), spec)
    options = {"in_shardings": sharding} if told_by == "in_shardings" else {}
    jitted = jax.jit(
        functools.partial(step, layout=layout, implementation=name), donate_argnums=(1, 2), **options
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
