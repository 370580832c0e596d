"""A derivative through a cache is right, or an error that points to `cache=None`. It is never a silent 0."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import UnsupportedError
from tests.core.helpers import BF16, poisoned, tokens
from tests.marks import only

refused = functools.partial(pytest.raises, UnsupportedError, match="cache=None")
DEFAULT = pytest.param(None, marks=pytest.mark.native)
ARGUMENTS = ["query", "key", "value", "scale"]
BF16_IS_STORED_AS_INTEGERS = jax.__version_info__ < (0, 11)


def point(dtype=jnp.float32):
    """The arguments at which derivatives are taken."""
    query, key, value = tokens(np.random.default_rng(0), 2, 5, 2, 1, 32, dtype)
    return {"query": query, "key": key, "value": value, "scale": np.float32(0.1)}


def attended(cache, name, given, **options):
    """The output as a function of one argument."""
    return lambda x: jax_kv.attend(**given | {name: x}, cache=cache, **options)[0].astype(jnp.float32)


def forward(function, x):
    return jax.jit(lambda x: jax.jvp(function, (x,), (jnp.cos(x),))[1])(x)


def backward(function, x):
    return jax.jit(jax.grad(lambda x: function(x).sum()))(x)


@pytest.mark.parametrize(
    ("name", "kind"), [("xla", {}), pytest.param(None, {"page_size": 16}, marks=pytest.mark.native)]
)
def test_forward_mode_equals_that_without_a_cache(name, kind):
    def tangent(cache, implementation):
        def function(x):
            return jax_kv.attend(**x, cache=cache, implementation=implementation)[0]

        return jax.jit(lambda x: jax.jvp(function, (x,), (jax.tree.map(jnp.cos, x),))[1])(point())

    np.testing.assert_allclose(
        tangent(poisoned(dtype=jnp.float32, **kind), name), tangent(None, None), atol=1e-4
    )


def test_forward_mode_follows_tokens_through_append_and_keep():
    given = point()

    def stored_first(value):
        cache = poisoned(dtype=jnp.float32).append(given["key"], value).keep(np.ones((2, 2), bool))
        return jax_kv.attend(given["query"], None, None, cache, scale=given["scale"])[0]

    expected = forward(attended(None, "value", given), given["value"])
    np.testing.assert_allclose(forward(stored_first, given["value"]), expected, atol=1e-5)


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("name", ["xla", DEFAULT])
@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_reverse_mode_is_refused(dtype, name, argument):
    given = point(dtype)
    with refused():
        backward(attended(poisoned(dtype=dtype), argument, given, implementation=name), given[argument])


def test_sinks_have_gradients_since_they_come_after_the_cache():
    given, sinks = point(), np.array([0.5, 2], np.float32)
    cached, uncached = (
        backward(attended(cache, "sinks", given), sinks) for cache in (poisoned(dtype=jnp.float32), None)
    )
    np.testing.assert_allclose(cached, uncached, rtol=1e-4)


@pytest.mark.parametrize("name", ["xla", DEFAULT])
def test_padding_does_not_reach_the_gradient_of_sinks(name):
    mask, sinks = np.array([[1, 0, 1, 1, 0], [0] * 5], bool), np.array([0.5, 2], np.float32)
    given = point() | {"mask": mask}
    given["query"] = np.where(mask[..., None, None], given["query"], np.nan)
    cached = attended(poisoned(dtype=jnp.float32), "sinks", given, implementation=name)
    np.testing.assert_allclose(
        backward(cached, sinks), backward(attended(None, "sinks", given), sinks), rtol=1e-4
    )


def test_forward_mode_where_one_of_two_merged_parts_sees_no_key():
    """A long chunk attends to the ring, which is empty here, and to itself."""
    query, key, value = tokens(np.random.default_rng(0), 2, 70, 2, 1, 32, np.float32)
    given = {"key": key, "value": value, "window": 8}
    cached, uncached = (
        forward(attended(cache, "query", given), query)
        for cache in (poisoned(capacity=8, ring=True, dtype=jnp.float32), None)
    )
    np.testing.assert_allclose(cached, uncached, atol=1e-4)


@pytest.mark.parametrize("argument", ["key", "value"])
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_quantised_tokens_have_no_derivative(quantize, argument):
    given = point()
    with refused():
        forward(attended(poisoned(dtype=jnp.float32, quantize=quantize), argument, given), given[argument])


def test_queries_have_a_derivative_in_a_quantised_cache():
    given = point()
    got, expected = (
        forward(attended(cache, "query", given), given["query"])
        for cache in (poisoned(dtype=jnp.float32, quantize="int8"), None)
    )
    np.testing.assert_allclose(got, expected, atol=0.05 * np.abs(expected).max())


def test_bfloat16_values_have_a_derivative_unless_they_are_stored_as_integers():
    given = point(BF16)
    cached, uncached = (attended(cache, "value", given) for cache in (poisoned(), None))
    if not BF16_IS_STORED_AS_INTEGERS:
        np.testing.assert_allclose(
            *(forward(each, given["value"]) for each in (cached, uncached)), atol=2**-6
        )
        return
    for function in (cached, lambda value: poisoned().append(given["key"], value).read()[1]):
        with refused():
            forward(function, given["value"])


LATER = {
    "attend": lambda cache: cache,
    "row operations": lambda cache: cache.take([1, 0]).rewind(1).keep(np.ones((2, 1), bool)),
    "put": lambda cache: poisoned().put([0, 1], cache),
    "put into float32": lambda cache: poisoned(dtype=jnp.float32).put([0, 1], cache),
}


@pytest.mark.parametrize("then", only(["attend"], LATER))
def test_a_later_call_has_no_silent_zero_for_what_an_earlier_call_stored(then):
    """As in prefix tuning: the earlier call's own output is not used."""
    given = point(BF16)

    def later(value):
        cache = LATER[then](jax_kv.attend(**given | {"value": value}, cache=poisoned())[1])
        return jax_kv.attend(given["query"].astype(cache.dtype), None, None, cache)[0].astype(jnp.float32)

    with refused():
        backward(later, given["value"])
    if BF16_IS_STORED_AS_INTEGERS:
        with refused():
            forward(later, given["value"])


