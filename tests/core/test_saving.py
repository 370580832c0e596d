"""`save_cache` and `load_cache`: what comes back, what the file holds, and what is refused."""

import functools
import json
import os
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

import jax_kv
from jax_kv import CacheOverflowError, KVCache, load_cache, save_cache
from jax_kv.cache import spec_of
from jax_kv.saving import file_format, transfer
from tests.core.helpers import poisoned, tokens
from tests.saved import make

append = jax.jit(KVCache.append)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def released(name):
    return make.FOLDER / f"v1-{name}.safetensors"


def bits(tree):
    return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]


def layers_of(cache):
    return range(count) if (count := spec_of(cache).num_layers) else [None]


def visible(cache):
    contents = [cache.read(layer) for layer in layers_of(cache)]
    return bits([contents, cache.lengths, cache.overflowed, cache.free_pages])


def inputs(cache, seed, count):
    spec, rng = spec_of(cache), np.random.default_rng(seed)
    query, key, value = tokens(rng, cache.batch_size, count, 2, spec.num_kv_heads, spec.head_dim, cache.dtype)
    return query, key, None if spec.values_in_keys else value[..., : spec.value_dim]


def filled(cache, counts, layer=None, seed=0):
    mask = np.arange(90) < np.array(counts)[:, None]
    return append(cache, *inputs(cache, seed, 90)[1:], mask=mask, layer=layer)


@functools.partial(jax.jit, static_argnames="window")
def step(cache, query, key, value, layer=None, window=8):
    return jax_kv.attend(query, key, value, cache, layer=layer, window=window, implementation="xla")


# Round trips


@pytest.mark.parametrize(
    "kind",
    [
        {"dtype": jnp.float32},
        {"ring": True, "dtype": jnp.float16, "num_layers": 2},
        {"page_size": 16, "quantize": "int8", "value_dim": 8},
        {"quantize": "fp8", "value_dim": 8, "values_in_keys": True},
    ],
    ids=str,
)
def test_goes_on_as_the_original(path, kind):
    cache = poisoned(4, 40, 2, 20, **kind)
    for layer in layers_of(cache):  # Row 2 is empty, and row 3 overflows unless it is a ring's.
        cache = filled(cache, [33 - 20 * (layer or 0), 38, 0, 90], layer, seed=layer or 0)
    cache = cache.rewind(np.array([0, 3, 0, 30]))
    save_cache(str(path), cache)
    loaded = load_cache(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(cache)
    assert visible(loaded) == visible(cache)
    for layer in layers_of(cache):
        new = inputs(cache, 5, 4)
        (expected, cache), (out, loaded) = (step(each, *new, layer) for each in (cache, loaded))
        assert bits(out) == bits(expected)
        assert np.isfinite(np.asarray(out, np.float32)[:3]).all()
    assert visible(loaded) == visible(cache)


def test_empty_cache(path):
    save_cache(path, poisoned(page_size=16, quantize="int8"))
    assert load_file(path)["keys"].shape == (0, 1, 32)
    loaded = load_cache(path, page_size=32)
    assert (loaded.lengths.tolist(), loaded.free_pages) == ([0, 0], 8)


def test_a_cache_on_the_host_is_saved(path):
    save_cache(path, jax.device_get(load_cache(released("paged"))))
    assert_holds(load_cache(path), "paged")


@functools.cache
def forks():
    """Unshared, they would need 10 pages of the 7. Their layers differ, so they share more than a prefix."""
    cache = poisoned(4, 64, 1, 8, num_layers=2, page_size=16, num_pages=7)
    cache = filled(filled(cache, [5, 40, 0, 0], 0), [5, 3, 0, 0], 1, seed=1).take([1, 1, 0, 1])
    return filled(cache, [0, 2, 0, 0], 1, seed=2).rewind(np.array([2, 0, 0, 0]))


def test_forks_share_their_pages_again(path):
    cache = forks()
    save_cache(path, cache)
    assert load_file(path)["pages"].tolist() == [0, 1, 2, 3, 1, 2, 4, 0, 1, 2]
    loaded = load_cache(path)
    assert loaded.free_pages == 2
    for layer in (0, 1):
        assert visible(loaded) == visible(cache)
        cache, loaded = (filled(each, [3, 3, 3, 3], layer, seed=3) for each in (cache, loaded))
    assert visible(loaded) == visible(cache)
    assert loaded.overflowed.any(), "the pool was to run out"


def test_many_batches(path, monkeypatch):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 7 * 2 * 16 * 2)
    save_cache(path, forks())
    assert visible(load_cache(path)) == visible(forks())


