"""The benchmark's machinery on a tiny workload. Its times are not judged here."""

import functools
import json
import types

import pytest
from flax import struct

from benchmarks import (
    attention,
    jax_side,
    packed,
    paging,
    perplexity,
    plots,
    report,
    rollout,
    timing,
    torch_side,
)
from benchmarks.__main__ import main
from benchmarks.race import MEMORY, Bound, Race, Results
from benchmarks.workload import Workload
from tests.product.models import VOCAB, Table

WORK = Workload((70, 70), 128, "float32", heads=4, kv_heads=2, dim=32)


@pytest.fixture(autouse=True)
def _quick_timing(monkeypatch):
    monkeypatch.setattr(torch_side, "LARGE_ARRAY_SIZE", 2**10)
    monkeypatch.setattr(timing, "_PAUSE", 0)


def test_contestants_agree_and_are_reported(tmp_path):
    contestants = {
        attention.OURS: jax_side.ours,
        attention.SDPA: torch_side.sdpa,
        attention.JAX_NN: jax_side.jax_nn,
        attention.FLAX: jax_side.flax_decode,
    }
    entries = {name: (WORK, enter) for name, enter in contestants.items()}
    races = [attention.race("Tiny", entries, [], 1, live_tokens=70, highlighted=(attention.FLAX,))]
    report.write(tmp_path, Results({"Tiny": races[0]}))
    plots.write(tmp_path, races)
    [written] = json.loads((tmp_path / "benchmarks.json").read_text())["races"]
    assert list(written["seconds"]) == [*contestants, MEMORY]
    for name in ("decode.png", "bandwidth.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_is_reported_and_fails_the_race_only_if_it_is_ours(monkeypatch):
    entries = {"ours": (WORK, jax_side.ours), "torch": (WORK, torch_side.sdpa)}
    monkeypatch.setattr(torch_side.torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v: q)
    race = attention.race("Tiny", entries, [], 1)
    assert (list(race.seconds), race.failed) == (["ours", MEMORY], False)
    assert "torch SDPA is off by" in race.absent["torch"]

    monkeypatch.setattr(jax_side.jax_kv, "attend", lambda query, key, value, cache, **_: (query, cache))
    assert attention.race("Tiny", entries, [], 1).failed


def test_offline_the_selected_races_are_written_before_the_download_fails(tmp_path, monkeypatch):
    def offline(*_, **__):
        assert "Paged put" in (tmp_path / "benchmarks.md").read_text()
        raise OSError("the hub cannot be reached")

    monkeypatch.setattr(rollout.jax_kv, "load_model", offline)
    monkeypatch.setattr(paging, "races", functools.partial(paging.races, rows=(2, 4)))
    assert main(["--match", "paged put", "SmolLM2", "--out", str(tmp_path)]) == 0
    written = json.loads((tmp_path / "benchmarks.json").read_text())
    assert [race["title"] for race in written["races"]] == ["Paged put of one row of 16 tokens"]
    assert len(written["races"][0]["bounds"]) == 1
    assert "the hub cannot be reached" in written["notes"][0]
    assert main(["--short", "--match", "no such race", "--out", str(tmp_path)]) == 2


def test_each_ratio_is_shown_with_whether_its_bound_holds():
    bounds = [
        Bound("slow", "fast", at_least=2),
        Bound("slow", "fast", at_most=2),
        Bound("absent", "fast", at_least=1),
    ]
    text = report.markdown(Race("Tiny", {"fast": 1.0, "slow": 3.0}, bounds, {"absent": "not installed"}))
    assert [line for line in text.splitlines() if line.startswith("- ")] == [
        "- slow / fast = 3.00 (at least 2: yes)",
        "- slow / fast = 3.00 (at most 2: NO)",
        "- absent did not run: not installed",
    ]


@pytest.mark.parametrize(
    ("ours", "peer", "outcome"), [(1.1, 1.9, "at the bandwidth"), (1.2, 1.9, "NO"), (1.1, 2.1, "NO")]
)
def test_most_of_the_bandwidth_satisfies_only_a_bound_that_needs_more_than_all(ours, peer, outcome):
    seconds = {"ours": ours, "peer": peer, MEMORY: 1.0}
    race = Race("Tiny", seconds, [Bound("peer", "ours", at_least=2)], live_bytes=dict.fromkeys(seconds, 1))
    assert f"(at least 2: {outcome})" in report.markdown(race)


@pytest.mark.parametrize("repeated", [False, True])
def test_prefill_contestants_agree(repeated):
    work = Workload((70,), 70, "float32", tokens=70, heads=4, kv_heads=2, dim=32)
    entries = {
        "ours": (work, jax_side.ours),
        "torch": (work, lambda _: torch_side.causal_sdpa(work, repeated)),
    }
    assert list(attention.race("Tiny", entries, [], 1).seconds) == ["ours", "torch"]


def test_the_paged_decode_race_has_a_verdict():
    [race] = paging.races(1, lambda title: "decode" in title, rows=(2, 4))
    assert len(race.verdicts()) == 1


def test_each_models_perplexities_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "perplexities", lambda tokens, checkpoint: {checkpoint: tokens})
    assert main(["--only", "perplexity", "--out", str(tmp_path)]) == 0
    text = (tmp_path / "benchmarks.md").read_text()
    assert "SmolLM2-135M over 2,048 tokens\n\n- HuggingFaceTB/SmolLM2-135M-Instruct: 2048.0" in text
    assert "pythia-70m over 512 tokens\n\n- EleutherAI/pythia-70m: 512.0" in text


@pytest.mark.exhaustive
def test_the_packed_race_has_a_verdict_unless_the_answers_differ(monkeypatch):
    batch = packed.Batch(chunk=20, decoding=3, live=16, heads=2, kv_heads=1, dim=32)
    [race] = packed.races(1, lambda title: "pages" in title, batch)
    assert (len(race.verdicts()), race.failed) == (1, False)

    def wrong(query, key, value, cache, cu_seqlens=None, **_):
        return query + (cu_seqlens is None), cache

    monkeypatch.setattr(packed.jax_kv, "attend", wrong)
    assert next(packed.races(1, lambda title: "pages" in title, batch)).failed


@pytest.mark.exhaustive
def test_the_rollout_race_has_two_verdicts_unless_the_tokens_differ(monkeypatch):
    class Sized(Table):
        vocab_size = VOCAB

    model = struct.dataclass(Sized).counting()
    race = rollout.race("Tiny", model, 1, 8, 1)
    assert (len(race.verdicts()), race.failed) == (2, False)
    monkeypatch.setattr(rollout.jax_kv, "generate", lambda *_, **__: types.SimpleNamespace(tokens=[[0] * 8]))
    assert rollout.race("Tiny", model, 1, 8, 1).failed
