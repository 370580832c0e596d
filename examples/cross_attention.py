"""An encoder-decoder, as in Whisper or T5, written in Flax linen.

The encoder runs once, and `append` stores each decoder layer's keys and values for its output. Every step
then reads that cache with `append=False, causal=False`, and adds to a second cache for its self-attention.
"""

import flax.linen as nn
import jax
import numpy as np

import jax_kv
from jax_kv.linen import CachedAttention

VOCAB = 64
WIDTH = 32
HEADS = 4
LAYERS = 2
START = 0  # The token with which every answer begins.


class EncoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        normed = nn.RMSNorm(name="norm")(x)
        attention = CachedAttention(WIDTH, HEADS, rope=jax_kv.RoPE(), name="attention")
        attended, _ = attention(normed, None, mask=mask, causal=False)
        return x + attended + nn.relu(nn.Dense(WIDTH, name="mlp")(normed))


class DecoderBlock(nn.Module):
    def setup(self):
        self.norm = nn.RMSNorm()
        self.cross_norm = nn.RMSNorm()
        self.mlp = nn.Dense(WIDTH)
        self.attention = CachedAttention(WIDTH, HEADS, rope=jax_kv.RoPE())
        self.cross = CachedAttention(WIDTH, HEADS)  # No RoPE: the two texts' positions are unrelated.

    def __call__(self, x, cache, memory, layer):
        normed = self.norm(x)
        attended, cache = self.attention(normed, cache, layer=layer)
        x += attended + nn.relu(self.mlp(normed))
        attended, _ = self.cross(self.cross_norm(x), memory, layer=layer, append=False, causal=False)
        return x + attended, cache


class Model(nn.Module):
    def setup(self):
        self.embed = nn.Embed(VOCAB, WIDTH, embedding_init=nn.initializers.normal(4))
        self.encoder = [EncoderBlock() for _ in range(LAYERS)]
        self.decoder = [DecoderBlock() for _ in range(LAYERS)]
        self.head = nn.Dense(VOCAB)

    def encode(self, source, mask, capacity):
        """Gives an empty cache for the decoder's tokens, and the `memory` that its cross-attention reads."""
        x = self.embed(source)
        for block in self.encoder:
            x = block(x, mask)
        rows, length = source.shape
        memory = self.decoder[0].cross.init_cache(rows, length, num_layers=LAYERS)
        for layer, block in enumerate(self.decoder):
            memory = block.cross.append(x, memory, mask=mask, layer=layer)
        cache = self.decoder[0].attention.init_cache(rows, capacity, num_layers=LAYERS)
        return cache, memory

    def decode(self, tokens, cache, memory):
        x = self.embed(tokens)
        for layer, block in enumerate(self.decoder):
            x, cache = block(x, cache, memory, layer)
        return self.head(x), cache

    def __call__(self, source, mask, target):
        cache, memory = self.encode(source, mask, target.shape[1])
        logits, _ = self.decode(target, cache, memory)
        return logits


@jax.jit
def init(key):
    token = np.zeros((1, 1), np.int32)
    return Model().init(key, token, None, token)


@jax.jit(static_argnames="capacity")
def encode(variables, source, mask, capacity):
    return Model().apply(variables, source, mask, capacity, method="encode")


@jax.jit(donate_argnames="cache")  # The memory is only read, so it is neither donated nor returned.
def step(variables, tokens, cache, memory):
    logits, cache = Model().apply(variables, tokens, cache, memory, method="decode")
    return logits.argmax(-1), cache


def translate(variables, sources, count):
    """Gives `count` tokens for each of the sources, whose lengths may differ."""
    lengths = np.array([len(source) for source in sources])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = np.concatenate(sources)
    cache, memory = encode(variables, padded, mask, count)

    tokens = np.full((len(sources), 1), START, np.int32)
    answers = []
    for _ in range(count):
        tokens, cache = step(variables, tokens, cache, memory)
        answers.append(tokens)
    return np.hstack(answers).tolist()


def main():
    sources = [[3, 1, 4, 1, 5, 9, 2, 6], [27, 18, 28]]
    answers = translate(init(jax.random.key(0)), sources, 12)
    for source, answer in zip(sources, answers, strict=True):
        print(f"{source} -> {answer}")


if __name__ == "__main__":
    main()
