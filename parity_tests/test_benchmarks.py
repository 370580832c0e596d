"""The benchmark's machinery on a tiny workload. Its times are not judged here."""

import json

import pytest

from benchmarks import attention, jax_side, report, torch_side
from benchmarks.timing import Race, Target
from benchmarks.workload import Workload

WORK = Workload((70, 70), 128, "float32", heads=4, kv_heads=2, dim=32)


def test_contestants_agree_and_are_reported(tmp_path):
    contestants = {
        attention.OURS: jax_side.ours,
        attention.SDPA: torch_side.sdpa,
        attention.JAX_NN: jax_side.jax_nn,
        attention.FLAX: jax_side.flax_decode,
        "maths": lambda work: torch_side.flash(work, "maths"),
    }
    entries = {name: (WORK, enter) for name, enter in contestants.items()}
    races = [attention.race("Tiny", entries, [], 1, live_tokens=70)]
    report.write(tmp_path, races, {})
    report.plot(tmp_path, races)
    [written] = json.loads((tmp_path / "benchmarks.json").read_text())["races"]
    assert list(written["seconds"]) == [*contestants, attention.COPY]
    assert (tmp_path / "decode.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_stops_the_race(monkeypatch):
    monkeypatch.setattr(torch_side.torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v: q)
    with pytest.raises(AssertionError, match="torch SDPA is off by"):
        attention.race("Tiny", {"flash-attn": (WORK, torch_side.sdpa)}, [], 1)


def test_targets_are_ratios_and_a_miss_is_shown():
    targets = [
        Target("slow", "fast", least=2),
        Target("slow", "fast", most=2),
        Target("absent", "fast", least=1),
    ]
    text = report.markdown(Race("Tiny", {"fast": 1.0, "slow": 3.0}, targets, {"absent": "not installed"}))
    assert [line for line in text.splitlines() if line.startswith("- ")] == [
        "- slow / fast = 3.00 (target at least 2: met)",
        "- slow / fast = 3.00 (target at most 2: MISSED)",
        "- absent did not run: not installed",
    ]
