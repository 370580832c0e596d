import json
import re
from unittest.mock import Mock

import jax
import pytest

import jax_kv
from jax_kv.cli import terminal
from jax_kv.cli.generate import Engine
from jax_kv.cli.options import parse
from tests.checkpoints import write_checkpoint
from tests.product.tokenizer_files import BOS, EOS, byte_ids, tokenizer_spec, write_tokenizer

SCRIPT = "[b]é\x1b😀"


@pytest.fixture
def generate(command, scripted_checkpoint):
    def run(*arguments, **options):
        return command("generate", "--model", scripted_checkpoint, "-n", 12, *arguments, **options)

    return run


def load(folder, *arguments):
    """What the command does before it compiles anything."""
    options = parse(["generate", "--model", *map(str, (folder, *arguments))])
    return Engine(options, jax_kv.load_tokenizer(folder))


def rows(outcome, field):
    assert outcome.status == 0, outcome.err
    return [row[field] for row in json.loads(outcome.out)["results"]]


def test_text_goes_to_standard_output_with_no_markup_obeyed(generate):
    outcome = generate("x a")
    assert (outcome.status, outcome.out) == (0, "x a[b]é\x1b😀\n")
    assert "Compiling" in outcome.err
    assert re.search(r"11 new tokens at [\d.]+ tokens/s, back end cpu\n$", outcome.err)


UNRULY = "\r\x1b[2J\x9b2J\u202e\u2066\t\U0001f469\u200d\U0001f680"


def test_only_a_terminal_gets_control_characters_spelled_out(generate):
    assert generate(f"{UNRULY}a").out == f"{UNRULY}a{SCRIPT}\n"
    spelled = r"\x0d\x1b[2J\x9b2J\u202e\u2066" + "\t\U0001f469\u200d\U0001f680"
    assert generate(f"{UNRULY}a", to_terminal=True).out == f"{spelled}a[b]é\\x1b😀\n"


def test_json_on_a_terminal_is_safe_and_still_exact(generate):
    outcome = generate(f"{UNRULY}a", "--json", to_terminal=True)
    assert outcome.out.removesuffix("\n").isprintable()
    assert (rows(outcome, "prompt"), rows(outcome, "text")) == ([f"{UNRULY}a"], [SCRIPT])


def test_errors_spell_out_control_characters(generate, edited_checkpoint):
    model = edited_checkpoint(config={"hidden_act": "\x9b2J\u202e"})
    assert r'hidden_act is "\x9b2J\u202e"' in generate("a", "--model", model).err
    assert r"unrecognized arguments: --\x9b2J\u202e" in generate("a", "--\x9b2J\u202e").err


def test_a_character_cut_by_the_budget_is_not_printed(generate):
    assert generate("a", "-n", 8).out == "a[b]é\x1b\n"


def test_several_prompts_print_in_order_whichever_ends_first(generate):
    assert generate("q", "-n", 12, "a").out == f"q{'z' * 12}\n\na[b]é\x1b😀\n"
    assert generate("a", "q").out == f"a[b]é\x1b😀\n\nq{'z' * 12}\n"


def test_json_is_exact(generate):
    outcome = generate("a", "q", "--json")
    assert rows(outcome, "text") == [SCRIPT, "z" * 12]
    assert rows(outcome, "tokens")[0] == [*byte_ids(SCRIPT), EOS]
    assert rows(outcome, "prompt_tokens")[0] == [BOS, *byte_ids("a")]
    assert rows(outcome, "finish_reason") == ["stop", "length"]
    assert json.loads(outcome.out)["implementation"] == "cpu"


def test_each_row_ends_at_its_own_stop_text(generate):
    arguments = "q", "a", "--stop", "]é", "--stop", "zz", "--stop", "a["
    assert generate(*arguments).out == "q\n\na[b\n"
    outcome = generate(*arguments, "--json")
    assert rows(outcome, "text") == ["", "[b"]
    assert rows(outcome, "tokens") == [byte_ids("zz"), byte_ids("[b]é")]
    assert list(map(len, rows(outcome, "logprobs"))) == [2, 5]
    assert rows(outcome, "finish_reason") == ["stop", "stop"]
    assert rows(outcome, "stop_text") == ["zz", "]é"]
    assert "7 new tokens" in outcome.err


