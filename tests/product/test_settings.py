"""Settings for each row, the repetition penalty and `logits_fn`, in `generate` and in `rollout`."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jax_kv
from tests.marks import exhaustive
from tests.product.models import VOCAB, Table, compilations, padded, rows

PROMPTS = [[1, 2], [7]]
RANDOM = Table(np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32))
RANKED = Table(np.tile(np.float32([0, 0, 0, 10, 9.7, 9.4] + [0] * (VOCAB - 6)), (VOCAB, 1)))


def by_generate(model, prompts, **options):
    result = jax_kv.generate(model, prompts, max_new_tokens=8, **options)
    return result.tokens, result.logprobs


def by_rollout(model, prompts, **options):
    tokens, mask = padded(prompts, 5, fill=3)
    out = jax_kv.rollout(model, tokens, mask=mask, max_new_tokens=8, **options)
    return rows(out.tokens, out.lengths), rows(out.logprobs, out.lengths)


def add(bias, logits, tokens, step):
    return logits + bias


def favouring(token):
    """A bias that makes this token the best in both rows."""
    return 99 * np.eye(VOCAB, dtype=np.float32)[[token, token]]


def rbg_key(seed):
    return jax.random.key(seed, impl="rbg")


both = pytest.mark.parametrize("run", [by_generate, by_rollout])
# For a test with a `logits_fn` of its own, which compiles all of `rollout` again.
both_in_ci = pytest.mark.parametrize("run", [by_generate, exhaustive(by_rollout)])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (jax.random.key, {"temperature": 2.0}),
        (jax.random.PRNGKey, {"temperature": 3.0, "top_k": 7}),
        (rbg_key, {"temperature": 2.5, "top_k": 30, "top_p": 0.6}),
    ],
)
def test_each_kind_of_key_samples_the_same_tokens_in_both(make, options):
    tokens, _ = by_rollout(RANDOM, PROMPTS, key=make(1), **options)
    assert (
        tokens == by_generate(RANDOM, PROMPTS, key=make(1), **options)[0] != by_generate(RANDOM, PROMPTS)[0]
    )


def test_an_old_style_key_is_the_same_key():
    old = by_generate(RANDOM, PROMPTS, temperature=2, key=jax.random.PRNGKey(5))
    assert old == by_generate(RANDOM, PROMPTS, temperature=2, key=jax.random.key(5))


@both
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [0, 3.0]),
        ("temperature", np.array([0.3, 3.0])),
        ("top_k", [2, None]),
        ("top_p", (None, 0.1)),
        ("repetition_penalty", np.array([1, 0.05])),
    ],
    ids=str,
)
def test_each_row_follows_its_own_setting(run, name, values):
    def tokens(value):
        return run(RANDOM, PROMPTS, **{"temperature": 1, "key": jax.random.key(0), name: value})[0]

    first, second = map(tokens, values)
    assert tokens(values) == [first[0], second[1]]
    assert tokens(values) not in (first, second)


@both
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, rbg_key])
def test_a_row_with_its_own_key_draws_as_row_0_does_from_a_shared_key(run, make):
    def tokens(key):
        return run(RANDOM, [[1]] * 2, temperature=1, key=key)[0]

    one, two = make(1), make(2)
    assert tokens(jnp.stack([one, two])) == tokens([two, one])[::-1] == [tokens(one)[0], tokens(two)[0]]


@both
def test_the_penalty_moves_on_from_a_token_that_was_written(run):
    logits = np.zeros((VOCAB, VOCAB), np.float32)
    logits[:, 3:6] = 10, 9.7, 9.4
    tokens, logprobs = run(Table(logits), [[1], [4, 1]], repetition_penalty=1.1)
    assert [row[:4] for row in tokens] == [[3, 4, 5, 3], [3, 5, 3, 3]]
    np.testing.assert_allclose(logprobs, special.log_softmax(logits[0])[np.array(tokens)], atol=1e-6)


@both
def test_the_penalty_is_the_same_whatever_part_of_the_text_is_cached(run):
    model = RANKED
    whole, _ = run(model, [[3, 4, 2], [4, 2]], repetition_penalty=1.1)
    assert [row[0] for row in whole] == [5, 3]

    cache = jax_kv.generate(model, [[3, 4], [4]], max_new_tokens=0).cache
    with pytest.raises(ValueError, match=r"2 tokens that row 0 .* history="):
        run(model, [[2], [2]], repetition_penalty=1.1, cache=cache)
    history = [[3, 4], [4] if run is by_generate else [-1, 4]]
    assert run(model, [[2], [2]], repetition_penalty=1.1, cache=cache, history=history)[0] == whole


def test_only_a_penalised_row_with_cached_tokens_needs_a_history():
    cache = jax_kv.generate(RANDOM, PROMPTS, max_new_tokens=0).cache
    cache = jax_kv.generate(RANDOM, PROMPTS, max_new_tokens=0, repetition_penalty=2, cache=cache).cache
    cache = {"kv": cache["kv"].reset(np.array([False, True]))}
    options = {"repetition_penalty": [None, 2]}
    assert by_generate(RANDOM, PROMPTS, cache=cache, **options) == by_generate(RANDOM, PROMPTS, **options)


@both
@pytest.mark.parametrize("shift", [0, -9], ids=["positive logits", "negative logits"])
def test_the_penalty_comes_before_logits_fn_and_spares_id_0(run, shift):
    logits = RANDOM.logits + np.float32(shift) + 2 * np.eye(VOCAB, dtype=np.float32)[:1]
    bias = np.linspace(0, 3, VOCAB, dtype=np.float32)[None] * np.float32([[0], [1]])
    texts = [list(prompt) for prompt in PROMPTS]
    for text, own in [*zip(texts, bias, strict=True)] * 8:
        scores = logits[text[-1]].copy()
        scores[text] = np.where(scores[text] < 0, scores[text] * 1.5, scores[text] / 1.5)
        text.append(int((scores + own).argmax()))
    tokens, _ = run(
        Table(logits), PROMPTS, repetition_penalty=1.5, logits_fn=jax.tree_util.Partial(add, bias)
    )
    assert tokens == [text[-8:] for text in texts]


@both_in_ci
def test_logits_fn_sees_the_tokens_so_far_and_the_step(run):
    def force_sum(logits, tokens, step):
        assert (tokens.shape, tokens.dtype, step.shape) == ((2, 8), jnp.int32, ())
        wanted = (tokens.sum(axis=1) + step + jnp.arange(1, 3)) % VOCAB
        return jnp.where(jnp.arange(VOCAB) == wanted[:, None], logits, -jnp.inf).astype(jnp.bfloat16)

    options = {"temperature": 5, "top_k": 2, "key": jax.random.key(0), "stop_tokens": [15, 47]}
    tokens, logprobs = run(RANDOM, PROMPTS, logits_fn=force_sum, **options)
    assert tokens == [[1, 3, 7, 15], [2, 5, 11, 23, 47]]
    wanted = special.log_softmax(RANDOM.logits, axis=1)[[2, 1, 3, 7], tokens[0]]
    np.testing.assert_allclose(logprobs[0], wanted, atol=1e-6)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("columns", "value"), [(slice(None), -np.inf), (30, np.nan), (30, np.inf)], ids=str)
def test_a_logits_fn_that_leaves_no_distribution_is_not_silent(columns, value, temperature):
    bias = np.zeros((2, VOCAB), np.float32)
    bias[1, columns] = value
    options = {"logits_fn": jax.tree_util.Partial(add, bias), "temperature": temperature}
    with pytest.raises(FloatingPointError, match=r"logits_fn .* token 0 of rows \[1\]"):
        by_generate(RANDOM, PROMPTS, key=jax.random.key(0), **options)
    _, logprobs = by_rollout(RANDOM, PROMPTS, key=jax.random.key(0), **options)
    assert [np.isnan(row).tolist() for row in logprobs] == [[False] * 8, [True]]


def test_new_arrays_and_floats_in_a_partial_compile_nothing():
    def lift(bias, logits, tokens, step, *, by):
        return logits + by * bias

    def favour(token):
        logits_fn = jax.tree_util.Partial(lift, favouring(token), by=1.0 + token)
        return by_generate(RANDOM, PROMPTS, logits_fn=logits_fn)[0]

    assert favour(4) == [[4] * 8] * 2
    with compilations() as compiled:
        assert favour(5) == [[5] * 8] * 2
    assert compiled == []


class Adding:
    def __init__(self, bias):
        self.bias = bias

    def apply(self, logits, tokens, step):
        return logits + self.bias


@both
def test_an_array_that_is_changed_in_place_is_read_again_and_compiles_nothing(run):
    adding = Adding(favouring(4))
    assert run(RANDOM, PROMPTS, logits_fn=adding.apply)[0] == [[4] * 8] * 2
    adding.bias[:] = favouring(5)
    with compilations() as compiled:
        assert run(RANDOM, PROMPTS, logits_fn=adding.apply)[0] == [[5] * 8] * 2
    assert compiled == []


def test_no_program_keeps_what_logits_fn_read():
    def subtracting(bias):
        return lambda logits, *_: logits - bias

    # A trace that no other test makes, so that these calls are the ones that make the programs.
    class Subtracting(Adding):
        def apply(self, logits, tokens, step):
            return logits - self.bias

    biases = [jnp.asarray(-favouring(token)) for token in (4, 5, 6)]
    steps = jax_kv.stream(RANDOM, PROMPTS, max_new_tokens=8, logits_fn=Subtracting(biases[0]).apply)
    assert by_rollout(RANDOM, PROMPTS, logits_fn=Subtracting(biases[1]).apply)[0] == [[5] * 8] * 2
    assert by_generate(RANDOM, PROMPTS, logits_fn=subtracting(biases[2]))[0] == [[6] * 8] * 2
    biases = [weakref.ref(bias) for bias in biases]
    assert next(steps).tokens == [4, 4]
    del steps
    gc.collect()
    assert [bias() for bias in biases] == [None] * 3


BANNED = []


def ban(ids, logits, *_):
    return logits.at[:, np.array(ids)].set(-np.inf)


class Banning:
    def __init__(self, ids):
        self.ids = ids

    def __call__(self, logits, *_):
        return ban(self.ids, logits)

    def on_host(self, logits, *_):
        bias = self.bias
        return jax.pure_callback(lambda values: values + bias, logits, logits)


def ban_global(logits, *_):
    return ban(BANNED, logits)


def ban_one_by_one(logits, *_):
    for token in BANNED:
        logits = jax.nn.relu(logits).at[:, token].set(0)
    return logits


def ban_in_jit(logits, *_):
    return jax.jit(lambda logits: ban(BANNED, logits))(logits)


def ban_in_cond(logits, tokens, step):
    return jax.lax.cond(step >= 0, lambda: ban_one_by_one(logits), lambda: logits)


@pytest.mark.parametrize(
    ("run", "logits_fn"),
    [
        pytest.param(by_generate, Banning(BANNED), id="object"),
        pytest.param(by_rollout, Banning(BANNED), id="object in rollout"),
        pytest.param(by_generate, Banning(BANNED).__call__, id="method"),
        pytest.param(by_generate, (lambda ids: lambda logits, *_: ban(ids, logits))(BANNED), id="closure"),
        pytest.param(by_generate, functools.partial(ban, BANNED), id="partial"),
        pytest.param(by_generate, ban_global, id="global"),
        pytest.param(by_generate, ban_in_jit, id="inner jit"),
        pytest.param(by_generate, jax.jit(lambda *args: ban_in_cond(*args)), id="ints in a jitted cond"),
    ],
)
def test_each_call_uses_logits_fn_as_it_stands(run, logits_fn):
    for banned, best in [([3, 4], 5), ([3, 5], 4)]:
        BANNED[:] = banned
        assert run(RANKED, PROMPTS, logits_fn=logits_fn)[0] == [[best] * 8] * 2
    with compilations() as compiled:
        run(RANKED, PROMPTS, logits_fn=logits_fn)
    assert compiled == []


def test_two_streams_each_keep_logits_fn_as_it_stood_at_their_call():
    ids = np.array([3, 5])
    first = jax_kv.stream(RANKED, PROMPTS, max_new_tokens=8, logits_fn=(logits_fn := Banning(ids)))
    ids[0] = 4
    second = jax_kv.stream(RANKED, PROMPTS, max_new_tokens=8, logits_fn=logits_fn)
    assert (next(first).tokens, next(second).tokens) == ([4, 4], [3, 3])


def test_a_callback_on_the_host_is_the_current_one():
    banning = Banning([])
    for token in (7, 9):
        banning.bias = 99 * np.eye(VOCAB, dtype=np.float32)[token : token + 1]
        assert by_generate(RANKED, PROMPTS, logits_fn=banning.on_host)[0] == [[token] * 8] * 2
    with compilations() as compiled:
        by_generate(RANKED, PROMPTS, logits_fn=banning.on_host)
    assert compiled == []


def test_a_set_in_a_partial_is_read_again_at_each_call():
    def ban_set(ids, logits, *_):
        return ban(sorted(ids), logits)

    ids = set()
    for banned, best in [({3, 4}, 5), ({3, 5}, 4), ({4}, 3)]:
        ids.clear()
        ids.update(banned)
        tokens, _ = by_generate(RANKED, PROMPTS, logits_fn=jax.tree_util.Partial(ban_set, ids))
        assert tokens == [[best] * 8] * 2
