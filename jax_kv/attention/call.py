"""The checked arguments of one call of `attend`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_kv.backends.operands import Scoring


class Call(NamedTuple):
    query: Array  # [B, T, H, D]
    key: Array  # [B, T, K, D]
    value: Array  # [B, T, K, D]
    mask: Array | None  # [B, T], in the dtype that it came in
    scoring: Scoring
    window: Array | None  # int32 []
    sinks: Array | None  # float32 [H]

    @property
    def real(self) -> Array:
        """bool `[B, T]`: the tokens that are not padding."""
        return jnp.ones(self.key.shape[:2], bool) if self.mask is None else self.mask.astype(bool)

    @property
    def valid(self) -> Array:
        """bool `[B]`: the rows whose arguments make sense. Traced ones could not raise when checked."""
        valid = jnp.ones(len(self.key), bool)
        for positive in (self.window, self.scoring.softcap):
            if positive is not None:
                valid &= positive > 0
        if self.mask is not None and self.mask.dtype != bool:
            valid &= ((self.mask == 0) | (self.mask == 1)).all(1)
        return valid
