"""Sharded caches give one device's results, on four CPU devices and in two processes."""

import contextlib
import functools
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType

import jax_kv
from tests import hlo, internals
from tests.backends import DISTRIBUTED
from tests.core.forms import KINDS, ROWS, SCORING, inputs_for, offsets, random_chunk
from tests.core.helpers import assert_close, poisoned, ramp, stored, tokens
from tests.core.oracle import ListCache
from tests.core.pair import Pair
from tests.marks import exhaustive

BOTH = P("data", None, "model")
AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2


def mesh_of(*types):
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))


def story(sharding, implementation=None, heads=4, **kind):
    """Prefill, every row operation, then decode. Returns what a user could see."""
    rng = np.random.default_rng(0)
    options = {"alibi_slopes": rng.random((4, heads)), "sinks": rng.random(heads), "window": 8}
    cache = jax_kv.KVCache.create(
        batch_size=4, capacity=20, num_kv_heads=2, head_dim=32, sharding=sharding, **kind
    )
    prefill = functools.partial(jax_kv.attend, implementation="xla" if implementation else None, **options)
    first, cache = prefill(*tokens(rng, 4, 9, heads, 2, 32), cache, mask=rng.random((4, 9)) < 0.7)
    cache = cache.take([3, 0, 0, 1]).put([0, 3], cache.take([2, 2])).rewind(np.arange(4) % 2)
    cache = cache.reset(np.arange(4) == 3).resume()
    step = jax.jit(
        lambda *args: jax_kv.attend(*args, implementation=implementation, **options), donate_argnums=3
    )
    before = [leaf.sharding for leaf in jax.tree.leaves(cache)]
    second, cache = step(*tokens(rng, 4, 1, heads, 2, 32), cache)
    for leaf, was in zip(jax.tree.leaves(cache), before, strict=True):
        assert leaf.sharding.is_equivalent_to(was, leaf.ndim)
    return [first, second, *cache.read(), cache.lengths, cache.overflowed, cache.positions(2)], cache


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        ours = np.asarray(ours) if ours.is_fully_addressable else process_allgather(ours, tiled=True)
        if ours.dtype == jax.numpy.bfloat16:
            assert_close(ours, np.asarray(theirs, np.float64))
        else:
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "types", "axes", "context", "kind"),
    [
        (None, AUTO, BOTH, False, {}),
        (None, EXPLICIT, BOTH, False, {"page_size": 16, "quantize": "int8"}),
        exhaustive("xla", AUTO, P(None, None, "model"), True, {"page_size": 16}),
        exhaustive(None, EXPLICIT, P("data"), True, {"ring": True}),
        exhaustive("xla", (AxisType.Explicit, AxisType.Auto), BOTH, True, {}),
    ],
)
def test_sharded_equals_one_device(name, types, axes, context, kind):
    mesh = mesh_of(*types)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        got, cache = story(NamedSharding(mesh, axes), name, **kind)
    assert_same(got, story(None, name, **kind)[0])
    data = internals.storage_of(cache)
    parts = (2 if "model" in axes else 1) * (2 if "data" in axes and "page_size" not in kind else 1)
    assert data.addressable_shards[0].data.size * parts == data.size


@pytest.mark.parametrize(
    ("axis_type", "heads", "kind"),
    [(AxisType.Auto, 6, {}), exhaustive(AxisType.Explicit, 4, {"page_size": 16, "quantize": "int8"})],
)
def test_with_more_devices_than_heads_each_holds_one_head(tmp_path, axis_type, heads, kind):
    sharding = NamedSharding(mesh_of(axis_type, axis_type), P(None, None, ("data", "model")))
    (got, cache), (expected, whole) = story(sharding, None, heads, **kind), story(None, None, heads, **kind)
    assert_same(got, expected)
    assert internals.storage_of(cache).addressable_shards[0].data.size * 2 == internals.storage_of(whole).size

    _, key, value = tokens(np.random.default_rng(1), 4, 1, heads, 2, 32)
    contents = whole.append(key, value).read()
    jax_kv.save_cache(tmp_path / "cache", cache := cache.append(key, value))
    single = jax_kv.load_cache(tmp_path / "cache", sharding=None)
    rows = np.arange(4)
    for each in (
        single,
        jax_kv.load_cache(tmp_path / "cache"),
        cache.put(rows, single),
        whole.put(rows, cache),
    ):
        np.testing.assert_array_equal(np.asarray(each.read(), float), np.asarray(contents, float))
    for shard in internals.storage_of(jax_kv.load_cache(tmp_path / "cache")).addressable_shards:
        assert np.asarray(shard.data, float).any()  # The second copies, which `read` skips, are filled too.


def test_put_between_one_device_and_a_mesh():
    split = poisoned(sharding=NamedSharding(mesh_of(*EXPLICIT), P("data")))
    single = jax.device_put(ramp(poisoned(), [3, 2], 6)[1], jax.devices("cpu")[3])
    assert stored(single.reset().put([0, 1], split.put([1, 0], single))) == [[0, 1], [0, 1, 2]]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param("cpu", {"page_size": 16}, marks=pytest.mark.native),
        pytest.param("pallas_interpret", {}, marks=pytest.mark.kernel),
    ],
)
def test_kernel_runs_on_each_shard(name, kind):
    sharding = NamedSharding(mesh_of(*AUTO), BOTH)
    assert_same(story(sharding, name, **kind)[0], story(None, "xla", **kind)[0])


