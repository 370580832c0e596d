import itertools
import re
import signal

import jax
import numpy as np
import pytest

import jax_kv
from jax_kv.cli import terminal
from jax_kv.cli.penalty import penalise_cached
from tests.product.tokenizer_files import EOS, TEMPLATE, tokenizer_spec, write_tokenizer

REPLY = "[b]é\\x1b😀\n"
LITERAL_TEMPLATE = TEMPLATE.replace("{{ eos_token }}", "</s>")


def fills(outcome):
    """Each turn's tokens in the cache, and those that it reused."""
    return [(int(fill), int(kept)) for fill, kept in re.findall(r"cache (\d+)/.*?(\d+) reused", outcome.err)]


@pytest.fixture
def chat(command, scripted_checkpoint):
    def run(typed, *arguments, model=scripted_checkpoint):
        return command("chat", "--model", model, "--capacity", 64, *arguments, stdin=typed.encode())

    return run


def test_the_cache_is_kept_between_turns_and_its_fill_shown(chat):
    outcome = chat("hi\n\n/what\nyo\n/reset\nhi\n/exit\nunread\n")
    assert (outcome.status, outcome.out) == (0, REPLY * 3)
    assert fills(outcome) == [(19, 0), (37, 19), (19, 0)]
    assert "cache 37/64 (58%)" in outcome.err


def test_a_system_message_and_a_message_of_two_lines(chat):
    assert fills(chat("h\\\ni", "--system", "Be")) == [(25, 0)]


@pytest.mark.parametrize(
    ("kind", "penalty"),
    [([], 1), (["--ring", "--capacity", 8], 1), ([], 5)],
    ids=["plain", "ring", "repetition penalty"],
)
def test_each_reply_is_that_of_the_whole_conversation_read_afresh(
    chat, random_checkpoint, monkeypatch, kind, penalty
):
    # Random bytes do not encode to the ids that made them, so these turns have to rewind.
    turns, stream = [], jax_kv.stream
    tokenizer_type = type(jax_kv.load_tokenizer(random_checkpoint))
    encode = tokenizer_type.chat

    def spy(model, prompts, **options):
        turns.append((model, conversations[-1], steps := stream(model, prompts, **options)))
        return steps

    conversations = []
    monkeypatch.setattr(
        tokenizer_type, "chat", lambda *call: conversations.append(encode(*call)) or conversations[-1]
    )
    monkeypatch.setattr(jax_kv, "stream", spy)
    outcome = chat("a\nb\nc\n", "-n", 4, "--repetition-penalty", penalty, *kind, model=random_checkpoint)
    monkeypatch.undo()
    assert len(turns) == 3
    for model, ids, steps in turns:
        cache = model.init_cache(1, 8, ring=True) if kind else model.init_cache(1, 64)
        expected = jax_kv.generate(model, [ids], max_new_tokens=4, repetition_penalty=penalty, cache=cache)
        assert steps.result().logprobs[0] == pytest.approx(expected.logprobs[0], abs=1e-4)
    (first_fill, _), (_, reused), _ = fills(outcome)
    assert reused == 0 if kind else 0 < reused < first_fill


def test_the_penalty_for_earlier_turns_spares_tokens_that_the_library_penalises():
    logits_fn = penalise_cached(cached=[0, 1, 2, 3], prompt=[2, 4], penalty=2, vocab_size=6)
    logits, reply = np.array([[4.0, -4, 4, 4, 4, 4]]), np.array([[3, 0]])
    assert jax.jit(lambda f: f(logits, reply, 1))(logits_fn).tolist() == [[2, -8, 4, 4, 4, 4]]


def test_a_message_that_does_not_fit_is_refused_and_loses_nothing(chat):
    outcome = chat(f"hi\n{'x' * 50}\nyo\n")
    assert "the conversation has 74 tokens, and 64 fit" in outcome.err
    assert fills(outcome) == [(19, 0), (37, 19)]


