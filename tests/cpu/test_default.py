"""`implementation=None` takes the CPU kernel where it can, and works where an FFI call cannot."""

import functools
import importlib.resources
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import jax_kv
from jax_kv.backends.cpu import backend, library
from tests.core.helpers import assert_close, poisoned, tokens
from tests.core.oracle import ListCache

pytestmark = pytest.mark.native

QUERY, KEY, VALUE = tokens(np.random.default_rng(0), 2, 6, 2, 1, 32, jnp.float32)
EXPECTED = ListCache(2, 100).attend(QUERY, KEY, VALUE)


def attended(query, key=KEY, value=VALUE, **options):
    cache = jax_kv.KVCache.create(batch_size=2, capacity=100, num_kv_heads=1, head_dim=32, dtype=jnp.float32)
    return jax_kv.attend(query, key, value, cache, **options)[0]


def flash(query, keys, values):
    return jax_kv.flash_attn_with_kvcache(query, keys, values, causal=True)[0]


def two_devices(axis):
    return jax.make_mesh((2,), (axis,), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])


def uses_the_kernel(function, *arguments):
    return library.TARGET in jax.jit(function).lower(*arguments).as_text()


def test_the_default_is_the_kernel():
    assert uses_the_kernel(attended, QUERY)
    assert uses_the_kernel(jax_kv.flash_attn_with_kvcache, QUERY, KEY, VALUE)
    assert not uses_the_kernel(functools.partial(attended, implementation="xla"), QUERY)


COMPILED = """
import jax
from tests.cpu.test_default import QUERY, attended, library
for name in (None, "cpu"):
    program = jax.jit(lambda query: attended(query, implementation=name)).lower(QUERY).compile()
    print(library.TARGET in program.as_text())
"""


def test_a_switch_makes_xla_the_default_whatever_the_compilation_cache_holds(tmp_path):
    cached = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for value, expected in (("false", ["True", "True"]), ("1", ["False", "True"])):
        environment = os.environ | cached | {"JAX_KV_DEFAULT_TO_XLA": value}
        printed = subprocess.check_output([sys.executable, "-c", COMPILED], env=environment, text=True)
        assert printed.split() == expected
        assert any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["DISABLE_DEPENDENT_LAUNCH", "DISABLE_HOPPER_PREFILL", "DEFAULT_TO_XLA"])
def test_a_switch_that_is_misspelt_or_set_too_late_is_refused(monkeypatch, name):
    assert_close(attended(QUERY), EXPECTED)
    monkeypatch.setenv(f"JAX_KV_{name}", "please")
    with pytest.raises(ValueError, match=f"JAX_KV_{name} must be 1, 0, true or false, got 'please'"):
        attended(QUERY)
    monkeypatch.setenv(f"JAX_KV_{name}", "1")
    with pytest.raises(RuntimeError, match=f"JAX_KV_{name} changed from 0 to 1 .* Restart Python"):
        attended(QUERY)


def test_export_after_the_same_function_ran():
    function = jax.jit(attended)
    assert_close(function(QUERY), EXPECTED)
    exported = jax.export.export(function)(QUERY)
    assert library.TARGET not in exported.mlir_module()
    assert_close(exported.call(QUERY), EXPECTED)


@pytest.mark.parametrize("platforms", [("tpu",), ("cpu", "cuda")])
def test_lowering_for_other_platforms(platforms):
    assert library.TARGET not in jax.jit(attended).trace(QUERY).lower(lowering_platforms=platforms).as_text()


def test_forward_derivatives_are_xlas():
    def slope(implementation):
        function = jax.jit(functools.partial(attended, implementation=implementation))
        return jax.jvp(function, (QUERY,), (np.ones_like(QUERY),))[1]

    assert np.abs(slope("xla")).max() > 0.01
    np.testing.assert_allclose(slope(None), slope("xla"), atol=1e-6)


def test_gradients_of_what_comes_after_attention():
    def loss(weights):
        return (attended(QUERY) * weights).sum()

    assert_close(jax.grad(loss)(np.ones_like(QUERY)), EXPECTED)


def test_without_jit():
    with jax.disable_jit():
        assert_close(attended(QUERY), EXPECTED)


def test_nested_vmap_over_different_arguments():
    scales, values = np.array([0.1, 0.3, 0.5], np.float32), np.stack([VALUE, -2 * VALUE])
    over_values = jax.vmap(lambda scale, value: attended(QUERY, KEY, value, scale=scale), (None, 0))
    function = jax.vmap(over_values, (0, None))
    assert uses_the_kernel(function, scales, values)
    outs = function(scales, values)
    for i, j in np.ndindex(3, 2):
        assert_close(outs[i, j], ListCache(2, 100).attend(QUERY, KEY, values[j], scale=scales[i]))


def test_vmap_over_nothing():
    assert jax.vmap(attended)(np.zeros((0, *QUERY.shape), np.float32)).shape == (0, *QUERY.shape)


def test_arrays_that_the_compiler_splits_go_to_xla():
    mesh = two_devices("data")
    inputs = jax.device_put((QUERY, KEY, VALUE), NamedSharding(mesh, P("data")))
    assert not uses_the_kernel(attended, *inputs)
    assert_close(jax.jit(attended)(*inputs), EXPECTED)
    with pytest.raises(jax_kv.UnsupportedError, match="not created with sharding="):
        attended(*inputs, implementation="cpu")


def test_shard_map_keeps_the_kernel():
    mapped = jax.shard_map(flash, mesh=two_devices("data"), in_specs=P("data"), out_specs=P("data"))
    assert uses_the_kernel(mapped, QUERY, KEY, VALUE)
    assert_close(jax.jit(mapped)(QUERY, KEY, VALUE), EXPECTED)


def test_a_cache_that_in_shardings_splits_is_not_gathered():
    mesh = two_devices("heads")
    inputs = tokens(np.random.default_rng(0), 2, 6, 4, 2, 32, jnp.float32)
    split = jax.jit(flash, in_shardings=NamedSharding(mesh, P(None, None, "heads")))
    assert uses_the_kernel(flash, *inputs)
    assert "all-gather" not in split.lower(*inputs).compile().as_text()
    assert_close(split(*inputs), ListCache(2, 100).attend(*inputs))


@pytest.mark.parametrize(
    ("contents", "cause"), [(None, "was not built"), (b"not a library", "does not load")]
)
def test_without_the_kernel_xla_serves_and_the_cure_is_named(monkeypatch, tmp_path, contents, cause):
    if contents:
        (tmp_path / "libjax_kv.so").write_bytes(contents)
    with monkeypatch.context() as patch:
        patch.setattr(importlib.resources, "files", lambda _: tmp_path)
        monkeypatch.setattr(backend, "LIBRARY", library._load())
    assert not uses_the_kernel(lambda query: attended(query), QUERY)
    with pytest.raises(jax_kv.UnsupportedError, match=rf"{cause}.*reinstall jax-kv with a C\+\+17 compiler"):
        jax_kv.attend(QUERY, KEY, VALUE, poisoned(dtype=jnp.float32), implementation="cpu")