def test_queries_have_a_derivative_in_a_bfloat16_cache():
    def tangent(cache, given):
        return forward(attended(cache, "query", given), given["query"])

    got, expected = (jax.jit(tangent)(cache, point(BF16)) for cache in (poisoned(), None))
    np.testing.assert_allclose(got, expected, atol=2**-6)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cpu", marks=pytest.mark.native),
        pytest.param("pallas_interpret", marks=pytest.mark.kernel),
    ],
)
def test_a_named_kernel_has_no_derivative(name):
    given = point(BF16)
    with refused():
        forward(attended(poisoned(), "query", given, implementation=name), given["query"])


@pytest.mark.parametrize("kind", [{}, {"quantize": "int8"}], ids=str)
def test_a_derivative_that_is_not_needed_is_no_error(kind):
    def loss(weight):
        def step(cache, _):
            x = jnp.full((2, 1, 1, 32), weight, BF16)
            out, cache = jax_kv.attend(x, x, x, cache)
            return cache, out.astype(jnp.float32).mean()

        return weight * jax.lax.stop_gradient(jax.lax.scan(step, poisoned(**kind), length=2)[1]).sum()

    assert jax.jit(jax.grad(loss))(3.0) == 6


def test_the_flash_function_has_forward_mode_only():
    query, key, value, _ = point().values()

    def flash(v_cache):
        return jax_kv.flash_attn_with_kvcache(query, key, v_cache, causal=True, softmax_scale=0.1)[0]

    np.testing.assert_allclose(
        forward(flash, value), forward(attended(None, "value", point()), value), atol=1e-5
    )
    with refused():
        backward(flash, value)
