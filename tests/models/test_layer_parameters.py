"""The options that the layers take from Flax: sizes, initialisers, annotations and precision."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.lax import DotAlgorithmPreset, Precision

import jax_kv
from tests.marks import exhaustive
from tests.models.helpers import (
    AUTO,
    EXPLICIT,
    assert_close,
    make_layer,
    make_mesh,
    shake,
    step,
)

X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), bool))
KEY = jax.random.key(0)
normal, uniform = nn.initializers.normal(0.2), nn.initializers.uniform(0.3)
FLAX_OPTIONS = [
    {"out_features": 10, "kernel_init": normal, "bias_init": uniform},
    {"out_kernel_init": uniform},
]


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("options", FLAX_OPTIONS, ids=" ".join)
def test_nnx_options_mean_what_they_do_in_flax(options):
    theirs, ours = (
        nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0), **options),
        make_layer(**options),
    )
    assert_same(nnx.state(ours), nnx.state(theirs))
    theirs = shake(theirs)
    nnx.update(ours, nnx.state(theirs))
    assert_close(step(ours, X, None)[0], jax.jit(theirs.__call__)(X, mask=CAUSAL))


@pytest.mark.parametrize("options", FLAX_OPTIONS, ids=" ".join)
def test_linen_options_mean_what_they_do_in_flax(options):
    theirs = nn.MultiHeadDotProductAttention(4, **options)
    ours = jax_kv.linen.CachedAttention(16, 4, **options)
    variables = jax.jit(theirs.init)(KEY, X)
    assert_same(jax.jit(ours.init)(KEY, X, None), variables)
    variables = shake(variables)
    expected = jax.jit(theirs.apply)(variables, X, mask=CAUSAL)
    assert_close(jax.jit(ours.apply)(variables, X, None)[0], expected)


@pytest.mark.parametrize("how", [{"method": "append"}, {"append": False}], ids=str)
def test_linen_creates_every_parameter_however_it_is_initialised(how):
    layer = jax_kv.linen.CachedAttention(16, 4, qk_norm=True)
    created = jax.eval_shape(lambda: layer.init(KEY, X, layer.init_cache(2, 8), **how))
    assert created == jax.eval_shape(layer.init, KEY, X, None)


def fixed(key, shape, dtype):
    """The same numbers for any key, with no generator to compile."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.2, shape).astype(dtype))


def annotated(wrap, axis):
    return {
        "kernel_init": wrap(fixed, (None, axis, None)),
        "out_kernel_init": wrap(fixed, (axis, None, None)),
        "bias_init": wrap(fixed, (axis,)),
    }


def test_nnx_annotations_split_the_layer_over_a_mesh():
    def run(layer, cache):
        y, cache = layer(X[:, :3], layer.append(X[:, 3:], cache))
        return y, layer(X[:1], cache, cu_seqlens=np.array([0, 2, 5]), append=False)[0]

    options = {"value_dim": 8, "rope": jax_kv.RoPE()}
    plain = make_layer(**options, **annotated(lambda init, _: init, None))
    expected = jax.jit(run)(plain, plain.init_cache(2, 8))
    mesh = make_mesh(EXPLICIT, data=2, model=2)
    with jax.set_mesh(mesh):
        layer = make_layer(**options, **annotated(nnx.with_partitioning, "model"))
        parameters = layer.value.kernel, layer.value.bias, layer.out.kernel
        shapes = [each[...].addressable_shards[0].data.shape for each in parameters]
        assert shapes == [(16, 2, 8), (2, 8), (2, 8, 16)]
        cache = layer.init_cache(2, 8, sharding=jax.NamedSharding(mesh, P("data", None, "model")))
        jax.tree.map(assert_close, jax.jit(run)(layer, cache), expected)


@pytest.mark.parametrize(
    ("wrap", "axis"),
    [
        (nn.with_partitioning, "model"),
        exhaustive(nn.with_logical_partitioning, "heads"),
    ],
)
def test_linen_annotations_split_the_layer_over_a_mesh(wrap, axis):
    plain = jax_kv.linen.CachedAttention(16, 4, **annotated(lambda init, _: init, None))
    (expected, _), _ = jax.jit(plain.init_with_output)(KEY, X, None)
    layer = jax_kv.linen.CachedAttention(16, 4, **annotated(wrap, axis))
    mesh = make_mesh(AUTO, model=2)
    with jax.set_mesh(mesh), nn.logical_axis_rules([("heads", "model")]):
        (y, _), variables = jax.jit(layer.init_with_output)(KEY, X, None)
    specs = nn.get_partition_spec(variables)["params"]
    assert specs["key"] == {"kernel": P(None, axis, None), "bias": P(axis)}
    assert specs["out"] == {"kernel": P(axis, None, None), "bias": P(axis)}
    assert_close(y, expected)


HIGH, HIGHEST, F32 = (Precision.HIGH,) * 2, (Precision.HIGHEST,) * 2, DotAlgorithmPreset.F32_F32_F32


def precisions(jaxpr):
    """Those of the products, however deeply they are nested, in order."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from precisions(inner)


@pytest.mark.parametrize(
    ("precision", "projections", "attention"),
    [
        (None, None, None),
        ("highest", HIGHEST, HIGHEST),
        (Precision.HIGH, HIGH, HIGH),
        (("default", "float32"), (Precision.DEFAULT, Precision.HIGHEST), HIGHEST),
        (F32, F32, F32),
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_precision_reaches_every_product(precision, projections, attention, cached):
    options = {"precision": precision, "implementation": "xla"}
    twin = jax_kv.linen.CachedAttention(16, 4, **options)
    cache = twin.init_cache(2, 8) if cached else None
    for layer in (make_layer(**options).__call__, functools.partial(twin.init_with_output, KEY)):
        query, key, value, *inner, out = precisions(jax.make_jaxpr(layer)(X, cache))
        assert {query, key, value, out} == {projections}
        assert set(inner) == {attention}
