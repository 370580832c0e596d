"""What the compiled programs do with memory, and that JAX's transformations and modes work."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache
from tests import hlo, internals
from tests.core.helpers import assert_close, poisoned, ramp, stored, tokens
from tests.core.in_place import LARGE, WITH_AND_WITHOUT_THE_KERNEL, assert_in_place
from tests.core.oracle import ListCache
from tests.marks import exhaustive


def compiled(function, count=1, **options):
    """`function(token, cache)` with a donated cache that is never allocated."""
    cache = jax.eval_shape(lambda: KVCache.create(**{**LARGE, **options}))
    token = jax.ShapeDtypeStruct((LARGE["batch_size"], count, 4, 64), cache.dtype)
    return jax.jit(function, donate_argnums=1, keep_unused=True).lower(token, cache).compile(), cache


def step(token, cache, implementation="xla", **options):
    return jax_kv.attend(token, token, token, cache, implementation=implementation, **options)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {}),
        exhaustive(1, {"dtype": jnp.float32}),
        exhaustive(1, {"dtype": jnp.float16, "capacity": 1024}),
        exhaustive(1, {"quantize": "fp8"}),
        (1, {"page_size": 64, "quantize": "int8"}),
        exhaustive(1, {"ring": True}),
        exhaustive(70, {"capacity": 2**18}),
        exhaustive(70, {"capacity": 2**18, "page_size": 16}),
        (70, {"capacity": 2**18, "ring": True}),
        exhaustive(70, {"capacity": 2**20, "ring": True, "quantize": "int8"}),
    ],
    ids=str,
)
@WITH_AND_WITHOUT_THE_KERNEL
def test_donated_step_works_in_place(name, count, options):
    assert_in_place(*compiled(functools.partial(step, implementation=name), count, **options))


@pytest.mark.parametrize("options", [{}, exhaustive({"page_size": 64})], ids=str)
@WITH_AND_WITHOUT_THE_KERNEL
def test_scanned_steps_over_scanned_layers_work_in_place(name, options):
    def model(carry, _):
        return jax.lax.scan(
            lambda carry, layer: (step(*carry, name, layer=layer), None), carry, jnp.arange(8)
        )

    assert_in_place(
        *compiled(lambda *carry: jax.lax.scan(model, carry, length=64)[0], num_layers=8, **options)
    )


@pytest.mark.parametrize("options", [exhaustive({}), {"page_size": 64}], ids=str)
def test_swapping_a_row_works_in_place(options):
    def swap(token, cache):
        fresh = step(token[:1], KVCache.create(**{**LARGE, "batch_size": 1, "capacity": 16}))[1]
        return cache.rewind(1).reset(cache.overflowed).put(jnp.argmax(cache.lengths)[None], fresh)

    assert_in_place(*compiled(swap, **options))


@pytest.mark.parametrize(
    ("cached", "name"), [(True, "xla"), pytest.param(True, "cpu", marks=pytest.mark.native), (False, "xla")]
)
def test_prefill_memory_is_linear_in_the_tokens(cached, name):
    def prefill(token, cache):
        return step(token, cache if cached else None, name, mask=token[..., 0, 0] > 0)[0], cache

    short, long = (compiled(prefill, count, capacity=16_384)[0] for count in (1638, 16_384))
    assert long.memory_analysis().temp_size_in_bytes <= 12 * short.memory_analysis().temp_size_in_bytes
    assert max(size for _, size in hlo.operations(long.as_text())) < 16_384**2


@pytest.mark.kernel
def test_cache_of_more_than_two_to_the_31_elements():
    """With the default back end, so on a GPU this is the kernel."""
    cache = KVCache.create(
        batch_size=2, capacity=2**18, num_kv_heads=1, head_dim=64, num_layers=40, quantize="int8"
    )
    assert internals.storage_of(cache).size > 2**31
    donating = jax.jit(jax_kv.attend, donate_argnums=3)
    assert ramp(cache, [1, 3], 6, attend=donating, layer=39)[0] == [[0], [0, 0.5, 1]]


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


@pytest.mark.parametrize(
    "options", [exhaustive({"ring": True}), {"page_size": 16, "quantize": "int8"}], ids=str
)
def test_x64_with_strict_promotion(implementation, options):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        extras = {"window": 3, "softcap": 9.0, "alibi_slopes": np.zeros(1), "sinks": np.full(1, -99.0)}
        _, cache = ramp(poisoned(**options), [3, 1], 70, **extras)
        cache = cache.take([1, 0]).put([0, 1], cache).rewind(1).reset(np.array([False, True])).resume()
        outs, cache = ramp(cache, [1, 1], 1, implementation=implementation, **extras)
        assert (outs, stored(cache), cache.lengths.dtype) == ([[1], [0]], [[0, 1, 2], [0]], jnp.int32)


@pytest.mark.kernel
def test_the_interpreter_ignores_strict_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        assert ramp(poisoned(), [1, 1], 1, implementation="pallas_interpret")[0] == [[0], [0]]


@pytest.mark.kernel
def test_the_interpreter_needs_no_host_callback():
    """With one on each of several devices, XLA can run out of threads and hang."""
    program = jax.jit(functools.partial(step, implementation="pallas_interpret"))
    token = tokens(np.random.default_rng(0), 2, 1, 1, 1, 32)[0]
    assert "callback" not in program.lower(token, poisoned()).as_text()


def test_vmap_over_caches(implementation):
    inputs = [x.reshape(3, 2, 6, 1, 32) for x in tokens(np.random.default_rng(0), 6, 6, 1, 1, 32)]
    caches = jax.tree.map(lambda x: jnp.stack([x] * 3), poisoned())
    outs, caches = jax.vmap(functools.partial(jax_kv.attend, implementation=implementation))(*inputs, caches)
    assert caches.lengths.tolist() == [[6, 6]] * 3
    assert_close(outs[2], ListCache(2, 100).attend(*(x[2] for x in inputs)))


def test_cache_survives_any_leaves():
    cache = poisoned(page_size=16, quantize="int8")
    assert jax.eval_shape(lambda cache: cache.rewind(1), cache).nbytes == cache.nbytes
    assert "capacity=100" in repr(jax.tree.map(lambda _: None, cache))


def test_float32_products_follow_the_default_precision():
    token = np.zeros((2, 1, 1, 32), np.float32)
    with jax.default_matmul_precision("highest"):
        lines = jax.jit(step).lower(token, poisoned(dtype=jnp.float32)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


def test_accelerators_take_rows_side_by_side_with_the_same_result(monkeypatch):
    """Runs the branches that other platforms take, here."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    _, cache = ramp(poisoned(3, 90, page_size=16), [70, 0, 3], 71, implementation="xla")
    outs, cache = ramp(cache.take([0, 0, 2]).rewind(np.array([0, 2, 0])), [2, 1, 0], 2, implementation="xla")
    assert outs == [[35, 35.5], [34], []]
    assert stored(cache) == [list(range(72)), list(range(69)), [0, 1, 2]]


def test_import_starts_no_back_end_and_no_torch():
    # JAX refuses to change this setting once a back end has started.
    code = "from jax_kv import *; import sys, jax; jax.config.update('jax_num_cpu_devices', 3)"
    code += "; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "False\n"
    )
