"""A call with a single token, which a program for a GPU runs as two rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from jax import P

import jax_kv
from tests import hlo
from tests.checkpoints import write_checkpoint
from tests.models.helpers import (
    AUTO,
    EXPLICIT,
    TOKENS,
    Wrapper,
    assert_close,
    make_mesh,
    make_shaken_layer,
    shake,
    step,
)

X = np.random.default_rng(0).normal(size=(3, 1, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def export_for(platform, function, *args):
    """The program of `function(*args)` for that platform, and its result on this one."""
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(flat, platforms=[platform], disabled_checks=anywhere)(*leaves)
    return exported.mlir_module(), exported.call(*leaves)


def count_doubled_products(program):
    return sum("dot_general" in line and ": (tensor<2x1x" in line for line in program.splitlines())


def output(module, x):
    return module(x, None)[0]


@pytest.mark.parametrize(("platform", "doubled"), [("cpu", False), ("cuda", True)])
def test_a_layer_gives_one_row_what_it_gets_among_others(platform, doubled):
    layer = make_shaken_layer()
    program, y = export_for(platform, output, layer, X[:1])
    assert bool(count_doubled_products(program)) == doubled
    assert_close(y, jax.jit(output)(layer, X)[:1])


@pytest.mark.parametrize("changed", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_decoder_gives_one_row_what_it_gets_among_others(folder, changed):
    model = jax_kv.load_model(folder)
    expected = output(model, TOKENS[:, :1])[:1]
    if changed:
        model.layers[0].attention = Wrapper(model.layers[0].attention)
    program, logits = export_for("cuda", output, model, TOKENS[:1, :1])
    assert count_doubled_products(program)
    assert_close(logits, expected)


def test_vmap_doubles_no_row():
    layer = make_shaken_layer()
    program, y = export_for("cuda", jax.vmap(output, (None, 0)), layer, X[:, None])
    assert "tensor<2x" not in program
    assert "tensor<3x2x" not in program
    assert_close(y[:, 0], jax.jit(output)(layer, X))


def test_one_row_has_the_gradients_that_it_gets_among_others():
    gradient = jax.jit(jax.grad(lambda layer, x: jnp.square(output(layer, x)[0]).sum(), (0, 1)))
    layer = make_shaken_layer()
    of_layer, of_x = gradient(layer, X[:1])
    expected_of_layer, expected_of_x = gradient(layer, X)
    assert np.abs(of_x).max() > 0.01
    jax.tree.map(assert_close, (of_layer, of_x), (expected_of_layer, expected_of_x[:1]))


def test_one_row_on_each_device_of_a_shard_map():
    layer = make_shaken_layer()
    mesh = make_mesh(data=3)
    mapped = jax.shard_map(output, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    program, y = export_for("cuda", mapped, layer, jax.device_put(X, jax.NamedSharding(mesh, P("data"))))
    assert count_doubled_products(program)
    assert_close(y, jax.jit(output)(layer, X))


def test_qwix_adapts_a_call_with_one_token():
    layer = make_shaken_layer()
    output_of = jax.jit(output)
    before = output_of(layer, X[:1])
    provider = qwix.LoraProvider(module_path=".*value", rank=2, alpha=4)
    adapted = jax.jit(lambda x: qwix.apply_lora_to_model(layer, provider, x, None, rngs=nnx.Rngs(0)))(X[:1])
    nnx.update(adapted, shake(nnx.state(adapted, nnx.LoRAParam)))
    y = output_of(adapted, X[:1])
    assert np.abs(y - before).max() > 0.01
    assert_close(y, output_of(adapted, X)[:1])


@pytest.mark.parametrize("types", [AUTO, pytest.param(EXPLICIT, marks=pytest.mark.exhaustive)])
def test_one_token_gathers_no_split_embedding(folder, types):
    model = jax_kv.load_model(folder, mesh=make_mesh(types, model=2), implementation="xla")
    token = TOKENS[:1, :1]
    program = step.lower(model, token, None).compile().as_text()
    assert max(size for _, size in hlo.collectives(program)) <= model.vocab_size
    _, logits = export_for("cuda", output, model, token)
    assert_close(logits, output(jax_kv.load_model(folder), TOKENS[:, :1])[:1])
