"""Slicing a static cache to its live length saves torch work. jax_kv follows the lengths inside a program."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from parity_tests.harness.devices import Random, device, full_precision
from parity_tests.harness.models import ModelCase, jax_model, torch_model

CASE = ModelCase("gemma", kv_heads=1, dtype=torch.float32)


def prefill(capacity, *, sliced):
    """The logits of five tokens, and the arithmetic that they took."""
    model, tokens = torch_model(CASE), Random(0).integers(CASE.config.vocab_size, 2, 5)
    cache, slots = model.init_cache(2, capacity), torch.arange(5, device=device())
    maths = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with full_precision(CASE.dtype), maths, FlopCounterMode(display=False) as counter:
        logits = model(tokens, torch.ones_like(tokens), cache, slots, sliced=sliced)
    return logits, counter.get_total_flops()


def test_slicing_changes_the_cost_and_not_the_result():
    (_, small), (sliced, large), (whole, unsliced) = (
        prefill(capacity, sliced=sliced) for capacity, sliced in [(8, True), (192, True), (192, False)]
    )
    assert small == large < unsliced
    torch.testing.assert_close(sliced, whole, atol=2e-5, rtol=0)


def test_torch_ref_refuses_to_overflow():
    with pytest.raises(ValueError, match="Slot 4 overflows a capacity of 4"):
        prefill(4, sliced=True)


def test_jax_kv_follows_each_rows_length_in_one_program_with_no_wait_on_the_host():
    """Inside `scan` no length can be a Python integer."""
    model = jax_model(CASE, "xla")

    @jax.jit
    def decode(model, cache, masks):
        def step(cache, mask):
            logits, cache = model(jnp.ones_like(mask, jnp.int32), cache, mask=mask)
            return cache, logits

        return jax.lax.scan(step, cache, masks)

    arguments = (model, model.init_cache(2, 192), (jnp.arange(9)[:, None] < jnp.array([9, 4]))[..., None])
    compiled = decode.lower(*arguments).compile()
    cache, logits = compiled(*arguments)
    assert cache.lengths.tolist() == [9, 4]
    assert jnp.isfinite(logits).all()
    assert "callback" not in compiled.as_text()
