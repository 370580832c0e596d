"""Every family and RoPE scaling beside transformers, on small random checkpoints that it saved."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import torch
import transformers

import jax_kv
from jax_kv.models import checkpoint
from jax_kv.models.config import read_config
from jax_kv.models.families import FAMILIES
from jax_kv.models.hub import Source
from tests.checkpoints import as_stored, write_checkpoint
from tests.marks import exhaustive, only

SIZES = {
    "vocab_size": 80,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 5}
UPPER_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
MIXED = WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}
ORIGINAL = {"original_max_position_embeddings": 64}


def scaled(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **parameters}}


GEMMA3_ROPE = {
    "rope_theta": 500.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
GEMMA3 = (
    GQA | WINDOW | GEMMA3_ROPE | {"head_dim": 32, "query_pre_attn_scalar": 12, "sliding_window_pattern": 2}
)

CASES = {
    "llama-biased-tied-linear": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True} | scaled("linear"),
    ),
    "llama-llama3": ("llama", GQA | scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "mistral": ("mistral", GQA | WINDOW | {"head_dim": 32}),
    "ministral": ("ministral", GQA | MIXED | {"head_dim": 32}),
    "qwen2-window": ("qwen2", GQA | UPPER_WINDOW),
    "qwen2-window-off-yarn": ("qwen2", GQA | WINDOW | {"max_window_layers": 0} | scaled("yarn", **ORIGINAL)),
    "qwen3": ("qwen3", GQA | UPPER_WINDOW | {"head_dim": 32, "rms_norm_eps": 0.1}),
    "gemma": ("gemma", {"num_key_value_heads": 1, "head_dim": 32}),
    "gemma2": (
        "gemma2",
        GQA
        | WINDOW
        | {"head_dim": 32, "query_pre_attn_scalar": 12}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}),
    "phi3": ("phi3", GQA | WINDOW | {"pad_token_id": 0, "partial_rotary_factor": 0.5, "rope_theta": 100.0}),
    "smollm3": (
        "smollm3",
        GQA | WINDOW | {"pad_token_id": 0, "no_rope_layer_interval": 2, "use_sliding_window": True},
    ),
    "starcoder2-mqa": ("starcoder2", {"num_key_value_heads": 1, "norm_epsilon": 0.1}),
    "starcoder2-window": ("starcoder2", GQA | WINDOW | {"use_bias": False, "tie_word_embeddings": False}),
    "gpt_neox": ("gpt_neox", {"layer_norm_eps": 0.1}),
    "gpt_neox-serial-yarn": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}
        | scaled("yarn", partial_rotary_factor=0.5, **ORIGINAL),
    ),
}

ONE_OF_EACH_FAMILY = list({family: case for case, (family, _) in CASES.items()}.values())
# Between them these have all that a cache could get wrong: windows, caps, scales, and each form of RoPE.
CACHED = {
    "llama-llama3",
    "qwen3",
    "gemma2",
    "gemma3",
    "phi3",
    "smollm3",
    "starcoder2-mqa",
    "gpt_neox-serial-yarn",
}
TOKENS = np.random.default_rng(0).integers(0, 80, (2, 24))
# Each call's real tokens in each row: prompts shorter and longer than the window, decoding, and more chunks.
# All are padded to 8, so that one program serves them.
CHUNKS = [(3, 8), *[(1, 1)] * 10, (8, 0), (3, 6)]


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def saved_model(folder, family, options):
    """Saves a model in which every weight matters."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(options)))
    torch.manual_seed(0)
    # Only the eager implementation applies Gemma 2's softcap.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="100KB")
    return model


def logits_of(model):
    return model(torch.from_numpy(TOKENS), use_cache=False).logits.detach().numpy()


def save_reference(folder, case):
    """Saves one of `CASES`, and gives its logits for `TOKENS`."""
    family, options = CASES[case]
    return logits_of(saved_model(folder, family, SIZES | options))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize("case", only(ONE_OF_EACH_FAMILY, CASES))
def test_logits_cached_and_uncached(tmp_path, case):
    expected = save_reference(tmp_path, case)
    model = jax_kv.load_model(tmp_path, dtype="float32")
    assert_close(model(TOKENS, None)[0], expected)
    if case not in CACHED:
        return

    cache = model.init_cache(2, 24)
    for counts in CHUNKS:
        mask = np.arange(8) < np.array(counts)[:, None]
        at = (np.arange(2)[:, None], np.asarray(cache.positions(mask)))
        logits, cache = model(TOKENS[at], cache, mask=mask)
        assert_close(np.asarray(logits)[mask], expected[at][mask])
    assert cache.lengths.tolist() == [24, 24]


