"""How the product of a query and a key becomes a logit, and how softmaxes over different keys merge."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks

HIGHEST_CAP = 2.0**60  # A soft cap that changes no score. With a much higher cap, score / cap underflows.
FLOOR = -1e38  # The running maximum of a softmax starts here: finite, so that no inf - inf arises.


class Scoring(NamedTuple):
    """The options that change a score. `logits` defines them for XLA, in training and in the backward pass.

    The kernels apply those that they list as `Backend.features`, in `backends/gpu/softmax.py` and
    `backends/cpu/native/scoring.h`. An option is None when it is not in use.
    """

    scale: Array  # float32 [1]
    softcap: Array | None = None  # float32 [1]
    slopes: Array | None = None  # ALiBi's: float32 [B, H] once `normalise` has run

    @classmethod
    def create(
        cls,
        query_shape: tuple[int, ...],
        scale: ArrayLike | None,
        softcap: ArrayLike | None,
        slopes: ArrayLike | None,
        scale_name: str = "scale",
    ) -> "Scoring":
        """Checks a caller's options, for queries of shape `[B, T, H, D]`."""
        batch, _, heads, dim = query_shape
        if slopes is not None:
            slopes = check_per_head("alibi_slopes", slopes, (heads,), (batch, heads))
        scale = checks.number(scale_name, dim**-0.5 if scale is None else scale)[None]
        if softcap is not None:
            softcap = checks.number("softcap", softcap, positive=True)[None]
        return cls(scale, softcap, slopes)

    @property
    def features(self) -> frozenset[str]:
        """The names of the options that are in use."""
        return frozenset(name for name, value in self._asdict().items() if value is not None) - {"scale"}

    @property
    def may_use_distance(self) -> bool:
        """False only if `logits` is known to ignore its `distance`, which then need not be right."""
        return not self.features <= {"softcap"}

    def normalise(self, batch: int, heads: int) -> "Scoring":
        """The form that `Backend.attend` takes. The GPU's own step does without it, to save launches."""
        softcap = self.softcap
        if softcap is not None:
            softcap = jnp.minimum(softcap, HIGHEST_CAP)
        slopes = self.slopes
        if slopes is not None:
            slopes = jnp.broadcast_to(slopes, (batch, heads)).astype(jnp.float32)
        return self._replace(softcap=softcap, slopes=slopes)

    def logits(self, products: Array, distance: Array, slopes: Array | None) -> Array:
        """`distance` is the query's position less the key's; `slopes` are laid out like `products`."""
        logits = products * self.scale[0]
        if self.softcap is not None:
            logits = self.softcap[0] * jnp.tanh(logits * (1 / self.softcap[0]))
        if slopes is not None:
            logits -= slopes * jnp.abs(distance.astype(jnp.float32))
        return logits


def check_per_head(name: str, given: ArrayLike, *shapes: checks.Shape) -> Array:
    """Checks slopes or sinks. To spare a GPU launch, 16 bits stay 16, and equal values become a scalar."""
    value = checks.array(name, given, "float int", *shapes)
    if isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
        value = value.ravel()[0]
    return value if value.dtype in (jnp.bfloat16, jnp.float16) else value.astype(np.float32)


class Attended(NamedTuple):
    """The result of attention. A query that sees no key has 0 and -inf."""

    out: Array  # [B, T, H, value_dim], in the query's dtype
    lse: Array  # float32 [B, T, H]: the log of the softmax's denominator

    def merge(self, other: "Attended") -> "Attended":
        """The result over the keys of both parts, weighted by their log-sum-exp.

        The weights come from the parts' difference. Taken from the merged log-sum-exp, which is rounded, they
        would not add up to 1 where the logits are large.
        """
        ours = jnp.maximum(self.lse, FLOOR)
        theirs = jnp.maximum(other.lse, FLOOR)
        share = jax.nn.sigmoid(ours - theirs)[..., None]
        out = self.out.astype(jnp.float32) * share + other.out.astype(jnp.float32) * (1 - share)
        lse = jnp.logaddexp(ours, theirs)
        return Attended(out.astype(self.out.dtype), jnp.where(lse == FLOOR, -jnp.inf, lse))

    def add_sinks(self, sinks: Array | None) -> "Attended":
        """The result with one more logit for each head, whose value is 0."""
        if sinks is None:
            return self
        logits = jnp.broadcast_to(sinks.astype(jnp.float32), self.lse.shape)
        return self.merge(Attended(jnp.zeros_like(self.out), logits))
