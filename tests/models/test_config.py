import json

import numpy as np
import pytest

from jax_kv import LinearScaling, Llama3Scaling, RoPE, UnsupportedError, YaRNScaling, generate, load_model
from jax_kv.models.config import read_config
from jax_kv.models.hub import Source
from tests.checkpoints import CONFIG, write_checkpoint

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 2}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [4, 5, 6, 7]}
MIXED = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}


@pytest.fixture
def load(tmp_path):
    """Loads the tiny Llama's weights under a configuration with some keys changed."""
    return lambda **changes: load_model(write_checkpoint(tmp_path, **changes))


@pytest.fixture
def read(tmp_path):
    """Gives `(config, stop tokens)` for the tiny configuration with some keys changed, or for bytes."""

    def read(content=None, *, without=(), **changes):
        values = {key: value for key, value in (CONFIG | changes).items() if key not in without}
        (tmp_path / "config.json").write_bytes(json.dumps(values).encode() if content is None else content)
        return read_config(Source(tmp_path), None)

    return read


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500000, "rotary_emb_base": 500000},
        {"rope_theta": 5e5, "rotary_emb_base": 5e5, "rope_scaling": None, "rope_parameters": None},
        {"rope_parameters": {"rope_theta": 500000.0}},
        {"rope_parameters": {"rope_theta": 500000, "rope_type": "default"}, "rope_theta": None},
    ],
)
@pytest.mark.parametrize(("family", "rotary_dim"), [("llama", 8), ("gpt_neox", 2)])
def test_spellings_of_the_base(read, spelling, family, rotary_dim):
    assert read(model_type=family, **spelling)[0].ropes[0] == RoPE(theta=5e5, rotary_dim=rotary_dim)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "type": "linear", "factor": 2, "rope_theta": 500}},
        {
            "rope_theta": 500,
            "rope_parameters": {"rope_type": "default", "rope_theta": 500},
            "rope_scaling": {"type": "linear", "factor": 2},
        },
    ],
)
def test_spellings_of_a_scaling(read, spelling):
    assert read(**spelling)[0].ropes[0] == RoPE(theta=500, rotary_dim=8, scaling=LinearScaling(2))


@pytest.mark.parametrize(
    "spelling", [{"rotary_pct": 0.5}, {"rope_parameters": {"partial_rotary_factor": 0.5}}]
)
def test_spellings_of_partial_rotation(read, spelling):
    assert read(model_type="gpt_neox", **spelling)[0].ropes[0].rotary_dim == 4


def test_llama3_scaling(read):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2, "high_freq_factor": 5}
    config, _ = read(rope_scaling=scaling | {"original_max_position_embeddings": 64})
    assert (config.ropes[0].scaling, config.max_length) == (Llama3Scaling(8, 64, 2, 5), 256)


def test_yarn_added_by_hand_lengthens_the_context(read):
    config, _ = read(rope_scaling={"type": "yarn", "factor": 4, "attention_factor": 1.5, "beta_fast": None})
    assert (config.ropes[0].scaling, config.max_length) == (YaRNScaling(4, 256, 32, 1, 1.5), 1024)


@pytest.mark.parametrize(("family", "context"), [("llama", 64), ("gemma3_text", 16)])
def test_linear_scaling_lengthens_the_context_if_all_layers_have_it(read, family, context):
    scaled = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    assert read(model_type=family, **scaled)[0].max_length == context


