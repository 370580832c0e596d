import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_kv import LinearScaling, Llama3Scaling, RoPE, YaRNScaling


def turned(rope, vector, position=1, dtype=jnp.float32):
    x = np.asarray(vector, dtype).reshape(1, 1, 1, -1)
    return np.asarray(rope(x, [position]), np.float32).ravel()


def frequencies_and_gain(scaling):
    """What one step does to each of the 16 pairs of a head of 32."""
    x, y = turned(RoPE(scaling=scaling), [1] * 16 + [0] * 16).reshape(2, 16)
    return np.arctan2(y, x), np.hypot(x, y)


PLAIN = 10000.0 ** (-np.arange(16) / 16)


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [0.540, 0, 0.841, 0]), (True, [0.540, 0.841, 0, 0])]
)
def test_layouts(interleaved, expected):
    np.testing.assert_allclose(turned(RoPE(interleaved=interleaved), [1, 0, 0, 0]), expected, atol=1e-3)


@pytest.mark.parametrize(("position", "cosine"), [(256, -0.040), (257, 0.819)])
def test_angles_are_float32_for_bfloat16_input(position, cosine):
    assert turned(RoPE(), [1, 0], position, jnp.bfloat16)[0] == pytest.approx(cosine, abs=4e-3)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary_dim", [None, 4])
def test_pairs_turn_as_complex_numbers(interleaved, rotary_dim):
    rng = np.random.default_rng(0)
    x, positions = rng.normal(size=(2, 3, 2, 8)).astype(np.float32), rng.integers(0, 50, (2, 3))
    pairs = np.arange((rotary_dim or 8) // 2)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = np.exp(1j * positions[..., None, None] / 500.0 ** (pairs / len(pairs)))
    z = (x[..., real] + 1j * x[..., imaginary]) * turn
    expected = x.copy()
    expected[..., real], expected[..., imaginary] = z.real, z.imag
    rope = RoPE(theta=500, rotary_dim=rotary_dim, interleaved=interleaved)
    np.testing.assert_allclose(jax.jit(rope)(x, positions), expected, atol=1e-5)


FAR = np.array([2**22, 2**24, 2**24 + 1, 123_456_789, 2**30 - 3, 2**30, 2**31 - 4, -(2**24), -(2**30), 0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"theta": 5e5, "interleaved": True, "scaling": Llama3Scaling(8, 8192)},
        {"rotary_dim": 32, "scaling": YaRNScaling(4, 4096)},
        {"scaling": LinearScaling(0.1)},  # The fastest pairs make more than a turn a token.
    ],
)
def test_a_product_depends_only_on_the_distance_however_far_out(options):
    x = np.random.default_rng(0).standard_normal((1, 2, 1, 128), np.float32).repeat(len(FAR), 0)
    rotated = np.asarray(jax.jit(RoPE(**options))(x, FAR[:, None] + [0, 3]), np.float64)
    products = rotated.prod(1).sum(-1)
    np.testing.assert_allclose(products, products[-1, 0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("fast_math", [False, True])
def test_far_angles_are_those_of_float64(fast_math):
    x = np.float32([1] * 16 + [0] * 16).reshape(1, 1, 1, 32).repeat(len(FAR), 1)
    options = {"xla_cpu_enable_fast_math": fast_math, "xla_backend_optimization_level": 3}
    cos, sin = np.split(np.asarray(jax.jit(RoPE(), compiler_options=options)(x, FAR))[0, :, 0], 2, axis=-1)
    np.testing.assert_allclose(cos + 1j * sin, np.exp(1j * FAR[:, None] * PLAIN), rtol=0, atol=2e-6)


def test_linear_scaling_slows_every_pair():
    np.testing.assert_allclose(frequencies_and_gain(LinearScaling(4))[0], PLAIN / 4, rtol=1e-5)


@pytest.mark.parametrize(
    ("scaling", "gain"),
    [
        (Llama3Scaling(8, 1024), 1),
        (YaRNScaling(8, 1024), 1.20794),
        (YaRNScaling(8, 1024, attention_factor=2, truncate=False), 2),
    ],
)
def test_banded_scalings_keep_fast_pairs_and_slow_the_rest(scaling, gain):
    frequencies, lengths = frequencies_and_gain(scaling)
    ratio = frequencies / PLAIN
    np.testing.assert_allclose(ratio[:3], 1, rtol=1e-5)
    np.testing.assert_allclose(ratio[9:], 1 / 8, rtol=1e-5)
    assert 1 > ratio[7] > ratio[8] > 1 / 8
    np.testing.assert_allclose(lengths, gain, rtol=1e-5)


def test_dtype_is_kept_in_strict_and_x64_modes():
    rope = RoPE(rotary_dim=2, scaling=YaRNScaling(np.float64(2), 16))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(rope, np.ones((1, 2, 1, 4), jnp.bfloat16), np.arange(2)).dtype == jnp.bfloat16


X = np.ones((2, 3, 1, 4), np.float32)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: RoPE(theta=0), ValueError, "theta must be a finite positive"),
        (lambda: RoPE(theta="1e4"), TypeError, "theta must be float"),
        (lambda: RoPE(rotary_dim=3), ValueError, "rotary_dim must be even"),
        (lambda: RoPE(rotary_dim=0.25), TypeError, "rotary_dim must be a Python int"),
        (lambda: RoPE(scaling={"type": "linear"}), TypeError, "scaling must be a LinearScaling"),
        (lambda: LinearScaling(float("nan")), ValueError, "factor"),
        (lambda: Llama3Scaling(8, 64, 4, 4), ValueError, "low_freq_factor must be less than"),
        (lambda: YaRNScaling(8, 64, beta_fast=1, beta_slow=32), ValueError, "beta_slow must be less than"),
        (lambda: RoPE(rotary_dim=6)(X, np.arange(3)), ValueError, "rotate 6 of a head's 4"),
        (lambda: RoPE()(X[0], np.arange(3)), ValueError, "x must be"),
        (lambda: RoPE()(X.astype(int), np.arange(3)), TypeError, "x must be float"),
        (lambda: RoPE()(X, np.arange(2)), ValueError, r"positions must be of shape \[2, 3\]"),
        (lambda: RoPE()(X, np.arange(3.0)), TypeError, "positions must be int"),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()