@pytest.mark.parametrize("case", ["gemma3", "phi3", "smollm3"])
def test_the_spelling_of_transformers_4(tmp_path, case):
    """`CASES` uses the config keys of transformers 4, which transformers 5 rewrites when it saves."""
    family, options = CASES[case]
    save_reference(tmp_path, case)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    expected = read_config(Source(tmp_path), None)
    (tmp_path / "config.json").write_text(json.dumps(SIZES | options | {"model_type": family}))
    assert read_config(Source(tmp_path), None) == expected


def longrope(name, pairs):
    factors = 1 + np.arange(pairs) / 2
    return {"type": name, "short_factor": factors.tolist(), "long_factor": (4 * factors).tolist()}


YARN = {"rope_type": "yarn", "factor": 2.0}
EXACT_FIT = {"original_max_position_embeddings": TOKENS.shape[1]}
# Each has a family, the keys that are written into its config.json, and the context that results.
EDITS = {
    "foreign-spellings": ("llama", {"rope_theta": 100.0, "rotary_emb_base": 5.0, "rotary_pct": 0.5}, 256),
    "original-twice": ("llama", {"rope_scaling": YARN | ORIGINAL} | EXACT_FIT, 256),
    "attn_factor": ("llama", {"rope_scaling": YARN | {"attn_factor": 0.9352}}, 512),
    "null-truncate": ("llama", {"rope_scaling": YARN | ORIGINAL | {"truncate": None}}, 256),
    "dynamic": (
        "llama",
        {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 24},
        24,
    ),
    "longrope": ("llama", {"rope_scaling": longrope("longrope", 8) | EXACT_FIT | {"factor": 3.0}}, 24),
    "phi4-mini": (
        "phi3",
        {"rope_scaling": longrope("longrope", 6), "partial_rotary_factor": 0.75} | EXACT_FIT,
        24,
    ),
    "phi3-su": (
        "phi3",
        {"rope_scaling": longrope("su", 8) | ORIGINAL, "max_position_embeddings": 8192},
        4096,
    ),
    "gemma3-original": ("gemma3_text", {"rope_scaling": YARN, "sliding_window_pattern": 2} | EXACT_FIT, 256),
    "neox-spellings": ("gpt_neox", {"rope_theta": 5.0, "partial_rotary_factor": 0.5}, 256),
}


@pytest.mark.parametrize("case", only(["original-twice", "attn_factor", "dynamic", "phi4-mini"], EDITS))
def test_an_edited_config_means_what_it_means_to_transformers(tmp_path, case):
    family, keys, context = EDITS[case]
    sizes = SIZES | {"pad_token_id": 0, "num_key_value_heads": 4, "head_dim": 16}
    saved_model(tmp_path, family, sizes)
    (tmp_path / "config.json").write_text(json.dumps(sizes | keys | {"model_type": family}))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    model = jax_kv.load_model(tmp_path, dtype="float32")
    assert model.max_length == context
    assert_close(model(TOKENS, None)[0], logits_of(reference))


def test_a_mistral_with_layer_types_that_transformers_saved_again(tmp_path):
    saved_model(tmp_path / "first", "mistral", SIZES | GQA | MIXED)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    reference.save_pretrained(tmp_path / "again")
    for name, model_type in (("first", "mistral"), ("again", "ministral")):
        assert json.loads((tmp_path / name / "config.json").read_text())["model_type"] == model_type
        model = jax_kv.load_model(tmp_path / name, dtype="float32")
        assert_close(model(TOKENS, None)[0], logits_of(reference))


