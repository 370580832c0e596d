"""Seeded random sequences of every call and row operation, on every kind of cache, beside the oracle."""

import collections

import numpy as np
import pytest

from tests.backends import GPU_KERNELS
from tests.core.forms import ROWS, inputs_for, random_chunk
from tests.core.pair import Pair
from tests.marks import exhaustive

# How often each comes in a round, which also has eight calls.
ROW_OPERATIONS = {"keep": 3, "rewind": 1, "take": 2, "put": 1, "reset": 1, "resume": 3}
# Rows are put from another layout with the same heads.
OTHER_LAYOUT = {
    "plain": {"ring": True, "capacity": 64},
    "ring": {"ring": False, "capacity": 90, "page_size": 16},
    "paged": {"page_size": None, "num_pages": None, "capacity": 90},
}


def order_layers(rng, layers):
    """The layers of one step, in groups that each get the same chunk. Most orders leave them out of step."""
    alone = [[layers[rng.integers(len(layers))]]]
    layer_major = [[layer] for layer in layers for _ in range(2)]
    orders = [[layers], [layers], [layers[::-1]], alone, layer_major]
    return orders[rng.integers(len(orders))] if len(layers) > 1 else [layers]


def call(rng, pair, form, width, implementation):
    for layers in order_layers(rng, pair.layers):
        options = random_chunk(rng, form, width)
        pair.check_positions(width, **options)
        if "packed" in form and rng.random() < 0.1:
            options["cu_seqlens"][rng.integers(ROWS + 1)] = rng.choice([-1, width + 1])
        if "append" not in form and "non-causal" not in form:
            options["window"] = int(rng.choice([2, 30, 40] if "ring" in pair.kind else [2, 30, 1000]))
        for layer in layers:
            if "append" in form:
                pair.store(rng, width, layer=layer, **options)
            else:
                pair.attend(rng, width, implementation, "reads" in form, layer=layer, **options)


def put_rows(rng, pair, source):
    """Puts every row of `source`, whose layers are first given unequal numbers of tokens."""
    source.apply("reset", rng.random(ROWS) < 0.8)
    for layers in order_layers(rng, source.layers):
        mask = np.arange(70) < rng.integers(0, 71, (ROWS, 1))
        for layer in layers:
            # These are exact in the quantisation of either cache.
            _, key, value = inputs_for(rng, pair.kind, 70, {"mask": mask})
            source.append(key, value, mask=mask, layer=layer)
    pair.apply("put", rng.permutation(ROWS), source)


def run(kind, calls, rounds, implementation):
    """`calls` has forms with their widths, as in "chunk_mask 9, packed 24"."""
    rng = np.random.default_rng(len(kind))
    pair = Pair(kind)
    unquantised = {"quantize": None} if "int8" in kind else {}  # So that `put` converts them too.
    source = Pair(kind, **OTHER_LAYOUT[kind.split()[0]], **unquantised)
    deck = [*np.resize([*calls.split(", "), "append 70"], 8), *collections.Counter(ROW_OPERATIONS).elements()]
    overflowed = []
    for name in np.concatenate([rng.permutation(deck) for _ in range(rounds)]).tolist():
        if name == "keep":
            # The marks may reach back past a ring's oldest token, and past a row's first.
            marked = np.arange(45) >= rng.choice([0, 30, 42], (ROWS, 1))
            pair.keep(~marked | (rng.random((ROWS, 45)) < rng.choice([0, 0.5, 0.9, 1], (ROWS, 1))))
        elif name == "rewind":
            pair.apply(name, rng.choice([0, 1, 3, 20, 100], ROWS))
        elif name == "take":
            pair.apply(name, rng.integers(0, ROWS, ROWS))
        elif name == "put":
            put_rows(rng, pair, source)
        elif name in ("reset", "resume"):
            pair.apply(name, rng.random(ROWS) < (0.4 if name == "reset" else 0.9))
        else:
            form, width = name.rsplit(" ", 1)
            call(rng, pair, form, int(width), implementation)
        pair.check()
        overflowed.append(pair.cache.overflowed)
    assert 0 < np.mean(overflowed) < 0.5


# XLA and the CPU kernel share the code that writes, so each kind takes one of them.
@pytest.mark.parametrize(
    ("kind", "calls", "name"),
    [
        ("plain", "causal 1, causal 70", "xla"),
        ("paged wide int8 stacked", "causal 1, chunk_mask 9, packed 24, packed append 101", None),
        exhaustive("plain mla", "chunk_mask 37, packed 101, reads 9, non-causal 9", None),
        exhaustive("plain int8 stacked", "causal 1, causal 70", "xla"),
        exhaustive("ring narrow fp8", "causal 1, chunk_mask 70, packed 101, reads 9", None),
        exhaustive("ring mla int8 stacked", "causal 1, causal 70, packed 24, reads 9", "xla"),
        exhaustive("paged", "causal 1, causal 70, packed 101, reads non-causal 9", "xla"),
    ],
)
def test_every_kind(kind, calls, name):
    run(kind, calls, 10, name)


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("paged wide int8 stacked", "packed 24"),
        exhaustive("paged wide int8 stacked", "causal 1"),
        exhaustive("paged stacked", "causal 16"),
        exhaustive("plain int8 stacked", "causal 70"),
        exhaustive("ring narrow fp8", "causal 9, chunk_mask 37"),
        exhaustive("ring mla int8 stacked", "packed 101"),
    ],
)
@pytest.mark.parametrize("implementation", [GPU_KERNELS], indirect=True)
def test_the_gpu_kernels_step_every_kind(implementation, kind, calls):
    run(kind, calls, 3, implementation)
