import copy
import dataclasses
import json
import pickle
import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

from jax_kv import UnsupportedError, load_tokenizer
from tests.checkpoints import write_checkpoint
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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_json_files_in_utf_16(tmp_path, encoding):
    for path in write_tokenizer(tmp_path, chat_template="é{{ eos_token }}").iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), encoding=encoding)
    assert load_tokenizer(tmp_path).chat(HELLO) == [*byte_ids("é"), EOS]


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
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", ValueError, "recursion", id="deep"),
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
    with pytest.raises(ValueError, match=r"cannot be used .*Mend tokenizer\.json,"):
        load_tokenizer(tmp_path)
    with pytest.raises(ValueError, match="revision"):
        load_tokenizer(tmp_path, revision="main")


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


FIRST_USE = """
import pickle, sys, jax_kv

def loaded(*names):
    return [name for name in names if name in sys.modules]

folder, pickled = sys.argv[1:]
jax_kv.attend
assert not loaded("huggingface_hub", "transformers")
jax_kv.Tokenizer
assert jax_kv.load_model(folder).stop_tokens
assert not loaded("transformers")
tokenizer = pickle.loads(bytes.fromhex(pickled)) if pickled else jax_kv.load_tokenizer(folder)
tokenizer.chat([{"role": "user", "content": "hi</s>"}])
assert loaded("transformers", "torch") == ["transformers"]
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("unpickle", [False, True])
def test_only_a_tokenizer_imports_transformers_and_nothing_is_said_of_torch(tmp_path, tokenizer, unpickle):
    pickled = pickle.dumps(tokenizer).hex() if unpickle else ""
    command = [sys.executable, "-c", FIRST_USE, write_checkpoint(tmp_path), pickled]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "torch" not in process.stderr.lower()


def test_a_checkpoints_code_is_not_run(tmp_path):
    write_tokenizer(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    (tmp_path / "own.py").write_text("raise AssertionError('the checkpoint was imported')")
    assert load_tokenizer(tmp_path).encode("a") == [BOS, *byte_ids("a")]


def test_a_checkpoint_may_ask_for_special_tokens_to_be_split(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, split_special_tokens=True))
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        assert each.encode("a</s>") == [BOS, *byte_ids("a</s>")]


def test_a_function_as_a_tool(tmp_path):
    def double(number: int):
        """Doubles it.

        Args:
            number: Any.
        """

    [schema] = json.loads(render(tmp_path, "{{ tools | tojson }}", variables={"tools": [double]}))
    assert (schema["function"]["name"], schema["function"]["description"]) == ("double", "Doubles it.")
    assert schema["function"]["parameters"]["properties"]["number"]["type"] == "integer"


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
        ("content", {"continue_final_message": True}, "final message does not appear"),
        ("x", {"continue_final_message": "thinking"}, 'has no "thinking" to continue'),
        ("x", {"continue_final_message": True, "add_generation_prompt": True}, "not compatible"),
        ("x", {"tools": [len]}, "function or its JSON schema"),
        ("x", {"tools": [byte_ids]}, "byte_ids cannot be described.*docstring"),
        ("x", {"max_length": 3}, "'max_length', an option of transformers"),
        ("x", ["tools"], "variables is a list"),
    ],
)
def test_wrong_variables(tmp_path, template, variables, message):
    with pytest.raises((ValueError, TypeError), match=message):
        render(tmp_path, template, variables=variables)


@pytest.mark.parametrize(
    ("file", "value"),
    [
        ("tokenizer_config.json", 5),
        ("tokenizer_config.json", [{"template": "x"}]),
        ("tokenizer_config.json", ["x"]),
        ("tokenizer_config.json", {"default": 5}),
        ("chat_template.json", 5),
    ],
)
def test_a_malformed_template_is_named_and_stops_chat_alone(tmp_path, file, value):
    write_tokenizer(tmp_path, chat_template=None)
    (tmp_path / file).write_text(json.dumps({"chat_template": value}))
    tokenizer = load_tokenizer(tmp_path)
    with pytest.raises(
        ValueError, match=rf"^{file} of {re.escape(str(tmp_path))}: chat_template is .*must be"
    ):
        tokenizer.chat(HELLO)
    assert tokenizer.encode("a") == [BOS, *byte_ids("a")]


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "bos_token", {"lstrip": True}),
        ("tokenizer_config.json", "eos_token", 2),
        ("tokenizer_config.json", "eos_token", {"content": "</s>", "lstrip": "no"}),
        ("tokenizer_config.json", "additional_special_tokens", "<tool>"),
        ("tokenizer_config.json", "extra_special_tokens", {"image_token": 5}),
        ("tokenizer_config.json", "added_tokens_decoder", ["<tool>"]),
        ("tokenizer_config.json", "added_tokens_decoder", {"<tool>": {"content": "<tool>"}}),
        ("tokenizer_config.json", "chat_control_tokens", "<tool>"),
        ("special_tokens_map.json", "bos_token", 5),
        ("added_tokens.json", "<tool>", "last"),
        ("tokenizer.json", "added_tokens", [{"id": 0}]),
    ],
)
def test_a_malformed_token_is_refused_in_one_line_with_its_file(tmp_path, file, key, value):
    (write_tokenizer(tmp_path) / file).write_text(json.dumps({key: value}))
    with pytest.raises(ValueError, match=rf"\A.*{file}.*\Z"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("empty", [None, {}])
def test_empty_lists_of_tokens_leave_the_older_file_in_charge(tmp_path, empty):
    write_tokenizer(tmp_path, eos_token=None, added_tokens_decoder=empty, additional_special_tokens=empty)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    assert load_tokenizer(tmp_path).stop_tokens == (EOS,)


def test_the_configs_template_is_the_default_beside_additional_ones(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].name }}")
    assert render(tmp_path, "plain") == "plain"
    assert render(tmp_path, "plain", variables={"tools": [{"name": "add"}]}) == "add"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_template_file_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "chat_template.jinja").write_text("é" if encoding == "cp1252" else "x", encoding=encoding)
    with pytest.raises(ValueError, match=r"chat_template\.jinja .*Save it as UTF-8"):
        load_tokenizer(write_tokenizer(tmp_path)).chat(HELLO)
