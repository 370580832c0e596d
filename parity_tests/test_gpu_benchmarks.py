"""The GPU races' machinery on a CPU, with SDPA standing in for others' kernels, and mostly XLA for ours."""

import dataclasses
import functools
import json

import pytest
import torch

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.gpu import attention, jax_side, profiler, runner, sweep
from benchmarks.race import MEMORY, OURS, DeviceTime, Race
from benchmarks.workload import KINDS, Workload
from jax_kv.backends.gpu import tiles
from parity_tests.harness import flash_attn_3, serving_kernels
from parity_tests.harness.devices import device
from torch_ref import providers
from torch_ref.providers import aten

pytestmark = pytest.mark.skipif(device() != "cpu", reason="on a GPU, the benchmarks themselves run")
real_flash_forward = aten.flash_forward
WORK = runner.sized(attention.RAGGED)


@functools.cache  # A contestant can start any number of times, so tests share its compiled programs.
def on_xla(work):
    return jax_side.ours(work, implementation="xla")


class WrongAnswer(Workload):
    expected = -WORK.expected


def wrong(work):
    return on_xla(WrongAnswer(*dataclasses.astuple(work)))


def flash_by_sdpa(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, debug, seqused_k=None):
    """A stand-in for PyTorch's flash kernel. A call on `meta` tensors first checks the real signature."""
    tensors = [x if x is None else x.to("meta") for x in (q, k, v, q_offsets, k_offsets, seqused_k)]
    real_flash_forward(*tensors[:5], max_q, max_k, dropout, causal, debug, seqused_k=tensors[5])
    if q_offsets is None:
        rows = zip(q, k, v, strict=True)
    else:
        keys, values = ([x[a:][:n] for a, n in zip(k_offsets[:-1], seqused_k, strict=True)] for x in (k, v))
        rows = zip(q.split(q_offsets.diff().tolist()), keys, values, strict=True)
    outs = []
    for query, key, value in rows:
        assert len(query) <= max_q
        assert len(key) <= max_k
        mask = torch.ones(len(query), len(key), dtype=bool).tril(len(key) - len(query)) if causal else None
        operands = (x.transpose(0, 1) for x in (query, key, value))
        outs.append(torch.nn.functional.scaled_dot_product_attention(*operands, mask, enable_gqa=True))
    return (torch.cat(outs, dim=1).transpose(0, 1).reshape(q.shape),)


@pytest.fixture
def stand_ins(monkeypatch):
    flash_attn_3.install(monkeypatch)
    serving_kernels.install(monkeypatch)
    monkeypatch.setattr(providers, "_generation", lambda device: 9)
    monkeypatch.setattr(aten, "flash_forward", flash_by_sdpa)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("index", range(1, 5), ids=[plan.title for plan in attention.headline()[1:]])
def test_every_peers_call_gives_the_answer(monkeypatch, index):
    plan = attention.headline()[index]
    monkeypatch.setattr(jax_side, "kernel", lambda: "xla")
    [race] = runner.run([plan], profile=False)
    assert race.absent == {}
    assert race.appends == dict.fromkeys(plan.peers, False) | {OURS: True, "flash-attn 3": True}
    for bound, start in zip(race.bounds, ("torch's flash-attn", "flash-attn 3"), strict=True):
        rivals = [seconds for name, seconds in race.seconds.items() if name.startswith(start)]
        assert race.seconds[bound.numerator] == min(rivals)


@pytest.mark.exhaustive
@pytest.mark.kernel
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("title", "rivals"),
    [
        ("MLA at 576, 16", {"FlashMLA", "FlashInfer", "two matmuls in torch"}),
        ("A draft of 16", {"flash-attn 3", "FlashInfer", "torch's flash-attn, dense"}),
        ("Packed step", {"flash-attn 3", "FlashInfer", "torch's flash-attn, varlen"}),
    ],
    ids=["MLA", "draft", "packed"],
)
def test_a_race_passes_a_rehearsal_on_the_interpreted_kernels(tmp_path, title, rivals):
    options = ["--rehearse", "--no-profile", "--only", "attention", "--match", title]
    assert main([*options, "--out", str(tmp_path)]) == 0
    [race] = json.loads((tmp_path / "benchmarks.json").read_text())["races"]
    assert race["absent"] == {}
    assert race["seconds"].keys() > {OURS, *rivals}
    assert len(race["bounds"]) == 2


