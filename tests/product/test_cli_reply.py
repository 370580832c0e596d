"""Turning tokens into text as they arrive, and stop texts against longer tokens, with no model."""

import itertools

import pytest

from jax_kv import load_tokenizer
from jax_kv.cli.reply import Detokenizer, Reply, Stops
from tests.product.tokenizer_files import EOS, TURN, VOCAB, byte_ids, tokenizer_spec, write_tokenizer

WORDS = {word: VOCAB + index for index, word in enumerate(["a", "b", "ab", "aab", "b.a"])}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    spec = tokenizer_spec()
    spec["model"]["vocab"] |= WORDS
    return load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("words"), spec=spec))


def pieces(tokenizer, ids, context=()):
    text = Detokenizer(tokenizer, context)
    return [*map(text.add, ids), text.finish()]


def test_streamed_text_comes_in_whole_characters(tokenizer):
    assert pieces(tokenizer, [*byte_ids("aé😀"), EOS]) == ["a", "", "é", "", "", "", "😀", "", ""]


def test_a_last_character_that_is_cut_short_is_left_out(tokenizer):
    assert "".join(pieces(tokenizer, byte_ids("é😀")[:-1])) == "é"


def test_an_invalid_byte_does_not_stop_the_text(tokenizer):
    assert pieces(tokenizer, [*byte_ids(b"a\xff"), WORDS["ab"]]) == ["a", "", "\ufffdab", ""]


def test_a_continuation_keeps_its_leading_space(tmp_path):
    spec = tokenizer_spec()
    spec["decoder"]["decoders"].append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, spec=spec))
    assert tokenizer.decode(byte_ids(" b")) == "b"
    assert "".join(pieces(tokenizer, [*byte_ids(" b"), TURN, *byte_ids("  c")], byte_ids("a"))) == " b  c"


def follow(tokenizer, tokens, *stops):
    """The reply, and its text after each token."""
    reply, shown = Reply(tokenizer, Stops.from_texts(stops, tokenizer)), []
    for token in tokens:
        if not reply.is_finished:
            reply.add(token)
            shown.append(reply.text)
    reply.finish()
    return reply, shown


@pytest.mark.parametrize("stop", ["b", "aab", "abab", "bb.", ".", "ba"])
def test_the_reply_is_the_text_before_the_stop_however_it_is_split(tokenizer, stop):
    for words in itertools.product(WORDS, repeat=4):
        reply, shown = follow(tokenizer, map(WORDS.get, words), stop)
        before, found, _ = "".join(words).partition(stop)
        assert (reply.text, reply.stop_text) == (before, found or None)
        assert all(before.startswith(text) for text in shown)


def test_text_is_held_only_while_it_may_begin_a_stop(tokenizer):
    _, shown = follow(tokenizer, byte_ids("x12y12é"), "123", "2é")
    assert shown == ["x", "x", "x", "x12y", "x12y", "x12y", "x12y", "x12y1"]


def test_the_first_of_two_stops_in_one_token_counts(tokenizer):
    reply, _ = follow(tokenizer, [WORDS["b.a"]], "a", ".")
    assert (reply.text, reply.stop_text) == ("b", ".")


def test_a_stop_before_a_last_character_that_is_cut_short(tmp_path):
    spec = tokenizer_spec()
    spec["model"]["vocab"]["x.\N{REPLACEMENT CHARACTER}"] = VOCAB
    reply, _ = follow(load_tokenizer(write_tokenizer(tmp_path, spec=spec)), [VOCAB], ".")
    assert (reply.text, reply.stop_text) == ("x", ".")
