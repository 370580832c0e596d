"""The decoder in the hands of Flax, qwix and orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import qwix
from flax import nnx

import jax_kv
from tests.checkpoints import write_checkpoint
from tests.models.helpers import (
    EXPLICIT,
    TOKENS,
    assert_close,
    make_mesh,
    step,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=64, intermediate_size=48)


@pytest.fixture(scope="module")
def model(folder):
    return jax_kv.load_model(folder)


def shapes(model, kind=nnx.Param):
    return {"/".join(map(str, path)): each.shape for path, each in nnx.to_flat_state(nnx.state(model, kind))}


def with_lora(model, path=".*query|.*value", alpha=4, **options):
    provider = qwix.LoraProvider(module_path=path, rank=2, alpha=alpha, **options)
    adapted = qwix.apply_lora_to_model(model, provider, TOKENS, None, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    noise = jax.tree.map(
        lambda x: jnp.float32(rng.normal(size=x.shape) / 8), nnx.state(adapted, nnx.LoRAParam)
    )
    nnx.update(adapted, noise)
    return adapted


def merged(model, adapted, alpha=4):
    """The plain model with the adapters added to its kernels."""
    model = nnx.clone(model)
    for (path, ours), (_, theirs) in zip(*map(nnx.iter_modules, (model, adapted)), strict=True):
        if hasattr(theirs, "kernel_lora_a"):
            change = alpha / 2 * theirs.kernel_lora_a[...] @ theirs.kernel_lora_b[...]
            ours.kernel[...] += change.reshape(ours.kernel.shape) if "attention" in path else change.T
    return model


def test_the_documented_paths(model):
    layer = {
        "attention_norm/scale": (64,),
        "attention/query/kernel": (64, 4, 16),
        "attention/key/kernel": (64, 2, 16),
        "attention/value/kernel": (64, 2, 16),
        "attention/out/kernel": (4, 16, 64),
        "mlp_norm/scale": (64,),
        "mlp/gate/kernel": (48, 64),
        "mlp/up/kernel": (48, 64),
        "mlp/down/kernel": (64, 48),
    }
    outer = {"embedding/embedding": (96, 64), "final_norm/scale": (64,), "head/kernel": (96, 64)}
    assert shapes(model) == outer | {
        f"layers/{n}/{path}": shape for n in "01" for path, shape in layer.items()
    }
    assert type(model.layers[1].attention) is jax_kv.nnx.CachedAttention


def test_it_trains_as_an_nnx_module(model):
    def loss(model):
        logprobs = jax.nn.log_softmax(model(TOKENS[:, :-1], None)[0])
        return -jnp.take_along_axis(logprobs, TOKENS[:, 1:, None], axis=-1).mean()

    model, train = nnx.clone(model), nnx.jit(nnx.value_and_grad(loss))
    before, gradients = train(model)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients))
    nnx.update(model, jax.tree.map(lambda weight, slope: weight - 0.1 * slope, nnx.state(model), gradients))
    assert train(model)[0] < before - 0.1


def test_lora_gives_each_layer_two_adapters(model):
    assert shapes(with_lora(model), nnx.LoRAParam).keys() == {
        f"layers/{n}/attention/{part}/kernel_lora_{side}"
        for n in "01"
        for part in ("query", "value")
        for side in "ab"
    }


@pytest.mark.parametrize("alpha", [4, 8])
def test_adapters_count_wherever_the_model_runs(model, alpha):
    adapted = with_lora(model, ".*", alpha)
    assert len(shapes(adapted, nnx.LoRAParam)) == 2 * (2 * 7 + 1)
    plain = merged(model, adapted, alpha)
    expected, _ = plain(TOKENS, None)
    assert not np.allclose(expected, model(TOKENS, None)[0], atol=0.1)
    assert_close(adapted.unembed(adapted.hidden(TOKENS, None)[0]), expected)
    assert_close(step(adapted, TOKENS, adapted.init_cache(2, 12))[0], expected)


def test_lora_over_quantised_kernels(model):
    adapted = with_lora(model, ".*", weight_qtype="int8")
    assert sum(leaf.dtype == np.int8 for leaf in jax.tree.leaves(adapted)) == 2 * 7 + 1
    assert_close(step(adapted, TOKENS, None)[0], merged(model, with_lora(model, ".*"))(TOKENS, None)[0], 0.2)


def test_generate_uses_the_adapters(model):
    adapted = with_lora(model)
    ours, expected, base = (
        jax_kv.generate(each, [[7]], max_new_tokens=4) for each in (adapted, merged(model, adapted), model)
    )
    assert_close(ours.logprobs, expected.logprobs)
    assert not np.allclose(ours.logprobs, base.logprobs, atol=0.01)


def test_lora_reaches_a_model_inside_another_module(model):
    class Critic(nnx.Module):
        def __init__(self):
            self.model = model

        def __call__(self, tokens, cache):
            return self.model.hidden(tokens, cache)[0]

    assert len(shapes(with_lora(Critic()), nnx.LoRAParam)) == 8


def test_lora_on_an_explicit_mesh(folder, model):
    path = ".*/(query|out|up|down)"  # Split by output and by input, in both layouts.
    adapted = with_lora(jax_kv.load_model(folder, mesh=make_mesh(EXPLICIT, data=2, model=2)), path)
    assert_close(step(adapted, TOKENS, None)[0], merged(model, with_lora(model, path))(TOKENS, None)[0])


def test_a_module_that_was_put_in_keeps_its_state(model):
    model = nnx.clone(model)
    model.layers[0].mlp = nnx.Sequential(model.layers[0].mlp, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert not np.allclose(model(TOKENS, None)[0], model(TOKENS, None)[0], atol=0.1)


def test_adapters_reach_a_layer_whose_window_is_wider_than_the_ring(tmp_path):
    model = jax_kv.load_model(write_checkpoint(tmp_path, model_type="mistral", sliding_window=32))
    provider = qwix.LoraProvider(module_path=".*query", rank=2, alpha=1)
    ring = model.init_cache(len(TOKENS), 8, ring=True)
    adapted = qwix.apply_lora_to_model(model, provider, TOKENS[:, :3], ring, rngs=nnx.Rngs(0))
    assert "layers/0/attention/query/kernel_lora_a" in shapes(adapted, nnx.LoRAParam)


def test_a_changed_model_calls_its_blocks_and_layers_as_modules(model):
    model = nnx.clone(model)
    model.layers[0].attention.window = 4
    *_, captured = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(TOKENS, None)
    paths = {"/".join(map(str, path)) for path, _ in nnx.to_flat_state(captured)}
    assert {"layers/1/__call__", "layers/1/attention/__call__"} <= paths


def test_a_block_can_be_called_by_hand(model):
    x = model.embed(TOKENS)
    for block in model.layers:
        x, _ = step(block, x, None)
    assert_close(model.unembed(model.final_norm(x)), model(TOKENS, None)[0])


def test_a_grown_vocabulary(model):
    model = nnx.clone(model)
    for table in (model.embedding.embedding, model.head.kernel):
        table.set_value(jnp.vstack([table[...], table[:4]]))
    assert model.vocab_size == 100
    logits, _ = model([[98, 5], [2, 5]], None)
    assert logits.shape == (2, 2, 100)
    np.testing.assert_array_equal(logits[0], logits[1])
    assert np.isnan(jax.jit(type(model).embed)(model, np.array([[-1, 100]]))).all()


def test_cast_weights_set_the_dtype_of_the_computation(model):
    cast = jax.tree.map(lambda array: array.astype(jnp.bfloat16), model)
    states, cache = jax.eval_shape(lambda cast: cast.hidden(TOKENS, cast.init_cache(2, 12)), cast)
    assert states.dtype == cache.dtype == jnp.bfloat16


def test_an_orbax_round_trip(folder, model, tmp_path):
    trained = jax.tree.map(lambda array: array * 1.25, model)
    restored = jax_kv.load_model(folder)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(trained))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "state", nnx.state(restored)))
    assert jax.tree.structure(restored) == jax.tree.structure(model)  # So nothing compiles anew.
    np.testing.assert_array_equal(restored(TOKENS, None)[0], trained(TOKENS, None)[0])
    assert not np.allclose(restored(TOKENS, None)[0], model(TOKENS, None)[0], atol=0.1)
