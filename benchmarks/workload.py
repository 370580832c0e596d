"""One step of attention as data that every contestant is given, and the answer that each must give."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    lengths: tuple[int, ...]  # Of each row, the new tokens included.
    capacity: int
    dtype: str = "bfloat16"
    tokens: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    @property
    def batch(self) -> int:
        return len(self.lengths)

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
        shape = (2, max(self.lengths), self.kv_heads, self.dim)
        return np.random.default_rng(1).standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype))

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

    def check(self, name: str, out: np.ndarray, tolerance: float = 0.03) -> None:
        """`tolerance` is a share of the output's norm. The default admits plain bf16 arithmetic."""
        got = np.asarray(out, np.float32).reshape(self.query.shape)[:, -1]
        error = np.linalg.norm(got - self.expected) / np.linalg.norm(self.expected)
        if not error <= tolerance:
            raise AssertionError(f"{name} is off by {error:.2g} of the output (limit {tolerance}) on {self}.")