@pytest.mark.parametrize(
    ("family", "keys", "windows"),
    [
        ("llama", {"sliding_window": 256}, (None, None, None)),
        ("mistral", {}, (4096, 4096, 4096)),
        ("mistral", {"sliding_window": None}, (None, None, None)),
        ("starcoder2", {}, (None, None, None)),
        ("starcoder2", {"sliding_window": 8}, (8, 8, 8)),
        ("gemma2", {"sliding_window": 8}, (8, None, 8)),
        ("gemma2", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}, (None, None, 4096)),
        ("gemma3_text", {"sliding_window_pattern": 3}, (4096, 4096, None)),
        ("phi3", {"sliding_window": 8}, (8, 8, 8)),
        ("smollm3", {"sliding_window": 8, "no_rope_layers": [1, 0, 1]}, (None, None, None)),
        (
            "smollm3",
            {"sliding_window": 8, "no_rope_layers": [1, 0, 1], "use_sliding_window": True},
            (None, 8, None),
        ),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, (None, None, None)),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "use_sliding_window": False}, (None,) * 3),
        ("qwen3", {"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True}, (None, 8, 8)),
    ],
)
def test_windows(read, family, keys, windows):
    assert read(model_type=family, num_hidden_layers=3, **keys)[0].windows == windows


@pytest.mark.parametrize(
    ("keys", "same_as"),
    [
        ({"rope_theta": 500, "rotary_emb_base": 20, "rotary_pct": 0.5}, {"rope_theta": 500}),
        ({"rope_scaling": YARN | {ORIGINAL: 64}, ORIGINAL: 16}, {"rope_scaling": YARN | {ORIGINAL: 16}}),
        ({"rope_scaling": YARN | {"attn_factor": 0.9352}}, {"rope_scaling": YARN}),
        ({"rope_scaling": YARN | {"truncate": None}}, {"rope_scaling": YARN | {"truncate": False}}),
        ({"rope_scaling": YARN, "rope_parameters": {"attention_factor": 3}}, {"rope_scaling": YARN}),
        ({"rope_scaling": {"rope_type": "default", "factor": 4}}, {}),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, {}),
        ({"sliding_window": 8, "layer_types": ["full_attention"] * 2}, {}),
        ({"architectures": ["FSDPLlamaForCausalLM"]}, {}),
        ({"architectures": ["MistralForCausalLM"]}, {}),
        (
            MIXED | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]},
            MIXED | {"model_type": "mistral"},
        ),
    ],
)
def test_keys_mean_what_they_mean_to_transformers(load, keys, same_as):
    model, expected = load(**keys), load(**same_as)
    tokens = np.arange(12)[None]
    np.testing.assert_array_equal(model(tokens, None)[0], expected(tokens, None)[0])
    assert model.max_length == expected.max_length


@pytest.mark.parametrize(
    ("family", "foreign"),
    [
        ("gpt_neox", {"rope_theta": 5, "partial_rotary_factor": 0.5}),
        ("gpt_neox", {"num_key_value_heads": 1}),
        ("starcoder2", {"rms_norm_eps": 0.5}),
        ("gemma", {"hidden_activation": "relu"}),
        ("gemma2", {"hidden_act": "relu"}),
        ("gemma3", {"text_config": {"tie_word_embeddings": False}}),
        ("gemma3_text", {"architectures": ["FSDPGemma3ForCausalLM"]}),
    ],
)
def test_a_key_that_the_family_does_not_read_changes_nothing(read, family, foreign):
    plain = {"model_type": family, "without": ["tie_word_embeddings"]}
    assert read(**plain, **foreign) == read(**plain)


def test_an_ignored_key_of_a_scaling_is_named_and_spelled_out(load, caplog):
    load(rope_scaling=YARN | {"attn_factor": 0.9352, "\x9b2J": 1})
    assert 'does not read ["attn_factor", "\\u009b2J"]' in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (MIXED | {"model_type": "starcoder2"}, "layer_types is .*in every layer: remove layer_types"),
        (MIXED | {"model_type": "phi3"}, "layer_types is .*in every layer"),
        ({"rope_parameters": {"rope_theta": 500}, "rope_scaling": YARN}, "rope_theta would be lost"),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 2}}, "rename it"),
        ({"model_type": "gemma3_text", "rope_scaling": YARN | {"truncate": False}}, "truncate is false"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
    ],
)
def test_a_contradiction_is_refused_with_its_cure(load, keys, message):
    with pytest.raises(UnsupportedError, match=message):
        load(**keys)


def test_layer_types_cannot_contradict_a_window_that_no_text_outgrows(read):
    assert read(model_type="phi3", **MIXED | {"sliding_window": 256})[0].windows == (256, 256)