def test_gemma3_out_of_a_multimodal_checkpoint(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | GEMMA3 | {"final_logit_softcapping": 3.0}
    options = {"text_config": text, "vision_config": vision | {"image_size": 8, "patch_size": 4}}
    reference = saved_model(tmp_path / "5", "gemma3", options | {"mm_tokens_per_image": 4})
    assert type(reference).__name__ == "Gemma3ForConditionalGeneration"

    # The hub's files are from transformers 4, and a training run may save the names that 5 has in memory.
    in_memory = {name: tensor.numpy() for name, tensor in reference.state_dict().items()}
    on_the_hub = {
        name.removeprefix("model.").replace("language_model.", "language_model.model."): tensor
        for name, tensor in in_memory.items()
        if name != "lm_head.weight"
    }
    for name, tensors in {"hub": on_the_hub, "memory": in_memory}.items():
        write_checkpoint(tmp_path / name, tensors=tensors)
        config = options | {"model_type": "gemma3", "eos_token_id": [1, 7]}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        assert jax_kv.load_model(tmp_path / name).stop_tokens == (1, 7)
    for name in ("5", "hub", "memory"):
        assert_close(
            jax_kv.load_model(tmp_path / name, dtype="float32")(TOKENS, None)[0], logits_of(reference)
        )


def test_gradients_of_a_packed_pass(tmp_path):
    reference, texts = saved_model(tmp_path, "mistral", SIZES | GQA | WINDOW), [TOKENS[0, :9], TOKENS[1]]
    for text in map(torch.from_numpy, texts):
        logits = reference(text[None, :-1], use_cache=False).logits[0]
        (torch.nn.functional.cross_entropy(logits, text[1:], reduction="sum") / 31).backward()

    inputs, labels = (np.concatenate([text[cut] for text in texts]) for cut in (slice(-1), slice(1, None)))

    def loss(model):
        logits, _ = model(inputs[None], None, segment_ids=np.repeat([[0, 1]], [8, 23], axis=1))
        return -jax.nn.log_softmax(logits[0])[np.arange(31), labels].mean()

    gradients = as_stored(jax.jit(jax.grad(loss))(jax_kv.load_model(tmp_path, dtype="float32")))
    assert gradients.keys() == dict(reference.named_parameters()).keys()
    for name, weight in reference.named_parameters():
        assert weight.grad.abs().max() > 1e-2
        np.testing.assert_allclose(gradients[name], weight.grad.numpy(), atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize("case", ["gpt_neox", exhaustive("phi3")])
def test_fused_tensors_read_in_pieces_onto_a_mesh(tmp_path, monkeypatch, case):
    expected = save_reference(tmp_path, case)
    monkeypatch.setattr(checkpoint, "_ELEMENTS_PER_READ", 1000)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("model",))
    assert_close(jax_kv.load_model(tmp_path, dtype="float32", mesh=mesh)(TOKENS, None)[0], expected)


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "yarn", "factor": None, "truncate": False, "beta_fast": 16, "beta_slow": 2},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.707},
        {"rope_type": "yarn", "factor": 16.0, "attention_factor": 0.8},
    ],
)
def test_scalings_at_real_sizes(tmp_path, parameters):
    parameters = parameters | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(max_position_embeddings=131072, rope_parameters=parameters)
    config.save_pretrained(tmp_path)
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    rope = read_config(Source(tmp_path), None)[0].ropes[0]
    x, y = np.reshape(rope(np.repeat(np.float32([1, 0]), 64).reshape(1, 1, 1, 128), [1]), (2, 64))
    np.testing.assert_allclose(np.arctan2(y, x), theirs.inv_freq.numpy(), rtol=1e-5)
    np.testing.assert_allclose(np.hypot(x, y), theirs.attention_scaling, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_keys_take_the_defaults_of_transformers(tmp_path, family):
    def read(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return read_config(Source(tmp_path), None)

    assert read({"model_type": family}) == read(transformers.AutoConfig.for_model(family).to_dict())


# A value that is no family's default, for each key that some family reads and another does not.
ODD_VALUES = {
    "num_key_value_heads": 1,
    "hidden_act": "relu",
    "hidden_activation": "relu",
    "sliding_window_pattern": 3,
    "no_rope_layer_interval": 3,
    "max_window_layers": 3,
    "query_pre_attn_scalar": 3,
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window"], True),
    **dict.fromkeys(["use_bias", "use_parallel_residual"], False),
    **dict.fromkeys(["rms_norm_eps", "norm_epsilon", "layer_norm_eps", "rotary_pct"], 0.5),
    **dict.fromkeys(["rope_theta", "rotary_emb_base", "rope_local_base_freq"], 7.0),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], 7.0),
}


@pytest.mark.parametrize("family", [name for name in FAMILIES if not FAMILIES[name].multimodal])
def test_a_key_counts_only_if_transformers_reads_it_for_the_family(tmp_path, family):
    def read(values):
        (tmp_path / "config.json").write_text(json.dumps(values | {"model_type": family}))
        return read_config(Source(tmp_path), None)[0]

    fields = [field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])]
    for key, value in ODD_VALUES.items():
        theirs = transformers.AutoConfig.for_model(family, **{key: value})
        assert read({key: value}) == read({name: getattr(theirs, name) for name in fields}), key
