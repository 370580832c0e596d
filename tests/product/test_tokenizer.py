import copy
import dataclasses
import json
import pickle
import re

import jax.numpy as jnp
import pytest

from jax_kv import UnsupportedError, load_tokenizer
from jax_kv.models.tokenizer import Tokenizer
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
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", ValueError, "nested too deeply", id="deep"),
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


@pytest.mark.parametrize(("key", "value"), [("version", float("nan")), ("post_processor", []), ("model", 1)])
def test_a_fault_within_tokenizer_json_is_named_by_its_key(tmp_path, key, value):
    with pytest.raises(ValueError, match=rf'tokenizer\.json .* cannot be used .*[`"]{key}[`"]'):
        load_tokenizer(write_tokenizer(tmp_path, spec=tokenizer_spec() | {key: value}))


def test_an_empty_template_file_is_named(tmp_path):
    (tmp_path / "chat_template.jinja").touch()
    with pytest.raises(UnsupportedError, match=r"chat template of .* is empty"):
        load_tokenizer(write_tokenizer(tmp_path)).chat(HELLO)


def test_stop_tokens_is_the_tokenizers_own_end_token(tmp_path):
    for end, expected in [
        ("</s>", (EOS,)),
        ({"content": "<turn>"}, (TURN,)),
        ("<new>", (VOCAB,)),
        (None, ()),
    ]:
        assert load_tokenizer(write_tokenizer(tmp_path, eos_token=end)).stop_tokens == expected


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_tokenizer_that_has_chatted_can_be_copied(tmp_path, clone):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, additional_special_tokens=["<tool>"]))
    ids = tokenizer.chat(HELLO)
    other = clone(tokenizer)
    assert (other.chat(HELLO), other.stop_tokens) == (ids, (EOS,))
    assert other.encode("<tool>") == [BOS, VOCAB]
    assert other.decode([VOCAB, *byte_ids("a")]) == "a"


def test_a_pickle_of_the_first_release(tokenizer):
    released = object.__new__(Tokenizer)
    vars(released).update(
        _name="old",
        _special_tokens={"eos_token": "</s>"},
        _codec=tokenizer._codec,
        _template_text="{{ messages[0].content }}{{ eos_token }}",
    )
    loaded = pickle.loads(pickle.dumps(released))
    assert (loaded.chat(HELLO), loaded.stop_tokens) == ([*byte_ids("hi"), EOS], (EOS,))


def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert render(tmp_path, None) == "processor"
    assert render(tmp_path, "own") == "own"


def test_messages_may_be_objects(tmp_path):
    class Pydantic:
        def model_dump(self):
            return {"role": "assistant", "content": "yo", "tool_calls": None}

    message = dataclasses.make_dataclass("Message", ["role", "content"])("user", "hi")
    text = render(tmp_path, "{{ messages | tojson }}", [message, Pydantic()])
    assert json.loads(text) == [*HELLO, {"role": "assistant", "content": "yo"}]


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        ([{"name": "rag", "template": "x"}], {}, r"no chat template named default.*\['rag'\]"),
        ("x", {"chat_template": "rag"}, r"chat_template is 'rag'.*\['default'\]"),
        ("x", {"continue_final_message": True}, "leaves out the last message"),
        ("x", {"continue_final_message": "thinking"}, "needs text in the last message's 'thinking'"),
        ("x", {"continue_final_message": True, "add_generation_prompt": True}, "excludes it"),
        ("x", {"tools": [len]}, "by its JSON schema"),
        ("x", ["tools"], "variables is a list"),
    ],
)
def test_wrong_variables(tmp_path, template, variables, message):
    with pytest.raises((ValueError, TypeError), match=message):
        render(tmp_path, template, variables=variables)


