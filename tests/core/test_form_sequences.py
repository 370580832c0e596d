"""Seeded random sequences of every form of `attend`, with `append`, `keep` and the row operations."""

import collections

import numpy as np
import pytest

from tests.core.forms import ROWS, Forms, random_chunk
from tests.core.pair import OUT_OF_STEP, in_step
from tests.marks import exhaustive, extra

# How often each comes in a round, which also has eight calls.
ROW_OPERATIONS = {"keep": 3, "rewind": 1, "take": 2, "put": 1, "reset": 1, "resume": 3}
# Rows are put from another layout with the same heads.
OTHER_LAYOUT = {
    "plain": {"ring": True, "capacity": 64},
    "ring": {"ring": False, "capacity": 90, "page_size": 16},
    "paged": {"page_size": None, "num_pages": None, "capacity": 90},
}


def call(rng, pair, form, width, implementation):
    """One step of all layers, or some of the layers out of step."""
    order = rng.choice([in_step, in_step, *OUT_OF_STEP.values()]) if len(pair.layers) > 1 else in_step
    for layers in order(rng, pair.layers):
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


def run(kind, forms, rounds, implementation):
    rng, pair = np.random.default_rng(len(kind)), Forms(kind)
    other, overflowed = Forms(kind, **OTHER_LAYOUT[kind.split()[0]]), []
    forms = {**forms, "append": 70}
    deck = [*np.resize(list(forms), 8), *collections.Counter(ROW_OPERATIONS).elements()]
    for name in np.concatenate([rng.permutation(deck) for _ in range(rounds)]).tolist():
        if name in forms:
            call(rng, pair, name, forms[name], implementation)
        elif name == "keep":
            # The marks may reach back past a ring's oldest token, and past a row's first.
            marked = np.arange(45) >= rng.choice([0, 30, 42], (ROWS, 1))
            pair.keep(~marked | (rng.random((ROWS, 45)) < rng.choice([0, 0.5, 0.9, 1], (ROWS, 1))))
        elif name == "rewind":
            pair.apply(name, rng.choice([0, 1, 3, 20, 100], ROWS))
        elif name == "take":
            pair.apply(name, rng.integers(0, ROWS, ROWS))
        elif name == "put":
            other.apply("reset", np.ones(ROWS, bool))
            pair.apply(name, rng.permutation(ROWS), other.fill(rng, rng.integers(0, 71, ROWS)))
        else:
            pair.apply(name, rng.random(ROWS) < (0.4 if name == "reset" else 0.9))
        pair.check()
        overflowed.append(pair.cache.overflowed)
    assert 0 < np.mean(overflowed) < 0.5


@pytest.mark.parametrize(
    ("kind", "forms"),
    [
        exhaustive("plain mla", {"chunk_mask": 37, "packed": 101, "reads": 9, "non-causal": 9}),
        exhaustive("ring narrow fp8", {"chunk_mask": 70, "packed": 101, "reads": 9, "packed append": 101}),
        ("paged wide int8 stacked", {"chunk_mask": 9, "packed": 24, "packed append": 101}),
        extra("paged", {"packed": 101, "reads non-causal": 9}),
        extra("ring mla int8 stacked", {"packed": 24, "reads": 9}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["xla", pytest.param("cpu", marks=pytest.mark.native)])
def test_every_form_on_every_kind(name, kind, forms):
    run(kind, forms, 4, name)


@pytest.mark.parametrize(
    ("kind", "form", "width"),
    [
        ("paged wide int8 stacked", "packed", 24),
        extra("ring narrow fp8", "chunk_mask", 37),
        extra("ring mla int8 stacked", "packed", 101),
    ],
)
@pytest.mark.parametrize("implementation", [pytest.param("kernel", marks=pytest.mark.kernel)], indirect=True)
def test_the_gpu_kernels_step_every_form(implementation, kind, form, width):
    run(kind, {form: width}, 3, implementation)
