"""Random calls in every form of `attend`, on a few kinds of cache that tests share to spare compilations.

A *form* is a string of words such as "reads packed": each word names an option that shapes the call.
"""

import jax
import numpy as np

from tests.core.helpers import BF16, assert_close, spoil_padding, tokens

ROWS, HEADS = 4, 4
PLAIN = {"capacity": 200, "num_kv_heads": 2, "head_dim": 32}
RING = {**PLAIN, "capacity": 40, "ring": True}
PAGED = {**PLAIN, "page_size": 16, "num_pages": 26}
MLA = {"num_kv_heads": 1, "head_dim": 96, "value_dim": 64, "values_in_keys": True}
KINDS = {
    "plain": PLAIN,
    "ring": RING,
    "paged": PAGED,
    "plain mla": {**PLAIN, **MLA},
    "ring narrow fp8": {**RING, "head_dim": 48, "value_dim": 20, "quantize": "fp8"},
    "paged wide int8 stacked": {**PAGED, "value_dim": 64, "quantize": "int8", "num_layers": 2},
    "paged stacked": {**PAGED, "num_layers": 2},
    "plain int8 stacked": {**PLAIN, "quantize": "int8", "num_layers": 2},
    "plain wide stacked": {**PLAIN, "head_dim": 24, "value_dim": 80, "num_layers": 2},
    "ring mla int8 stacked": {**RING, **MLA, "quantize": "int8", "num_layers": 2},
    "paged mla fp8": {**PAGED, **MLA, "quantize": "fp8", "page_size": 32, "num_pages": 14},
}
SCORING = {
    "scale": 0.15,
    "softcap": 5.0,
    "alibi_slopes": np.linspace(0.01, 0.3, ROWS * HEADS, dtype=np.float32).reshape(ROWS, HEADS),
    "sinks": np.linspace(-1, 4, HEADS, dtype=np.float32),
}


def offsets(counts):
    return np.cumsum([0, *counts], dtype=np.int32)


def random_offsets(rng, total):
    """Rows of none, one, a few and many tokens, in any order, and often padding after them."""
    counts = np.zeros(ROWS, int)
    for row in rng.permutation(ROWS):
        counts[row] = min(rng.choice([0, 1, 1, 3, 16, 17, 67, total]), total - counts.sum())
    return offsets(counts)


def random_chunk_mask(rng, rows, width):
    """A tree, bidirectional blocks, noise and a prefix, in turn. Some have a False diagonal."""
    masks, nth = np.zeros((rows, width, width), bool), np.arange(width)
    for mask, shape in zip(masks, (rng.integers(4) + np.arange(rows)) % 4, strict=True):
        if shape == 0:
            for child in range(1, width):
                parent = rng.integers(max(child - 4, 0), child)
                mask[child] = mask[parent] | (nth == parent)
        elif shape == 1:
            blocks = np.cumsum(rng.random(width) < 0.15)
            mask[:] = blocks <= blocks[:, None]
        elif shape == 2:
            mask[:] = rng.random(mask.shape) < 0.4
        else:
            mask[:] = (nth <= nth[:, None]) | (nth < rng.integers(width + 1))
    return masks


def random_chunk(rng, form, width, densities=(0, 0.2, 0.7, 1, 1)):
    """The options that say which tokens are real and what they see."""
    if "packed" in form:
        options = {"cu_seqlens": random_offsets(rng, width)}
    else:
        options = {"mask": rng.random((ROWS, width)) < rng.choice(densities, (ROWS, 1))}
    if "chunk_mask" in form:
        options["chunk_mask"] = random_chunk_mask(rng, ROWS, width)
    return options | ({"causal": False} if "non-causal" in form else {})


def inputs_for(rng, kind, width, options, reads=False):
    """A query, key and value for a call with these options, with NaN or infinity at padding."""
    real = options.get("mask", np.ones((ROWS, width), bool))
    if "cu_seqlens" in options:
        real = np.arange(width)[None] < np.max(options["cu_seqlens"])
    shape = *real.shape, HEADS, kind["num_kv_heads"], kind["head_dim"]
    arrays = tokens(rng, *shape, kind.get("dtype", BF16), kind.get("quantize"), kind.get("value_dim"))
    query, key, value = spoil_padding(arrays, real)
    return query, None if reads else key, None if reads or kind.get("values_in_keys") else value


def assert_results(got, expected):
    """Outputs and log-sum-exps. Infinities and NaN must match too."""
    assert (got[0].shape, got[1].shape, got[1].dtype) == (expected[0].shape, expected[1].shape, np.float32)
    assert_close(got[0], expected[0])
    np.testing.assert_allclose(got[1], expected[1], rtol=0, atol=2e-3)


def assert_same_bits(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*(np.asarray(x).view(f"u{x.dtype.itemsize}") for x in (ours, theirs)))