@pytest.mark.parametrize(
    ("stated", "gain"), [({}, 2**0.5), ({"factor": 4}, 1.5**0.5), ({"attention_factor": 3}, 3)]
)
def test_longrope_has_its_short_factors_and_the_original_context(load, read, stated, gain):
    scaling = LONGROPE | stated | {ORIGINAL: 16}
    assert load(rope_scaling=scaling).max_length == 16
    rope = read(rope_scaling=scaling)[0].ropes[0]
    rotated = rope(np.repeat(np.float32([1, 0]), 4).reshape(1, 1, 1, 8), [15])
    cos, sin = np.reshape(rotated, (2, 4))
    angles = 15 * np.array([1, 0.1, 0.01, 0.001]) / LONGROPE["short_factor"]
    np.testing.assert_allclose(cos + 1j * sin, gain * np.exp(1j * angles), atol=1e-5)


@pytest.mark.parametrize("scaling", [{"type": "dynamic", "factor": 2}, LONGROPE])
def test_no_ring_runs_past_the_context_at_which_a_scaling_changes(load, scaling):
    model = load(model_type="mistral", sliding_window=8, max_position_embeddings=16, rope_scaling=scaling)
    with pytest.raises(ValueError, match="context is 16"):
        generate(model, [[1]], max_new_tokens=16, cache=model.init_cache(1, 8, ring=True))


def test_a_null_is_an_omitted_key(read):
    keys = [
        "head_dim",
        "hidden_act",
        "rms_norm_eps",
        "rope_theta",
        "mlp_bias",
        "architectures",
        "layer_types",
    ]
    assert read(**dict.fromkeys([*keys, "quantization_config"])) == read()


def test_a_null_turns_off_what_is_optional(read):
    on, _ = read(model_type="gemma2")
    off, _ = read(model_type="gemma2", attn_logit_softcapping=None, final_logit_softcapping=None)
    assert (on.attention.softcap, on.logit_softcap) == (50, 30)
    assert (off.attention.softcap, off.logit_softcap) == (None, None)
    assert read(model_type="qwen2", num_key_value_heads=None)[0].attention.num_kv_heads == 4


