"""The references are themselves right: each design gives transformers' logits for the same checkpoint."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from parity_tests.harness.devices import Random, device
from parity_tests.harness.models import ModelCase, torch_model
from parity_tests.harness.weights import save_checkpoint, small_config
from torch_ref import GPT, Gemma

PROMPT, TOTAL = 9, 14


def cached_call(model):
    """A function from tokens and their positions to logits."""
    if isinstance(model, GPT):
        return model
    cache = model.init_cache(2, TOTAL)
    if isinstance(model, Gemma):
        return lambda tokens, positions: model(tokens, torch.ones_like(tokens), cache, positions)
    return lambda tokens, positions: model(tokens, torch.ones_like(tokens), cache)


@pytest.mark.parametrize(
    ("family", "options"),
    [("starcoder2", {"kv_heads": 1}), ("starcoder2", {"window": 4})]
    + [(family, {}) for family in ("gpt_neox", "llama", "gemma")],
)
def test_each_design_gives_transformers_logits(tmp_path, family, options):
    model = torch_model(ModelCase(family, dtype=torch.float32, **options))
    theirs = AutoModelForCausalLM.from_pretrained(save_checkpoint(model, tmp_path)).to(device())
    tokens, call = Random(0).integers(model.config.vocab_size, 2, TOTAL), cached_call(model)
    steps = torch.arange(TOTAL, device=device()).split([PROMPT] + [1] * (TOTAL - PROMPT))
    logits = torch.cat([call(tokens[:, positions], positions) for positions in steps], dim=1)
    torch.testing.assert_close(logits, theirs(tokens).logits, atol=1e-4, rtol=0)


def test_a_config_that_a_design_cannot_build_is_refused():
    with pytest.raises(ValueError, match="GPT builds"):
        GPT(small_config("gemma"))
    with pytest.raises(ValueError, match="only starcoder2 has one"):
        small_config("llama", window=4)
    with pytest.raises(ValueError, match="must divide"):
        small_config("llama", num_kv_heads=3)


def test_torch_ref_imports_no_jax(pytestconfig):
    code = "import sys, torch_ref; print({'jax', 'jax_kv'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True)
        == "set()\n"
    )
