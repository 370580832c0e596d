"""Group relative policy optimisation (GRPO) with LoRA: SmolLM2 learns to answer sums briefly.

One jitted step samples a group of replies to each question, scores them, computes their logprobs again
without a cache, and updates the adapters. Nothing returns to the host but the figures that are printed.
It needs qwix, optax and orbax: `pip install qwix optax orbax-checkpoint`.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import qwix
from flax import nnx

import jax_kv

QUESTIONS = 2  # In each step.
GROUP = 8  # The replies to each question.
REPLY = 12  # The most tokens in a reply.
KL_WEIGHT = 0.02


def add_lora(model):
    provider = qwix.LoraProvider(module_path=".*/(query|value|up|down)", rank=8, alpha=16)
    # qwix calls the model once, to find its matmuls. The model that was passed is left as it is.
    return qwix.apply_lora_to_model(model, provider, np.zeros((1, 1), np.int32), None, rngs=nnx.Rngs(0))


def make_sums(tokenizer):
    """Gives every sum below 10: the questions' tokens, padded on the left, their mask and the answers."""
    pairs = [(a, b) for a in range(1, 9) for b in range(1, 10 - a)]
    prompts = [tokenizer.chat([{"role": "user", "content": f"What is {a} + {b}?"}]) for a, b in pairs]
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(prompts)
    answers = [tokenizer.encode(str(a + b), add_special_tokens=False)[-1] for a, b in pairs]
    return tokens, mask, np.array(answers, np.int32)


def score_replies(replies, written, answers):
    """Gives 1 for a reply that has the answer, and up to 1 more for being short as well."""
    correct = ((replies == answers[:, None]) & written).any(axis=1)
    return correct * (2 - written.mean(axis=1))


def compute_logprobs(model, prompts, mask, replies):
    """Gives each reply token's logprob. The prompts are not unembedded, since logits are large."""
    tokens = jnp.hstack([prompts, replies[:, :-1]])
    real = jnp.pad(mask, [(0, 0), (0, REPLY - 1)], constant_values=True)
    states, _ = model.hidden(tokens, None, mask=real)
    logits = model.unembed(states[:, -REPLY:])
    return -optax.softmax_cross_entropy_with_integer_labels(logits, replies)


@jax.jit(static_argnames=("graph", "optimizer"))
def step(graph, optimizer, frozen, adapters, optimizer_state, batch, key):
    prompts, mask, answers = (jnp.repeat(array, GROUP, axis=0) for array in batch)
    model = nnx.merge(graph, adapters, frozen)
    out = jax_kv.rollout(model, prompts, mask=mask, max_new_tokens=REPLY, temperature=1.0, key=key)
    written = jnp.arange(REPLY) < out.lengths[:, None]

    scores = score_replies(out.tokens, written, answers).reshape(-1, GROUP)
    advantages = jax.nn.standardize(scores, epsilon=1e-4).reshape(-1, 1)  # Relative to the reply's group.
    base = nnx.merge(graph, jax.tree.map(jnp.zeros_like, adapters), frozen)
    reference = compute_logprobs(base, prompts, mask, out.tokens)

    def compute_loss(adapters):
        current = compute_logprobs(nnx.merge(graph, adapters, frozen), prompts, mask, out.tokens)
        # Each batch is used once, so this ratio is 1 but for rounding, and needs no clipping.
        ratio = jnp.exp(jnp.where(written, current - out.logprobs, 0))
        log_ratio = jnp.where(written, reference - current, 0)
        kl = jnp.exp(log_ratio) - log_ratio - 1  # An estimate of the KL divergence from the base model.
        return (KL_WEIGHT * kl - ratio * advantages).mean(where=written)

    gradients = jax.grad(compute_loss)(adapters)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, adapters)
    adapters = optax.apply_updates(adapters, updates)
    return adapters, optimizer_state, scores.mean(), out.lengths.mean()


def train(model, data, steps, learning_rate):
    """Updates the model's adapters, and gives each step's mean reward."""
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))
    state = optimizer.init(adapters)
    rng = np.random.default_rng(0)
    history = []
    for number, key in enumerate(jax.random.split(jax.random.key(0), steps), start=1):
        chosen = rng.choice(len(data[0]), QUESTIONS)
        batch = [array[chosen] for array in data]
        adapters, state, reward, length = step(graph, optimizer, frozen, adapters, state, batch, key)
        history.append(float(reward))
        print(f"step {number}: reward {reward:.2f}, {length:.1f} tokens a reply", flush=True)
    nnx.update(model, adapters)
    return history


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--out", type=pathlib.Path, help="a new folder for the adapters")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists already")

    model = add_lora(jax_kv.load_model(options.model))
    tokenizer = jax_kv.load_tokenizer(options.model)
    history = train(model, make_sums(tokenizer), options.steps, options.learning_rate)
    if options.out:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(options.out.resolve(), nnx.state(model, nnx.LoRAParam))

    question = tokenizer.chat([{"role": "user", "content": "What is 3 + 4?"}])
    reply = jax_kv.generate(model, [question], max_new_tokens=REPLY).tokens[0]
    print(f"What is 3 + 4? {tokenizer.decode(reply)!r}")
    return model, history


if __name__ == "__main__":
    trained, history = main()  # `python -i examples/grpo.py` leaves these to look at.
