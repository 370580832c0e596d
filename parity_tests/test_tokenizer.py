"""`load_tokenizer` beside transformers."""

import json

import pytest
import transformers

from jax_kv import load_tokenizer
from tests.product.tokenizer_files import TEMPLATE, VOCAB, write_tokenizer

SMOLLM2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
TEXTS = [
    "The capital of France is",
    " leading and trailing ",
    "In 2024, 12 cats didn't .",
    "def f(x):\n\treturn x  # naïve 日本語 😀\r\n",
    "<|endoftext|>a<|im_end|>",
]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Say <b>é</b> & {{ 1 + 1 }} "},
    {"role": "assistant", "content": "é 😀"},
    {"role": "user", "content": "Again\n"},
]


def their_chat(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)


@pytest.mark.download
@pytest.mark.parametrize("name", [SMOLLM2, PYTHIA])
def test_text(name):
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


@pytest.mark.download
def test_chat():
    ours, theirs = load_tokenizer(SMOLLM2), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    for messages in (CONVERSATION, CONVERSATION[1:], CONVERSATION[1:2]):
        assert ours.chat(messages) == their_chat(theirs, messages)


@pytest.mark.download
def test_the_checkpoints_own_rules_for_digits_apply():
    # AutoTokenizer swaps them for GPT-2's, which shows after a run of spaces. This class keeps them.
    theirs, text = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2), "a  12\n\n 3"
    assert load_tokenizer(SMOLLM2).encode(text) == theirs.encode(text)


DIALECT = """\
{{- bos_token }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% if message['role'] == 'assistant' %}
        {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% else %}
<turn>{{ message | tojson(indent=2) }}{{ message.content.strip().split(' ')[-1] }}
    {% endif %}
{% endfor %}
{{ seen.count }} {{ strftime_now('%Y') | length }} {{ tools is none }} {{ pad_token is defined }} {{ mood }}
{% if add_generation_prompt %}<turn>{% endif %}
"""
FLAGS = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({}, {}),
        ({"chat_template": DIALECT}, {}),
        ({}, {"chat_template.jinja": DIALECT}),
        (
            {"chat_template": [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]},
            {},
        ),
        ({"eos_token": {"__type": "AddedToken", "content": "<turn>", **FLAGS}}, {}),
        ({"eos_token": "<end>"}, {}),
        ({}, {"special_tokens_map.json": json.dumps({"eos_token": {"content": "<turn>", **FLAGS}})}),
        ({"added_tokens_decoder": {str(VOCAB): {"content": "Again", "special": False, **FLAGS}}}, {}),
        ({"add_bos_token": False}, {}),
    ],
    ids=[
        "plain",
        "dialect",
        "file",
        "named",
        "token object",
        "new token",
        "token map",
        "added token",
        "bos flag",
    ],
)
def test_spellings_of_a_checkpoint(tmp_path, config, files):
    write_tokenizer(tmp_path, **config)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    ours, theirs = load_tokenizer(tmp_path), transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert ours.chat(CONVERSATION, variables={"mood": "calm"}) == their_chat(
        theirs, CONVERSATION, mood="calm"
    )
    assert ours.encode("Again</s><end>") == theirs.encode("Again</s><end>")
