"""Whole steps compiled to machine code for each architecture, with no GPU. `programs.py` defines them."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernel.absent_gpu import GPUS

pytestmark = pytest.mark.kernel

# A process compiles for one architecture, and takes a batch of programs to spread the cost of starting it.
MAIN = [
    ("h100", ["decode", "one row", "paged int8", "prefill"]),
    ("h100", ["model", "sharded", "sharded model"]),
    *((gpu, ["decode"]) for gpu in GPUS if gpu != "h100"),
]
KINDS = ["options", "fp8", "paged", "paged int8", "prefill"]
SHAPES = ["sixteen tokens", "int8 sixteen tokens", "mqa", "dim 80", "sixteen tokens dim 80", "dim 256"]
EXHAUSTIVE = [
    ("h100", ["options", "fp8", "paged", "flash", "flash paged"]),
    ("h100", SHAPES),
    ("h100", ["four tokens", "ring prefill", "wide prefill", "x64", "float32"]),
    ("a100", [*KINDS, "flash"]),
    ("a100", SHAPES),
    ("a10", KINDS),
    ("l4", [*KINDS, "dim 256"]),
    ("b200", [*KINDS, "sixteen tokens"]),
    ("rtx6000", [*KINDS, "dim 256"]),
]
PREFILLS = {"prefill", "ring prefill"}


def cases(batches, *marks):
    return [pytest.param(gpu, names, id=f"{gpu}-{names[0]}", marks=marks) for gpu, names in batches]


@pytest.mark.parametrize(("gpu", "names"), cases(MAIN) + cases(EXHAUSTIVE, pytest.mark.exhaustive))
def test_compiles(gpu, names):
    command = [sys.executable, "-m", "tests.kernel.programs", gpu, *names]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    reports = json.loads(run.stdout)
    assert list(reports) == names
    for name, report in reports.items():
        print(gpu, name, {key: value for key, value in report.items() if key != "instructions"})
        assert report["aliased"]
        assert not report["cache_sized_moves"]
        if name == "float32" or (name == "fp8" and GPUS[gpu].capability < (8, 9)):
            assert not report["kernels"]
            assert ("not float32" if name == "float32" else "no fp8 instructions") in report["refusal"]
        else:
            check_kernel(gpu, name, report)
            check_instructions(GPUS[gpu], name, report["instructions"])


def check_kernel(gpu, name, report):
    assert "partial" in report["kernels"]
    assert report["registers"] > 0
    assert report["spilled_bytes"] == 0
    assert 0 < report["shared_bytes"] <= report.get("shared_estimate", GPUS[gpu].shared_memory)
    assert report["shared_bytes"] <= GPUS[gpu].shared_memory
    if name not in PREFILLS:
        assert not report["host_waits"]
    if name in ("decode", "one row", "mqa", "four tokens", "dim 80", "dim 256", "sharded"):
        assert report["launches"] <= 6
    if name == "sharded model":  # Sums of activations, and the logits: nothing near a shard of the cache.
        assert 0 < max(size for _, size in report["collectives"]) <= 2 * 512
    else:
        assert not report["collectives"]


def check_instructions(gpu, name, instructions):
    """The order of instructions in the PTX, for the hazards that the interpreter cannot see."""

    def only(**kinds):
        return "".join(mark for op in instructions for mark, starts in kinds.items() if op.startswith(starts))

    wgmma = gpu.capability == (9, 0) and (name in PREFILLS or "sixteen" in name)
    assert set(only(w="wgmma.mma_async", m="mma.sync")) == {"w" if wgmma else "m"}
    assert set(only(t="cp.async.bulk.tensor", c=("cp.async.cg", "cp.async.ca"))) == {
        "t" if gpu.has_tma else "c"
    }
    stores, copies = ("st.shared", "stmatrix"), ("cp.async.bulk", "cp.async.cg", "cp.async.ca")
    if wgmma:
        assert "sw" not in only(s=stores, f="fence.proxy.async", w="wgmma.mma_async")
        pending = only(w="wgmma.mma_async", d="wgmma.wait_group.sync.aligned 0", x=(*stores, *copies))
        assert "wx" not in pending
        assert not pending.endswith("w")
    reads = ("ldmatrix", "wgmma.mma_async")
    assert "rc" not in only(r=reads, b="bar.sync", c=copies)
    if gpu.has_tma:
        assert "rc" not in only(r=reads, f="fence.proxy.async", c=copies)
    else:
        assert only(d="cp.async.wait_group 0")