def test_sharing_survives_other_page_sizes(path):
    save_cache(path, forks())
    larger = load_cache(path, page_size=32)
    assert (spec_of(larger).num_pages, larger.free_pages) == (4, 0)
    save_cache(path, larger)
    smaller = load_cache(path, page_size=16)
    assert (spec_of(smaller).num_pages, smaller.free_pages) == (8, 2)
    for loaded in (larger, smaller, load_cache(path, page_size=None)):
        assert bits([loaded.read(0), loaded.read(1)]) == bits([forks().read(0), forks().read(1)])


# The file


def options_in(path):
    return json.loads(load_file(path)["options"].tobytes())


def test_file_owes_nothing_to_the_layout(path):
    plain = filled(poisoned(4, 40, 2, 20, dtype=jnp.float32), [33, 38, 0, 7])
    paged = (
        poisoned(4, 40, 2, 20, dtype=jnp.float32, page_size=16).put([3, 2, 1, 0], plain).take([3, 2, 1, 0])
    )
    _, key, value = inputs(plain, 0, 90)
    live = np.arange(90) < np.array([[33], [38], [0], [7]])
    for cache in (plain, paged):
        save_cache(path, cache)
        tensors = load_file(path)
        assert bits([tensors["keys"], tensors["values"]]) == bits([key[live], value[live]])
    assert tensors["pages"].tolist() == list(range(7))


# For each layer and row of a released file: the row that its tokens were made for, and their positions.
FIVE = [[(0, range(5)), (1, range(0))]]
RELEASED = dict.fromkeys(["plain", "int8", "fp8", "mla", "sharded"], FIVE) | {
    "ring": [[(0, range(64, 68)), (1, range(3))]],
    "paged": [[(1, range(3)), (0, range(18)), (0, range(20))]],
    "stacked": [[(0, range(5)), (1, range(2))], [(0, range(3)), (1, range(0))]],
}


def assert_holds(cache, name, layers=None):
    layers = layers or RELEASED[name]
    assert cache.lengths.tolist() == [positions.stop for _, positions in layers[-1]]
    for layer, rows in zip(layers_of(cache), layers, strict=True):
        for (row, positions), *found in zip(rows, *map(np.asarray, cache.read(layer)), strict=True):
            pair = make.token_pair(layer or 0, row, positions, make.OPTIONS[name])
            for got, expected in zip(found, pair, strict=True):
                np.testing.assert_array_equal(got[: len(positions)].astype(float), expected)
                assert not got[len(positions) :].any()


@pytest.mark.parametrize("name", RELEASED)
def test_version_1_opens_and_is_written_the_same(path, name):
    cache = load_cache(released(name))
    assert_holds(cache, name)
    assert cache.overflowed.tolist()[:2] == [False, name == "stacked"]
    assert cache.free_pages == (1 if name == "paged" else None)
    options = make.OPTIONS[name] | ({"sharding": make.sharding()} if name == "sharded" else {})
    shape = {"batch_size": cache.batch_size, "num_kv_heads": make.HEADS, "head_dim": make.DIM}
    assert spec_of(cache) == spec_of(jax.eval_shape(lambda: KVCache.create(**shape, **options)))
    save_cache(path, cache)
    assert path.read_bytes() == released(name).read_bytes()


def test_resume_knows_which_layer_refused():
    assert_holds(
        load_cache(released("stacked")).resume(),
        "stacked",
        [[(0, range(5)), (1, range(0))], [(0, range(3)), (1, range(0))]],
    )


def test_a_rewound_ring_knows_what_it_evicted():
    cache = load_cache(released("ring"))
    _, after = step(cache, *inputs(cache, 0, 1), window=6)
    assert after.overflowed.tolist() == [True, False]


