"""What a whole layer of decode costs on a GPU, by the compiler's count. `layers.py` defines the models."""

import json

import jax
import pytest

from tests.kernel.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.exhaustive]

# The most launches for a layer, for one row and for several.
LAUNCHES = {
    **dict.fromkeys(["llama-8b", "qwen2", "qwen3", "sharded"], (13, 13)),
    **dict.fromkeys(["gemma3", "changed"], (14, 14)),
    **dict.fromkeys(["nnx", "linen"], (15, 14)),  # For one row, each of Flax's two norms takes one more.
    "llama-1b": (12, 12),
    "llama-135m": (9, 9),
}
if jax.__version__.startswith("0.11."):  # That XLA fuses less.
    LAUNCHES |= {"llama-1b": (13, 12), "llama-135m": (10, 10), "qwen3": (15, 15), "gemma3": (16, 17)}
EVERY = [f"{name}:{batch}" for name in LAUNCHES for batch in (1, 32) if name != "llama-135m"]
EVERY += ["llama-8b:2", "llama-135m:1"]
IN_CI = {
    "h100": ["llama-8b:1", "llama-8b:32", "llama-1b:1", "nnx:1", "linen:32"],
    "a100": ["llama-8b:1", "llama-8b:32"],
}
BATCHES = [pytest.param(card, cases, id=card) for card, cases in IN_CI.items()]
BATCHES += [
    pytest.param(card, sorted({*EVERY} - {*cases}), id=f"{card}-others", marks=pytest.mark.repeated)
    for card, cases in IN_CI.items()
]


@pytest.mark.parametrize(("card", "cases"), BATCHES)
def test_a_layer_of_decode_wastes_no_launch_and_stores_nothing_like_a_weight(card, cases):
    reports = json.loads(run("tests.kernel.layers", card, *cases, JAX_DISABLE_MOST_OPTIMIZATIONS="0"))
    assert list(reports) == cases
    for case, report in reports.items():
        print(card, case, report)
        name, batch = case.split(":")
        assert 2 < report["launches"] <= LAUNCHES[name][batch != "1"]
        assert report["other_launches"] <= 5  # So no layer's work has merely moved to the start of the step.
        # A product may store a few partial sums for each of its outputs. An 8B model's key weights are 2^22.
        assert report["largest_array"] <= 2**16 * max(2, int(batch))
        assert not report["early_readers"]
        assert report["thunks"] == ["kCommandBuffer"] or name == "sharded"