def test_a_row_that_met_a_stop_text_takes_no_more_room(generate, monkeypatch):
    streams, stream = [], jax_kv.stream
    monkeypatch.setattr(jax_kv, "stream", lambda *a, **k: streams.append(stream(*a, **k)) or streams[-1])
    generate("q", "a", "--stop", "b]", "--stop", "z")
    assert streams[0].result().cache.lengths.tolist() == [2 + 1, 2 + 3]


def test_text_that_only_begins_a_stop_text_is_printed_in_the_end(generate):
    outcome = generate("q", "a", "--stop", "zzy", "--stop", "😀!", "--json")
    assert rows(outcome, "text") == ["z" * 12, SCRIPT]
    assert (rows(outcome, "finish_reason"), rows(outcome, "stop_text")) == (["length", "stop"], [None, None])
    assert generate("q", "--stop", "zzy").out == f"q{'z' * 12}\n"


def test_the_tokenizers_end_token_ends_a_reply_and_stop_may_name_it(generate, edited_checkpoint):
    spec = tokenizer_spec()
    vocab = spec["model"]["vocab"]
    vocab["<end>"] = vocab.pop("<0x5D>")  # In the place of "]".
    vocab["a"], spec["model"]["byte_fallback"] = vocab.pop("<0x61>"), False  # A fallback needs every byte.
    model = edited_checkpoint(tokenizer=spec, tokenizer_config={"eos_token": "<end>"})
    arguments = "a", "--model", model, "--json"
    outcome = generate(*arguments)
    assert (rows(outcome, "tokens"), rows(outcome, "stop_text")) == ([byte_ids("[b]")], [None])
    outcome = generate(*arguments, "--stop", "<end>")
    assert (rows(outcome, "text"), rows(outcome, "stop_text")) == (["[b"], ["<end>"])


def test_a_stop_token_that_is_not_special_has_no_text(generate, edited_checkpoint):
    added = tokenizer_spec()["added_tokens"]
    added[EOS]["special"] = False
    model = edited_checkpoint(tokenizer={"added_tokens": added}, tokenizer_config={"eos_token": None})
    assert jax_kv.load_tokenizer(model).decode([EOS]) == "</s>"
    outcome = generate("a", "--model", model, "--json")
    assert (rows(outcome, "text"), rows(outcome, "tokens")) == ([SCRIPT], [[*byte_ids(SCRIPT), EOS]])


def test_sampling_is_the_librarys_and_the_seed_shown_repeats_it(command, random_checkpoint):
    flags = "-n 9 -t 0.9 --top-k 50 --top-p 0.8 --repetition-penalty 3 --json"
    arguments = "generate", "hi", "-m", random_checkpoint, *flags.split()
    first = command(*arguments)
    seed = int(re.search(r"seed (\d+)", first.err)[1])
    options = {
        "max_new_tokens": 9,
        "temperature": 0.9,
        "top_k": 50,
        "top_p": 0.8,
        "repetition_penalty": 3,
        "key": jax.random.key(seed),
    }
    expected = jax_kv.generate(jax_kv.load_model(random_checkpoint), [[BOS, *byte_ids("hi")]], **options)
    assert rows(first, "tokens") == rows(command(*arguments, "--seed", seed), "tokens") == expected.tokens
    assert rows(first, "logprobs") == expected.logprobs


SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 1.0, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("settings", "arguments", "flags"),
    [
        (SAMPLING, [], "--temperature 0.6 --top-k 20 --repetition-penalty 1.1"),
        (SAMPLING, ["-t", 0.1], "--top-k 20 --repetition-penalty 1.1"),
        (SAMPLING, ["-t", 0], "--repetition-penalty 1.1"),
        (SAMPLING | {"do_sample": False}, [], "--repetition-penalty 1.1"),
        (SAMPLING, ["-t", 0.6, "--top-k", 20, "--repetition-penalty", 1], None),
        ({}, [], None),
    ],
)
def test_the_checkpoints_unused_settings_are_named(edited_checkpoint, capsys, settings, arguments, flags):
    load(edited_checkpoint(generation_config=settings), *arguments)
    named = re.findall(r"^Not using the checkpoint's .* add: (.*)$", capsys.readouterr().err, re.MULTILINE)
    assert named == ([flags] if flags else [])