def test_quantised_numbers_are_as_the_manual_says():
    for name, dtype in (("int8", np.int8), ("fp8", jnp.float8_e4m3fn)):
        tensors = load_file(released(name))
        keys = tensors["keys"].view(dtype).astype(float) * tensors["key_scales"][..., None]
        np.testing.assert_array_equal(keys, make.vectors(0, range(5), quantize=name))


# Other options


@pytest.mark.parametrize(
    ("name", "options", "outcome"),
    [
        ("plain", {"capacity": 5, "dtype": jnp.float32, "batch_size": 2, "num_kv_heads": 2}, {"capacity": 5}),
        ("plain", {"page_size": 16}, {"num_pages": 2}),
        ("paged", {"capacity": 64}, {"page_size": 16, "num_pages": 4}),
        ("paged", {"num_pages": 3}, {"num_pages": 3}),
        ("paged", {"num_pages": None}, {"num_pages": 6}),
        ("paged", {"ring": True}, {"ring": True, "page_size": None, "num_pages": None}),
        ("ring", {"capacity": 100}, {"ring": True, "capacity": 100}),
        ("int8", {"quantize": None}, {"quantize": None}),
        ("fp8", {"dtype": jnp.float16}, {"quantize": "fp8", "dtype": jnp.float16}),
        ("sharded", {"sharding": None}, {"sharding": None}),
    ],
    ids=str,
)
def test_other_options(name, options, outcome):
    cache = load_cache(released(name), **options)
    assert {key: getattr(spec_of(cache), key) for key in outcome} == outcome
    assert_holds(cache, name)


def test_a_default_pool_follows_the_capacity(path):
    save_cache(path, load_cache(released("paged"), num_pages=None))
    assert spec_of(load_cache(path, capacity=64)).num_pages == 12


def test_a_smaller_ring_keeps_the_last_tokens():
    rows = [(1, range(3)), (0, range(12, 18)), (0, range(14, 20))]
    assert_holds(load_cache(released("paged"), ring=True, capacity=6), "paged", [rows])


@pytest.mark.parametrize("options", [{"ring": None}, {"page_size": 16}], ids=str)
def test_a_ring_that_evicted_nothing_becomes_another_kind(path, options):
    save_cache(path, load_cache(released("plain"), ring=True))
    cache = load_cache(path, **options)
    assert not spec_of(cache).ring
    assert_holds(cache, "plain")


def test_quantising_equals_appending_to_a_quantised_cache(path):
    save_cache(path, filled(poisoned(), [30, 4]))
    expected = filled(poisoned(quantize="int8"), [30, 4])
    assert visible(load_cache(path, quantize="int8")) == visible(expected)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("plain", {"capacity": 4}, CacheOverflowError, "Row 0 .* length 5, does not fit capacity 4"),
        ("stacked", {"capacity": 4}, CacheOverflowError, "capacity=5 or more"),
        ("paged", {"num_pages": 2}, CacheOverflowError, "num_pages=3 or more"),
        ("ring", {"ring": False, "capacity": 100}, CacheOverflowError, "evicted its first 64"),
        ("plain", {"num_kv_heads": 4}, ValueError, "has num_kv_heads=2, so .* num_kv_heads=4"),
        ("plain", {"head_dim": 8}, ValueError, "has head_dim=4"),
        ("plain", {"batch_size": 1}, ValueError, "has batch_size=2.*take"),
        ("stacked", {"num_layers": None}, ValueError, "has num_layers=2"),
        ("int8", {"value_dim": None}, ValueError, "has value_dim=6"),
        ("mla", {"values_in_keys": False}, ValueError, "has values_in_keys=True"),
        ("plain", {"pagesize": 16}, TypeError, "no option 'pagesize'.*page_size"),
        ("plain", {"num_pages": 4}, ValueError, "pass page_size too"),
        ("plain", {"ring": True, "page_size": 16}, ValueError, "do not combine"),
        ("paged", {"num_pages": 10**30}, ValueError, "too large"),
    ],
    ids=str,
)
def test_refused_options(name, options, error, message):
    with pytest.raises(error, match=message):
        load_cache(released(name), **options)


# Several devices


