"""Requests that `generate`, `stream` and `rollout` refuse, before any work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jax_kv
from jax_kv import CacheOverflowError
from tests.product.models import Table, stored_tokens


@struct.dataclass
class Short(Table):
    max_length = 100


SETTINGS = [
    ({"temperature": 1.0}, ValueError, "needs a key"),
    ({"temperature": -1}, ValueError, "temperature is -1"),
    ({"temperature": float("nan")}, ValueError, "temperature is nan"),
    ({"temperature": 10**400}, ValueError, "expected 0 .greedy. or a finite positive number"),
    ({"temperature": None}, TypeError, "temperature is None"),
    ({"top_k": 0}, ValueError, "top_k must be at least 1, got 0"),
    ({"top_k": 0.9}, TypeError, "top_k must be .* int, got 0.9"),
    ({"top_p": 0}, ValueError, "top_p is 0"),
    ({"top_p": 40}, ValueError, "top_p is 40"),
    ({"key": 42}, TypeError, r"key is 42.*jax\.random\.key"),
    ({"key": np.zeros((2, 3), np.uint32)}, TypeError, "one random key"),
    ({"stop_tokens": 2}, TypeError, "stop_tokens is 2"),
    ({"stop_tokens": "\n"}, TypeError, "stop_tokens is text"),
    ({"stop_tokens": ["\n"]}, TypeError, r"stop_tokens\[0\] is text, '\\n'; .*tokenizer.encode"),
    ({"stop_tokens": {"</s>"}}, TypeError, r"stop_tokens\[0\] is text, '</s>'"),
    ({"stop_tokens": [1, None]}, TypeError, r"stop_tokens\[1\] is None"),
    ({"stop_tokens": [1, [2, 3]]}, TypeError, r"stop_tokens\[1\] is \[2, 3\]; expected a flat list"),
    ({"stop_tokens": [2**70]}, ValueError, r"stop_tokens\[0\] is \d+, which is outside any vocabulary"),
    ({"repetition_penalty": [1, 2]}, ValueError, "3 tokens that row 1 of the cache .* history="),
    ({"history": [[1, 2, 3], [5, 6, 7]]}, ValueError, r"history\[0\] has 3 ids, but .* holds 2"),
    ({"history": [[1, 2], [5, 61]]}, ValueError, r"history\[1.*1\] is 61"),
    ({"history": [[1, 2], [5, -2]]}, ValueError, r"history\[1.*1\] is -2"),
    ({"history": ["ab", "cd"]}, TypeError, r"history\[0\] is text"),
    ({"history": [[1, 2]]}, ValueError, "history (has 1 rows|must be of shape)"),
    ({"stop_tokens": [61]}, ValueError, r"stop_tokens\[0\] is 61"),
    ({"temperature": [0, 0, 0]}, ValueError, "temperature has 3 entries but there are 2 rows"),
    ({"temperature": [0, 1]}, ValueError, r"temperature\[1\]=1 samples, which needs a key"),
    ({"temperature": np.zeros((2, 1))}, TypeError, r"temperature\[0\] is \[0.0\]; expected one number"),
    ({"temperature": "0"}, TypeError, "temperature is '0'"),
    ({"top_k": [5]}, ValueError, "top_k has 1 entries"),
    ({"top_k": np.array([5, 0])}, ValueError, r"top_k\[1\] must be at least 1"),
    ({"top_p": [0.5, 2]}, ValueError, r"top_p\[1\] is 2"),
    ({"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
    ({"repetition_penalty": [1, float("inf")]}, ValueError, r"repetition_penalty\[1\] is inf"),
    ({"repetition_penalty": True}, TypeError, "repetition_penalty is True"),
    ({"key": np.zeros((3, 2), np.uint32)}, ValueError, "key has 3 entries"),
    ({"key": [1, 2]}, TypeError, r"key is \[1, 2\]"),
    ({"logits_fn": [1]}, TypeError, "logits_fn is a list"),
    ({"logits_fn": lambda x, *_: x[0]}, ValueError, r"returned shape \[61\]; expected .* \[2, 61\]"),
    ({"logits_fn": lambda x, *_: x > 0}, TypeError, "logits_fn returned bool"),
    ({"logits_fn": lambda x, *_: None}, TypeError, "logits_fn returned a NoneType"),
]
REFUSALS = [
    ({"prompts": []}, ValueError, "prompts is empty"),
    ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
    ({"prompts": "Hello"}, TypeError, "prompts is a str.*tokenizer.encode"),
    ({"prompts": ["a", "b"]}, TypeError, r"prompts\[0\] is text"),
    ({"prompts": [[1], [2, "b"]]}, TypeError, r"prompts\[1\]\[1\] is text, 'b'"),
    ({"prompts": [1, 2]}, TypeError, r"prompts\[0\] is 1.*brackets"),
    ({"prompts": np.array([1, 2])}, TypeError, r"prompts\[0\] is 1.*brackets"),
    ({"prompts": [[1], [2.0]]}, TypeError, r"prompts\[1\] holds float64"),
    ({"prompts": [[1], [True]]}, TypeError, r"prompts\[1\] holds bool"),
    ({"prompts": [[[1]], [[2]]]}, TypeError, "flat list"),
    ({"prompts": [[1], [2, 61]]}, ValueError, r"prompts\[1\]\[1\] is 61.*ids are 0 to 60"),
    ({"prompts": [[-1], [2]]}, ValueError, r"prompts\[0\]\[0\] is -1"),
    ({"prompts": [[1], [2**32 + 1]]}, ValueError, "is 4294967297"),
    ({"prompts": [[1]]}, ValueError, "2 rows but there are 1 prompts"),
    ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0, got -1"),
    ({"max_new_tokens": 2.0}, TypeError, "max_new_tokens must be .* int, got 2.0"),
    (
        {"max_new_tokens": 97},
        ValueError,
        r"Row 1 needs 101 tokens \(3 cached \+ 1 .* \+ 97 new\).*context is 100",
    ),
    ({"max_new_tokens": 61}, CacheOverflowError, "Row 1 needs 65 tokens.*capacity is 64"),
    ({"max_new_tokens": 10**30}, ValueError, "context is 100"),
    *SETTINGS,
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_a_refusal_leaves_the_cache_usable(change, error, message):
    model = Short.counting()
    cache = jax_kv.generate(model, [[1], [5, 6]], max_new_tokens=1, cache=model.init_cache(2, 64)).cache
    request = {"prompts": [[10], [20]], "max_new_tokens": 1, "cache": cache}
    with pytest.raises(error, match=message):
        jax_kv.stream(model, **request | change)
    assert stored_tokens(jax_kv.generate(model, **request).cache) == [[1, 2, 10, 11], [5, 6, 7, 20, 21]]


ROLLOUT_REFUSALS = [
    ({"tokens": [[1], [2, 3]]}, ValueError, "rows of different lengths"),
    ({"tokens": ["a", "bc"]}, TypeError, r"tokens\[0\] is text"),
    ({"history": [[1, 2], [5, 6, 7]]}, ValueError, "Pad them with -1"),
    ({"tokens": [1, 2]}, ValueError, r"tokens must be of shape \[B, T\]"),
    ({"tokens": [[1.0], [2.0]]}, TypeError, "tokens must be int"),
    ({"tokens": np.zeros((2, 0), int)}, ValueError, "at least one token"),
    ({"tokens": [[1], [2**32 + 1]]}, ValueError, r"tokens\[1, 0\] is 4294967297.*ids are 0 to 60"),
    ({"tokens": [[1]]}, ValueError, "2 rows but there are 1 prompts"),
    ({"mask": [[1, 1]]}, ValueError, r"mask must be of shape \[2, 1\]"),
    ({"mask": [[1], [0]]}, ValueError, "Row 1 of mask marks no token"),
    ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0"),
    ({"max_new_tokens": 97}, ValueError, r"Row 1 needs 101 tokens \(3 cached .*context is 100"),
    ({"max_new_tokens": 2**70}, ValueError, "max_new_tokens must be at most 536,870,912"),
    *SETTINGS,
]


@pytest.mark.parametrize(
    ("change", "error", "message"), ROLLOUT_REFUSALS, ids=[case[2] for case in ROLLOUT_REFUSALS]
)
def test_a_refused_rollout_leaves_the_cache_usable(change, error, message):
    model = Short.counting()
    cache = jax_kv.generate(model, [[1], [5, 6]], max_new_tokens=1, cache=model.init_cache(2, 64)).cache
    with pytest.raises(error, match=message):
        jax_kv.rollout(model, **{"tokens": [[10], [20]], "max_new_tokens": 1, "cache": cache} | change)
    assert stored_tokens(cache) == [[1, 2], [5, 6, 7]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": np.zeros(3)}, ValueError, r"temperature must be a scalar or of shape \[2\]"),
        ({"top_k": 1.0}, TypeError, "top_k must be int"),
        ({"top_p": [0.5] * 3}, ValueError, "top_p has 3 entries"),
        ({"stop_tokens": 2}, ValueError, "stop_tokens must be of shape"),
        ({"max_new_tokens": 2}, TypeError, "max_new_tokens must be a Python int"),
    ],
)
def test_a_traced_setting_of_the_wrong_shape_or_type(change, error, message):
    def run(change):
        return jax_kv.rollout(Table.counting(), [[1], [2]], **{"max_new_tokens": 1} | change)

    with pytest.raises(error, match=message):
        jax.eval_shape(run, change)


def test_the_default_cache_stays_within_the_context():
    assert jax_kv.generate(Short.counting(), [[1], [1]], max_new_tokens=99).cache["kv"].capacity == 100
    with pytest.raises(ValueError, match=r"needs 1000000000001 tokens.*context is 100"):
        jax_kv.generate(Short.counting(), [[1], [1]], max_new_tokens=10**12)


def test_an_absurd_budget_is_refused_wherever_it_would_size_an_array():
    model, options = Table.counting(), {"max_new_tokens": 2**70}
    ring = {"cache": model.init_cache(2, 8, ring=True), "logits_fn": lambda logits, *_: logits}
    for more in ({}, ring):
        with pytest.raises(ValueError, match="max_new_tokens must be at most 536,870,912"):
            jax_kv.generate(model, [[1], [2]], **options, **more)


def test_prompts_that_a_pool_cannot_hold():
    model = Table.counting()
    cache = model.init_cache(2, 64, page_size=16, num_pages=3)
    with pytest.raises(CacheOverflowError, match="need 4 more pages of 16 tokens, but the pool has 3 free"):
        jax_kv.generate(model, [[1] * 17] * 2, max_new_tokens=1, cache=cache)
    assert jax_kv.generate(model, [[1], [2]], max_new_tokens=1, cache=cache).tokens == [[2], [3]]


def test_a_frozen_row():
    model = Table.counting()
    mask = np.arange(6) < np.array([[1], [6]])
    _, cache = jax.jit(Table.__call__)(model, jnp.ones((2, 6), jnp.int32), model.init_cache(2, 5), mask=mask)
    with pytest.raises(CacheOverflowError, match=r"Rows \[1\] .* overflowed earlier.*resume"):
        jax_kv.generate(model, [[1], [2]], max_new_tokens=1, cache=cache)


@struct.dataclass
class AllLogits(Table):
    def __call__(self, tokens, cache, *, mask, last_only):
        return Table.__call__(self, tokens, cache, mask=mask)


@struct.dataclass
class StaleCache(Table):
    def __call__(self, tokens, cache, **options):
        return Table.__call__(self, tokens, cache, **options)[0], cache


class NoPytree:
    init_cache, __call__ = Table.init_cache, Table.__call__


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (AllLogits.counting, ValueError, r"shape \(2, 16, 61\); expected \(2, 1, vocab\)"),
        (StaleCache.counting, ValueError, "did not return its updated cache"),
        (NoPytree, TypeError, "not a pytree"),
        (lambda: "owner/model", TypeError, "model is a str.*load_model"),
    ],
)
def test_a_model_that_breaks_the_contract(make, error, message):
    cache = Table.counting().init_cache(2, 64)
    with pytest.raises(error, match=message):
        jax_kv.generate(make(), [[1, 2], [3]], max_new_tokens=1, cache=cache)
    assert stored_tokens(cache) == [[], []]


def test_a_result_in_place_of_its_cache():
    result = jax_kv.generate(Table.counting(), [[1], [2]], max_new_tokens=1)
    with pytest.raises(TypeError, match="cache is a Result with no KVCache"):
        jax_kv.generate(Table.counting(), [[1], [2]], max_new_tokens=1, cache=result)


def test_under_jit():
    model = Table.counting()
    with pytest.raises(TypeError, match=r"cannot run under jit.*jax_kv\.rollout"):
        jax.jit(lambda prompts: jax_kv.generate(model, prompts, max_new_tokens=1).tokens)(np.array([[1]]))
