"""What the released manual says of this suite and of `torch_ref`. The rest is in `tests/test_released.py`."""

import argparse
import types

import torch_ref
from parity_tests import conftest


def test_the_references_keep_their_names():
    assert {"Starcoder2", "GPT", "Gemma", "ProviderLacksError"} <= set(dir(torch_ref))
    provider = torch_ref.get_provider("maths", "cpu")
    assert {"flash_attn_varlen_func", "flash_attn_with_kvcache"} <= set(dir(provider))


def test_the_suite_keeps_its_options(pytestconfig):
    parser = argparse.ArgumentParser()
    group = types.SimpleNamespace(addoption=parser.add_argument)
    recorder = types.SimpleNamespace(getgroup=lambda *_: group, addini=lambda *_: None)
    conftest.pytest_addoption(recorder, pytestconfig.pluginmanager)
    options = parser.parse_args(["--require-gpu", "--require-flash-attn", "--parity-json=here.json"])
    assert (options.require_gpu, options.require_flash_attn, str(options.parity_json)) == (
        True,
        True,
        "here.json",
    )
    for provider in ("flash-attn", "torch", "maths"):
        assert parser.parse_args([f"--provider={provider}"]).provider == provider
    for grid in ("cover", "full"):
        assert parser.parse_args([f"--grid={grid}"]).grid == grid
