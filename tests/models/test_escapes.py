"""A checkpoint's text cannot steer the terminal of a program that prints our errors and log lines."""

import json
import traceback

import numpy as np
import pytest

from jax_kv import load_model, load_tokenizer
from tests.checkpoints import random_tensors, write_checkpoint
from tests.product.tokenizer_files import write_tokenizer

UNRULY = "\x9b2J\u202e"


def assert_spelled_out(text):
    assert r"\x9b2J\u202e" in text
    assert not {"\x9b", "\u202e"} & set(text)


def printed(call):
    with pytest.raises((ValueError, OSError)) as caught:
        call()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("keys", [{"hidden_act": UNRULY}, {"transformers_weights": f"{UNRULY}.safetensors"}])
def test_a_configs_value(tmp_path, keys):
    assert_spelled_out(printed(lambda: load_model(write_checkpoint(tmp_path, **keys))))


def test_a_tensors_name(tmp_path):
    write_checkpoint(tmp_path, tensors=random_tensors() | {UNRULY: np.zeros(1, np.float32)})
    assert_spelled_out(printed(lambda: load_model(tmp_path)))


def test_what_a_template_raises(tmp_path):
    template = "{{ raise_exception(" + json.dumps(UNRULY) + ") }}"
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    assert_spelled_out(printed(lambda: tokenizer.chat([{"role": "user", "content": "hi"}])))


def test_a_log_line(tmp_path, caplog):
    load_model(write_checkpoint(tmp_path, do_sample=UNRULY))
    assert_spelled_out(caplog.text)
