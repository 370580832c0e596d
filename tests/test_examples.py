"""Runs each script of `examples/`, and checks what it computes against a dense version with no cache.

The dense versions read the whole text afresh for every token, in float64, and share no code with the library.
"""

import ast
import functools
import importlib.util
import itertools
import pathlib

import jax
import numpy as np
import pytest
from flax import nnx

import jax_kv
from tests import dense
from tests.checkpoints import write_checkpoint
from tests.product.tokenizer_files import VOCAB, tokenizer_spec, write_tokenizer

ROOT = pathlib.Path(__file__).parent.parent
FILES = sorted(ROOT.glob("examples/*.py"))
PROMPTS = [[5, 60, 2, 33, 7, 7, 41, 12], [9, 20, 51]]
PADDED = np.array([PROMPTS[0], [0] * 5 + PROMPTS[1]])
MASK = PADDED > 0

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-5)


@pytest.fixture(autouse=True)
def _scripts_find_their_model(monkeypatch):
    """Python puts a script's own folder on the path."""
    monkeypatch.syspath_prepend(ROOT / "examples")


def run_script(name):
    """Runs the script as a program, and gives its namespace."""
    spec = importlib.util.spec_from_file_location("__main__", ROOT / "examples" / f"{name}.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def perturb_weights(model):
    """Biases start at 0 and scales at 1, which would hide a mistake in either."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: np.float32(np.asarray(x) + rng.normal(0, 0.1, x.shape)), model)


def block(p, x, sees, positions, stored=None):
    normed = dense.rms_norm(p["norm"], x)
    attended = dense.layer(p["attention"], normed, sees, positions, stored)
    return x + attended + np.maximum(dense.linear(p["mlp"], normed), 0)


def next_logits(p, tokens):
    x = p["embed"]["embedding"][tokens]
    for each in p["blocks"].values():
        x = block(each, x, dense.causal(len(x)), range(len(x)))
    return dense.linear(p["head"], x[-1])


def greedy(logits, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits(text).argmax()))
    return text[len(prompt) :]


def make_model_and_oracle(script):
    """Gives a model of the script's, and the dense function from a text to its next logits."""
    model = perturb_weights(script.Model(nnx.Rngs(0)))
    return model, functools.partial(next_logits, dense.parameters(model))


def test_continuous_batching(capsys):
    script = run_script("continuous_batching")
    assert "AAAAABBBBBBBBBBB\n    aBBBBBBBBBBBBBBB\n" in capsys.readouterr().out
    assert script.step._cache_size() == 1
    model, logits = make_model_and_oracle(script)
    rng = np.random.default_rng(1)
    sizes = [(2, 20), (45, 9), (50, 14), (1, 1), (17, 8), (3, 6), (33, 3)]
    requests = [script.Request("", rng.integers(64, size=n).tolist(), count) for n, count in sizes]
    steps = [
        [(bool(request.answer), count) for request, count in work.values() if count]
        for work in script.serve(model, requests)
    ]
    assert [each.answer for each in requests] == [
        greedy(logits, each.prompt, each.max_new_tokens) for each in requests
    ]
    assert any((True, 1) in work and (False, 15) in work for work in steps)  # Decode and prefill in one step.
    assert max(map(len, steps)) == script.ROWS


def test_tree_speculation(capsys):
    script = run_script("tree_speculation")
    assert "40 tokens from" in capsys.readouterr().out
    model, logits = make_model_and_oracle(script)
    prompt = PROMPTS[0][:6]
    expected = greedy(logits, prompt, 61)

    tokens, branches = script.generate(model, model, prompt, 61)
    assert (tokens, branches) == (expected, [(0, 0, 0)] * 15)

    rough = jax.tree.map(lambda weight: np.round(weight * 5) / 5, model)
    tokens, branches = script.generate(model, rough, prompt, 61)
    assert tokens == expected
    assert () in branches  # Every draft was wrong.
    assert any(len(branch) > 1 and any(branch) for branch in branches)  # Not only the first choices.


def test_cross_attention(capsys):
    script = run_script("cross_attention")
    assert capsys.readouterr().out.count("->") == 2
    variables = perturb_weights(script.init(jax.random.key(0)))
    p = dense.parameters(variables)

    def logits(source, target):
        memory = p["embed"]["embedding"][source]
        x = p["embed"]["embedding"][target]
        for each in (p["encoder_0"], p["encoder_1"]):
            memory = block(each, memory, True, range(len(memory)))
        for each in (p["decoder_0"], p["decoder_1"]):
            x = block(each, x, dense.causal(len(x)), range(len(x)))
            stored = dense.key_and_value(each["cross"], memory)
            x = x + dense.layer(each["cross"], dense.rms_norm(each["cross_norm"], x), stored=stored)
        return dense.linear(p["head"], x[-1])

    expected = [greedy(functools.partial(logits, source), [script.START], 12) for source in PROMPTS]
    assert script.translate(variables, PROMPTS, 12) == expected

    got = jax.jit(script.Model().apply)(variables, PADDED, MASK, np.array([[1, 2], [3, 4]]))
    assert_close(got[:, -1], [logits(PROMPTS[0], [1, 2]), logits(PROMPTS[1], [3, 4])])


def test_image_prefix(capsys):
    script = run_script("image_prefix")
    assert capsys.readouterr().out.count("# # # # # # . . . . . . .") == 4
    model = perturb_weights(script.ImageModel(nnx.Rngs(0)))
    p = dense.parameters(model)
    images = np.random.default_rng(1).normal(size=(2, 8, 8, 3)).astype(np.float32)

    def states(answer):
        first, second = (
            dense.linear(
                p["embed_patches"], [image[i : i + 4, j : j + 4].ravel() for i in (0, 4) for j in (0, 4)]
            )
            for image in images
        )
        table = p["embed"]["embedding"]
        x = np.concatenate([table[[8, 2]], first, table[[30]], second, table[[6, 11, *answer]]])
        sees = dense.causal(len(x))
        sees[2:6, 2:6] = sees[7:11, 7:11] = True
        for each in p["blocks"].values():
            before = x
            x = block(each, x, sees, range(len(x)))
        return dense.rms_norm(each["norm"], before), x

    parts = [np.array([8, 2]), images[0], np.array([30]), images[1], np.array([6, 11])]
    expected = greedy(lambda answer: dense.linear(p["head"], states(answer)[1][-1]), [], 24)
    assert script.describe(model, parts, 24) == expected

    # A wrong mask would hardly change the answer, but would change the last layer's keys.
    _, cache = script.prefill(model, model.init_cache(1, script.CAPACITY), parts)
    keys, _ = dense.key_and_value(p["blocks"][1]["attention"], states([])[0], range(13))
    assert_close(cache.read(1)[0][0, :13], keys)


def test_shared_cache(capsys):
    script = run_script("shared_cache")
    assert "The cache takes" in capsys.readouterr().out
    model = perturb_weights(script.SharingModel(nnx.Rngs(0)))
    p = dense.parameters(model)

    def logits(tokens):
        x = p["embed"]["embedding"][tokens]
        positions = range(len(tokens))
        stored = []
        masks = np.triu(dense.causal(len(x)), -3), dense.causal(len(x))
        for layer, each in p["blocks"].items():
            if layer < 2:
                stored.append(
                    dense.key_and_value(each["attention"], dense.rms_norm(each["norm"], x), positions)
                )
            x = block(each, x, masks[layer % 2], positions, stored[layer % 2])
        return dense.linear(p["head"], x[-1])

    answers, _ = script.generate_greedily(model, model.init_cache(2, script.CAPACITY), PROMPTS, 20)
    assert answers == [greedy(logits, prompt, 20) for prompt in PROMPTS]

    got, _ = jax.jit(script.Model.__call__)(model, PADDED, model.init_cache(2, script.CAPACITY), mask=MASK)
    assert_close(got[:, -1], [logits(prompt) for prompt in PROMPTS])


def test_mla(capsys):
    script = run_script("mla")
    assert "the rows hold [24, 24] tokens" in capsys.readouterr().out
    layer = script.LatentAttention(nnx.Rngs(1))
    p = dense.parameters(layer)
    positions = range(24)

    def unabsorbed(x):
        query = dense.linear(p["query_up"], dense.rms_norm(p["query_norm"], dense.linear(p["query_down"], x)))
        query[..., script.CONTENT :] = dense.rope(query[..., script.CONTENT :], positions)
        latent = dense.rms_norm(p["latent_norm"], dense.linear(p["latent_down"], x))
        rotary = dense.rope(dense.linear(p["key_rotary"], x), positions).repeat(script.HEADS, 1)
        key = np.concatenate([dense.linear(p["key_up"], latent), rotary], -1)
        heads = dense.attention(query, key, dense.linear(p["value_up"], latent), dense.causal(24))
        return dense.linear(p["out"], heads, 2)

    x = np.random.default_rng(1).normal(size=(2, 24, script.WIDTH)).astype(np.float32)
    y, cache = script.prefill_and_decode(layer, x, 16)
    assert_close(y, [unabsorbed(row) for row in x])
    assert cache.nbytes < 1.1 * 2 * script.CAPACITY * (script.LATENT + script.ROTARY) * 4


def test_prompt_on_disk(capsys, tmp_path):
    script = run_script("prompt_on_disk")
    assert "lie on 18 pages" in capsys.readouterr().out  # The prompt's 12 full pages, and two for each row.
    model, logits = make_model_and_oracle(script)
    prompt = np.random.default_rng(1).integers(64, size=200).tolist()
    questions = [[8] * 5, [2], [40, 9, 7]]
    script.save_prompt(model, prompt, tmp_path / "prompt")
    answers, cache = script.answer(model, tmp_path / "prompt", questions, 8)
    assert answers == [greedy(logits, prompt + question, 8) for question in questions]

    # An error in a long prompt changes few tokens, but the last layer's keys show what the first has read.
    p = dense.parameters(model)
    text = prompt + questions[1] + answers[1][:-1]
    first, last = p["blocks"].values()
    positions = range(len(text))
    x = block(first, p["embed"]["embedding"][text], dense.causal(len(text)), positions)
    keys, _ = dense.key_and_value(last["attention"], dense.rms_norm(last["norm"], x), positions)
    assert_close(cache.read(1)[0][1, : len(text)], keys)


@pytest.mark.exhaustive
@pytest.mark.download
def test_constrained_decoding(capsys):
    run_script("constrained_decoding")
    assert capsys.readouterr().out.splitlines() == [
        "The Berlin Wall fell. {'continent': 'Europe', 'year': 1989}",
        "Tokyo first held the Olympic Games. {'continent': 'Asia', 'year': 1964}",
    ]


def test_the_token_table_allows_every_way_to_spell_an_answer_and_no_other():
    script = importlib.import_module("constrained_decoding")
    texts = ["", "a", "b", "c", "ab", "bc", "ca", "abc", "cc"]
    answers = {"aba", "abc", "aca", "acc", "ca", "cc"}
    table = script.build_token_table(script.build_automaton([["ab", "ac", "c"], ["a", "c"]]), texts, 0)
    for count in range(1, 4):
        for tokens in itertools.product(range(1, len(texts)), repeat=count):
            state = functools.reduce(lambda at, token: table[at, token] if at >= 0 else -1, [*tokens, 0], 0)
            assert (state >= 0) == ("".join(texts[token] for token in tokens) in answers)


@pytest.mark.exhaustive
def test_grpo(tmp_path, monkeypatch):
    """A tiny model cannot learn to add, so to its tokenizer every digit is a 7."""
    sevens = {"normalizer": {"type": "Replace", "pattern": {"Regex": "[0-9]"}, "content": "7"}}
    folder = write_checkpoint(tmp_path / "model", vocab_size=VOCAB, hidden_size=64)
    write_tokenizer(folder, spec=tokenizer_spec() | sevens)
    # Depending on the key, the reward takes off after 20 to 80 steps.
    options = f"--steps 100 --learning-rate 0.003 --model {folder} --out {tmp_path / 'adapters'}"
    monkeypatch.setattr("sys.argv", ["grpo.py", *options.split()])
    script = run_script("grpo")
    assert np.mean(script.history[:5]) < 0.3
    assert np.mean(script.history[-10:]) > 0.6
    assert script.step._cache_size() == 1

    _, adapters, rest = nnx.split(script.trained, nnx.LoRAParam, ...)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(adapters))  # Half of them began as zeros.
    jax.tree.map(np.testing.assert_array_equal, rest, nnx.state(jax_kv.load_model(folder)))
    with script.ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(tmp_path / "adapters", jax.tree.map(jax.numpy.zeros_like, adapters))
    jax.tree.map(np.testing.assert_array_equal, saved, adapters)


@pytest.mark.parametrize("script", FILES, ids=lambda script: script.name)
def test_a_script_is_tested_and_listed_and_uses_only_the_public_interface(script):
    assert f"test_{script.stem}" in globals() or script.stem == "small_model"
    assert f"(../examples/{script.name})" in (ROOT / "docs" / "examples.md").read_text()
    nodes = list(ast.walk(ast.parse(script.read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    local = ("jax_kv", "examples", "tests", *(file.stem for file in FILES))
    ours = {module for module in modules if module.startswith(local)}
    assert ours <= {"jax_kv", "jax_kv.nnx", "jax_kv.linen", "small_model"}
