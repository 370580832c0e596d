"""The flash-attn 3 provider, on a stand-in for the package."""

import functools
import sys
from dataclasses import replace

import pytest
import torch

from parity_tests import test_flash_function, test_varlen_function
from parity_tests.harness import flash, flash_attn_3, varlen
from parity_tests.harness.flash import FlashCase
from parity_tests.harness.varlen import VarlenCase
from parity_tests.test_providers import play_layer
from torch_ref import ProviderLacksError
from torch_ref.providers.hopper import FlashAttn3
from torch_ref.providers.maths import Maths


@pytest.fixture
def package(monkeypatch):
    return flash_attn_3.install(monkeypatch)


def run(case, provider):
    if isinstance(case, FlashCase):
        return flash.run_torch(flash.make_arguments(case), provider, case.dtype)
    return varlen.run_torch(*varlen.make_arguments(case), provider, case.dtype)


def assert_gives_the_formulas_results(case):
    torch.testing.assert_close(run(case, FlashAttn3()), run(case, Maths()), rtol=0, atol=0)


def test_each_case_of_the_grids_is_served_or_lacks_something_by_name(package):
    cases = [replace(case, size=(min(case.size[0], 5), 128)) for case in test_flash_function.XLA]
    cases += [replace(case, size=(9, 20)) for case in test_varlen_function.XLA]
    lacking = []
    for case in cases:
        try:
            assert_gives_the_formulas_results(case)
        except ProviderLacksError as error:
            lacking.append(error.feature)
    assert len(package.calls) == len(cases) - len(lacking) > len(cases) / 3
    assert {"ALiBi", "float32"} <= set(lacking)


@pytest.mark.parametrize("release", flash_attn_3.RELEASES)
def test_every_release_is_called_as_it_expects(monkeypatch, release):
    package = flash_attn_3.install(monkeypatch, release)
    scoring = {"softcap": 2.0, "scale": 0.2, "causal": False}
    for case in [
        FlashCase(layout=3, lengths="int", rotary=(0.5, "halves"), window=(37, 1), **scoring),
        FlashCase(layout="batch_idx+leftpad", rotary=(1.0, "pairs"), lse=False),
        VarlenCase(size=(9, 20), window=(3, 1), deterministic=True, **scoring),
        VarlenCase(size=(9, 20), window=(3, 1), page_size=4, **scoring),
    ]:
        assert_gives_the_formulas_results(case)
    torch.testing.assert_close(play_layer(FlashAttn3()), play_layer(Maths()))
    assert len(package.calls) == 4 + 5


ROTATED = functools.partial(FlashCase, rotary=(1.0, "pairs"), causal=False)


@pytest.mark.parametrize(
    ("case", "feature"),
    [
        (FlashCase(dtype=torch.float32), "float32"),
        (FlashCase(alibi="heads"), "ALiBi"),
        (FlashCase(head_dim=59), "head_dim that is no multiple of 8"),
        (FlashCase(head_dim=264), "head_dim above 256"),
        (ROTATED(window=(-1, 2)), "rotary under a window that hides nothing"),
        (ROTATED(window=(127, -1)), "rotary under a window that hides nothing"),
        (VarlenCase(size=(9, 20), alibi="rows"), "ALiBi"),
        (VarlenCase(size=(9, 20), head_dim=224, deterministic=True), "deterministic gradients"),
    ],
)
def test_it_names_what_it_lacks_and_calls_nothing(package, case, feature):
    with pytest.raises(ProviderLacksError, match=f"The flash-attn-3 provider lacks {feature}"):
        run(case, FlashAttn3())
    assert not package.calls


@pytest.mark.parametrize("window", [(-1, 1), (126, -1), (-1, -1)])
def test_rotary_is_served_under_any_other_window(package, window):
    assert_gives_the_formulas_results(ROTATED(window=window))


@pytest.mark.parametrize("option", ["dropout_p", "return_attn_probs"])
def test_an_option_outside_the_grid_is_not_ignored(package, option):
    arguments, _ = varlen.make_arguments(VarlenCase(size=(9, 20)))
    with pytest.raises(ProviderLacksError, match=f"lacks {option}"):
        FlashAttn3().flash_attn_varlen_func(**arguments, **{option: 1})


@pytest.mark.parametrize(
    ("message", "error", "shown"),
    [
        ("This flash attention build does not support FP16.", ProviderLacksError, "lacks FP16 in this build"),
        ("forward only supports head dimension at most 32", ProviderLacksError, "above 32 in this build"),
        ("CUDA error: an illegal memory access", RuntimeError, "^CUDA error"),
    ],
)
def test_only_what_a_build_left_out_counts_as_lacking(package, message, error, shown):
    def refuse(*_, **__):
        raise RuntimeError(message)

    sys.modules["flash_attn_3.flash_attn_interface"].flash_attn_with_kvcache = refuse
    with pytest.raises(error, match=shown):
        run(FlashCase(), FlashAttn3())
