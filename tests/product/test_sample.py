"""`jax_kv.sample`: its distribution down to the far tail, its methods' agreement, and its interface."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from scipy import stats

import jax_kv
from tests import hlo
from tests.marks import exhaustive
from tests.product.models import Table, compilations
from tests.product.test_sampling import by_sorting
from tests.product.test_strict_modes import strict

KEY = jax.random.key(0)
ROWS, VOCAB = 64, 1500  # The vocabulary is longer than any shortlist, and no whole number of blocks.
# Rounded, so that every cut falls among ties. A seventh of the tokens are forbidden.
LOGITS = np.random.default_rng(0).normal(size=(ROWS, VOCAB)).round(1).astype(np.float32)
LOGITS[:, ::7] = -np.inf
METHODS = [{}, {"top_k": 50, "top_p": 0.8}, {"top_p": 0.8}, {"top_k": 1100, "top_p": 0.8}]
OPTIMISED = {"xla_backend_optimization_level": 3}  # The tests otherwise run without LLVM's optimiser.


def count_draws(logits, draws, **settings):
    """How often each token comes from one row. Under `vmap` only the races are run for each key."""
    draw = jax.vmap(functools.partial(jax_kv.sample, **settings), in_axes=(None, 0))
    tokens = jax.jit(draw, compiler_options=OPTIMISED)(logits[None], jax.random.split(KEY, draws))
    return np.bincount(np.ravel(tokens), minlength=len(logits))


def assert_follows(counts, probabilities):
    assert not counts[probabilities == 0].any()
    possible = probabilities > 0
    assert stats.chisquare(counts[possible], counts.sum() * probabilities[possible]).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 50, "top_p": 0.8}, {"top_p": 0.8}, exhaustive({"top_k": 600}), exhaustive(METHODS[-1])],
    ids=str,
)
def test_the_filters_keep_exactly_the_tokens_that_sorting_keeps(settings):
    counts = count_draws(LOGITS[0], 2**16, temperature=1.5, **settings)
    expected = by_sorting(LOGITS[0], 1.5, **settings)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    assert_follows(counts, expected)


def test_a_tail_of_tokens_that_are_too_light_for_a_float32_sum_has_its_true_share():
    logits = np.full(2**17, -25.5 * np.log(2), np.float32)  # Added to 1, any of these changes nothing.
    logits[[0, 70_000]] = 0, -3
    logits[1::16] = -np.inf
    counts, expected = count_draws(logits, 2**16), by_sorting(logits)
    assert not counts[1::16].any()
    bins = np.arange(2**17) // 2**14  # The tail's eighths each expect about 20 draws.
    bins[[0, 70_000]] = 8, 9
    assert_follows(np.bincount(bins, counts), np.bincount(bins, expected))


def test_neighbouring_rows_and_steps_draw_independently():
    model = Table(np.zeros((4, 4), np.float32))
    out = jax_kv.rollout(model, np.zeros((256, 1), np.int32), max_new_tokens=32, temperature=1, key=KEY)
    # Each square of two rows by two steps is one of 256 patterns, which are equally likely.
    squares = np.reshape(out.tokens, (128, 2, 16, 2))
    patterns = np.einsum("risj,ij->rs", squares, [[1, 4], [16, 64]])
    assert_follows(np.bincount(patterns.ravel(), minlength=256), np.full(256, 1 / 256))


def sample_with_bits(logits, lucky, others):
    """Each row's token if each race's second entrant gets the 64 bits `lucky`, and its first `others`."""

    def bits(key, shape, dtype):
        if shape == (2,):  # The seed.
            return jnp.zeros(shape, dtype)
        numbers = [others, lucky] * 2  # Four tokens are two blocks of two.
        return jnp.array(np.uint32([divmod(number, 2**32) for number in numbers]).T)

    with jax.disable_jit(), mock.patch.object(jax.random, "bits", bits):
        return jax_kv.sample(np.float32(logits), KEY).tolist()


@pytest.mark.parametrize("probability", [1e-5, 1e-8, 1e-12, 1e-17])
def test_a_token_too_rare_to_count_wins_just_when_its_random_number_is_as_rare(probability):
    # It is in the second block of one row, and second in its block in the other.
    rare, never = np.log(probability), -np.inf
    logits = [[0, never, rare], [0, rare, never]]
    # Against a waiting time of 1, which is the mean, it must win on this share of all 64-bit numbers.
    mean, edge = int((1 - np.exp(-1)) * 2**64), probability * 2**64
    assert sample_with_bits(logits, int(0.99 * edge), mean) == [2, 1]
    assert sample_with_bits(logits, int(1.01 * edge), mean) == [0, 0]


@pytest.mark.parametrize(("lucky", "others"), [(0, 2**64 - 1), (2**64 - 1, 0), (0, 0)])
def test_no_random_number_draws_an_impossible_token(lucky, others):
    logits = [[0, -np.inf, -np.inf], [-np.inf, 0, -1e30], [-1e30, -np.inf, 0]]
    assert sample_with_bits(logits, lucky, others) == [0, 1, 2]


def test_every_method_gives_a_row_the_same_token():
    rows = [{"temperature": 0.0}, *METHODS] * 13
    defaults = {"temperature": 1.0, "top_k": VOCAB, "top_p": 1.0}
    mixed = {
        name: np.array([row.get(name, value) for row in rows[:ROWS]]) for name, value in defaults.items()
    }
    together = jax_kv.sample(LOGITS, KEY, **mixed)
    for first, settings in enumerate(rows[:5]):
        np.testing.assert_array_equal(jax_kv.sample(LOGITS, KEY, **settings)[first::5], together[first::5])
    np.testing.assert_array_equal(together[::5], LOGITS[::5].argmax(axis=1))
    np.testing.assert_array_equal(jax.jit(jax_kv.sample)(LOGITS, KEY, **mixed), together)


def test_the_search_of_accelerators_finds_the_same_tokens():
    def as_on_a_gpu(*args, cpu, default):
        return default(*args)

    expected = jax_kv.sample(LOGITS, KEY, **METHODS[-1])
    with jax.disable_jit(), mock.patch.object(jax.lax, "platform_dependent", as_on_a_gpu):
        np.testing.assert_array_equal(jax_kv.sample(LOGITS, KEY, **METHODS[-1]), expected)


def test_it_draws_the_first_token_of_generate():
    model, options = Table(LOGITS[:61, :61]), {"temperature": 0.7, "top_k": 9}
    for key in (KEY, list(jax.random.split(KEY))):
        result = jax_kv.generate(model, [[3], [4]], max_new_tokens=1, key=key, **options)
        assert jax_kv.sample(model.logits[3:5], key, **options)[:, None].tolist() == result.tokens


@pytest.mark.parametrize("settings", [{"temperature": 0}, *METHODS], ids=str)
def test_a_row_with_no_distribution_gets_minus_one_and_spares_the_others(settings):
    logits = LOGITS.copy()
    logits[[0, 1, 2], [1499, 700, 5]] = np.nan, -np.nan, np.inf
    logits[3] = -np.inf
    tokens = jax_kv.sample(logits, KEY, **settings)
    assert tokens.tolist() == [-1] * 4 + jax_kv.sample(LOGITS, KEY, **settings)[4:].tolist()


def test_a_traced_setting_out_of_range_gives_minus_one():
    settings = {"temperature": np.ones(ROWS), "top_k": np.full(ROWS, 5), "top_p": np.ones(ROWS)}
    settings["temperature"][:2] = -1, np.nan
    settings["top_k"][2] = 0
    settings["top_p"][3:5] = 0, 1.5
    tokens = jax.jit(jax_kv.sample)(LOGITS, KEY, **settings)
    assert np.flatnonzero(tokens == -1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("settings", METHODS, ids=str)
def test_extreme_temperatures_and_zeros_of_either_sign(settings):
    def tokens(logits, temperature):
        return np.asarray(jax_kv.sample(logits, KEY, temperature=temperature, **settings))

    assert np.isfinite(LOGITS[np.arange(ROWS), hot := tokens(LOGITS, 1e300)]).all()
    assert (hot >= 0).all()
    np.testing.assert_array_equal(LOGITS[np.arange(ROWS), tokens(LOGITS, 1e-37)], LOGITS.max(axis=1))
    zeros = np.zeros_like(LOGITS)
    np.testing.assert_array_equal(tokens(np.copysign(zeros, LOGITS), 1), tokens(zeros, 1))


def test_logits_that_are_computed_in_the_same_program_keep_their_best_token():
    def draw(logits, factor, temperature):
        return jax_kv.sample(logits * factor, KEY, temperature=temperature)

    # With its optimiser, LLVM would fuse the product into the subtraction of the best logit.
    optimised = jax.jit(draw, compiler_options=OPTIMISED)
    np.testing.assert_array_equal(optimised(LOGITS, 1.1, 0.0), LOGITS.argmax(axis=1))


@pytest.mark.parametrize("committed", [False, True])
def test_inside_jit_the_logits_and_the_key_may_both_be_constants(committed):
    logits = jax.device_put(LOGITS, jax.devices()[0]) if committed else LOGITS
    np.testing.assert_array_equal(jax.jit(lambda: jax_kv.sample(logits, KEY))(), jax_kv.sample(LOGITS, KEY))


def test_new_values_compile_nothing():
    for settings in METHODS[1:3]:
        jax_kv.sample(LOGITS, KEY, **settings)
    with compilations() as compiled:
        jax_kv.sample(LOGITS, KEY, temperature=[0, 0.3] * 32, top_k=7, top_p=1)
        jax_kv.sample(LOGITS, KEY, temperature=2, top_p=0.3)
    assert compiled == []


def test_a_cpu_sorts_nothing_and_draws_few_random_numbers():
    draw = jax.jit(functools.partial(jax_kv.sample, top_k=50, top_p=0.9))
    text = draw.lower(jax.ShapeDtypeStruct((2, 2**14), jnp.float32), KEY).compile().as_text()
    assert "sort" not in dict(hlo.operations(text))
    assert 0 < max(size for name, size in hlo.operations(text) if name == "xor") <= 2 * 2 * 2**8


@pytest.mark.parametrize("settings", [METHODS[1], exhaustive(METHODS[3])], ids=str)
@pytest.mark.parametrize("axis_type", [exhaustive(AxisType.Auto), AxisType.Explicit], ids=str)
def test_logits_on_a_mesh_in_strict_modes(axis_type, settings):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    halves = LOGITS.astype(jnp.bfloat16)
    split = jax.device_put(halves, NamedSharding(mesh, jax.P("data", "model")))
    with strict():
        tokens = jax_kv.sample(split, KEY, **settings)
    assert tokens.dtype == np.int32
    assert tokens.tolist() == jax_kv.sample(np.float32(halves), KEY, **settings).tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", METHODS[1::2], ids=str)
def test_under_shard_map_and_grad(settings):
    mesh, rows = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,)), jax.P("data")
    keys, draw = jax.random.split(KEY, ROWS), functools.partial(jax_kv.sample, **settings)
    tokens = jax.jit(jax.shard_map(draw, mesh=mesh, in_specs=rows, out_specs=rows))(LOGITS, keys)
    assert tokens.tolist() == draw(LOGITS, keys).tolist()
    grads = jax.grad(lambda logits: logits[jnp.arange(ROWS), draw(logits, keys)].sum())(jnp.asarray(LOGITS))
    assert grads.argmax(axis=1).tolist() == tokens.tolist()


def test_one_token_no_rows_and_no_key():
    assert jax_kv.sample([[3.0]], KEY, top_k=5).tolist() == [0]
    assert jax_kv.sample(LOGITS[:0], KEY).shape == (0,)
    assert jax_kv.sample([[1.0, 2.0, 2.0]], None, temperature=0).tolist() == [1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"logits": LOGITS[:, None]},
            ValueError,
            r"logits must be of shape \[B, vocab\], got \[64, 1, 1500\]",
        ),
        ({"logits": LOGITS[:, :0]}, ValueError, "logits must hold at least one token"),
        ({"logits": np.ones((2, 3), np.int32)}, TypeError, "logits must be float, got int32"),
        ({"key": None}, ValueError, "temperature=1.0 samples, which needs a key"),
        ({"key": 0}, TypeError, "key is 0; expected one random key"),
        ({"key": [KEY] * 3}, ValueError, "key has 3 entries but there are 64 rows"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"top_p": [0.5] * 3}, ValueError, "top_p has 3 entries but there are 64 rows"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        jax_kv.sample(**{"logits": LOGITS, "key": KEY} | arguments)
