"""Whole steps compiled to machine code for each architecture, with no GPU. `programs.py` defines them."""

import json

import pytest

from tests.kernel.process import run
from tests.kernel.programs import STEPS
from tests.ptxsim.cards import CARDS

pytestmark = pytest.mark.kernel
exhaustive = pytest.mark.exhaustive

# The most launches for one layer, or for a whole model of two.
LAUNCHES = {
    **dict.fromkeys(["decode", "one row", "256 rows", "ring", "traced options", "sharded", "flash"], 2),
    **dict.fromkeys(["four tokens", "sixteen tokens", "mqa", "dim 80", "dim 256"], 2),
    **dict.fromkeys(["vmap", "sharded by shard_map"], 2),
    **dict.fromkeys(["int8", "int8 sixteen tokens", "fp8", "flash paged", "flash indexed"], 3),
    **dict.fromkeys(["paged", "paged stack", "sixteen narrow tokens", "x64"], 3),
    **dict.fromkeys(["prefill", "prefill rows", "prefill wide", "prefill narrow values"], 3),
    **dict.fromkeys(["paged int8", "prefill paged", "prefill int8", "prefill wide fp8"], 4),
    **dict.fromkeys(["prefill 20 tokens", "prefill options"], 6),
    **dict.fromkeys(["mla 576", "mla 16 heads", "mla 128 heads, options", "dim 512"], 2),
    **dict.fromkeys(["rope", "rope, four tokens", "rope, sixteen tokens"], 2),
    **dict.fromkeys(
        ["mla 64 heads", "dim 576, int8", "rope, dim 256, int8", "prefill mla", "prefill 512"], 3
    ),
    **dict.fromkeys(["mla fp8", "prefill mla int8", "prefill four heads"], 4),
    **{
        "dim 512, tree options": 14,
        "prefill 512, options": 17,
        "mla tree": 6,
        "rope, dim 256, sixteen tokens": 4,
    },
    **{"sharded rows, paged": 7, "watched": 3, "watched pages": 6, "flash watched": 3},
    **{"invariant": 2, "cross-attention": 3, "narrow values": 3, "read": 4, "read ring": 8, "mla int8": 3},
    **{"rope, int8, eight tokens": 5, "tree": 5, "tree options": 15, "prefill varlen": 7},
    **{"prefill prefix wide": 6, "prefill prefix options": 17},
    **{"prefill packed": 10, "prefill packed mla": 10, "prefill packed ring": 17},
    "prefill packed, three layers": 10 + 2 * 6,
    **{"prefill ring": 15, "model": 22, "paged model": 24, "sharded model": 25},
}
ON_AN_A100 = {"prefill packed ring": 20}  # XLA fuses less of the work around that card's kernels.
# Programs that are left to XLA, and why "pallas" refuses each.
WITHOUT_KERNELS = {"float32": "not float32"}

# A process takes a batch of programs, to spread the cost of starting it.
MAIN = [("h100", ["decode", "paged int8", "prefill"]), ("a100", ["decode"])]
MAIN += [("h100", ["watched", "watched pages", "flash watched"])]
DECODES = [
    "one row",
    "256 rows",
    "ring",
    "traced options",
    "int8",
    "paged",
    "paged stack",
    "flash",
    "flash paged",
]
SHAPES = [
    "four tokens",
    "sixteen narrow tokens",
    "sixteen tokens",
    "int8 sixteen tokens",
    "mqa",
    "dim 80",
    "dim 256",
    "fp8",
    "rope, four tokens",
    "rope, sixteen tokens",
]
PREFILLS = [
    "prefill wide fp8",
    "prefill rows",
    "prefill options",
    "prefill wide",
    "prefill paged",
    "prefill int8",
    "prefill ring",
    "prefill 20 tokens",
]
FORMS = [
    "read",
    "read ring",
    "cross-attention",
    "invariant",
    "tree",
    "tree options",
    "narrow values",
    "mla int8",
]
PREFILL_FORMS = [
    "prefill prefix options",
    "prefill prefix wide",
    "prefill narrow values",
    "prefill packed",
    "prefill packed ring",
    "prefill varlen",
]
WIDE = ["mla 576", "mla 64 heads", "mla fp8", "dim 512", "prefill mla", "prefill 512"]
WIDE_FORMS = [
    "mla 16 heads",
    "mla 128 heads, options",
    "dim 512, tree options",
    "dim 576, int8",
    "rope, dim 256, int8",
    "rope, dim 256, sixteen tokens",
    "rope, int8, eight tokens",
    "mla tree",
    "prefill 512, options",
    "prefill mla int8",
    "prefill packed mla",
]
ELSEWHERE = [
    "sixteen narrow tokens",
    "dim 256",
    "paged int8",
    "fp8",
    "prefill",
    "prefill wide",
    "prefill wide fp8",
]
# With `MAIN`, these reach every line of the kernels that any program does, and each of JAX's transformations.
# CI compiles them on the oldest JAX too, so a program for a new path belongs here.
EVERY_PATH = [
    ("h100", ["flash", "flash paged", "flash indexed", "ring", "read", "invariant", "narrow values"]),
    ("h100", ["tree options", "int8 sixteen tokens", "mla int8", "mla 576", "float32", "x64"]),
    (
        "h100",
        ["prefill options", "prefill wide fp8", "prefill ring", "prefill packed", "prefill narrow values"],
    ),
    ("h100", ["rope", "mla 64 heads", "prefill 512", "prefill four heads"]),
    ("h100", ["model", "rollout", "vmap", "sharded", "sharded by shard_map", "sharded by in_shardings"]),
    *((card, ["decode"]) for card in CARDS if card not in ("h100", "a100")),
]
ON_A_PATH = {name for _, names in EVERY_PATH for name in names}
# Other sizes of the same kernels, and other programs around them, may spill registers or add launches.
VARIANTS = [
    *(
        ("h100", [name for name in names if name not in ON_A_PATH])
        for names in (DECODES + FORMS, SHAPES + WIDE, PREFILLS + PREFILL_FORMS)
    ),
    ("h100", ["paged model", "paged rollout", "sharded model", "sharded rows, paged"]),
    *(("a100", names) for names in (["prefill", "paged int8", "model", "paged rollout", *PREFILLS], SHAPES)),
    *((card, ["prefill packed, three layers"]) for card in ("h100", "a100")),
    ("a100", WIDE),
    *((card, [*ELSEWHERE, "mla 64 heads"]) for card in ("l4", "b200", "rtx6000")),
]
# Kinds of cache and forms of call work alike on every card, and an A10 has the tiles of an L4.
REPEATED = [*(("a100", names) for names in (DECODES, FORMS, PREFILL_FORMS)), ("a10", ELSEWHERE)]
REPEATED += [(card, WIDE_FORMS) for card in CARDS]
REPEATED += [(card, WIDE) for card in CARDS if card not in ("h100", "a100")]