def test_special_tokens_in_a_message_are_refused_where_the_checkpoint_would_have_them_escaped(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, sanitize_control_tokens=True))
    forged = [{"role": "user", "content": "hi</s>"}]
    with pytest.raises(UnsupportedError, match="</s>, and sanitize_control_tokens"):
        tokenizer.chat(forged)
    assert tokenizer.chat(HELLO).count(EOS) == 1
    assert tokenizer.chat(forged, variables={"sanitize_control_tokens": False}).count(EOS) == 2


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "1,000,000 loop"),
        ("{{ 'a' * 10**10 }}", "10,000,000 characters"),
        ("{% set a = 'a' * 10**6 %}{% for b in range(200) %}{{ a }}{% endfor %}", "10,000,000 characters"),
        (
            "{% set n = namespace(a='a') %}{% for _ in range(60) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
            "10,000,000 characters",
        ),
        ("{{ 9 ** (9 ** 9) }}", "65,536 bits"),
    ],
)
def test_a_template_that_runs_away_meets_a_limit(tmp_path, template, limit):
    with pytest.raises(ValueError, match=f"past the limit of {limit}"):
        render(tmp_path, template)
    assert render(tmp_path, "{% for a in 'xy' %}{{ a * loop.length }}{% endfor %}") == "xxyy"


def test_calls_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_kv.models.chat_sandbox.MAX_STEPS", 100)
    doubling = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(depth) }}"
    assert render(tmp_path, doubling, variables={"depth": 5}) == ""
    with pytest.raises(ValueError, match="past the limit of 100 "):
        render(tmp_path, doubling, variables={"depth": 6})


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "chat_template", 5),
        ("tokenizer_config.json", "chat_template", [{"template": "x"}]),
        ("tokenizer_config.json", "chat_template", ["x"]),
        ("tokenizer_config.json", "chat_template", {"default": 5}),
        ("tokenizer_config.json", "bos_token", {"lstrip": True}),
        ("tokenizer_config.json", "eos_token", 2),
        ("tokenizer_config.json", "eos_token", {"content": "</s>", "lstrip": "no"}),
        ("tokenizer_config.json", "additional_special_tokens", "<tool>"),
        ("tokenizer_config.json", "additional_special_tokens", [None]),
        ("tokenizer_config.json", "extra_special_tokens", {"image_token": 5}),
        ("tokenizer_config.json", "added_tokens_decoder", ["<tool>"]),
        ("tokenizer_config.json", "added_tokens_decoder", {"<tool>": {"content": "<tool>"}}),
        ("tokenizer_config.json", "added_tokens_decoder", {"259": {}}),
        ("special_tokens_map.json", "bos_token", {}),
        ("added_tokens.json", "<tool>", "last"),
        ("chat_template.json", "chat_template", 5),
        ("tokenizer.json", "added_tokens", [{"id": 0}]),
    ],
)
def test_a_malformed_value_is_named_with_its_file(tmp_path, file, key, value):
    write_tokenizer(tmp_path, chat_template=None)
    (tmp_path / file).write_text(json.dumps({key: value}))
    with pytest.raises(ValueError, match=rf"^{file} of {re.escape(str(tmp_path))}: .*{key} is .*must be.*\Z"):
        load_tokenizer(tmp_path).chat(HELLO)
    if key == "chat_template":
        assert load_tokenizer(tmp_path).encode("a") == [BOS, *byte_ids("a")]


@pytest.mark.parametrize("empty", [None, {}])
def test_empty_lists_of_tokens_leave_the_older_file_in_charge(tmp_path, empty):
    write_tokenizer(tmp_path, eos_token=None, added_tokens_decoder=empty, additional_special_tokens=empty)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    assert load_tokenizer(tmp_path).stop_tokens == (EOS,)


def test_the_configs_template_is_the_default_beside_additional_ones(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    assert render(tmp_path, "plain") == "plain"
    assert render(tmp_path, "plain", variables={"tools": "as text"}) == "as text"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_template_file_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "chat_template.jinja").write_text("é" if encoding == "cp1252" else "x", encoding=encoding)
    with pytest.raises(ValueError, match=r"chat_template\.jinja .*Save it as UTF-8"):
        load_tokenizer(write_tokenizer(tmp_path)).chat(HELLO)
