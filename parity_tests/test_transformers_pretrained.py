"""Published models beside transformers, and through the kernel."""

import jax
import numpy as np
import pytest
import torch
import transformers

import jax_kv
from benchmarks.perplexity import perplexities
from benchmarks.pretrained import PYTHIA, SMOLLM2

pytestmark = pytest.mark.download

TEXTS = ["Once upon a time", "def fibonacci(n):\n    if n < 2:", "The capital of France is"]
NEW_TOKENS = 24


def prompts_for(name):
    return transformers.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]


def load_reference(name, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **changes)


def reference_logprobs(reference, ids, last):
    """transformers' distributions after each of the `last` final ids."""
    with torch.no_grad():
        return reference(torch.tensor([ids]), logits_to_keep=last).logits[0].log_softmax(-1).numpy()


def generate(model, prompts):
    with jax.default_matmul_precision("highest"):
        result = jax_kv.generate(model, prompts, max_new_tokens=NEW_TOKENS, stop_tokens=[])
    return list(zip(prompts, result.tokens, result.logprobs, strict=True))


def test_smollm2_tokens_and_logprobs_in_a_ragged_batch_and_alone():
    model = jax_kv.load_model(SMOLLM2, dtype="float32")
    reference = load_reference(SMOLLM2)
    prompts = prompts_for(SMOLLM2)
    assert len({len(prompt) for prompt in prompts}) == len(prompts)
    for prompt, tokens, logprobs in generate(model, prompts) + generate(model, prompts[:1]):
        # If each token is transformers' best after those before it, they are all its greedy tokens.
        expected = reference_logprobs(reference, prompt + tokens[:-1], NEW_TOKENS)
        assert tokens == expected.argmax(-1).tolist()
        np.testing.assert_allclose(logprobs, expected.max(-1), atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_pythia_tokens():
    reference = load_reference(PYTHIA)
    for prompt, tokens, _ in generate(jax_kv.load_model(PYTHIA, dtype="float32"), prompts_for(PYTHIA)):
        assert tokens == reference_logprobs(reference, prompt + tokens[:-1], NEW_TOKENS).argmax(-1).tolist()


@pytest.mark.exhaustive
@pytest.mark.kernel
def test_smollm2_in_bfloat16_through_the_interpreted_kernel(tmp_path):
    """The kernel may stray from XLA no further than rounding to bfloat16 takes XLA from float32.

    The model is cut to its first layers, since the interpreter's cost is the same for each.
    """
    reference = load_reference(SMOLLM2, num_hidden_layers=4)
    reference.save_pretrained(tmp_path)
    ids = prompts_for(SMOLLM2)[1]
    steps = 2
    xla = jax_kv.load_model(tmp_path, dtype="bfloat16", implementation="xla")
    _, begun = xla([ids[:-steps]], xla.init_cache(1, 32), last_only=True)

    def decode(model):
        cache = begun
        logprobs = []
        for token in ids[-steps:]:
            logits, cache = model([[token]], cache)
            logprobs.append(jax.nn.log_softmax(logits[0, 0]))
        return np.array(logprobs)

    plain = decode(xla)
    kernel = decode(jax_kv.load_model(tmp_path, dtype="bfloat16", implementation="pallas_interpret"))
    rounding = np.abs(plain - reference_logprobs(reference, ids, steps)).max()
    assert rounding < 1
    assert np.abs(kernel - plain).max() <= 2 * rounding
    np.testing.assert_array_equal(kernel.argmax(-1), plain.argmax(-1))


@pytest.mark.exhaustive
def test_an_int8_cache_raises_perplexity_by_under_one_percent():
    plain, int8 = perplexities(512, formats=(None, "int8")).values()
    assert plain != int8
    assert int8 < 1.01 * plain
