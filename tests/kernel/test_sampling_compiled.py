"""The sampler compiled for GPUs that are not here. `sampling_programs.py` defines the programs."""

import json

import pytest

from tests.kernel.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.exhaustive]

LAUNCHES = {"top-k, 8 rows": 15, "top-k, 1 row": 15, "top-p, 8 rows": 37}


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_sampling_takes_few_launches_and_never_waits_for_the_host(card):
    names = [*LAUNCHES, "stream"]
    output = run("tests.kernel.sampling_programs", card, *names, JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    reports = json.loads(output)
    assert {name: reports[name]["host_waits"] for name in names} == {name: [] for name in names}
    for name, most in LAUNCHES.items():
        assert 0 < reports[name]["launches"] <= most
        assert not reports[name]["sorts"]  # A sort is one instruction, but many launches.
        # One CUDA graph, though JAX 0.11.2 calls its top-k routine outside it.
        assert [thunk for thunk in reports[name]["thunks"] if thunk != "kSelectK"] == ["kCommandBuffer"]
