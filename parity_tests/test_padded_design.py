"""Where nanotron's Starcoder2 attention departs from its own training path, torch_ref and jax_kv do not.

In the tests' docstrings, "the original" is nanotron's code.
"""

import copy
import functools

import jax
import pytest
import torch

import jax_kv
from parity_tests.harness.devices import Random, device, full_precision, to_jax
from parity_tests.harness.layers import FlaxLayer, LayerCase, TorchLayer
from parity_tests.harness.models import ModelCase, torch_model
from torch_ref.providers.maths import Maths

CAPACITY = 8
PROMPTS = ("xxxx", "..xx", "...x")
both_sides = pytest.mark.parametrize("side", ["torch_ref", "jax_kv"])
assert_close = functools.partial(torch.testing.assert_close, atol=2e-5, rtol=0)


@pytest.fixture(autouse=True)
def _float32_in_full():
    with full_precision(torch.float32):
        yield


def mask(*rows):
    """From a string for each row, in which "x" is a real token and "." is padding."""
    return torch.tensor([[mark == "x" for mark in row] for row in rows], device=device())


def tokens(count, seed=0):
    return Random(seed).normal(3, count, 256)


@functools.cache
def _flax_layer(case):
    return FlaxLayer(case, CAPACITY, "xla")


def fresh(side, **options):
    """A layer with an empty cache. Flax layers of one case share their compiled step."""
    case = LayerCase(dtype=torch.float32, **options)
    if side == "torch_ref":
        return TorchLayer(case, CAPACITY, Maths(), case.dtype)
    layer = copy.copy(_flax_layer(case))
    layer.cache = jax.tree.map(jax.numpy.copy, layer.cache)
    return layer


def prefilled(side, **options):
    layer = fresh(side, **options)
    layer(tokens(4), mask(*PROMPTS))
    return layer


def uncached(x, real, **options):
    """What training computes for the whole sequence at once."""
    return fresh("torch_ref", **options).layer(x, real).detach()


@both_sides
@pytest.mark.parametrize("kv_heads", [1, 2], ids=["MQA", "GQA"])
def test_a_decoded_token_is_rotated_at_its_rows_true_position(side, kv_heads):
    """The original uses position 0 in MQA, and the prompt's last position in GQA."""
    layer, new = prefilled(side, kv_heads=kv_heads), tokens(2, seed=1)
    decoded = torch.cat([layer(token, mask("x", "x", "x")) for token in new.split(1, dim=1)], dim=1)
    whole = uncached(
        torch.cat([tokens(4), new], 1), mask(*(row + "xx" for row in PROMPTS)), kv_heads=kv_heads
    )
    assert_close(decoded, whole[:, 4:])


@both_sides
def test_the_window_applies_in_inference(side):
    """The original applies it in training only."""

    def last_outputs(changed):
        x, layer = tokens(4), fresh(side, window=3)
        x[:, changed] += 1
        prefill = layer(x, mask("xxxx", "xxxx", "xxxx"))
        return prefill[:, -1], layer(tokens(1, seed=1), mask("x", "x", "x"))[:, -1]

    def moved_by(token):
        return [not torch.equal(a, b) for a, b in zip(last_outputs([token]), last_outputs([]), strict=True)]

    assert [moved_by(token) for token in range(3)] == [[False, False], [True, False], [True, True]]


@both_sides
def test_a_call_advances_each_row_by_its_real_tokens(side):
    """The original advances by one."""
    layer, new = prefilled(side), tokens(4, seed=1)
    out = layer(new, mask("xxxx", ".xxx", "...."))
    assert layer.contents()["lengths"].tolist() == [8, 5, 1]
    joined = torch.cat([tokens(4), new[:, 1:]], dim=1)
    assert_close(out[1, 1:], uncached(joined, mask(*(row + "xxx" for row in PROMPTS)))[1, 4:])


@both_sides
def test_a_masked_decode_step_leaves_its_row_as_it_was(side):
    """The original overwrites the row's last real token."""
    layer = prefilled(side)
    before = copy.deepcopy(layer.contents())
    layer(tokens(1, seed=1), mask("x", ".", "x"))
    after = layer.contents()
    assert after["lengths"].tolist() == [5, 2, 2]
    assert all(torch.equal(after[name][1], before[name][1]) for name in after)


@pytest.mark.parametrize(
    "rows", [("xxxx", "x..x", ".x.."), ("xxxx", "xx..", "x...")], ids=["middle", "right"]
)
def test_padding_after_a_real_token_is_refused_by_torch_ref_and_accepted_by_jax_kv(rows):
    real, left, x = mask(*rows), mask(*PROMPTS), tokens(4)
    theirs, ours = fresh("torch_ref"), fresh("jax_kv")
    with pytest.raises(ValueError, match="padding after a real token"):
        theirs(x, real)
    moved = x.masked_scatter(left[..., None], x[real])
    assert_close(ours(x, real)[real], theirs(moved, left)[left])
    assert_close(ours.contents(), theirs.contents())


@both_sides
def test_overflow_is_an_error_that_harms_no_stored_token(side):
    """The original does not check."""
    layer, everyone = prefilled(side), mask("x", "x", "x")
    layer(tokens(4, seed=1), mask("xxxx", "xxxx", "xxxx"))
    before = copy.deepcopy(layer.contents())
    if side == "jax_kv":
        with pytest.raises(jax_kv.CacheOverflowError):
            layer.apply(layer.weights, to_jax(tokens(1)), layer.cache, to_jax(everyone))
    else:
        with pytest.raises(ValueError, match=r"Rows of \[9, 7, 6\] tokens overflow a capacity of 8"):
            layer(tokens(1), everyone)
    assert_close(layer.contents(), before, atol=0)


def test_under_jit_only_the_row_that_overflows_is_refused():
    layer = prefilled("jax_kv")
    layer(tokens(4, seed=1), mask("xxxx", "xxxx", "xxxx"))
    before = layer.contents()
    out = layer(tokens(1), mask("x", "x", "x"))
    assert out.isnan().any(-1).flatten().tolist() == layer.cache.overflowed.tolist() == [True, False, False]
    assert all(torch.equal(x[0], before[name][0]) for name, x in layer.contents().items())


def test_only_training_takes_gradients():
    model, real = torch_model(ModelCase("starcoder2", dtype=torch.float32)), mask(*PROMPTS)
    ids = Random(0).integers(96, 3, 4)
    trained, inferred = model(ids, real), model(ids, real, model.init_cache(3, CAPACITY))
    assert (trained.requires_grad, inferred.requires_grad) == (True, False)
    assert_close(inferred, trained)
    trained[real].square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
