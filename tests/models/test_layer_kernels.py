"""A layer's decode on the GPU kernels, which apply its RoPE if it has norms, against the layer on XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jax_kv import RoPE, YaRNScaling
from tests import dense
from tests.backends import resolve
from tests.marks import exhaustive
from tests.models.helpers import AUTO, EXPLICIT, make_mesh, make_shaken_layer

pytestmark = pytest.mark.kernel

PAST, X = np.random.default_rng(0).normal(size=(2, 2, 20, 16)).astype(jnp.bfloat16)
PAST_MASK = np.arange(20) < np.array([[15], [7]])  # Three more tokens cross a page's end.
MASK = np.array([[1, 1, 1], [0, 1, 1]], bool)
HOLE = np.array([[1, 0, 1], [0, 0, 0]], bool)
TREES = np.array([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]] * 2, bool)
HEADS = P("data", None, "model")
ROUNDING = 2**-7  # The largest step of bfloat16, as a fraction of the number.
KEY_ERROR = {None: ROUNDING, "int8": 2 * ROUNDING, "fp8": 2**-4 + ROUNDING}


@dataclasses.dataclass
class Case:
    rope: RoPE = dataclasses.field(default_factory=RoPE)
    tokens: int = 1
    call: dict = dataclasses.field(default_factory=dict)
    cache: dict = dataclasses.field(default_factory=dict)
    layer: dict = dataclasses.field(default_factory=dict)
    split: P | None = None  # Of the cache, on a mesh of two by two.
    axis_types: jax.sharding.AxisType = AUTO


def repeated(case, name):
    return pytest.param(case, id=name, marks=[pytest.mark.exhaustive, pytest.mark.repeated])


PART = RoPE(rotary_dim=24)
INTERLEAVED = RoPE(theta=500, interleaved=True)
INTERLEAVED_PART = RoPE(rotary_dim=20, interleaved=True)
CASES = [
    pytest.param(Case(), id="halves"),
    exhaustive(Case(INTERLEAVED_PART, 3, {"mask": MASK}, {"page_size": 16}), id="interleaved-part-pages"),
    exhaustive(Case(PART, 3, {"mask": HOLE}, {"quantize": "int8"}), id="part-int8"),
    exhaustive(Case(INTERLEAVED, 3, {"mask": MASK, "append": False}), id="read"),
    exhaustive(Case(split=HEADS), id="mesh"),
    repeated(Case(split=HEADS, axis_types=EXPLICIT), "explicit-mesh"),
    repeated(Case(tokens=3, call={"positions": np.array([900, 5, 70_000])}, split=HEADS), "shared-positions"),
    repeated(Case(tokens=3, call={"mask": MASK}, cache={"page_size": 16}, split=HEADS), "pages-by-rows"),
    repeated(Case(INTERLEAVED, cache={"quantize": "fp8", "ring": True}), "fp8-ring"),
    repeated(Case(cache={"quantize": "int8", "page_size": 16}), "int8-pages"),
    repeated(Case(tokens=3, call={"chunk_mask": TREES}), "tree"),
    repeated(Case(RoPE(scaling=YaRNScaling(4, 16)), 16), "yarn-draft"),
    repeated(Case(layer={"qk_norm": False}), "no-norms"),
    repeated(Case(PART, layer={"value_dim": 32}), "narrow-values"),
    repeated(Case(layer={"value_dim": 32}, cache={"quantize": "int8"}), "narrow-values-int8"),
    repeated(Case(layer={"head_dim": 20}), "unaligned-head"),
    repeated(Case(tokens=20), "prefill"),
]


def make_layer(case, implementation):
    options = {"num_kv_heads": 2, "head_dim": 64, "param_dtype": jnp.bfloat16, "qk_norm": True, **case.layer}
    return make_shaken_layer(rope=case.rope, implementation=implementation, **options)


def run(case, implementation):
    """The output of the case's call, and then the cache's keys, values and lengths."""
    options = dict(case.cache)
    if case.split is not None:
        options["sharding"] = jax.NamedSharding(make_mesh(case.axis_types, data=2, model=2), case.split)
    on_xla = make_layer(case, "xla")
    cache = begin(on_xla, on_xla.init_cache(2, 48, **options))
    x = X[:, : case.tokens]
    if "mask" in case.call:
        x = np.where(case.call["mask"][..., None], x, np.nan).astype(x.dtype)
    # XLA would otherwise rotate a projection's sums before they are rounded, which no kernel can.
    rounds = {"xla_allow_excess_precision": False}
    step = jax.jit(lambda layer, x, cache: layer(x, cache, **case.call), compiler_options=rounds)
    y, cache = step(make_layer(case, implementation), x, cache)
    return [np.asarray(array).astype(np.float64) for array in (y, *cache.read(), cache.lengths)]


@jax.jit
def begin(layer, cache):
    return layer.append(PAST, cache, mask=PAST_MASK)


def assert_near(actual, expected, fraction):
    """Within that fraction of each vector's largest number."""
    assert np.all(np.abs(actual - expected) <= fraction * np.abs(expected).max(-1, keepdims=True))


def rotated_keys(case, row):
    """The keys of a row's real new tokens, from a projection in float64."""
    real = case.call.get("mask", np.ones((2, case.tokens), bool))[row]
    x = X[row, : case.tokens][real].astype(np.float64)
    depths = case.call["chunk_mask"][row].sum(-1) - 1 if "chunk_mask" in case.call else np.arange(len(x))
    positions = case.call.get("positions", PAST_MASK[row].sum() + depths)
    keys = dense.heads(dense.parameters(make_layer(case, "xla")), "key", x)
    return np.asarray(case.rope(keys[None].astype(np.float32), positions))[0]


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_rotate_as_xla_does_and_store_rotated_keys(case):
    y, keys, values, lengths = run(case, resolve("kernel"))
    expected_y, expected_keys, expected_values, expected_lengths = run(case, "xla")
    error = KEY_ERROR[case.cache.get("quantize")]
    np.testing.assert_array_equal(lengths, expected_lengths)
    assert_near(y, expected_y, 2 * ROUNDING)
    assert_near(keys, expected_keys, error)
    assert_near(values, expected_values, error)
    for row, start in enumerate(PAST_MASK.sum(1)):
        if case.call.get("append", True):
            assert_near(keys[row, start : int(lengths[row])], rotated_keys(case, row), 2 * error)
        else:
            assert lengths[row] == start
