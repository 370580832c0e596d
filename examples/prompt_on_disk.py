"""A long prompt that is read once, and kept on disk for later processes.

`save_cache` writes only the tokens that the cache holds, so the reader chooses its own capacity and kind.
Here it loads them into pages, and forks the row with `take`: several questions share one copy of the prompt.
The file does not say which model wrote it, so keep it with the weights that did.
"""

import pathlib
import tempfile

import numpy as np
from flax import nnx
from small_model import VOCAB, Model, generate_greedily, pick_next_token

import jax_kv

CAPACITY = 256
PAGE_SIZE = 16
NUM_PAGES = 24


def save_prompt(model, prompt, path):
    _, cache = pick_next_token(model, model.init_cache(1, len(prompt)), np.array([prompt]))
    jax_kv.save_cache(path, cache)


def answer(model, path, questions, count):
    """Gives `count` tokens after the saved prompt and each of the questions, and the cache."""
    cache = jax_kv.load_cache(path, capacity=CAPACITY, page_size=PAGE_SIZE, num_pages=NUM_PAGES)
    forks = cache.take([0] * len(questions))
    return generate_greedily(model, forks, questions, count)


def main():
    model = Model(nnx.Rngs(0))
    prompt = np.random.default_rng(0).integers(VOCAB, size=200).tolist()
    questions = [[3, 1, 4, 1, 5], [27, 18], [16, 18, 3]]
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "prompt.safetensors")
        save_prompt(model, prompt, path)
        print(f"Saved {len(prompt)} tokens in {path.stat().st_size:,} bytes.")
        answers, cache = answer(model, path, questions, 8)
    for question, tokens in zip(questions, answers, strict=True):
        print(f"prompt + {question} -> {tokens}")
    used = NUM_PAGES - int(cache.free_pages)
    print(f"Rows of {cache.lengths.tolist()} tokens lie on {used} pages of {PAGE_SIZE}.")


if __name__ == "__main__":
    main()
