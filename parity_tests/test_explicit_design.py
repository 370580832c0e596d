"""lit-gpt's `input_pos`: its refusals, its cache-free path, and what jax_kv adds to it."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch

from parity_tests.harness.devices import Random, device, full_precision, to_jax, to_torch
from parity_tests.harness.models import ModelCase, jax_model, torch_model

CASE = ModelCase("gpt_neox", dtype=torch.float32)
BLOCK_SIZE = CASE.config.block_size
assert_close = functools.partial(torch.testing.assert_close, atol=5e-5, rtol=0)


@pytest.fixture
def theirs():
    with full_precision(CASE.dtype), torch.no_grad():
        yield torch_model(CASE)


@pytest.fixture(scope="module")
def ours():
    return jax_model(CASE, "xla")


@jax.jit
def step(model, tokens, cache, input_pos):
    return model(tokens, cache, input_pos=input_pos)


def tokens(count, seed=0):
    return Random(seed).integers(CASE.config.vocab_size, 2, count)


def positions_from(start, count):
    return start + torch.arange(count, device=device())


def test_without_input_pos_the_model_is_an_ordinary_causal_one(ours, theirs):
    logits = theirs(tokens(6))
    assert theirs.kv_caches == []
    assert_close(theirs(tokens(6), positions_from(0, 6), 16), logits)
    assert_close(to_torch(step(ours, to_jax(tokens(6)), None, None)[0]), logits)


def test_more_tokens_than_max_seq_length_are_refused(ours, theirs):
    with pytest.raises(ValueError, match="9 tokens exceed max_seq_length=8"):
        theirs(tokens(9), positions_from(0, 9), 8)
    with pytest.raises(ValueError, match=r"\b9\b.*\b8\b"):
        step(ours, to_jax(tokens(9)), ours.init_cache(2, 8), jnp.arange(9))


def test_a_max_seq_length_above_block_size_is_refused(ours, theirs):
    with pytest.raises(ValueError, match=f"max_seq_length={BLOCK_SIZE + 1} exceeds block_size"):
        theirs(tokens(1), positions_from(0, 1), BLOCK_SIZE + 1)
    with pytest.raises(ValueError, match=f"{BLOCK_SIZE + 1}.*{BLOCK_SIZE}"):
        ours.init_cache(2, BLOCK_SIZE + 1)


def test_more_tokens_than_block_size_are_refused(ours, theirs):
    with pytest.raises(ValueError, match=f"{BLOCK_SIZE + 1} tokens exceed block_size"):
        theirs(tokens(BLOCK_SIZE + 1))
    with pytest.raises(ValueError, match=f"{BLOCK_SIZE + 1}.*{BLOCK_SIZE}"):
        ours(to_jax(tokens(BLOCK_SIZE + 1)), None)


@pytest.mark.parametrize("positions", [[1, 2, 3], [0, 1, 3], [2, 1, 0]], ids=["late", "gap", "backwards"])
def test_positions_that_would_leave_a_hole_are_refused(ours, theirs, positions):
    with pytest.raises(ValueError, match="input_pos"):
        theirs(tokens(3), torch.tensor(positions, device=device()), 16)
    with pytest.raises(ValueError, match="input_pos"):
        ours(to_jax(tokens(3)), ours.init_cache(2, 16), input_pos=jnp.array(positions))


def test_each_row_may_go_back_to_a_position_of_its_own(ours, theirs):
    old, new, starts = tokens(6), tokens(6, seed=1), (2, 6)
    _, cache = step(ours, to_jax(old), ours.init_cache(2, 16), to_jax(positions_from(0, 6).expand(2, 6)))
    logits, cache = step(
        ours, to_jax(new), cache, to_jax(torch.stack([positions_from(start, 6) for start in starts]))
    )
    assert cache.lengths.tolist() == [8, 12]
    for row, start in enumerate(starts):
        whole = torch.cat([old[row, :start], new[row]])
        assert_close(to_torch(logits)[row], theirs(whole[None])[0, start:])


def test_rolling_past_max_seq_length_equals_a_ring_that_takes_any_chunk(ours, theirs):
    ids = tokens(14)
    calls = [positions_from(0, 4), *positions_from(4, 10).split(1)]
    rolled = torch.cat([theirs(ids[:, positions], positions, 4) for positions in calls], dim=1)
    logits, cache = step(ours, to_jax(ids), ours.init_cache(2, 4, ring=True), jnp.arange(14))
    assert_close(to_torch(logits), rolled)
    assert_close(torch.stack([to_torch(x) for x in cache.read(1)]), theirs.kv_caches[1])


@pytest.mark.parametrize(
    ("positions", "slots", "message"),
    [((4, 2), 4, "one new token a step"), ((4, 1), 8, "reset_cache")],
    ids=["a chunk past the end", "another max_seq_length"],
)
def test_torch_ref_refuses_what_its_cache_cannot_follow(theirs, positions, slots, message):
    theirs(tokens(4), positions_from(0, 4), 4)
    with pytest.raises(ValueError, match=message):
        theirs(tokens(positions[1]), positions_from(*positions), slots)
    theirs.reset_cache()
    assert_close(theirs(tokens(3), positions_from(0, 3), slots), theirs(tokens(3)))