@pytest.mark.parametrize(
    "keys", [{}, {"hidden_act": "gelu"}, {"hidden_act": "gelu", "hidden_activation": None}]
)
def test_gemmas_gelu_is_the_approximation(read, keys):
    assert read(model_type="gemma", **keys)[0].activation == "gelu_pytorch_tanh"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(read, encoding):
    text = json.dumps(CONFIG | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    assert read(text.replace("\n", "\r\n").encode(encoding)) == read()


@pytest.mark.parametrize(
    ("keys", "generation", "expected"),
    [
        ({"eos_token_id": 0}, None, (0,)),
        ({"eos_token_id": 3.0, "vocab_size": 96.0}, None, (3,)),
        ({"eos_token_id": [3, 4]}, {"eos_token_id": None}, (3, 4)),
        ({"eos_token_id": None}, {}, ()),
        ({"eos_token_id": None}, {"eos_token_id": [7, 5, 7]}, (7, 5)),
        ({"eos_token_id": 3}, {"eos_token_id": 4}, (4,)),
        ({"model_type": "gemma"}, None, (1,)),
        ({"model_type": "starcoder2"}, None, ()),
    ],
)
def test_stop_tokens(read, tmp_path, keys, generation, expected):
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert read(without={"eos_token_id"} - keys.keys(), **keys)[1].stop_tokens == expected


SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (SAMPLING | {"do_sample": True}, SAMPLING),
        (SAMPLING, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_k": 0, "top_p": 1.0, "repetition_penalty": None}, {"temperature": 1.0}),
        ({"do_sample": False}, {}),
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_sampling_defaults(tmp_path, file, stated, expected):
    write_checkpoint(tmp_path, **SAMPLING | {"do_sample": True, "temperature": 7})
    (tmp_path / file).write_text(json.dumps(CONFIG | stated))
    model = load_model(tmp_path)
    model.sampling_defaults["top_k"] = 5  # Only a copy is changed.
    assert model.sampling_defaults == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [("top_p", 90), ("top_k", 2.5), ("repetition_penalty", "1.1"), ("repetition_penalty", 10**39)],
)
def test_a_bad_sampling_setting_is_named_and_left_out(read, caplog, key, value):
    _, generation = read(do_sample=True, **SAMPLING | {key: value})
    assert dict(generation.sampling).keys() == SAMPLING.keys() - {key}
    assert f"{key} is {json.dumps(value)}" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "mamba"}, 'model_type is "mamba".*Supported: llama, mistral'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*quantised"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"architectures": ["FSDPLlamaForSequenceClassification"]}, "ForSequenceClassification"),
        (
            {"architectures": ["BitLlamaForCausalLM"], "auto_map": {"AutoModel": "bit.BitLlamaForCausalLM"}},
            "BitLlamaForCausalLM.*its own code",
        ),
        ({"rope_scaling": {"type": "axial", "factor": 2}}, "axial.*Supported: default, linear"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2}}, "linear.*longrope"),
        (
            {"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}},
            "rope_theta.*a section for each",
        ),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "text_config.*llama"),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"factor": 2}}, "factor is 2.*rope_type 'default'"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1, 1, 2]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(read, keys, message):
    with pytest.raises(UnsupportedError, match=message):
        read(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": None}, "model_type is null"),
        ({"hidden_size": "32"}, 'hidden_size is "32", but it must be a whole number'),
        ({"hidden_size": 30}, "a multiple of num_attention_heads"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"num_hidden_layers": 10**6}, "at most 1,024"),
        ({"vocab_size": 10**400}, "vocab_size is 1000.*at most 9,223"),
        ({"head_dim": 2**62}, "head_dim is 4611.*at most 2,305"),
        ({"hidden_size": float("inf")}, "hidden_size is Infinity"),
        ({"model_type": "mistral", "sliding_window": 1e30}, "sliding_window is 1e.30.*at most"),
        ({"rms_norm_eps": 1e300}, "rms_norm_eps is 1e.300.*float32"),
        ({"rope_theta": 1e-300}, "rope_theta is 1e-300.*float32"),
        ({"model_type": "gpt_neox", "rotary_pct": 1e308}, "rotary_pct is 1e.308"),
        ({"rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 2}}, "rope_theta is 1.*above 1"),
        (
            {"rope_scaling": {"type": "llama3", "factor": 2, "low_freq_factor": 4, "high_freq_factor": 4}},
            "low_freq_factor is 4.*less than",
        ),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "0 or 1 for each of the 2 layers"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"model_type": "gpt_neox", "layer_norm_eps": -1}, "layer_norm_eps is -1"),
        ({"model_type": "gpt_neox", "rotary_pct": 25}, "partial_rotary_factor is 25"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"rope_scaling": "linear"}, "an object or null"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "yarn", "factor": None}}, "factor is missing"),
        ({"model_type": "phi3", "rope_scaling": {"type": "yarn", "factor": 2}}, "short_factor is missing"),
        ({"rope_scaling": LONGROPE | {"short_factor": [1, 2]}}, "each of the 4 rotated pairs"),
        ({"rope_scaling": LONGROPE | {"short_factor": [1, 2, 0, 4]}}, r"short_factor\[2\] is 0"),
        ({"rope_scaling": LONGROPE, ORIGINAL: 1}, f"{ORIGINAL} is 1.*at least 2"),
        ({"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ({"eos_token_id": "</s>"}, "a token id or a list"),
    ],
)
def test_wrong_values_are_refused_by_name(read, keys, message):
    with pytest.raises(ValueError, match=f"config.json of .*{message}"):
        read(**keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not valid JSON"), (b'{"a": 1,}', "line 1"), (b"\x80", "not valid JSON"), (b"[]", "JSON object")],
)
def test_a_damaged_file_is_named(read, content, message):
    with pytest.raises(ValueError, match=f"config.json .*{message}"):
        read(content)
