"""Turning tokens into text as they arrive."""

import pytest

from jax_kv import load_tokenizer
from jax_kv.cli.text import TextStream
from tests.product.tokenizer_files import EOS, TURN, VOCAB, byte_ids, tokenizer_spec, write_tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(write_tokenizer(tmp_path))


def pieces(tokenizer, ids, context=()):
    text = TextStream(tokenizer, context)
    return [*map(text.add, ids), text.finish()]


def test_streamed_text_comes_in_whole_characters(tokenizer):
    assert pieces(tokenizer, [*byte_ids("aé😀"), EOS]) == ["a", "", "é", "", "", "", "😀", "", ""]


def test_a_last_character_that_is_cut_short_is_left_out(tokenizer):
    assert "".join(pieces(tokenizer, byte_ids("é😀")[:-1])) == "é"


def test_an_invalid_byte_does_not_stop_the_text(tmp_path):
    spec = tokenizer_spec()
    spec["model"]["vocab"]["word"] = VOCAB
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, spec=spec))
    assert pieces(tokenizer, [*byte_ids(b"a\xff"), VOCAB]) == ["a", "", "\ufffdword", ""]


def test_a_continuation_keeps_its_leading_space(tmp_path):
    spec = tokenizer_spec()
    spec["decoder"]["decoders"].append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, spec=spec))
    assert tokenizer.decode(byte_ids(" b")) == "b"
    assert "".join(pieces(tokenizer, [*byte_ids(" b"), TURN, *byte_ids("  c")], byte_ids("a"))) == " b  c"
