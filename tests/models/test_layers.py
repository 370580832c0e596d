"""The two layers' options: what each does, and which are refused."""

import functools
import inspect

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_kv
from jax_kv import CacheOverflowError, RoPE
from tests.internals import set_ring_length
from tests.models.helpers import (
    assert_close,
    make_layer,
    make_shaken_layer,
    shake,
    zeros,
)

X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), bool))
OPTIONS = {
    "num_kv_heads": 2,
    "head_dim": 8,
    "rope": RoPE(rotary_dim=4),
    "scale": 0.9,
    "window": 3,
    "softcap": 2.0,
    "qk_norm": True,
}


@jax.jit
def _call(layer, x, cache, mask):
    return layer(x, cache, mask=mask)


def call(layer, x, cache, mask=None):
    """The output on the host, where slicing it compiles nothing."""
    y, cache = _call(layer, x, cache, mask)
    return np.asarray(y), cache


@pytest.fixture(scope="module")
def layer():
    return make_shaken_layer(**OPTIONS)


def test_the_twins_agree_on_every_option(layer):
    def store_then_call(append, call, cache):
        return call(X[:, 2:], append(X[:, :2], cache))

    twin = jax_kv.linen.CachedAttention(16, 4, **OPTIONS)
    apply = functools.partial(twin.apply, {"params": nnx.to_pure_dict(nnx.state(layer))})
    run = functools.partial(store_then_call, functools.partial(apply, method="append"), apply)
    y, cache = jax.jit(run)(twin.init_cache(2, 8))
    expected, expected_cache = call(layer, X, layer.init_cache(2, 8))
    assert_close(y, expected[:, 2:])
    assert_close(cache.read(), expected_cache.read())


@pytest.mark.parametrize("method", ["__call__", "append"])
def test_linen_can_intercept_the_methods(method):
    twin = jax_kv.linen.CachedAttention(16, 4)
    with flax.linen.intercept_methods(lambda _next, _args, _kwargs, context: context.method_name):
        assert twin.apply({}, X, None, method=method) == method


def test_every_option_reaches_the_result(layer):
    def rms(x, scale):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * scale

    p = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(layer)))
    q, k, v = (np.tensordot(X, p[name]["kernel"], 1) + p[name]["bias"] for name in ("query", "key", "value"))
    q = OPTIONS["rope"](rms(q, p["query_norm"]["scale"]), np.arange(6))
    k = OPTIONS["rope"](rms(k, p["key_norm"]["scale"]), np.arange(6))
    scores = 2.0 * np.tanh(0.9 * np.einsum("bthd,bshd->bhts", q, np.repeat(k, 2, 2)) / 2.0)
    weights = np.exp(scores) * np.triu(CAUSAL, -2)
    heads = np.einsum("bhts,bshd->bthd", weights / weights.sum(-1, keepdims=True), np.repeat(v, 2, 2))
    assert_close(call(layer, X, None)[0], np.tensordot(heads, p["out"]["kernel"], 2) + p["out"]["bias"])


@pytest.mark.parametrize(("capacity", "ring"), [(8, False), (3, True)])
def test_decoding_equals_the_training_pass(layer, capacity, ring):
    cache, outputs = layer.init_cache(2, capacity, ring=ring), []
    for token in range(6):
        y, cache = call(layer, X[:, token : token + 1], cache)
        outputs.append(y)
    assert_close(np.concatenate(outputs, 1), call(layer, X, None)[0])


def test_a_windowed_layer_on_a_ring_is_the_same_far_out(layer):
    cache, outputs = set_ring_length(layer.init_cache(2, 3, ring=True), 2**30 - 2**10), []
    for token in range(6):
        y, cache = call(layer, X[:, token : token + 1], cache)
        outputs.append(y)
    # From the third token on, the window of 3 holds only these tokens.
    assert_close(np.concatenate(outputs, 1)[:, 2:], call(layer, X, None)[0][:, 2:])


def test_padding_takes_no_position(layer):
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1]], bool)
    padded = np.full_like(X, np.nan)
    padded[mask] = X[:, :4].reshape(8, 16)
    y, _ = call(layer, padded, None, mask)
    assert_close(y[mask].reshape(2, 4, 16), call(layer, X, None)[0][:, :4])
    assert np.isfinite(y).all()


def test_layers_scan_over_one_stacked_cache(layer):
    layers = [layer, shake(layer)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)

    @jax.jit
    def model(x, cache):
        def body(carry, item):
            return item[0](*carry, layer=item[1]), None

        return jax.lax.scan(body, (x, cache), (stacked, jnp.arange(2)))[0]

    first, cache = model(X[:, :3], layer.init_cache(2, 8, num_layers=2))
    second, cache = model(X[:, 3:], cache)
    assert_close(np.concatenate([first, second], 1), call(layers[1], call(layer, X, None)[0], None)[0])


@pytest.mark.parametrize(
    ("options", "cache_options", "stored", "output"),
    [
        ({}, {}, "float32", "float32"),
        ({}, {"dtype": jnp.bfloat16}, "bfloat16", "float32"),
        ({"dtype": jnp.bfloat16}, {}, "bfloat16", "bfloat16"),
        ({"param_dtype": jnp.float16}, {}, "float16", "float32"),
    ],
)
def test_dtypes(options, cache_options, stored, output):
    layer, twin = make_shaken_layer(**options), jax_kv.linen.CachedAttention(16, 4, **options)
    y, cache = jax.eval_shape(lambda: layer(X, layer.init_cache(2, 8, **cache_options)))
    assert y.dtype == output
    for each in (cache, jax.eval_shape(lambda: twin.init_cache(2, 8, **cache_options))):
        assert jax.eval_shape(lambda cache: cache.read()[0], each).dtype == stored


