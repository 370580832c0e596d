"""The sampler's races on tiny logits: the CPU's, and a rehearsal of the GPU's. Their times are not judged."""

import json

import pytest

from benchmarks import sampling, timing
from benchmarks.__main__ import main
from benchmarks.draw import Draw
from benchmarks.gpu.sampling import FLASHINFER, SHORTLIST
from benchmarks.race import OURS
from parity_tests.harness import serving_kernels
from parity_tests.harness.devices import device

pytestmark = pytest.mark.skipif(device() != "cpu", reason="on a GPU, the benchmarks themselves run")
WORK = Draw(8, top_k=50, top_p=0.9, vocab=1000)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ({}, None),
        ({"top_p": None}, "which the filters forbid"),
        ({"top_k": 100}, "which the filters forbid"),
        ({"temperature": 0.2}, "mean quantile"),
    ],
    ids=str,
)
def test_the_race_has_a_verdict_unless_our_draws_are_wrong(monkeypatch, mistake, complaint):
    sample = sampling.jax_kv.sample
    monkeypatch.setattr(timing, "_PAUSE", 0)
    monkeypatch.setattr(
        sampling.jax_kv, "sample", lambda *args, **settings: sample(*args, **settings | mistake)
    )
    [race] = sampling.races(1, lambda title: True, [WORK])
    assert (race.failed, len(race.verdicts())) == ((True, 0) if complaint else (False, 1))
    assert not complaint or complaint in race.absent[OURS]


@pytest.mark.exhaustive
def test_the_gpus_races_pass_a_rehearsal(monkeypatch, tmp_path):
    serving_kernels.install(monkeypatch)
    assert main(["--rehearse", "--only", "sampling", "--match", "8 rows", "--out", str(tmp_path)]) == 0
    with_top_k, without = json.loads((tmp_path / "benchmarks.json").read_text())["races"]
    assert list(with_top_k["seconds"]) == [OURS, sampling.TRANSFORMERS, SHORTLIST, FLASHINFER]
    assert list(without["seconds"]) == [OURS, sampling.TRANSFORMERS, FLASHINFER]
    assert (len(with_top_k["bounds"]), len(without["bounds"])) == (3, 2)
