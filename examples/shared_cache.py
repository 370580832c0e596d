"""Layers that share a cache, as in Gemma 3n and YOCO.

Local layers, with a sliding window, alternate with global ones. Only the first of each kind stores keys and
values. The others pass `append=False`: they compute only their queries, which stand at the positions of the
tokens that were just stored, and read the keys and values of the first layer of their kind.
"""

from flax import nnx
from small_model import Model, generate_greedily

CAPACITY = 256
WINDOWS = [4, None, 4, None, 4, None]
SOURCES = [0, 1, 0, 1, 0, 1]  # The layer whose keys and values each layer reads.
STORED_LAYERS = max(SOURCES) + 1


class SharingModel(Model):
    def __init__(self, rngs):
        super().__init__(rngs, WINDOWS, embedding_std=4)

    def init_cache(self, rows, capacity, num_layers=STORED_LAYERS):
        return super().init_cache(rows, capacity, num_layers=num_layers)

    def hidden(self, x, cache, **options):
        for layer, (block, source) in enumerate(zip(self.blocks, SOURCES, strict=True)):
            x, cache = block(x, cache, layer=source, append=source == layer, **options)
        return x, cache


def main():
    model = SharingModel(nnx.Rngs(0))
    prompts = [[3, 1, 4, 1, 5, 9, 2, 6], [27, 18, 28]]
    answers, shared = generate_greedily(model, model.init_cache(2, CAPACITY), prompts, 12)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(f"{prompt} -> {answer}")
    apart = model.init_cache(2, CAPACITY, len(WINDOWS))
    print(f"The cache takes {shared.nbytes:,} bytes. With keys and values for each layer: {apart.nbytes:,}.")


if __name__ == "__main__":
    main()
