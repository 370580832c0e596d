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


def greedy_references(name, prompts):
    """For each prompt alone, transformers' greedy tokens and their logprobs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt in prompts:
        ids = torch.tensor([prompt])
        result = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = result.sequences[0, len(prompt) :]
        logprobs = torch.cat(result.logits).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        yield tokens.tolist(), logprobs.numpy()


def generate(model, prompts):
    with jax.default_matmul_precision("highest"):
        result = jax_kv.generate(model, prompts, max_new_tokens=NEW_TOKENS)
    return list(zip(result.tokens, result.logprobs, strict=True))


def test_smollm2_tokens_and_logprobs_in_a_ragged_batch_and_alone():
    model, prompts = jax_kv.load_model(SMOLLM2, dtype="float32"), prompts_for(SMOLLM2)
    assert len({len(prompt) for prompt in prompts}) == len(prompts)
    rows = zip(prompts, generate(model, prompts), greedy_references(SMOLLM2, prompts), strict=True)
    for prompt, batched, (expected_tokens, expected_logprobs) in rows:
        for tokens, logprobs in (batched, *generate(model, [prompt])):
            assert tokens == expected_tokens
            np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3, rtol=0)


@pytest.mark.exhaustive
def test_pythia_tokens():
    model, prompts = jax_kv.load_model(PYTHIA, dtype="float32"), prompts_for(PYTHIA)
    expected = [tokens for tokens, _ in greedy_references(PYTHIA, prompts)]
    assert [tokens for tokens, _ in generate(model, prompts)] == expected


@pytest.mark.exhaustive
@pytest.mark.kernel
def test_smollm2_in_bfloat16_through_the_interpreted_kernel():
    """The kernel may stray from XLA no further than rounding to bfloat16 takes XLA from float32."""
    tokens, steps = np.array([prompts_for(SMOLLM2)[1]]), 2
    xla = jax_kv.load_model(SMOLLM2, dtype="bfloat16", implementation="xla")
    _, begun = xla(tokens[:, :-steps], xla.init_cache(1, 32), last_only=True)

    def decode(model):
        cache, logprobs = begun, []
        for token in tokens[0, -steps:]:
            logits, cache = model([[token]], cache)
            logprobs.append(jax.nn.log_softmax(logits[0, 0]))
        return np.array(logprobs)

    plain = decode(xla)
    kernel = decode(jax_kv.load_model(SMOLLM2, dtype="bfloat16", implementation="pallas_interpret"))
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        exact = reference(torch.from_numpy(tokens)).logits[0, -steps:].log_softmax(-1).numpy()
    rounding = np.abs(plain - exact).max()
    assert rounding < 1
    assert np.abs(kernel - plain).max() <= 2 * rounding
    np.testing.assert_array_equal(kernel.argmax(-1), plain.argmax(-1))


@pytest.mark.exhaustive
def test_an_int8_cache_raises_perplexity_by_under_one_percent():
    plain, int8 = perplexities(2048, formats=(None, "int8")).values()
    assert plain != int8
    assert int8 < 1.01 * plain
