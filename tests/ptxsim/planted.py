"""Shows that the emulator can fail, by planting faults in the PTX. usage: python -m tests.ptxsim.planted CARD

Each edit is first made wherever it applies, and the exit status is 1 if such an edit goes unnoticed. Then
barriers and proxy fences are dropped one at a time. Some of those guard what the emulator cannot see, so the
ones that go unnoticed are listed, but are no failure.
"""

import collections
import functools
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from .cases import MLA
from .parser import Statement
from .trial import Case, Trial

Site = tuple[str, Statement]  # A kernel's PTX, and a statement of it.


class Edit(NamedTuple):
    pattern: str
    replacement: str | Callable[[re.Match[str]], str] = ""
    kernels: str = ""  # The edit is a fault only in kernels whose PTX holds this.
    in_teams: bool = True  # It is a fault too where a block's barriers order the warps.


def _plus(amount: int) -> Callable[[re.Match[str]], str]:
    return lambda match: f"{match[1]}{int(match[2]) + amount}"


_BARRIER, _FENCE = r"bar\.sync[^;]*;", r"fence\.proxy\.async[^;]*;"
EDITS = {
    "no mbarrier wait": Edit(r"mbarrier\.try_wait\S* +(\w+),[^;]*;", r"mov.pred \1, 1;"),
    "mbarrier wait, always for parity 0": Edit(r"(mbarrier\.try_wait[^;]*\], )%\w+", r"\g<1>0"),
    "mbarrier expects too few arrivals": Edit(r"(mbarrier\.init[^;]*\], )256", r"\g<1>128"),
    "mbarrier expects too many arrivals": Edit(r"(mbarrier\.init[^;]*\], )\d+", r"\g<1>9999"),
    "arrival before the copies land": Edit(r"cp\.async\.(mbarrier\.arrive)\.noinc(\S*) ", r"\1\2 _, "),
    "no wait for the launch before": Edit(r"griddepcontrol\.wait;"),
    "no warp barrier": Edit(r"bar\.warp\.sync[^;]*;", kernels="jax_kv_decode", in_teams=False),
    "no cp.async wait": Edit(r"cp\.async\.wait_group[^;]*;", kernels="ldmatrix"),
    "cp.async wait, one group short": Edit(r"(cp\.async\.wait_group\s+)([1-9]\d*)", _plus(1)),
    "no cp.async commit": Edit(r"cp\.async\.commit_group;", kernels="ldmatrix"),
    "no wgmma wait": Edit(r"wgmma\.wait_group[^;]*;"),
    "wgmma wait, one group short": Edit(r"(wgmma\.wait_group\S*\s+)(\d+)", _plus(1)),
    "no wgmma commit": Edit(r"wgmma\.commit_group[^;]*;"),
    "no wgmma fence": Edit(r"wgmma\.fence[^;]*;"),
    "no proxy fence": Edit(_FENCE),
    "no barrier": Edit(_BARRIER, kernels="jax_kv_prefill"),
    "swizzle by or, not xor": Edit(r"\bxor\.b32", "or.b32"),
    "wgmma descriptor, 64-byte swizzle for 128": Edit(r"(\.b64\s[^;]*, )(4611686\d{12})", _plus(2**62)),
    "wgmma operand not transposed": Edit(r"(wgmma\.mma_async[^;]*, )1;", r"\g<1>0;"),
    "ldmatrix not transposed": Edit(r"(ldmatrix\S*)\.trans", r"\1"),
    "ldmatrix offset, 16 bytes on": Edit(r"(ldmatrix[^;]*\+)(\d+)", _plus(16)),
    "cp.async source, 16 bytes on": Edit(r"(cp\.async\.c[^;]*\], \[%\w+\+)(\d+)", _plus(16)),
    "global load, 1 MB on": Edit(r"(ld\.global\.(?:v\d\.)?b32[^;]*\+)(\d+)", _plus(2**20)),
    "shuffle with the wrong lane": Edit(r"(shfl\.sync\.bfly[^;]*, )2(, 31)", r"\g<1>4\2"),
    "unused slots copied": Edit(r"(cp\.async\.c[^;]*\], \d+), %\w+;", r"\1;"),
    "an unknown instruction": Edit(r"\bex2\.approx", "ex3.approx"),
}
CASES = {
    "decode": Case((700, 30), heads=4, kv_heads=1, multiprocessors=1),
    "prefill": Case((600,), new=32, heads=4, kv_heads=1, multiprocessors=1),
    "int8": Case((700, 30), heads=4, kv_heads=1, quantize="int8", multiprocessors=1),
    "team": Case((400,), new=16, heads=4, kv_heads=1, rotary_dim=128, multiprocessors=1),
    "wide team": Case((200,), heads=16, multiprocessors=1, **MLA),
    "wide prefill": Case((150,), new=17, heads=1, multiprocessors=1, **MLA),
}


def _finding(trial: Trial, edit: Callable[[str], str]) -> str | None:
    trial.function.edit = edit
    verdict = trial.judge()
    return None if verdict.status == "ok" else re.split(r", at offset|\. ", verdict.detail)[0][:110]


def _without(pattern: str, sites: list[Site], ptx: str) -> str:
    lines = ptx.split("\n")
    for kernel, statement in sites:
        if kernel == ptx:
            lines[statement.line - 1] = re.sub(pattern, "", lines[statement.line - 1])
    return "\n".join(lines)


def _thin_out(trial: Trial, pattern: str, sites: list[Site]) -> str:
    """Drops each site in turn. A site that is not missed stays dropped, so it cannot cover for the next."""
    spare: list[Site] = []
    needed: list[Site] = []
    for site in sites:
        found = _finding(trial, functools.partial(_without, pattern, [*spare, site]))
        (needed if found else spare).append(site)

    def listed(sites: list[Site]) -> str:
        origins = collections.Counter(statement.origin for _, statement in sites)
        return f"{len(sites)} ({', '.join(f'{origin} x{count}' for origin, count in origins.items())})"

    return f"caught {listed(needed)}; not caught {listed(spare)}"


def plant(name: str, trial: Trial) -> collections.Counter[str]:
    verdict = trial.judge()
    if verdict.status != "ok":
        sys.exit(f"{name} does not pass as it is. {verdict.status}: {verdict.detail}")
    executed = [
        (launch.ptx, s) for launch in trial.function.launches for s, count in launch.executed if count
    ]
    tally: collections.Counter[str] = collections.Counter()
    for label, edit in EDITS.items():
        if "team" in name and not edit.in_teams:
            continue
        if any(edit.kernels in ptx and re.search(edit.pattern, f"{each.text};") for ptx, each in executed):
            finding = _finding(trial, functools.partial(re.sub, edit.pattern, edit.replacement))
            status = "caught" if finding else "MISSED"
            tally[status] += 1
            print(f"{status:8}{name}, {label}" + f": {finding}" * bool(finding), flush=True)
    for label, pattern in (("barriers", _BARRIER), ("proxy fences", _FENCE)):
        if sites := [site for site in executed if re.search(pattern, f"{site[1].text};")]:
            print(f"{'':8}{name}, {label} in turn: {_thin_out(trial, pattern, sites)}", flush=True)
    return tally


def main(card: str) -> bool:
    tally = sum((plant(name, Trial(case, card)) for name, case in CASES.items()), collections.Counter[str]())
    print(f"{card}: {tally['caught']} caught, {tally['MISSED']} missed")
    return not tally["MISSED"]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(not main(sys.argv[1]))
