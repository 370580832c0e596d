"""The kernels' real PTX, run by the emulator. Each command is a process, which serves one architecture."""

import json
import pathlib
import re

import pytest

import jax_kv
from jax_kv.cli import doctor
from tests.kernel.process import run

pytestmark = [pytest.mark.kernel, pytest.mark.timeout(1800)]  # One test here runs dozens of cases.
exhaustive = pytest.mark.exhaustive
repeated = pytest.mark.repeated

OTHER_CARDS = ["l4", "b200", "rtx6000"]  # sm_89, 100 and 120. They differ from an A100 in their tiles.


@pytest.mark.parametrize("card", ["h100", *(pytest.param(card, marks=exhaustive) for card in OTHER_CARDS)])
def test_each_kernel_matches_the_oracle(card):
    wide = ["chunk, D=256", "chunk, D=192"] * (card != "h100")
    assert f"{card}: {3 + len(wide)} ok" in run(
        "tests.ptxsim.cases", card, "every option", "empty rows", *wide
    )


# An A100 has another prefill kernel than an H100, and fewer instructions for 16-bit and 8-bit numbers. Its
# decode kernel is the same, with fewer stages, so it needs no case of each option and layout.
ON_AN_A100 = ["prefill", "chunk", "fp16", "fp8", "int8", "D=256", "ragged", "every option", "random"]
ON_AN_A100 += ["team, 16", "MLA, 64", "long row split"]


@exhaustive
@pytest.mark.parametrize(
    ("card", "words"),
    [
        pytest.param("h100", [], id="h100"),
        pytest.param("a100", ON_AN_A100, id="a100-some"),
        *(pytest.param(card, [], id=card, marks=repeated) for card in ["a100", *OTHER_CARDS]),
    ],
)
def test_every_kind_and_option_matches_the_oracle(card, words):
    assert "random" in run("tests.ptxsim.cases", card, *words)


@exhaustive
def test_the_smoke_launches_are_right_and_those_of_doctor_run_every_kernel():
    report = json.loads(run("tests.kernel.smoke", "h100"))
    sources = (pathlib.Path(jax_kv.__file__).parent / "backends/gpu").rglob("*.py")
    every = re.findall(r'\bKernel\(\s*"(\w+)"', "".join(path.read_text() for path in sources))
    launches = [report[name] for name in doctor.LAUNCHES]
    assert {kernel for launch in launches for kernel in launch["kernels"]} == set(every)
    prefills = [report[name]["uses"] for name in doctor.LAUNCHES if name.startswith("prefill")]
    assert prefills == [["griddepcontrol", "wgmma"], ["griddepcontrol", "mma.sync"]]
    assert report["prefill, split over the keys"]["kernels"][-2:] == ["prefill", "merge"]


@exhaustive
@pytest.mark.parametrize(
    ("switch", "uses"),
    [("DEPENDENT_LAUNCH", ["wgmma"]), ("HOPPER_PREFILL", ["griddepcontrol", "mma.sync"])],
)
def test_each_switch_turns_off_its_own_feature_and_leaves_a_right_result(switch, uses):
    report = json.loads(
        run("tests.kernel.smoke", "h100", "prefill, plain", **{f"JAX_KV_DISABLE_{switch}": "1"})
    )
    assert report["prefill, plain"]["uses"] == uses


# The H100 runs it all, in parts that workers can share. Only prefill differs on the other architectures.
PREFILLS = "(test_form and (70 or 101)) or random_calls or refused_alone"
ORACLE_PARTS = [
    *(pytest.param("h100", ["--part", f"{part}/3"], id=f"h100-{part}") for part in range(3)),
    pytest.param("a100", ["-k", PREFILLS], id="a100"),
    *(pytest.param(card, ["-k", PREFILLS], id=card, marks=repeated) for card in OTHER_CARDS),
]


@exhaustive
@pytest.mark.parametrize(("card", "choice"), ORACLE_PARTS)
def test_the_oracle_suite_passes(card, choice):
    plugin = "-p", "tests.kernel.oracle_cases"
    run("pytest", *plugin, "tests/core", *choice, "-q", "--tb=short", JAX_KV_EMULATED_CARD=card)


@exhaustive
@pytest.mark.parametrize("card", ["a100", "h100"])
def test_planted_faults_are_caught(card):
    printed = run("tests.ptxsim.planted", card)
    # A team meets before and after each tile, and once more if its warps add their parts of the scores.
    needed = dict(re.findall(r"(\w[\w ]*), barriers in turn: caught (\d+)", printed))
    assert [needed[case] for case in ("team", "wide team", "wide prefill")] == ["2", "3", "2"]
    lines = [line for line in printed.splitlines() if line.startswith("caught")]
    wanted = [
        "decode, no cp.async wait",
        "decode, no warp barrier",
        "team, no cp.async wait",
        "prefill, no barrier",
        "prefill, swizzle",
    ]
    if card == "h100":
        wanted += ["no proxy fence", "no wgmma wait", "no mbarrier wait", "64-byte swizzle", "launch before"]
    assert [fault for fault in wanted if not any(fault in line for line in lines)] == []


@exhaustive
@pytest.mark.parametrize(("card", "prefill"), [("h100", 1500), ("a100", 2400)])
def test_the_main_loops_are_short(card, prefill):
    figures = json.loads(run("tests.ptxsim.count", card))
    assert figures["prefill, instructions for 64 x 64"] <= prefill
    assert 1 <= figures["merge, bytes loaded over bytes written"] <= 1.5
    if card == "h100":
        assert figures["bf16 decode, instructions for 64 keys"] <= 1150
        assert figures["int8 decode, instructions for 64 keys"] <= 2200


def test_decode_reads_what_it_must_once_and_repeats_exactly():
    run("tests.kernel.traffic", "h100", "decode")


@exhaustive
@pytest.mark.parametrize(("card", "checks"), [("h100", ["teams", "splits"]), ("a100", ["teams"])])
def test_many_queries_load_each_key_once_and_few_fill_the_card(card, checks):
    run("tests.kernel.traffic", card, *checks)


@exhaustive
def test_vmap_works_through_the_grid():
    run("tests.kernel.mapped", "h100")
