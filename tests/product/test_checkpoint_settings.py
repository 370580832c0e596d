"""What `generate` makes of the settings in a checkpoint's files."""

import json

import pytest

import jax_kv
from tests.checkpoints import CONFIG, random_tensors, write_checkpoint

PROMPTS = [[1] * 40, [1]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its logits are always 10, 9.7 and 9.4 for the ids 3, 4 and 5. Its context of 16 is scaled by 4."""
    tensors = random_tensors()
    for name, tensor in tensors.items():
        tensor[...] = "norm" in name or "embed" in name
    tensors["lm_head.weight"][3:6] = [[logit / CONFIG["hidden_size"]] for logit in (10, 9.7, 9.4)]
    context = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    folder = write_checkpoint(tmp_path_factory.mktemp("constant"), tensors=tensors, **context)
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    return jax_kv.load_model(folder)


def test_its_sampling_settings_apply_only_when_they_are_passed(model):
    assert jax_kv.generate(model, PROMPTS, max_new_tokens=4).tokens == [[3, 3, 3, 3]] * 2
    result = jax_kv.generate(model, PROMPTS, max_new_tokens=4, **model.sampling_defaults)
    assert result.tokens == [[3, 4, 5, 3]] * 2


def test_a_scaled_context_can_be_filled(model):
    assert jax_kv.generate(model, PROMPTS, max_new_tokens=24).cache.lengths.tolist() == [64, 25]
    with pytest.raises(ValueError, match="context is 64"):
        jax_kv.generate(model, PROMPTS, max_new_tokens=25)
