"""Each form of `attend`, alone and combined, on every back end against the float64 oracle."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.core.forms import ROWS, SCORING, Forms, offsets, random_chunk
from tests.marks import exhaustive, extra

# The kernels change at 16 and at 64 tokens, and a chunk mask takes a word for each 32.
PACKED_COUNTS = {
    3: [(1, 0, 1, 1), (0, 3, 0, 0), (0, 0, 0, 0)],
    13: [(1, 1, 1, 1), (0, 9, 1, 3), (13, 0, 0, 0)],
    101: [(1, 70, 0, 5), (17, 1, 16, 67), (0, 0, 1, 0)],
}


def case(form, kind, width, scored=False, param=pytest.param):
    name = f"{form}, {kind}, {width}{', scored' * scored}"
    return param(form, kind, width, scored, id=name)


def play(pair, form, width, implementation, **options):
    """Three calls on rows of unequal lengths, one of which starts empty."""
    rng, served = np.random.default_rng(width), 0
    pair.fill(rng, [37, 0, 70, 5])
    for nth in range(3):
        chunk = random_chunk(rng, form, width, densities=(0.6, 1))
        if "packed" in form:
            chunk["cu_seqlens"] = offsets(PACKED_COUNTS[width][nth])
        if "window" in options:
            options["window"] = (23, 3, 40)[nth]
        pair.check_positions(width, **chunk)
        out = pair.attend(
            rng, width, implementation, "reads" in form, layer=pair.layers[-1], **chunk, **options
        )
        served += np.count_nonzero(np.nan_to_num(out).any((2, 3)))
        pair.check()
        pair.apply("resume", np.ones(ROWS, bool))
        pair.apply("rewind", np.full(ROWS, 0 if "reads" in form or "ring" in pair.kind else width // 2))
    assert served >= min(width, 20)


@pytest.mark.parametrize(
    ("form", "kind", "width", "scored"),
    [
        case("reads", "ring", 1, scored=True),
        case("reads non-causal", "paged", 70, param=exhaustive),
        case("non-causal", "plain mla", 9),
        case("chunk_mask", "paged wide int8 stacked", 9, scored=True),
        case("chunk_mask", "ring", 70, scored=True, param=exhaustive),
        case("packed", "paged", 101, scored=True),
        case("packed", "ring narrow fp8", 101),
        case("causal", "plain mla", 70, param=exhaustive),
        case("causal", "ring narrow fp8", 1, param=exhaustive),
        case("reads", "plain", 70, scored=True, param=extra),
        case("reads", "paged mla fp8", 9, param=extra),
        case("reads non-causal", "plain wide stacked", 1, scored=True, param=extra),
        case("reads chunk_mask", "plain", 45, scored=True, param=extra),
        case("reads packed", "ring", 13, scored=True, param=extra),
        case("reads packed non-causal", "plain", 101, param=extra),
        case("non-causal", "paged wide int8 stacked", 70, scored=True, param=extra),
        case("chunk_mask", "plain", 1, param=extra),
        case("chunk_mask", "ring mla int8 stacked", 16, param=extra),
        case("chunk_mask", "paged", 131, param=extra),
        case("packed", "plain mla", 3, param=extra),
        case("reads packed", "plain wide stacked", 101, scored=True, param=extra),
        case("packed non-causal", "paged mla fp8", 13, scored=True, param=extra),
    ],
)
def test_form(implementation, form, kind, width, scored):
    options = {**SCORING, "window": None} if scored else {}
    if "non-causal" in form:
        options = {name: value for name, value in options.items() if name not in ("window", "alibi_slopes")}
    play(Forms(kind), form, width, implementation, **options)


@pytest.mark.extra
@pytest.mark.parametrize(("form", "width"), [("chunk_mask", 45), ("packed", 101)])
def test_form_in_float32(quick_implementation, form, width):
    play(Forms("plain", dtype=jnp.float32, value_dim=7), form, width, quick_implementation, window=None)


@pytest.mark.extra
@pytest.mark.parametrize(("form", "kind"), [("chunk_mask", "paged"), ("packed", "ring")])
def test_long_chunks_take_several_blocks_of_queries_and_keys(quick_implementation, form, kind):
    rng = np.random.default_rng(0)
    pair = Forms(kind, **({"capacity": 700, "num_pages": 170} if kind == "paged" else {"capacity": 300}))
    for counts in ((1, 290, 0, 9), (270, 1, 29, 0)):
        chunk = random_chunk(rng, form, 300, (0.9, 1)) | (
            {"cu_seqlens": offsets(counts)} if kind == "ring" else {}
        )
        assert np.isfinite(pair.attend(rng, 300, quick_implementation, window=280, **chunk, **SCORING)).all()
    pair.check()


def test_deepseek_head_falls_back_to_a_back_end_that_takes_it():
    """Keys of 576 features, whose first 512 are the values, are too wide for the GPU kernels."""
    play(Forms("plain mla", head_dim=576, value_dim=512), "causal", 2, None)