def play_forms(pair, implementation, forms):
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
        exhaustive(EXPLICIT, P("data"), False, "plain mla", ["packed", "reads non-causal"]),
        exhaustive(AUTO, BOTH, True, "paged wide int8 stacked", ["reads packed", "packed append"]),
        exhaustive((AxisType.Explicit, AxisType.Auto), BOTH, True, "plain", ["chunk_mask"]),
        exhaustive(EXPLICIT, P(None, None, "model"), False, "ring", ["packed"]),
    ],
)
def test_forms_on_a_mesh(types, axes, context, kind, forms):
    mesh = mesh_of(*types)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        play_forms(Pair(kind, sharding=NamedSharding(mesh, axes)), "xla", forms)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param("cpu", "ring narrow fp8", marks=pytest.mark.native),
        pytest.param("pallas_interpret", "paged", marks=pytest.mark.kernel),
    ],
)
def test_kernel_takes_packed_rows_on_each_shard(name, kind):
    play_forms(Pair(kind, sharding=NamedSharding(mesh_of(*AUTO), BOTH)), name, ["packed"])


@pytest.mark.parametrize(
    ("types", "kind", "form"),
    [
        exhaustive(AUTO, "paged", "packed"),
        (EXPLICIT, "plain", "chunk_mask"),
        exhaustive(EXPLICIT, "ring", "packed"),
        exhaustive(AUTO, "paged", "chunk_mask"),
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


@pytest.mark.parametrize(
    "implementation",
    [
        None,
        "xla",
        pytest.param("cpu", marks=pytest.mark.native),
        pytest.param("pallas_interpret", marks=[pytest.mark.kernel, pytest.mark.exhaustive]),
    ],
)
def test_inside_a_shard_map_of_the_user(implementation):
    inputs = tokens(np.random.default_rng(0), 4, 6, 2, 2, 32)

    @jax.jit
    @jax.shard_map(mesh=mesh_of(*AUTO), in_specs=BOTH, out_specs=BOTH)
    def local(q, k, v):
        cache = jax_kv.KVCache.create(batch_size=2, capacity=100, num_kv_heads=1, head_dim=32)
        out, cache = jax_kv.attend(q, k, v, cache, implementation=implementation)

        def again(cache, _):  # A scan insists that the cache comes back varying over the same axes.
            return jax_kv.attend(q, k, v, cache.reset(), implementation=implementation)[::-1]

        return (out + jax.lax.scan(again, cache, length=1)[1][0]) / 2

    assert_close(local(*inputs), ListCache(4, 100).attend(*inputs))


@pytest.mark.parametrize(
    ("name", "kind", "form"), [(None, "paged", "chunk_mask"), exhaustive("xla", "ring", "packed")]
)
def test_forms_inside_a_shard_map_of_the_user(name, kind, form):
    """Each half of the data axis has a cache of its own. Its lengths must not come to vary over the heads."""
    rng, rows = np.random.default_rng(0), NamedSharding(mesh_of(*AUTO), P("data"))
    chunks, marks = [random_chunk(rng, form, 9) for _ in range(2)], rng.random((2, ROWS, 5)) < 0.5
    calls = [
        (inputs_for(rng, KINDS[kind], 9, chunk), chunk, each)
        for chunk, each in zip(chunks, marks, strict=True)
    ]

    def vary(leaf):
        axes = ("data", "model") if internals.holds_tokens(leaf) else "data"
        return jax.lax.pcast(leaf, axes, to="varying")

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


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        (P(None, "data"), {}, "may split the rows and heads"),
        (P("data"), {"batch_size": 3}, "3 rows cannot be split over the 2 devices"),
        (P(None, None, "model"), {"num_kv_heads": 3}, "3 key/value heads cannot be split"),
    ],
)
def test_impossible_shardings_are_refused(axes, options, message):
    with pytest.raises(ValueError, match=message):
        poisoned(sharding=NamedSharding(mesh_of(*AUTO), axes), **options)


@pytest.mark.exhaustive
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, environment = [sys.executable, "-m", __name__, address], os.environ | DISTRIBUTED
    workers = [
        subprocess.Popen(
            [*command, rank], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("agreed over 2 processes" in output for output in outputs), outputs


def one_of_two_processes(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, num_processes=2, process_id=int(rank), coordinator_bind_address=address
    )
    for name, kind in ((None, {}), ("xla", {"page_size": 16})):
        got, cache = story(NamedSharding(mesh_of(*AUTO), BOTH), name, **kind)
        assert_same(got, story(None, name, **kind)[0])
    with pytest.raises(jax_kv.CacheOverflowError):
        jax_kv.attend(*tokens(np.random.default_rng(0), 4, 21, 4, 2, 32), cache)
    print(f"agreed over {jax.process_count()} processes")


if __name__ == "__main__":
    one_of_two_processes(*sys.argv[1:])
