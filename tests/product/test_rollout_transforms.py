"""`rollout` under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_kv
from tests.product.models import Table, assert_same, padded, random_prompts, scanned, stored_tokens

PROMPTS = random_prompts(2, 11)
TOKENS, MASK = padded(PROMPTS, fill=0)
KEYS = jax.random.split(jax.random.key(0))


def sample(model, key, tokens=TOKENS, mask=MASK, **options):
    return jax_kv.rollout(model, tokens, mask=mask, max_new_tokens=4, temperature=2.0, key=key, **options)


def expected(model, key, **options):
    return jax_kv.generate(model, PROMPTS, max_new_tokens=4, temperature=2.0, key=key, **options)


def test_a_scan_carries_the_cache_from_turn_to_turn():
    @jax.jit
    def turns(model, cache):
        def turn(cache, key):
            out = sample(model, key, cache=cache)
            return out.cache, out.tokens

        return jax.lax.scan(turn, cache, KEYS)

    model = Table.counting()
    cache, tokens = turns(model, model.init_cache(2, 64))
    first = expected(model, KEYS[0])
    second = expected(model, KEYS[1], cache=first.cache)
    assert tokens.tolist() == [first.tokens, second.tokens]
    assert stored_tokens(cache) == stored_tokens(second.cache)


@pytest.mark.exhaustive
def test_vmap_over_keys_with_rows_that_stop_at_different_steps():
    model = Table.counting()
    stops = [row[1] for row in expected(model, KEYS[0]).tokens]
    outs = jax.vmap(functools.partial(sample, model, stop_tokens=stops))(KEYS)
    assert outs.lengths[0].max() < outs.lengths[1].max()
    for nth, key in enumerate(KEYS):
        out, result = jax.tree.map(lambda x, nth=nth: x[nth], outs), expected(model, key, stop_tokens=stops)
        assert_same(out, result)
        assert stored_tokens(out.cache) == stored_tokens(result.cache)


def test_a_training_step_scores_its_own_rollout():
    prompts = np.array(random_prompts(5, 5))

    def score(model, tokens):
        logits, _ = model(jnp.concatenate([prompts, tokens], axis=1), None)
        return jnp.take_along_axis(jax.nn.log_softmax(logits[:, 4:-1]), tokens[..., None], axis=2)[..., 0]

    @nnx.jit
    @functools.partial(nnx.grad, has_aux=True)
    def step(model):
        out = sample(model, KEYS, prompts, None)
        ratios = jnp.exp(score(model, out.tokens) - jax.lax.stop_gradient(out.logprobs))
        return ratios.sum(), ratios

    grads, ratios = step(scanned())
    np.testing.assert_allclose(ratios, 1, atol=1e-4)
    assert all(0 < np.abs(np.asarray(leaf)).max() < np.inf for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    ("part", "forward"),
    [
        (lambda out: out.logprobs, False),
        (lambda out: out.logprobs, True),
        (lambda out: out.cache["kv"].read()[0], False),
    ],
)
def test_a_derivative_is_an_error_and_never_zero(part, forward):
    def loss(model):
        return part(sample(model, KEYS)).sum()

    derive = (lambda model: jax.jvp(loss, (model,), (model,))) if forward else jax.grad(loss)
    with pytest.raises(jax_kv.UnsupportedError, match=r"model\(tokens, None\).*cache=None"):
        jax.jit(derive).lower(Table.counting())


@pytest.mark.exhaustive
def test_a_logits_fn_may_close_over_what_is_differentiated():
    def loss(bias):
        out = sample(Table.counting(), KEYS, logits_fn=lambda logits, *_: logits + bias[None])
        return bias[out.tokens].sum()

    assert jax.grad(loss)(100 * jnp.eye(61)[7]).tolist() == (8 * np.eye(61)[7]).tolist()


@pytest.mark.exhaustive
def test_each_device_may_roll_out_its_own_rows():
    mesh, rows = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,)), jax.P("data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), rows, rows, rows), out_specs=rows)
    def run(model, keys, tokens, mask):
        out = sample(model, keys, tokens, mask, stop_tokens=stops)
        return jax_kv.Rollout(out.tokens, out.logprobs, out.lengths, None)

    stops = expected(Table.counting(), KEYS).tokens[0][1:2]
    out = run(Table.counting(), KEYS, *padded(PROMPTS, 600))
    assert_same(out, expected(Table.counting(), KEYS, stop_tokens=stops))