def cases(batches, *marks):
    return [pytest.param(card, names, id=f"{card}-{names[0]}", marks=marks) for card, names in batches]


@pytest.mark.parametrize(("card", "names"), cases(MAIN) + cases(EVERY_PATH, exhaustive))
def test_compiles(card, names):
    check_batch(card, names)


@exhaustive
@pytest.mark.parametrize(("card", "names"), cases(VARIANTS) + cases(REPEATED, pytest.mark.repeated))
def test_variants_compile(card, names):
    check_batch(card, names)


@exhaustive
def test_an_h100_compiles_without_dependent_launch_and_the_hopper_prefill():
    switches = {"JAX_KV_DISABLE_DEPENDENT_LAUNCH": "1", "JAX_KV_DISABLE_HOPPER_PREFILL": "1"}
    names = "decode", "prefill options", "prefill wide"
    reports = json.loads(run("tests.kernel.programs", "h100", *names, **switches))
    for name in names:
        assert reports[name]["overlaps_launches"] == [False]
        assert reports[name]["products"] == ["mma.sync"]
        assert reports[name]["spilled_bytes"] == 0


def check_batch(card, names):
    reports = json.loads(run("tests.kernel.programs", card, *names, JAX_DISABLE_MOST_OPTIMIZATIONS="0"))
    assert list(reports) == names
    for name, report in reports.items():
        print(card, name, report)
        if name == "sharded by in_shardings":  # Every device would gather the whole cache.
            assert not report["uses_kernels"]
            continue
        assert report["aliased"]
        assert not report["cache_sized_moves"] or name == "prefill varlen"  # It has no cache.
        if name in WITHOUT_KERNELS:
            assert not report["kernels"]
            assert WITHOUT_KERNELS[name] in report.get("refusal", "")
        else:
            check_kernels(CARDS[card], name, report)
            check_program(card, name, report)


def check_kernels(card, name, report):
    assert ("prefill" if name.startswith("prefill") else "decode") in report["kernels"]
    assert report["registers"] > 0
    assert report["spilled_bytes"] == 0
    assert not report["warnings"]
    assert 0 < report["shared_bytes"] <= card.shared_bytes
    assert report["overlaps_launches"] == [card.capability >= (9, 0)]
    settings = STEPS.get(name, {})
    suits_wgmma = not settings.get("quantize") and settings.get("dim", 128) <= 256
    specialised = card.capability == (9, 0) and name.startswith("prefill") and suits_wgmma
    decodes_too = specialised and "decode" in report["kernels"]
    assert report["products"] == ["mma.sync"] * decodes_too + ["wgmma." if specialised else "mma.sync"]


def check_program(card, name, report):
    assert not report["early_readers"]
    if "rollout" in name:  # Its own loop is the only one, and there is no branch or callback.
        assert report["host_waits"] == ["while"]
        return
    assert report["launches"] <= (LAUNCHES | ON_AN_A100 if card == "a100" else LAUNCHES)[name]
    assert not report["host_waits"]
    if name == "prefill":
        assert report["temporary_bytes"] <= 10**7
    if name in ("model", "paged model"):
        assert report["thunks"] == ["kCommandBuffer"]
    if name == "sharded model":  # Sums of activations, and the logits: nothing near a shard of the cache.
        assert 0 < max(size for _, size in report["collectives"]) <= 2 * 512
    elif name == "sharded rows, paged":  # The new keys and values.
        assert 0 < max(size for _, size in report["collectives"]) <= 2 * 8 * 8 * 128
    else:
        assert not report["collectives"]
