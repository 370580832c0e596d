import io
import itertools
import os
import re
import signal

import pytest

import jax_kv
from jax_kv.cli import terminal
from tests.product.tokenizer_files import EOS, TEMPLATE, tokenizer_spec, write_tokenizer

REPLY = "[b]é\x1b😀\n"
LITERAL_TEMPLATE = TEMPLATE.replace("{{ eos_token }}", "</s>")


def fills(outcome):
    """Each turn's tokens in the cache, and those that it reused."""
    return [(int(fill), int(kept)) for fill, kept in re.findall(r"cache (\d+)/.*?(\d+) reused", outcome.err)]


@pytest.fixture
def chat(command, scripted_checkpoint):
    def run(typed, *arguments, model=scripted_checkpoint):
        stdin = typed.encode() if isinstance(typed, str) else typed
        return command("chat", "--model", model, "--capacity", 64, *arguments, stdin=stdin)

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


class Keyboard(io.StringIO):
    def isatty(self):
        return True


def test_a_refused_message_fails_a_script_but_not_a_person(chat):
    long = "x" * 60
    assert chat(f"{long}\n").status == 1
    outcome = chat(f"{long}\nhi\n/exit\n")
    assert (outcome.status, outcome.out) == (1, REPLY)
    assert chat(Keyboard(f"{long}\n")).status == 0


@pytest.fixture
def sent(monkeypatch):
    """The last message of each conversation that was given to the chat template."""
    messages, encode = [], jax_kv.Tokenizer.chat

    def spy(tokenizer, conversation, **options):
        messages.append(conversation[-1]["content"])
        return encode(tokenizer, conversation, **options)

    monkeypatch.setattr(jax_kv.Tokenizer, "chat", spy)
    return messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_follows_the_message(chat, sent, encoding):
    outcome = chat(" é\r\n/exit\r\n\r\n".encode(encoding), "Sum")
    assert (outcome.status, outcome.out, sent[-1]) == (0, REPLY, "Sum\n\n é\n/exit")


def test_piped_bytes_that_are_not_text_are_refused_before_loading(chat):
    outcome = chat(b"caf\xe9!", "Sum")
    assert (outcome.status, outcome.out) == (1, "")
    assert "Standard input is not UTF-8 text" in outcome.err
    assert "Loading" not in outcome.err


def test_one_message_stands_alone_when_nothing_is_piped(chat, sent):
    with open(os.open(os.devnull, os.O_WRONLY)) as under_nohup:
        for stdin in ("", " \n", None, Keyboard("unread\n"), under_nohup):
            outcome = chat(stdin, "/exit", "--system", "Be")
            assert (outcome.status, outcome.out, fills(outcome)) == (0, REPLY, [(27, 0)])
            assert "/reset" not in outcome.err
    assert set(sent) == {"/exit"}


def test_a_conversation_needs_standard_input(chat):
    outcome = chat(None)
    assert outcome.status == 1
    assert "Standard input is closed" in outcome.err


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
