"""One step of attention as data that every contestant is given, and the answer that each must give."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

KINDS = {  # Kinds of cache, as options of `KVCache.create`.
    "pages of 64": {"page_size": 64},
    "pages of 16": {"page_size": 16},
    "ring": {"ring": True},
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
}
TOLERANCES = {None: 0.03, "int8": 0.06, "fp8": 0.2}  # For each value of `quantize`.
_DECODE_TOKENS = 16  # With more new tokens, the arithmetic is the limit and not the memory.


def check_close(name: str, got: np.ndarray, expected: np.ndarray, tolerance: float, work: object) -> None:
    error = np.linalg.norm(got.astype(np.float32) - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"{name} is off by {error:.2g} of the output (limit {tolerance}) on {work}.")


@functools.lru_cache(maxsize=8)  # Many workloads share a sequence, and a long one takes half a second.
def _sequence(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Workload:
    lengths: tuple[int, ...]  # Of each row, the new tokens included.
    capacity: int
    dtype: str = "bfloat16"
    tokens: int = 1  # New tokens in each row.
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    latent: int | None = None  # For MLA: only keys are stored, and a value is this many of a key's features.
    chunk: int | None = None  # For a packed step: the first row's new tokens, in place of `tokens`.

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    @property
    def counts(self) -> np.ndarray:
        """int32 `[B]`: each row's new tokens."""
        return np.array([self.chunk or self.tokens, *[self.tokens] * (self.batch - 1)], np.int32)

    @property
    def offsets(self) -> np.ndarray:
        """int32 `[B + 1]`: where each row's new tokens start if they lie end to end, and their number."""
        return np.cumsum([0, *self.counts], dtype=np.int32)

    @property
    def is_decode(self) -> bool:
        return bool(self.counts.max() <= _DECODE_TOKENS)

    @property
    def flops(self) -> int:
        """The operations of attention's two matmuls, over the query-key pairs that the causal mask leaves."""
        rows = zip(self.counts.tolist(), self.lengths, strict=True)
        pairs = sum(count * length - count * (count - 1) // 2 for count, length in rows)
        return 2 * pairs * self.heads * (self.dim + self.value_dim)

    @property
    def live_bytes(self) -> int:
        return self._parts * sum(self.lengths) * self.kv_heads * self.dim * jnp.dtype(self.dtype).itemsize

    @property
    def cache_bytes(self) -> int:
        return self.live_bytes * self.batch * self.capacity // sum(self.lengths)

    @property
    def _parts(self) -> int:
        return 1 if self.latent else 2

    @property
    def _step_shape(self) -> tuple[int, int]:
        return (1, int(self.offsets[-1])) if self.chunk else (self.batch, self.tokens)

    @functools.cached_property
    def query(self) -> np.ndarray:
        """`[B, T, H, D]`, or `[1, N, H, D]` if packed. It is sharp enough that a wrong key shows."""
        shape = (*self._step_shape, self.heads, self.dim)
        return (3 * np.random.default_rng(0).standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))

    @functools.cached_property
    def sequence(self) -> np.ndarray:
        """Keys and values `[2, longest, K, D]`, or for MLA just the keys. Each row holds a prefix of them."""
        return _sequence((self._parts, max(self.lengths), self.kv_heads, self.dim), self.dtype)

    @property
    def new(self) -> np.ndarray:
        """The new tokens of `sequence`, with their rows as in `query`: `[2, B, T, K, D]`."""
        rows = zip(self.counts, self.lengths, strict=True)
        packed = np.concatenate([self.sequence[:, length - count : length] for count, length in rows], axis=1)
        return packed.reshape(self._parts, *self._step_shape, self.kv_heads, self.dim)

    def _take_last(self, tokens: np.ndarray, width: int) -> np.ndarray:
        """Each row's last new token, `[B, H, width]`."""
        return np.asarray(tokens).reshape(self.offsets[-1], self.heads, width)[self.offsets[1:] - 1]

    @functools.cached_property
    def expected(self) -> np.ndarray:
        """The output at each row's last token, `[B, H, value_dim]`."""
        sequence = self.sequence.astype(np.float32).swapaxes(1, 2)
        keys = sequence[0]
        values = sequence[-1, ..., : self.value_dim]
        queries = self._take_last(self.query, self.dim).astype(np.float32)
        out = []
        for query, length in zip(queries, self.lengths, strict=True):
            scores = (
                query.reshape(self.kv_heads, -1, self.dim) @ keys[:, :length].swapaxes(1, 2) / self.dim**0.5
            )
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out.append(weights / weights.sum(-1, keepdims=True) @ values[:, :length])
        return np.reshape(out, (self.batch, self.heads, self.value_dim))

    def check(self, name: str, out: np.ndarray, tolerance: float = TOLERANCES[None]) -> None:
        """`tolerance` is a share of the output's norm. The default admits plain bf16 arithmetic."""
        check_close(name, self._take_last(out, self.value_dim), self.expected, tolerance, self)
