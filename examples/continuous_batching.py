"""Continuous batching with chunked prefill, as in vLLM, around one compiled step.

Requests wait in a queue for a row of a paged cache. Each step has a budget of tokens: one for every row that
is decoding, and the rest for pieces of prompts. They are packed end to end, and `cu_seqlens` gives each row's
share. The offsets change from step to step but no shape does, so the step is compiled once.
"""

import collections
import dataclasses
import math

import jax
import numpy as np
from flax import nnx
from small_model import VOCAB, Model

ROWS = 3
TOKEN_BUDGET = 16
CAPACITY = 64
PAGE_SIZE = 16
NUM_PAGES = 6  # Half of what three full rows would take.


@jax.jit(donate_argnames="cache")
def step(model, cache, retired, tokens, cu_seqlens):
    """Returns the retired rows' pages to the pool, reads the tokens, and picks each row's next token."""
    cache = cache.reset(retired)
    x, cache = model.hidden(model.embed(tokens[None]), cache, cu_seqlens=cu_seqlens)
    last_of_each_row = x[0, cu_seqlens[1:] - 1]
    return model.head(last_of_each_row).argmax(-1), cache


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
        """The most pages that the request will need."""
        return math.ceil((len(self.prompt) + self.max_new_tokens) / PAGE_SIZE)


def admit(queue, running):
    """Starts requests in order, while a row is free and every running request could have all its pages."""
    for row in range(ROWS):
        promised = sum(request.pages for request in running.values())
        if queue and row not in running and promised + queue[0].pages <= NUM_PAGES:
            running[row] = queue.popleft()


def schedule(running):
    """Gives each row its chunk for this step. Decoding goes first, so a long prompt holds up no answer."""
    chunks = [[] for _ in range(ROWS)]
    budget = TOKEN_BUDGET
    for row in sorted(running, key=lambda row: not running[row].answer):
        chunks[row] = running[row].unread[:budget]
        budget -= len(chunks[row])
    return chunks


def serve(model, requests):
    """Fills in each request's answer. Yields each step's work, as `{row: (request, number of tokens)}`."""
    if any(request.pages > CAPACITY // PAGE_SIZE for request in requests):
        raise ValueError(f"A prompt and its answer must fit in {CAPACITY} tokens.")
    cache = model.init_cache(ROWS, CAPACITY, page_size=PAGE_SIZE, num_pages=NUM_PAGES)
    queue = collections.deque(requests)
    running = {}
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
        packed = ""
        for row in sorted(work):
            request, count = work[row]
            letter = request.name.lower() if request.answer else request.name
            packed += letter * count
        print("   ", packed.ljust(TOKEN_BUDGET, "."))
    for request in requests:
        print(f"{request.name}: {len(request.prompt):2} tokens of prompt, then {request.answer}")


if __name__ == "__main__":
    main()