@pytest.mark.parametrize(
    ("axis_type", "split", "kind"),
    [
        (AxisType.Explicit, P("data", None, "model"), {}),
        (AxisType.Auto, P(("model", "data")), {"ring": True, "quantize": "int8"}),
        (AxisType.Explicit, P("data", None, "model"), {"page_size": 16}),
    ],
)
def test_sharded(path, axis_type, split, kind):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("data", "model"), (axis_type,) * 2)
    sharding, single = NamedSharding(mesh, split), poisoned(4, 40, 2, 20, **kind)
    _, key, value = inputs(single, 0, 30)
    key[..., 1] = -0.0
    save_cache(path, append(single, key, value, mask=np.arange(30) < np.array([[30], [0], [17], [4]])))
    before = {name: x for name, x in load_file(path).items() if name not in ("options", "crc32")}
    save_cache(path, load_cache(path, sharding=sharding))
    assert bits({name: load_file(path)[name] for name in before}) == bits(before)
    loaded = load_cache(path)
    created = KVCache.create(
        batch_size=4, capacity=40, num_kv_heads=2, head_dim=20, sharding=sharding, **kind
    )
    assert jax.tree.structure(loaded) == jax.tree.structure(created)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(created), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    np.testing.assert_array_equal(loaded.read(), load_cache(path, sharding=None).read())


def test_other_devices_take_the_place_of_missing_ones(path):
    sharding = options_in(released("sharded"))["sharding"]
    rewrite(released("sharded"), path, options={"sharding": sharding | {"device_ids": [0, 1, 2048, 2049]}})
    assert spec_of(load_cache(path)).sharding == make.sharding()


def test_too_few_devices(monkeypatch):
    two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: two)
    with pytest.warns(UserWarning, match="mesh of 4 devices.*sharding="):
        cache = load_cache(released("sharded"))
    assert spec_of(cache).sharding is None
    assert_holds(cache, "sharded")


# Bad files


def rewrite(source, path, version="1", options=(), crc32=None, **changes):
    """A copy with some changes and right checksums, as a faulty writer would make it."""
    changes["options"] = np.frombuffer(json.dumps(options_in(source) | dict(options)).encode(), np.uint8)
    tensors = {name: x for name, x in (load_file(source) | changes).items() if x is not None}
    crc32 = crc32 or json.dumps({name: zlib.crc32(x.tobytes()) for name, x in tensors.items()})
    tensors["crc32"] = np.frombuffer(crc32.encode(), np.uint8)
    save_file(tensors, path, {"jax_kv_format_version": version})


def assert_refused(path, message, error=ValueError):
    start = time.process_time()
    with pytest.raises(error, match=message) as caught:
        load_cache(path)
    assert time.process_time() - start < 0.5
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("plain", {"version": "2"}, "version 2, which is newer.*Upgrade"),
        ("plain", {"version": "0"}, "no format version 0"),
        ("plain", {"version": "one"}, "version cannot be read"),
        ("plain", {"crc32": "["}, "checksums cannot be read"),
        ("plain", {"options": {"capacity": 10**15}}, "capacity must be at most"),
        ("plain", {"options": {"capacity": 2**29, "head_dim": 2**20}}, "too large"),
        ("plain", {"options": {"head_dim": 10**30}}, "absurd"),
        ("plain", {"options": {"num_layers": 10**9}}, r"should be BOOL \[1000000000, 2\]"),
        ("paged", {"options": {"num_pages": 2**31 - 1}}, "too large"),
        ("paged", {"options": {"page_size": 2**70}}, "absurd"),
        ("plain", {"options": {"dtype": "int4"}}, "options cannot be read"),
        ("plain", {"options": {"colour": "red"}}, "colour"),
        ("plain", {"options": {"sharding": {"axis_names": 3}}}, "options cannot be read"),
        (
            "plain",
            {"options": {"head_dim": 5}},
            r"'keys' is BF16 \[5, 2, 4\], but should be BF16 \[5, 2, 5\]",
        ),
        ("plain", {"lengths": np.int32([[9, 0]])}, "lengths are impossible"),
        ("plain", {"lengths": np.int32([[6, -1]])}, "lengths are impossible"),
        ("plain", {"lengths": np.int32([[5, 1]])}, r"should be BF16 \[6, 2, 4\]"),
        ("plain", {"lengths": None}, "lacks the tensor 'lengths'"),
        ("plain", {"lengths": np.int32([5, 0])}, "has no rows"),
        ("ring", {"oldest": np.int32([[69, 0]])}, "lengths are impossible"),
        ("int8", {"key_scales": None}, "lacks the tensor 'key_scales'"),
        ("paged", {"pages": np.int32([0, 1, 2, 1, 7])}, "not numbered in order"),
        ("paged", {"pages": np.int32([0, 1, 1, 1, 2])}, "not numbered in order"),
        ("paged", {"options": {"num_pages": 2}}, "more pages than"),
        ("paged", {"options": {"capacity": 2**29}, "lengths": np.int32([[2**29] * 3])}, "'pages' is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_files(path, name, changes, message):
    rewrite(released(name), path, **changes)
    assert_refused(path, message)


def test_every_cut_is_noticed(path):
    whole = released("int8").read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert_refused(path, "cut short")


@pytest.mark.parametrize("name", ["int8", "ring", "paged"])
def test_a_flipped_bit_in_any_byte_is_noticed(path, name):
    whole = released(name).read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 1 << index % 8]) + whole[index + 1 :])
        assert_refused(path, "damaged|not a saved cache|newer")


