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

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def is_decode(self) -> bool:
        return self.tokens <= _DECODE_TOKENS

    @property
    def flops(self) -> int:
        """The operations of attention's two matmuls, over the query-key pairs that the causal mask leaves."""
        pairs = self.tokens * sum(self.lengths) - self.batch * self.tokens * (self.tokens - 1) // 2
        return 4 * pairs * self.heads * self.dim

    @property
    def live_bytes(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.dim * jnp.dtype(self.dtype).itemsize

    @property
    def cache_bytes(self) -> int:
        return self.live_bytes * self.batch * self.capacity // sum(self.lengths)

    @functools.cached_property
    def query(self) -> np.ndarray:
        """`[B, T, H, D]`, sharp enough that a wrong key shows in the output."""
        shape = (self.batch, self.tokens, self.heads, self.dim)
        return (3 * np.random.default_rng(0).standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))

    @functools.cached_property
    def sequence(self) -> np.ndarray:
        """Keys and values `[2, longest, K, D]`. Each row holds a prefix of them."""
        return _sequence((2, max(self.lengths), self.kv_heads, self.dim), self.dtype)

    @property
    def new(self) -> np.ndarray:
        """The new keys and values, `[2, B, T, K, D]`."""
        return np.stack([self.sequence[:, length - self.tokens : length] for length in self.lengths], axis=1)

    @functools.cached_property
    def expected(self) -> np.ndarray:
        """The output at each row's last token, `[B, H, D]`."""
        keys, values = self.sequence.astype(np.float32).swapaxes(1, 2)
        out = []
        for query, length in zip(self.query[:, -1].astype(np.float32), self.lengths, strict=True):
            scores = (
                query.reshape(self.kv_heads, -1, self.dim) @ keys[:, :length].swapaxes(1, 2) / self.dim**0.5
            )
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out.append((weights / weights.sum(-1, keepdims=True) @ values[:, :length]).reshape(query.shape))
        return np.stack(out)

    def check(self, name: str, out: np.ndarray, tolerance: float = TOLERANCES[None]) -> None:
        """`tolerance` is a share of the output's norm. The default admits plain bf16 arithmetic."""
        last = np.asarray(out).reshape(self.batch, -1, self.heads, self.dim)[:, -1]
        check_close(name, last, self.expected, tolerance, self)
