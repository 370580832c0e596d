"""Positions past those that a checkpoint's `max_position_embeddings` states."""

import numpy as np
import pytest

from jax_kv import load_model
from tests.checkpoints import write_checkpoint

TOKENS = np.random.default_rng(0).integers(0, 96, (1, 40), dtype=np.int32)


def test_a_linear_scaling_takes_a_prompt_past_the_stated_context(tmp_path):
    def load(stated):
        keys = {"max_position_embeddings": stated, "rope_scaling": {"type": "linear", "factor": 4}}
        return load_model(write_checkpoint(tmp_path / str(stated), num_hidden_layers=1, **keys))

    model = load(16)
    logits, cache = model(TOKENS, model.init_cache(1, 64))
    assert cache.lengths.tolist() == [40]
    np.testing.assert_allclose(logits, load(256)(TOKENS, None)[0], atol=2e-5)
    with pytest.raises(ValueError, match="context is 64"):
        model.init_cache(1, 65)