def test_norms_in_float32_do_not_widen_the_output():
    layer = jax_kv.nnx.CachedAttention(16, 2, qk_norm=True, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for norm in (layer.query_norm, layer.key_norm):
        norm.scale = nnx.Param(norm.scale[...].astype(jnp.float32))
    for cache in (None, layer.init_cache(2, 8)):
        y, _ = jax.eval_shape(layer, jnp.ones((2, 3, 16), jnp.bfloat16), cache)
        assert y.dtype == jnp.bfloat16


def test_a_layer_that_names_the_kernel_still_trains():
    assert_close(
        call(make_shaken_layer(implementation="pallas"), X, None)[0], call(make_shaken_layer(), X, None)[0]
    )


def test_an_eager_overflow_raises(layer):
    with pytest.raises(CacheOverflowError):
        layer(X, layer.init_cache(2, 5))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((16, 3), {}, ValueError, "pass head_dim"),
        ((16, 0), {}, ValueError, "num_heads must be at least 1"),
        ((16, 4), {"num_kv_heads": 3}, ValueError, "multiple of num_kv_heads"),
        ((16, 4), {"rope": True}, TypeError, "rope must be"),
        ((16, 4), {"rope": RoPE(rotary_dim=8)}, ValueError, "at most head_dim"),
        ((16, 4), {"value_dim": 0}, ValueError, "value_dim must be at least 1"),
        ((16, 4), {"out_features": 2.0}, TypeError, "out_features must be a Python int"),
        ((16, 4), {"precision": "best"}, ValueError, "precision must be"),
        ((16, 4), {"window": 0}, ValueError, "window must be at least 1"),
        ((16, 4), {"softcap": 0.0}, ValueError, "softcap must be a finite positive"),
        ((16, 4), {"implementation": "triton"}, ValueError, "implementation"),
        ((16, 4), {"kernel_init": None}, TypeError, "^kernel_init must be a function"),
        ((16, 4), {"out_kernel_init": "zeros"}, TypeError, "out_kernel_init must be a function"),
        ((16, 4), {"bias_init": 0.0}, TypeError, "bias_init must be a function"),
        ((16, 4), {"dtype": "bf16"}, TypeError, "^dtype must be a floating-point dtype"),
        ((16, 4), {"param_dtype": jnp.int8}, TypeError, "param_dtype must be a floating-point dtype"),
    ],
)
def test_wrong_options_are_refused_at_once(arguments, options, error, message):
    with pytest.raises(error, match=message):
        jax_kv.nnx.CachedAttention(*arguments, **options, rngs=nnx.Rngs(0))
    with pytest.raises(error, match=message):
        jax_kv.linen.CachedAttention(*arguments, **options)


@pytest.mark.parametrize("rngs", [None, 0])
def test_rngs_that_cannot_make_parameters_are_refused(rngs):
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        jax_kv.nnx.CachedAttention(16, 4, rngs=rngs)


def test_a_layer_without_biases_needs_no_initialiser_for_them():
    assert make_layer(use_bias=False, kernel_init=zeros, bias_init=None).query.bias is None


def test_wrong_arguments_are_refused(layer):
    with pytest.raises(ValueError, match=r"x must be of shape \[B, T, 16\]"):
        layer(X[0], None)
    with pytest.raises(ValueError, match="1 rows, but the cache has 2"):
        layer(X[:1], layer.init_cache(2, 8))
    with pytest.raises(TypeError, match="cache must come from init_cache"):
        layer(X, X)


@pytest.mark.parametrize(
    ("name", "value"), [("window", 2), ("rope", None), ("scale", 0.1), ("softcap", None)]
)
def test_an_assigned_setting_takes_effect(layer, name, value):
    changed = nnx.clone(layer)
    setattr(changed, name, value)
    y, _ = call(changed, X, None)
    assert_close(y, call(make_shaken_layer(**OPTIONS | {name: value}), X, None)[0])
    assert not np.allclose(y, call(layer, X, None)[0], atol=1e-3)
    assert (getattr(changed, name), getattr(layer, name)) == (value, OPTIONS[name])


def test_an_assigned_back_end_takes_effect(layer):
    changed = nnx.clone(layer)
    changed.implementation = "pallas_interpret"
    with pytest.raises(jax_kv.UnsupportedError, match="pallas_interpret"):
        call(changed, X, changed.init_cache(2, 8))


def test_every_other_option_refuses_assignment(layer):
    changed, options = nnx.clone(layer), inspect.signature(type(layer).__init__).parameters
    for name in options.keys() - {"self", "rngs", "rope", "scale", "window", "softcap", "implementation"}:
        with pytest.raises(AttributeError, match=f"{name} .* cannot be assigned"):
            setattr(changed, name, 1)
    for name, value in {"window": 0, "rope": RoPE(rotary_dim=10), "implementation": "gpu"}.items():
        with pytest.raises(ValueError, match=f"(?i){name}"):
            setattr(changed, name, value)
    assert (changed.window, changed.rope, changed.implementation) == (3, OPTIONS["rope"], None)
