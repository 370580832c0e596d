"""What `generate` makes of the settings in a checkpoint's files."""

import json

import pytest

import jax_kv
from tests.checkpoints import CONFIG, random_tensors, write_checkpoint
from tests.product.tokenizer_files import EOS, TURN, VOCAB, byte_ids, write_tokenizer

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


@pytest.mark.parametrize(
    ("config", "files", "end"),
    [
        ({"eos_token": "<turn>"}, {}, [TURN]),
        ({"eos_token": {"__type": "AddedToken", "content": "<turn>"}}, {}, [TURN]),
        ({"eos_token": "<0x41>"}, {}, byte_ids("A")),
        ({"eos_token": "<end>", "added_tokens_decoder": {VOCAB: {"content": "<end>"}}}, {}, [VOCAB]),
        ({"eos_token": "<end>"}, {"added_tokens.json": {"<end>": VOCAB}}, [VOCAB]),
        ({}, {"special_tokens_map.json": {"eos_token": {"content": "<turn>"}}}, [TURN]),
        (
            {"added_tokens_decoder": {TURN: {"content": "<turn>"}}},
            {"special_tokens_map.json": {"eos_token": "<turn>"}},
            [EOS],
        ),
        ({"eos_token": None}, {}, []),
    ],
)
def test_stop_tokens_has_the_tokenizers_end_token_too(tmp_path, config, files, end):
    write_tokenizer(write_checkpoint(tmp_path, vocab_size=VOCAB + 1, eos_token_id=0), **config)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert jax_kv.load_model(tmp_path).stop_tokens == (0, *end)
    assert jax_kv.load_tokenizer(tmp_path).stop_tokens == tuple(end)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("tokenizer_config.json", '{"eos_token": 1}'),
        ("tokenizer.json", "version 1"),
        ("tokenizer.json", '{"added_tokens": [1]}'),
    ],
)
def test_a_damaged_tokenizer_does_not_stop_a_model_from_loading(tmp_path, caplog, file, text):
    (write_tokenizer(write_checkpoint(tmp_path, eos_token_id=0)) / file).write_text(text)
    assert jax_kv.load_model(tmp_path).stop_tokens == (0,)
    assert file in caplog.text


def test_the_warning_says_what_becomes_of_a_setting_out_of_range(tmp_path, caplog):
    settings = {"do_sample": True, "temperature": -1, "top_p": 2}
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    assert jax_kv.load_model(tmp_path).sampling_defaults == {"temperature": 1.0}
    temperature, top_p = caplog.messages
    assert "taken as 1" in temperature
    assert "left out" in top_p
