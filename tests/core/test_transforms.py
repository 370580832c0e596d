"""A cache as a pytree, under `vmap` and donation, and on other platforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache
from tests.core.forms import KINDS, ROWS, assert_results, inputs_for, random_chunk
from tests.core.helpers import (
    BF16,
    assert_close,
    poisoned,
    ramp,
    stored,
    tokens,
)
from tests.core.oracle import ListCache
from tests.core.pair import Pair
from tests.marks import exhaustive


def test_the_options_are_members():
    options = {"num_layers": 3, "num_kv_heads": 2, "head_dim": 32, "value_dim": 16, "page_size": 16}
    options |= {"ring": False, "quantize": "int8"}
    cache = jax.eval_shape(lambda: KVCache.create(batch_size=1, capacity=16, **options))
    assert {name: getattr(cache, name) for name in options} == options
    plain = poisoned(ring=True)
    assert [getattr(plain, name) for name in options] == [None, 1, 32, 32, None, True, None]


def test_cache_survives_any_leaves():
    cache = poisoned(page_size=16, quantize="int8")
    assert jax.eval_shape(lambda cache: cache.rewind(1), cache).nbytes == cache.nbytes
    assert "capacity=100" in repr(jax.tree.map(lambda _: None, cache))


@pytest.mark.parametrize(
    "options", [exhaustive({}), exhaustive({"ring": True, "quantize": "int8"}), {"page_size": 16}], ids=str
)
def test_fresh_cache_and_its_fork_can_both_be_donated(options):
    donating = jax.jit(jax_kv.attend, donate_argnums=3)
    fresh = KVCache.create(batch_size=2, capacity=100, num_kv_heads=1, head_dim=32, **options)
    _, cache = ramp(fresh, [2, 1], 6, attend=donating)
    branch = jax.tree.map(jnp.copy, cache)
    assert stored(ramp(cache.reset(), [1, 0], 6, attend=donating)[1]) == [[0], []]
    assert stored(ramp(branch, [0, 1], 6, attend=donating)[1]) == [[0, 1], [0, 1]]


def test_vmap_over_caches(implementation):
    inputs = [x.reshape(3, 2, 6, 1, 32) for x in tokens(np.random.default_rng(0), 6, 6, 1, 1, 32)]
    caches = jax.tree.map(lambda x: jnp.stack([x] * 3), poisoned())
    outs, caches = jax.vmap(functools.partial(jax_kv.attend, implementation=implementation))(*inputs, caches)
    assert caches.lengths.tolist() == [[6, 6]] * 3
    assert_close(outs[2], ListCache(2, 100).attend(*(x[2] for x in inputs)))


@pytest.mark.parametrize(
    ("form", "kind", "name"), [("packed", "plain mla", None), exhaustive("chunk_mask", "paged", "xla")]
)
def test_vmap_over_caches_and_their_options(name, form, kind):
    rng = np.random.default_rng(0)
    pairs = [Pair(kind).fill(rng, lengths) for lengths in ([37, 0, 70, 5], [1, 16, 0, 3])]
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


def test_vmap_over_pools_of_which_one_must_copy():
    _, cache = ramp(poisoned(page_size=16, num_pages=3), [3, 3], 6)
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), cache, cache.take([0, 0]))
    token = np.full((2, 1, 1, 32), 9, BF16)
    outs, stack = jax.vmap(lambda cache: jax_kv.attend(0 * token, token, token, cache))(stack)
    assert (outs == 3).all()
    assert stack.free_pages.tolist() == [1, 1]


def test_put_in_blocks_works_under_vmap_and_shard_map():
    def create(capacity):
        return KVCache.create(batch_size=1, capacity=capacity, num_kv_heads=16, head_dim=256)

    def through_put(x, count, target=None):
        source = create(300).append(x, x, mask=jnp.arange(300)[None] < count)
        return (create(300) if target is None else target).put([0], source)

    def values(x, count):
        return through_put(x, count).read()[1]

    x, counts = np.ones((2, 1, 300, 16, 256), BF16), np.array([3, 290])
    mesh = jax.make_mesh((2,), ("members",), (jax.sharding.AxisType.Auto,))
    split = jax.P("members")
    on_shards = jax.shard_map(
        lambda x, n: values(x[0], n[0])[None], mesh=mesh, in_specs=split, out_specs=split
    )
    for mapped in (jax.vmap(values), on_shards):
        assert np.asarray(jax.jit(mapped)(x, counts), np.float32)[..., 0, 0].sum((1, 2)).tolist() == [3, 290]

    targets = jax.eval_shape(jax.vmap(lambda _: create(16_384)), counts)
    program = jax.jit(jax.vmap(through_put), donate_argnums=2).lower(x, counts, targets).compile()
    assert program.memory_analysis().temp_size_in_bytes < targets.nbytes / 8


@pytest.mark.kernel
def test_the_interpreter_needs_no_host_callback():
    """With one on each of several devices, XLA can run out of threads and hang."""
    program = jax.jit(functools.partial(jax_kv.attend, implementation="pallas_interpret"))
    token = tokens(np.random.default_rng(0), 2, 1, 1, 1, 32)[0]
    assert "callback" not in program.lower(token, token, token, poisoned()).as_text()


def test_accelerators_take_rows_side_by_side_with_the_same_result(monkeypatch):
    """Runs the branches that other platforms take, here."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    _, cache = ramp(poisoned(3, 90, page_size=16), [70, 0, 3], 71, implementation="xla")
    outs, cache = ramp(cache.take([0, 0, 2]).rewind(np.array([0, 2, 0])), [2, 1, 0], 2, implementation="xla")
    assert outs == [[35, 35.5], [34], []]
    assert stored(cache) == [list(range(72)), list(range(69)), [0, 1, 2]]