def test_a_reply_ends_where_the_cache_does(chat):
    outcome = chat("hi\nyo\nhi\nyo\n")
    assert outcome.out == REPLY * 3 + "[b\n"
    assert "64/64 (100%)" in outcome.err
    assert "cut at the token limit" in outcome.err


@pytest.fixture
def ctrl_c_after_b(monkeypatch):
    write = terminal.write

    def interrupting(text):
        write(text)
        if text == "b":
            monkeypatch.setattr(terminal, "write", write)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(terminal, "write", interrupting)


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(chat, ctrl_c_after_b):
    outcome = chat("hi\nyo\n")
    assert (outcome.status, outcome.out) == (0, "[b\n" + REPLY)
    assert fills(outcome) == [(10, 0), (29, 10)]
    assert "interrupted" in outcome.err


def test_a_second_ctrl_c_abandons_the_turn_but_not_the_conversation(chat, monkeypatch):
    turns, stream = itertools.count(), jax_kv.stream

    def pressed_twice_in_the_second_turn(*arguments, **options):
        steps = stream(*arguments, **options)  # It has consumed the cache.
        if next(turns) == 1:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return steps

    monkeypatch.setattr(jax_kv, "stream", pressed_twice_in_the_second_turn)
    outcome = chat("hi\nabandoned\nyo\n")
    assert (outcome.status, outcome.out, fills(outcome)) == (0, REPLY * 2, [(19, 0), (37, 0)])
    assert "That turn is abandoned" in outcome.err


def test_a_model_with_no_template_is_refused_before_its_weights_load(chat, tmp_path):
    outcome = chat("hi\n", model=write_tokenizer(tmp_path, chat_template=None))
    assert outcome.status == 1
    assert "no chat template" in outcome.err


def test_one_message_is_answered_and_standard_input_left_unread(chat):
    outcome = chat("unread\n", "/exit", "--system", "Be")
    assert (outcome.status, outcome.out, fills(outcome)) == (0, REPLY, [(27, 0)])
    assert "/reset" not in outcome.err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["x" * 60], 1, "Send a shorter one. Start"),
        (["a\udcff"], 1, "not valid Unicode"),
        ([" "], 2, "expected some text"),
        (["two", "words"], 2, "unrecognized arguments: words"),
    ],
)
def test_one_message_that_is_refused_fails(chat, arguments, status, message):
    outcome = chat("", *arguments)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_ctrl_c_in_the_only_reply_sets_the_status(chat, ctrl_c_after_b):
    outcome = chat("", "hi")
    assert (outcome.status, outcome.out) == (130, "[b\n")


def test_a_stop_text_leaves_the_history_and_the_cache(chat):
    outcome = chat("hi\nyo\n", "--stop", "]é")
    assert outcome.out == "[b\n[b\n"
    # Eight tokens of prompt and five written, of which "[b" is reused; then an end token and seven more.
    assert fills(outcome) == [(13, 0), (23, 10)]
    assert "interrupted" not in outcome.err


@pytest.mark.parametrize(
    ("end", "reply"),
    [("<0x5D>", "[b\n"), ("<turn>", REPLY), ("<new>", REPLY)],
    ids=["the tokenizer's", "the model's", "outside the vocabulary"],
)
def test_a_turn_ends_at_either_end_token(chat, edited_checkpoint, end, reply):
    model = edited_checkpoint(tokenizer_config={"eos_token": end, "chat_template": LITERAL_TEMPLATE})
    assert chat("", "hi", model=model).out == reply


def test_a_stop_token_that_is_not_special_is_not_printed_and_enters_the_history_once(chat, edited_checkpoint):
    added = tokenizer_spec()["added_tokens"]
    added[EOS]["special"] = False
    model = edited_checkpoint(
        tokenizer={"added_tokens": added},
        tokenizer_config={"eos_token": None, "chat_template": LITERAL_TEMPLATE},
    )
    assert jax_kv.load_tokenizer(model).decode([EOS]) == "</s>"
    outcome = chat("hi\nyo\n", model=model)
    assert (outcome.out, fills(outcome)) == (REPLY * 2, [(19, 0), (37, 19)])
