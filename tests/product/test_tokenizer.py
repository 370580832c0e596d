import json

import jax.numpy as jnp
import pytest

from jax_kv import UnsupportedError, load_tokenizer
from jax_kv.cli.text import TextStream
from tests.product.tokenizer_files import BOS, EOS, TURN, VOCAB, byte_ids, tokenizer_spec, write_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(write_tokenizer(tmp_path))


def render(folder, template, messages=HELLO, **options):
    tokenizer = load_tokenizer(write_tokenizer(folder, chat_template=template))
    return tokenizer.decode(tokenizer.chat(messages, **options), skip_special_tokens=False)


def test_encode_and_decode(tokenizer):
    ids = tokenizer.encode("né 😀")
    assert ids == [BOS, *byte_ids("né 😀")]
    assert tokenizer.encode("né 😀", add_special_tokens=False) == ids[1:]
    assert tokenizer.decode(ids) == tokenizer.decode(jnp.array(ids)) == "né 😀"
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<s>né 😀"
    assert tokenizer.decode([]) == tokenizer.decode([VOCAB + 5]) == ""


def test_chat_has_one_bos_and_ends_ready_for_the_reply(tokenizer):
    assert tokenizer.chat(HELLO) == [BOS, TURN, *byte_ids("uhi"), EOS, TURN, *byte_ids("a")]


def test_truncation_and_padding_left_in_the_file_are_ignored(tmp_path):
    spec = tokenizer_spec()
    spec["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {
        "strategy": {"Fixed": 9},
        "direction": "Left",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<s>",
    }
    assert load_tokenizer(write_tokenizer(tmp_path, spec=spec)).encode("hello") == [BOS, *byte_ids("hello")]


def test_files_with_a_byte_order_mark_and_a_template_file_with_crlf(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes(b"{% if true %}\r\nfrom\r\nthe file{% endif %}\r\n")
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert load_tokenizer(tmp_path).chat(HELLO) == byte_ids("from\nthe file")


def test_variables_reach_the_template(tmp_path):
    assert (
        render(tmp_path, "{{ tools | tojson }}", variables={"tools": [{"name": "<é>"}]})
        == '[{"name": "<é>"}]'
    )


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ raise_exception.__globals__.keys() }}", "{{ messages.pop() }}"],
)
def test_the_template_is_sandboxed(tmp_path, template):
    with pytest.raises(ValueError, match=r"chat template.*unsafe"):
        render(tmp_path, template)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, UnsupportedError, "no chat template"),
        ("\n{% for %}", ValueError, "broken at line 2"),
        ("{{ raise_exception('Roles must alternate') }}", ValueError, "refused these messages: Roles must"),
        ("{% include 'tokenizer.json' %}", ValueError, "no loader"),
    ],
)
def test_a_template_that_fails_says_why(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        render(tmp_path, template)
    assert load_tokenizer(tmp_path).encode("a") == [BOS, *byte_ids("a")]


@pytest.mark.parametrize(
    ("method", "argument", "error", "message"),
    [
        ("encode", ["a", "b"], TypeError, "expected one str"),
        ("encode", "a\udcff", ValueError, "not valid Unicode: character 1"),
        ("decode", [[1, 2]], TypeError, r"one row.*result\.tokens\[0\]"),
        ("decode", 5, TypeError, "one row"),
        ("decode", [4, -100], ValueError, "holds -100"),
        ("chat", "hi", TypeError, "messages is a str"),
        ("chat", [], ValueError, "messages is empty"),
        ("chat", [{"role": "user", "text": "hi"}], TypeError, r"messages\[0\] is"),
        ("chat", [{"role": "user", "content": object()}], TypeError, "only JSON data"),
    ],
)
def test_wrong_arguments(tokenizer, method, argument, error, message):
    with pytest.raises(error, match=message):
        getattr(tokenizer, method)(argument)


def test_missing_and_damaged_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(UnsupportedError, match="older format"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": 1}))
    with pytest.raises(ValueError, match=r"tokenizer\.json .* cannot be used"):
        load_tokenizer(tmp_path)
    with pytest.raises(ValueError, match="revision"):
        load_tokenizer(tmp_path, revision="main")


def pieces(tokenizer, ids, context=()):
    text = TextStream(tokenizer, context)
    given = [*map(text.add, ids), text.finish()]
    assert "".join(given) == text.text
    return given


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