def test_foreign_and_missing_files(path):
    assert_refused(path, "No such file", FileNotFoundError)
    assert_refused(path.parent, "directory", IsADirectoryError)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(path, "not a saved cache: it is not a safetensors file")
    save_file({"weight": np.ones(3)}, path)
    assert_refused(path, "not a saved cache: it is a safetensors file")
    path.write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert_refused(path, "cut short or damaged")


# Writing


@pytest.fixture
def cache():
    return load_cache(released("plain"))


def test_caches_that_cannot_be_saved(path, cache):
    for traced in (lambda cache: save_cache(path, cache), lambda _: save_cache(path, cache)):
        with pytest.raises(TypeError, match="cannot run under jit"):
            jax.jit(traced)(cache)
    with pytest.raises(TypeError, match="must be a KVCache, got list"):
        save_cache(path, [cache])
    with pytest.raises(ValueError, match="sliced or stacked"):
        save_cache(path, jax.tree.map(lambda x: x[None], jax.device_get(cache)))
    jax.jit(lambda cache: cache.rewind(1), donate_argnums=0)(cache)
    with pytest.raises(ValueError, match="was donated"):
        save_cache(path, cache)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("failure", "error"), [(SafetensorError("No space"), OSError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_save_leaves_the_earlier_file_alone(path, cache, monkeypatch, failure, error):
    def fail(tensors, temporary, header):
        temporary.write_bytes(b"half")
        raise failure

    path.write_bytes(b"earlier")
    monkeypatch.setattr(file_format, "save_file", fail)
    with pytest.raises(error):
        save_cache(path, cache)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"earlier")


def test_a_killed_save_leaves_the_earlier_file_whole(path):
    path.write_bytes(b"earlier")
    script = f"""if True:
        import resource, signal
        from jax_kv import load_cache, save_cache
        cache = load_cache({str(released("plain"))!r})
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        save_cache({str(path)!r}, cache)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"earlier"


def test_permissions_and_links_are_those_of_an_ordinary_write(path, cache):
    (ordinary := path.with_name("ordinary")).touch()
    save_cache(path, cache)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    save_cache(link, load_cache(released("ring")))
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert_holds(load_cache(path), "ring")
    assert sorted(os.listdir(path.parent)) == [path.name, "link", "ordinary"]


def test_paths_that_cannot_be_written(path, cache):
    with pytest.raises(FileNotFoundError, match="missing/cache'"):
        save_cache(path.parent / "missing" / "cache", cache)
    for folder in (path.parent, f"{path}/"):
        with pytest.raises(IsADirectoryError):
            save_cache(folder, cache)
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        save_cache(path, cache)


def test_host_memory_follows_the_live_tokens(path):
    cache = filled(KVCache.create(batch_size=2, capacity=2**18, num_kv_heads=1, head_dim=32), [90, 3])
    save_cache(path, cache)
    load_cache(path)
    tracemalloc.start()
    try:
        save_cache(path, cache)
        load_cache(path)
        assert tracemalloc.get_traced_memory()[1] < cache.nbytes / 100
    finally:
        tracemalloc.stop()
    assert path.stat().st_size < 93 * 2 * 32 * 2 + 1000