@pytest.mark.parametrize(("flag", "running"), [("bfloat16", "bfloat16"), ("auto", "float16")])
def test_the_dtype_flag(tmp_path, flag, running):
    engine = load(write_tokenizer(write_checkpoint(tmp_path, dtype="float16")), "--dtype", flag)
    assert engine.model.dtype.name == running


def test_a_closed_pipe_has_its_own_status(generate, monkeypatch):
    def write(text):
        raise BrokenPipeError

    monkeypatch.setattr(terminal, "write", write)
    assert generate("a").status == 141


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_file_however_it_was_saved(generate, tmp_path, encoding, newline):
    path = tmp_path / "my prompt é.txt"
    path.write_text("é\n\n b \n  \n", encoding=encoding, newline=newline)
    assert rows(generate("--file", path, "--json"), "prompt") == ["é\n\n b "]
    assert rows(generate("--file", path, "--lines", "--json"), "prompt") == ["é", " b "]


@pytest.mark.parametrize("arguments", [[], ["-"], ["--file", "-"]])
def test_a_prompt_on_standard_input(generate, arguments):
    assert rows(generate(*arguments, "--json", stdin=b"one\ntwo\n"), "prompt") == ["one\ntwo"]


def test_a_ring_runs_past_its_capacity(generate):
    assert generate("q", "--ring", "--capacity", 8).out == f"q{'z' * 12}\n"


def test_a_ring_that_holds_every_window_runs_past_the_context(command, edited_checkpoint):
    windowed = {"model_type": "mistral", "sliding_window": 8, "max_position_embeddings": 8}
    flags = "--model", edited_checkpoint(config=windowed), "--ring", "--capacity", 8, "-n", 12
    assert command("generate", "q", *flags).out == f"q{'z' * 12}\n"
    assert command("chat", *flags, stdin=b"hi\nyo\n").out == f"{SCRIPT}\n" * 2


def test_a_pool_that_runs_out_is_reported(generate):
    outcome = generate("q", "-n", 30, "--page-size", 16, "--num-pages", 1, "--quantize", "fp8")
    assert outcome.out == f"q{'z' * 14}\n"
    assert "raise --num-pages" in outcome.err


def test_a_back_end_by_name(generate, monkeypatch):
    loads = Mock(wraps=jax_kv.load_model)
    monkeypatch.setattr(jax_kv, "load_model", loads)
    outcome = generate("a", "--implementation", "xla")
    assert (outcome.out, loads.call_args.kwargs["implementation"]) == (f"a{SCRIPT}\n", "xla")
    assert "back end xla" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b" \n", "Standard input is empty"),
        (["-"], None, "Standard input is empty"),
        ([], "a\ncafé!".encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xe9"),
        ([], "ab".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        pytest.param([], b"a" * (2**22 + 1), "more than 4 MiB", id="a large input"),
        (["--file", "/dev/zero"], b"", "more than 4 MiB"),
        (["a", ""], b"", "Prompt 2 is empty"),
        (["a\udcff"], b"", "not valid Unicode"),
        (["--file", "/no/such/file"], b"", "Cannot read the prompt file /no/such/file"),
        (["a", "--model", "/no/[such]/model"], b"", "no folder '/no/[such]/model'"),
        (["a", "--stop", "x</s>"], b"", "Give it alone: --stop '</s>'"),
        (["a", "--capacity", 64, "-n", 63], b"", "needs 65 tokens"),
        (["a", "-n", 5000], b"", "context is 4096"),
        (["a", "--capacity", 5000], b"", "context is 4096"),
        (["a", "--page-size", 10], b"", "page_size"),
        (["a", "--implementation", "pallas"], b"", "pallas"),
    ],
)
def test_a_failure_is_one_line(generate, arguments, stdin, message):
    outcome = generate(*arguments, stdin=stdin)
    assert (outcome.status, outcome.out) == (1, "")
    assert re.search(rf"^jax-kv: .*{re.escape(message)}.*\n\Z", outcome.err, re.MULTILINE), outcome.err
