"""`append`, `keep` and rounds of tree speculation never wait for the host. `speculation.py` defines them."""

import json

import pytest

from tests.kernel.process import run
from tests.kernel.speculation import PROGRAMS
from tests.ptxsim import CARDS

pytestmark = [pytest.mark.kernel, pytest.mark.exhaustive]

# The most launches. A program has two layers, unless its name says otherwise.
LAUNCHES = {
    **dict.fromkeys(["append", "append float32 mla", "append odd widths"], 9),
    **{"append packed": 7, "append int8": 13},
    **dict.fromkeys(["keep", "keep, 80 layers", "keep float32 mla", "keep sharded by rows"], 27),
    **{"keep unpaged": 12, "round": 60, "round sharded": 60, "round of 40 tokens, int8": 72},
}
ON_AN_H100 = ["append packed", "append packed, 4 layers", "keep, 80 layers", "keep float32 mla"]
ON_AN_H100 += ["round of 40 tokens, int8"]


@pytest.mark.parametrize(
    ("card", "names"),
    [
        pytest.param("h100", ON_AN_H100, id="h100-some"),
        pytest.param("a100", ["round sharded"], id="a100-some"),
        *(pytest.param(card, list(PROGRAMS), id=card, marks=pytest.mark.repeated) for card in CARDS),
    ],
)
def test_compiles_to_one_cuda_graph(card, names):
    reports = json.loads(run("tests.kernel.speculation", card, *names, JAX_DISABLE_MOST_OPTIMIZATIONS="0"))
    assert list(reports) == names
    for name, report in reports.items():
        print(card, name, report)
        assert report["thunks"] == ["kCommandBuffer"]
        assert report["aliased"]
        assert report["registers"] > 0
        for finding in ("host_waits", "cache_sized_moves", "spilled_bytes", "collectives", "early_readers"):
            assert not report[finding], finding
        if name.endswith(", 4 layers"):  # A further layer is admitted, given its pages, and written.
            assert report["launches"] == reports[name.removesuffix(", 4 layers")]["launches"] + 2 * 3
        else:
            assert report["launches"] <= LAUNCHES[name]
        if name.startswith("keep"):  # The tokens that move are never gathered.
            assert report["temporary_bytes"] <= 10**6


def test_the_emulated_kernels_equal_xla_and_planted_faults_are_caught():
    findings = json.loads(run("tests.kernel.writers", "h100"))
    assert "what another has stored" in findings.pop("no barrier after a grant")
    assert list(findings) == ["unshare starts early", "move starts early", "write starts early"]
    assert all("before griddepcontrol.wait" in finding for finding in findings.values())
