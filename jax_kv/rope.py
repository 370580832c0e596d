"""Rotary position embeddings, and the scalings that stretch them over longer contexts."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jax_kv import checks
from jax_kv.sharding import auto_partition, split_of

# For each token, or the same for every row.
Positions = Int[ArrayLike, "*B T"] | Sequence[int] | Sequence[Sequence[int]]

_TICK = 2 * math.pi / 2**32  # In radians. Angles are fixed-point numbers of this unit.


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, positive=True)

    def _ramp(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """How far each frequency moves from its own value (0) to that value over `factor` (1)."""
        return np.ones_like(frequencies)


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's scaling, which depends on the turns that a frequency makes in `original_length` tokens.

    Under `low_freq_factor` turns the frequency is divided by `factor`, over `high_freq_factor` it is kept,
    and in between the two values are blended.
    """

    factor: float
    original_length: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, positive=True)
        checks.size("original_length", self.original_length)
        _check_band("low_freq_factor", self.low_freq_factor, "high_freq_factor", self.high_freq_factor)

    def _ramp(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = frequencies * self.original_length / (2 * math.pi)
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1.0, 0.0])


@dataclasses.dataclass(frozen=True)
class YaRNScaling:
    """YaRN, which depends on the turns that a frequency makes in `original_length` tokens.

    Under `beta_slow` turns the frequency is divided by `factor`, over `beta_fast` it is kept, and in between
    the two values are blended; `truncate` widens that band to whole pairs. The rotated features are
    multiplied by `attention_factor`, by default `1 + 0.1 * log(factor)`.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        checks.number("factor", self.factor, positive=True)
        checks.size("original_length", self.original_length)
        _check_band("beta_slow", self.beta_slow, "beta_fast", self.beta_fast)
        if self.attention_factor is not None:
            checks.number("attention_factor", self.attention_factor, positive=True)

    def _ramp(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)

        def pair_of(turns: float) -> float:
            return pairs * math.log(self.original_length / (2 * math.pi * turns), theta)

        first = pair_of(self.beta_fast)
        last = pair_of(self.beta_slow)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0.0, 1.0)


@dataclasses.dataclass(frozen=True)
class LongRoPEScaling:
    """LongRoPE as it is for a text of at most `original_length` tokens.

    Each pair's frequency is divided by its own entry of `factor`, and the rotated features are multiplied by
    `attention_factor`. In a longer text LongRoPE turns every position by other factors, cached keys included.
    """

    factor: tuple[float, ...]
    original_length: int
    attention_factor: float

    def _ramp(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.ones_like(frequencies)


Scaling = LinearScaling | Llama3Scaling | YaRNScaling | LongRoPEScaling


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """YaRN's `mscale`: it multiplies queries and keys, to keep attention sharp over the longer context."""
    return 1.0 + 0.1 * strength * math.log(max(factor, 1.0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoPE:
    """Rotary position embedding. It holds no table, and its angles are as exact at position 2^30 as at 1.

    transformers multiplies in float32, so its angles differ from these by about `position * 1e-7` radians.

    Attributes:
        theta: The base. Pair `i` turns by `theta ** (-2 * i / rotary_dim)` radians a token.
        rotary_dim: How many leading features of each head are rotated. Default: all.
        interleaved: Whether pairs are neighbours, as in GPT-J, or half of `rotary_dim` apart, as in Llama.
        scaling: A `LinearScaling`, `Llama3Scaling` or `YaRNScaling`.
    """

    theta: float = 10000.0
    rotary_dim: int | None = None
    interleaved: bool = False
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        checks.number("theta", self.theta, positive=True)
        if self.rotary_dim is not None:
            checks.size("rotary_dim", self.rotary_dim)
            count_pairs(self, self.rotary_dim)
        if not isinstance(self.scaling, Scaling | None):
            raise TypeError(
                f"scaling must be a LinearScaling, Llama3Scaling, YaRNScaling or None, got {self.scaling!r}"
            )

    def __call__(self, x: Float[ArrayLike, "B T H D"], positions: Positions) -> Float[Array, "B T H D"]:
        """Rotates each token of `x` to its position."""
        x = jnp.asarray(checks.array("x", x, "float", ("B", "T", "H", "D")))
        batch, tokens, _, head_dim = x.shape
        positions = checks.integers("positions", positions, (batch, tokens), (tokens,), (1, tokens))
        return rotation_at(self, jnp.atleast_2d(positions), head_dim).apply(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """All that it takes to rotate the tokens of one call. Queries, keys and layers can share it."""

    cos: Float[Array, "B T pairs"]
    sin: Float[Array, "B T pairs"]
    interleaved: bool = dataclasses.field(metadata={"static": True})

    def apply(self, x: Float[Array, "B T H D"]) -> Float[Array, "B T H D"]:
        return rotate(x, self.cos, self.sin, self.interleaved)


def count_pairs(rope: RoPE, head_dim: int) -> int:
    """How many pairs of a head's features are rotated. Raises if `rope` does not fit the head."""
    width = rope.rotary_dim or head_dim
    if width % 2 or width > head_dim:
        raise ValueError(
            f"RoPE cannot rotate {width} of a head's {head_dim} features: rotary_dim must be even and at "
            "most head_dim"
        )
    return width // 2


def rotation_at(rope: RoPE, positions: Int[Array, "B T"], head_dim: int) -> Rotation:
    """The rotation to these positions, in float32."""
    pairs = count_pairs(rope, head_dim)
    frequencies = float(rope.theta) ** (-np.arange(pairs) / pairs)
    if rope.scaling is not None:
        ramp = rope.scaling._ramp(frequencies, rope.theta)
        frequencies *= 1 - ramp + ramp / np.asarray(rope.scaling.factor)
    angles = _angles_of(positions, frequencies)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    gain = _gain_of(rope.scaling)
    if gain != 1:
        cos *= gain
        sin *= gain
    return Rotation(cos, sin, rope.interleaved)


@functools.partial(jax.jit, static_argnames="interleaved", inline=True)
def rotate(
    x: Float[Array, "B T H D"],
    cos: Float[Array, "B T pairs"],
    sin: Float[Array, "B T pairs"],
    interleaved: bool,
) -> Float[Array, "B T H D"]:
    """Turns the leading pairs of each head, in float32."""
    return auto_partition(functools.partial(_rotate, interleaved=interleaved), split_of(x))(x, cos, sin)


def _rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    pairs = cos.shape[-1]
    cos = cos.astype(jnp.float32)[:, :, None]
    sin = sin.astype(jnp.float32)[:, :, None]
    leading = x[..., : 2 * pairs].astype(jnp.float32)
    if interleaved:
        a = leading[..., 0::2]
        b = leading[..., 1::2]
    else:
        a = leading[..., :pairs]
        b = leading[..., pairs:]
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    turned = turned.reshape(leading.shape).astype(x.dtype)
    return turned if turned.shape == x.shape else jnp.concatenate([turned, x[..., 2 * pairs :]], axis=-1)


def _gain_of(scaling: Scaling | None) -> float:
    """What the rotated features are multiplied by."""
    if isinstance(scaling, YaRNScaling):
        return float(scaling.attention_factor or yarn_gain(scaling.factor))
    return scaling.attention_factor if isinstance(scaling, LongRoPEScaling) else 1.0


def _angles_of(positions: Int[Array, "B T"], frequencies: np.ndarray) -> Float[Array, "B T pairs"]:
    """Each position times each frequency, less whole turns, in float32.

    A float32 product is off by a radian at position 2^24. So a frequency is split into a whole number of
    ticks, 2^32 to a turn, and a remainder of at most half a tick. The int32 product of the ticks overflows by
    exactly the whole turns. The remainder's product is at most a quarter turn, which float32 holds well.
    """
    ticks = np.round(frequencies / _TICK)
    remainder = (frequencies - ticks * _TICK).astype(np.float32)
    ticks = (ticks % 2**32).astype(np.uint32).view(np.int32)
    positions = positions.astype(jnp.int32)[..., None]
    coarse = (positions * ticks[None, None]).astype(jnp.float32) * _TICK
    return coarse + positions.astype(jnp.float32) * remainder[None, None]


def _check_band(low_name: str, low: float, high_name: str, high: float) -> None:
    checks.number(low_name, low, positive=True)
    checks.number(high_name, high, positive=True)
    if low >= high:
        raise ValueError(f"{low_name} must be less than {high_name}, got {low} and {high}")
