"""Continuous batching with chunked prefill, as in vLLM, around one compiled step.

Requests wait in a queue for a row of a paged cache. Each step has a budget of tokens: one for every row that
is decoding, and the rest for pieces of prompts. They are packed end to end, and `cu_seqlens` says whose they
are. Its values change from step to step but no shape does, so the step is compiled once.
"""

import collections
import dataclasses

import jax
import numpy as np
from flax import nnx

import jax_kv
from jax_kv.nnx import CachedAttention

VOCAB, WIDTH, LAYERS = 64, 32, 2
ROWS, TOKEN_BUDGET = 3, 16
CAPACITY, PAGE_SIZE, NUM_PAGES = 64, 16, 6  # Half of what three full rows would take.


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = CachedAttention(WIDTH, 4, num_kv_heads=2, rope=jax_kv.RoPE(), rngs=rngs)
        self.mlp = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x, cache, **options):
        normed = self.norm(x)
        attended, cache = self.attention(normed, cache, **options)
        return x + attended + nnx.relu(self.mlp(normed)), cache


class Model(nnx.Module):
    """A small transformer with random weights."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def init_cache(self, rows, capacity, **options):
        return self.blocks[0].attention.init_cache(rows, capacity, num_layers=LAYERS, **options)

    def __call__(self, tokens, cache, cu_seqlens):
        """From packed tokens `[N]` to the logits after each row's last, `[ROWS, VOCAB]`."""
        x = self.embed(tokens[None])
        for layer, block in enumerate(self.blocks):
            x, cache = block(x, cache, layer=layer, cu_seqlens=cu_seqlens)
        return self.head(x[0, cu_seqlens[1:] - 1]), cache


@jax.jit(donate_argnames="cache")
def step(model, cache, retired, tokens, cu_seqlens):
    """Returns the retired rows' pages to the pool, reads the tokens, and picks each row's next one."""
    logits, cache = model(tokens, cache.reset(retired), cu_seqlens)
    return logits.argmax(-1), cache


@dataclasses.dataclass
class Request:
    name: str
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # How many of its tokens the model has read.

    @property
    def unread(self):
        return (self.prompt + self.answer)[self.cached :]

    @property
    def pages(self):
        """The most that it will need."""
        return -(-(len(self.prompt) + self.max_new_tokens) // PAGE_SIZE)


def admit(queue, running):
    """First come, first served, while there is a free row and the pool can see everyone through."""
    for row in range(ROWS):
        promised = sum(request.pages for request in running.values())
        if queue and row not in running and promised + queue[0].pages <= NUM_PAGES:
            running[row] = queue.popleft()


def schedule(running):
    """Each row's tokens for this step. Decoding goes first, so that a long prompt holds up no answer."""
    chunks, budget = [[] for _ in range(ROWS)], TOKEN_BUDGET
    for row in sorted(running, key=lambda row: not running[row].answer):
        chunks[row] = running[row].unread[:budget]
        budget -= len(chunks[row])
    return chunks


def serve(model, requests):
    """Fills in each request's answer. Yields each step's work, as `{row: (request, number of tokens)}`."""
    if any(request.pages > CAPACITY // PAGE_SIZE for request in requests):
        raise ValueError(f"A prompt and its answer must fit in {CAPACITY} tokens.")
    cache = model.init_cache(ROWS, CAPACITY, page_size=PAGE_SIZE, num_pages=NUM_PAGES)
    queue, running = collections.deque(requests), {}
    while queue or running:
        retired = np.array([row not in running for row in range(ROWS)])
        admit(queue, running)
        chunks = schedule(running)

        cu_seqlens = np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        tokens = np.zeros(TOKEN_BUDGET, np.int32)  # What follows the last row's tokens is padding.
        tokens[: cu_seqlens[-1]] = [token for chunk in chunks for token in chunk]
        picked, cache = step(model, cache, retired, tokens, cu_seqlens)
        yield {row: (request, len(chunks[row])) for row, request in running.items()}

        picked = picked.tolist()
        for row, request in list(running.items()):
            request.cached += len(chunks[row])
            if not request.unread:  # In the middle of a prompt, the model's pick is of no use.
                request.answer.append(picked[row])
            if len(request.answer) == request.max_new_tokens:
                del running[row]


def main():
    rng = np.random.default_rng(0)
    sizes = {"A": (5, 10), "B": (40, 4), "C": (3, 3), "D": (34, 5), "E": (9, 6), "F": (18, 2)}
    requests = [
        Request(name, rng.integers(VOCAB, size=length).tolist(), count)
        for name, (length, count) in sizes.items()
    ]
    print("Each step's packed tokens, by request (prefill in capitals, padding as dots):")
    for work in serve(Model(nnx.Rngs(0)), requests):
        runs = (work[row] for row in sorted(work))
        packed = "".join((each.name.lower() if each.answer else each.name) * count for each, count in runs)
        print("   ", packed.ljust(TOKEN_BUDGET, "."))
    for request in requests:
        print(f"{request.name}: {len(request.prompt):2} tokens of prompt, then {request.answer}")


if __name__ == "__main__":
    main()
