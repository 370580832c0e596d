"""A loaded model under JAX's strict modes and debugging tools."""

import json

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from jax_kv import load_model
from jax_kv.models.config import read_config
from jax_kv.models.decoder import Decoder
from jax_kv.models.families import FAMILIES
from jax_kv.models.hub import Source
from jax_kv.models.modules import blank_modules
from jax_kv.models.placement import Placement
from tests.checkpoints import CONFIG, write_checkpoint
from tests.core.test_strict_modes import hunting_nans
from tests.marks import exhaustive

TOKENS = np.array([[5, 6, 7], [8, 9, 10]], np.int32)
FLOAT32 = np.dtype("float32")


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("gemma3_text", "gpt_neox") else exhaustive(name)
        for name in FAMILIES
        if not FAMILIES[name].multimodal
    ],
)
def test_no_rank_is_promoted(tmp_path, family):
    """A promotion is refused while tracing, so the model needs no weights."""
    keys = {"model_type": family, "num_hidden_layers": 1, "head_dim": 8, "final_logit_softcapping": 3}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | keys))
    config, generation = read_config(Source(tmp_path), None)

    def cached(modules):
        model = Decoder(config, modules, Placement(None), generation)
        cache = model.init_cache(2, 8)
        return model(TOKENS, cache, mask=TOKENS > 5, input_pos=TOKENS - 8, last_only=True)[0]

    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(cached, blank_modules(config, FLOAT32)).shape == (2, 1, 96)


@pytest.mark.parametrize("implementation", ["xla", exhaustive(None)])
def test_a_step_under_checkify_with_no_rank_promoted(tmp_path, implementation):
    def step(model, cache):
        logits, cache = model(TOKENS, cache)
        checkify.check(cache.lengths.max() <= 3, "a row is too long")
        return logits, cache

    with jax.numpy_rank_promotion("raise"):
        model = load_model(write_checkpoint(tmp_path, num_hidden_layers=1), implementation=implementation)
        checked = jax.jit(checkify.checkify(step))
        error, (logits, cache) = checked(model, model.init_cache(2, 8))
        assert error.get() is None
        np.testing.assert_allclose(logits, model(TOKENS, None)[0], atol=2e-5)
        assert "a row is too long" in checked(model, cache)[0].get()


@pytest.mark.exhaustive
def test_a_hunt_for_nans_finds_none(tmp_path):
    model = load_model(write_checkpoint(tmp_path, num_hidden_layers=1, max_position_embeddings=2))
    cache, mask = model.init_cache(2, 2), np.array([[0, 1, 1], [0, 0, 0]])
    with hunting_nans():
        cached, _ = model(TOKENS, cache, mask=mask, last_only=True)
        packed, _ = model(TOKENS, None, mask=mask, segment_ids=np.array([[0, 1, 1]] * 2), last_only=True)
    np.testing.assert_allclose(cached, packed, atol=2e-5)