def test_the_bytes_and_arithmetic_of_mla_and_of_a_packed_step():
    mla = Workload((10, 20), 64, heads=16, kv_heads=1, dim=576, latent=512)
    assert (mla.live_bytes, mla.flops) == (30 * 576 * 2, 2 * 30 * 16 * (576 + 512))
    packed = Workload((10, 20), 64, chunk=3)
    assert packed.flops == 4 * (8 + 9 + 10 + 20) * 32 * 128
    assert packed.offsets.tolist() == [0, 3, 4]


@pytest.mark.exhaustive
@pytest.mark.parametrize("plan", attention.others()[-2:], ids=lambda plan: plan.title)
def test_every_kind_of_cache_gives_the_answer(monkeypatch, plan):
    monkeypatch.setattr(jax_side, "kernel", lambda: "xla")
    [race] = runner.run([plan], profile=False)
    assert list(race.appends) == [OURS, *KINDS], race.absent


@pytest.mark.parametrize("side", ["ours", "peers"])
def test_a_wrong_answer_is_reported_and_fails_the_race_only_if_it_is_ours(side):
    sides = {"ours": {OURS: on_xla}, "peers": {}}
    sides[side]["wrong"] = wrong
    [race] = runner.run([runner.Plan("Tiny", WORK, **sides)], profile=False)
    assert list(race.seconds) == [OURS, MEMORY]
    assert "is off by 2 of the output" in race.absent["wrong"]
    assert race.failed == (side == "ours")


def test_wall_times_come_before_the_profiler_and_outlast_its_failure(monkeypatch):
    seen = [DeviceTime(2e-6, 3, "yes", {})]
    monkeypatch.setattr(profiler, "device_time", lambda chain: seen.pop())
    plans = [runner.Plan(title, WORK, {OURS: on_xla}) for title in ("First", "Second")]
    first, second, profiled, failed = map(report.markdown, runner.run(plans))
    assert "| 2.0 | 3 | yes |" not in first
    assert "| 2.0 | 3 | yes |" in profiled
    assert failed == second + "- No device time for jax_kv: IndexError: pop from empty list\n"


@pytest.mark.parametrize(("calls", "graph"), [("1111", "yes"), ("1122", "in part"), ("1234", "no")])
def test_device_time_is_the_union_of_the_kernels(calls, graph):
    spans = [("attend", 0, 10), ("merge", 4, 2), ("merge", 23, 4), ("attend", 20, 6)]
    events = [
        {"cat": "kernel", "name": name, "ts": start, "dur": length, "args": {"correlation": call}}
        for (name, start, length), call in zip(spans, calls, strict=True)
    ]
    seen = profiler.summarise([*events, {"cat": "cuda_runtime", "ts": 0, "dur": 99}, {"ph": "M"}], steps=2)
    assert (seen.seconds, seen.launches, seen.cuda_graph) == (pytest.approx(8.5e-6), 2, graph)
    assert seen.kernels["merge"] == {"launches": 1, "mean_seconds": pytest.approx(3e-6)}


def test_the_sweep_names_its_best_setting_as_source():
    for plan in sweep.plans():
        *_, best = plan.peers
        seconds = {sweep.AS_CHOSEN: 3.0, **dict.fromkeys(plan.peers, 4.0), best: 2.0}
        race = Race(plan.title, seconds | {MEMORY: 1.0}, appends=dict.fromkeys(seconds, True))
        plan.conclude(race)
        text, source = race.notes[0].split(": ")
        assert "1.50 times" in text
        backend = plan.peers[best].keywords["implementation"]
        assert eval(source, dict(vars(tiles))) in vars(backend).values()
