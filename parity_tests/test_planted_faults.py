"""The suite can fail: each fault is planted in jax_kv, in bf16, where the bound is at its widest."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
import torch

import jax_kv
from parity_tests import test_layers, test_models
from parity_tests.harness import models
from parity_tests.harness.attend import AttendCase, check_attend
from parity_tests.harness.flash import FlashCase, check_flash
from parity_tests.harness.judge import Judge, ParityError, exactly, flash_rule, rounded_once
from parity_tests.harness.layers import check_layer
from parity_tests.harness.models import check_model
from parity_tests.harness.varlen import VarlenCase, check_varlen
from torch_ref.providers.aten import TorchKernels
from torch_ref.providers.maths import Maths


@pytest.fixture
def judge(provider):
    """A judge whose figures stay out of the closing table."""
    return Judge(provider)


def caught_in(result):
    return pytest.raises(ParityError, match=f"jax_kv: the error in '{result}")


def changing(name, change):
    """The fault of calling a function with `change` applied to one of its arguments."""
    return lambda function: lambda *args, **kw: function(*args, **kw | {name: change(kw[name])})


def top_left(function):
    """Query `i` sees keys `0 .. i`, as it does when there are as many keys as queries."""
    return lambda **kw: function(**kw | {"cache_seqlens": jnp.minimum(kw["cache_seqlens"], kw["q"].shape[1])})


def heads_modulo(function):
    """Head `h` of 6 reads key/value head `h % 3`, not `h // 2`."""
    order = jnp.array([0, 3, 1, 4, 2, 5])

    def faulty(*args, **kw):
        q, *others = args or [kw.pop("q")]
        out, *rest = function(q[:, :, order], *others, **kw)
        return out[:, :, jnp.argsort(order)], *rest

    return faulty


def drops_the_write(function):
    return lambda **kw: (function(**kw)[0], kw["k_cache"], kw["v_cache"])


READ, WRITE = FlashCase(append="none", lse=False), FlashCase(rotary=(1.0, "pairs"), window=(37, 0), lse=False)
FLASH_FAULTS = {
    "length off by one": (READ, changing("cache_seqlens", lambda n: jnp.maximum(n - 1, 0)), "out"),
    "top-left causal alignment": (READ, top_left, "out"),
    "wrong head mapping": (READ, heads_modulo, "out"),
    "swapped rotary layout": (WRITE, changing("rotary_interleaved", lambda pairs: not pairs), "keys"),
    "window one too wide": (WRITE, changing("window_size", lambda size: (size[0] + 1, size[1])), "out"),
    "cache not written": (WRITE, drops_the_write, "values"),
}
ATTEND = AttendCase(window=19, steps=2, short_chunk=False)
ATTEND_FAULTS = {
    "wrong head mapping": heads_modulo,
    "window one too wide": changing("window", lambda window: window + 1),
}


def values_without_gradient(function):
    return lambda q, k, v, **kw: function(q, k, jax.lax.stop_gradient(v), **kw)


def backward_without_window(function):
    def faulty(*qkv, **kw):
        wrong = function(*qkv, **kw | {"window_size": (-1, -1)})
        return jax.lax.stop_gradient(function(*qkv, **kw)) + (wrong - jax.lax.stop_gradient(wrong))

    return faulty


VARLEN = VarlenCase(size=(20, 50), window=(4, 0))
VARLEN_FAULTS = {
    "a key in the wrong sequence": (changing("cu_seqlens_k", lambda cu: cu.at[1].add(-1)), "out"),
    "no window in the backward pass": (backward_without_window, "dq"),
    "no gradient for the values": (values_without_gradient, "dv"),
}


# The layer's and the model's cases pass in their own files.
@pytest.mark.parametrize(
    ("check", "case"),
    [
        (check_flash, READ),
        (check_flash, WRITE),
        (check_attend, ATTEND),
        pytest.param(check_varlen, VARLEN, marks=pytest.mark.exhaustive),
    ],
    ids=["read", "write", "attend", "varlen"],
)
def test_the_same_cases_pass_with_no_fault(judge, check, case):
    check(judge, case, "xla")


@pytest.mark.parametrize(("case", "plant", "result"), FLASH_FAULTS.values(), ids=FLASH_FAULTS)
def test_a_fault_in_the_flash_function_is_caught(judge, monkeypatch, case, plant, result):
    monkeypatch.setattr(jax_kv, "flash_attn_with_kvcache", plant(jax_kv.flash_attn_with_kvcache))
    with caught_in(result):
        check_flash(judge, case, "xla")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("plant", "result"), VARLEN_FAULTS.values(), ids=VARLEN_FAULTS)
def test_a_fault_in_the_varlen_function_is_caught(judge, monkeypatch, plant, result):
    monkeypatch.setattr(jax_kv, "flash_attn_varlen_func", plant(jax_kv.flash_attn_varlen_func))
    with caught_in(result):
        check_varlen(judge, VARLEN, "xla")


@pytest.mark.parametrize("plant", ATTEND_FAULTS.values(), ids=ATTEND_FAULTS)
def test_a_fault_in_attend_is_caught(judge, monkeypatch, plant):
    monkeypatch.setattr(jax_kv, "attend", plant(jax_kv.attend))
    with caught_in("decode"):
        check_attend(judge, ATTEND, "xla")


def test_a_swapped_rotary_layout_in_a_layer_is_caught(judge, monkeypatch):
    rope = jax_kv.RoPE
    monkeypatch.setattr(jax_kv, "RoPE", lambda **options: rope(**options, interleaved=True))
    with caught_in("decode"):
        check_layer(judge, test_layers.WINDOWED, "xla")


def test_a_window_one_too_wide_in_a_model_is_caught(judge, monkeypatch):
    load = models.jax_model
    monkeypatch.setattr(
        models, "jax_model", lambda case, how: load(dataclasses.replace(case, window=25), how)
    )
    with caught_in("chunks"):
        check_model(judge, test_models.WINDOWED, "xla")


def test_a_provider_that_disagrees_with_the_reference_is_caught():
    class Skewed(Maths):
        name = "skewed"

        def attend(self, q, *rest):
            return super().attend(1.2 * q, *rest)

    with pytest.raises(ParityError, match="skewed: the error in 'out"):
        check_flash(Judge(Skewed()), READ, "xla")


def test_what_a_provider_lacks_shows_in_the_table():
    judge = Judge(TorchKernels())
    check_flash(judge, dataclasses.replace(READ, softcap=2.0), "xla")
    assert [case.provider for case in judge.cases] == ["maths (torch lacks softcap)"]


@pytest.mark.parametrize("rule", [flash_rule(), exactly, rounded_once])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_no_rule_lets_nan_or_infinity_through(rule, bad):
    reference = torch.ones(2, dtype=torch.float64)
    assert rule(torch.tensor([1.0, bad]), reference, reference.float()) == math.inf


def test_the_rule_is_flash_attns():
    reference, plain, result = torch.tensor([[1, 2], [1.01, 2], [1, 2.02]], dtype=torch.float64)
    assert flash_rule()(result, reference, plain) == pytest.approx(0.02 / 0.03001)
    assert flash_rule(5)(result, reference, plain) == pytest.approx(0.02 / 0.05001)
    with pytest.raises(ParityError, match="bounds nothing"):
        flash_rule()(result, reference, plain * math.nan)
    with pytest.raises(ParityError, match="shape"):
        flash_rule()(result[:1], reference, plain)
