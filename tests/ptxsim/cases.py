"""Small cases of `jax_kv.attend`, run as emulated PTX. usage: python -m tests.ptxsim.cases CARD [WORD ...]

With words, only the cases whose names hold one of them run.
"""

import collections
import sys
from collections.abc import Iterable

from .trial import Case, Trial

CASES = {
    "ragged decode": Case((700, 0, 63, 64, 129)),
    "ragged decode, whole card": Case((500, 3, 191), multiprocessors=None),
    "empty rows": Case((0, 200, 0, 70), new=(0, 1, 1, 0)),
    "70 rows": Case(tuple(range(0, 140, 2)), heads=2, kv_heads=1, head_dim=64, multiprocessors=5),
    "MHA, D=64, fp16": Case((300, 17), heads=3, kv_heads=3, head_dim=64, dtype="float16"),
    "MQA, 32 heads": Case((450, 90), heads=32, kv_heads=1),
    "D=80, group of 7": Case((260, 33), heads=14, head_dim=80),
    "D=256": Case((280, 65), head_dim=256),
    "5 new tokens, ragged": Case((190, 62, 0), new=(5, 3, 4)),
    "prefill": Case((0, 0), new=(150, 41), heads=4),
    "chunk, D=64, fp16": Case((130, 7), new=70, heads=2, head_dim=64, dtype="float16"),
    "chunk, D=80": Case((100,), new=40, head_dim=80),
    "window": Case((400, 20, 130), new=2, window=100),
    "softcap, chunk": Case((150, 9), new=20, softcap=3.0),
    "ALiBi": Case((300, 40), new=3, alibi=True),
    "sinks, stacked layers": Case((200, 0, 5), sinks=True, layers=2),
    "ring": Case((333, 50, 127), ring=True, capacity=100),
    "ring, long chunk": Case(
        (210, 10), new=(90, 35), heads=2, kv_heads=1, ring=True, capacity=100, window=70
    ),
    "pages of 16": Case((370, 15, 16, 100), page_size=16),
    "pages of 128, chunk": Case((250, 120), new=24, head_dim=64, page_size=128),
    "int8": Case((400, 0, 77), quantize="int8"),
    "int8, pages of 32, chunk": Case((140, 30), new=(33, 20), quantize="int8", page_size=32, dtype="float16"),
    "fp8": Case((400, 64), quantize="fp8"),
    "every option": Case(
        (290, 45), new=(4, 2), window=150, softcap=5.0, alibi=True, sinks=True, quantize="int8", page_size=16
    ),
}


def run(card: str, cases: Iterable[tuple[str, Case]]) -> bool:
    """Prints a line for each case and a summary. It is a pass if some case ran and none failed."""
    tally: collections.Counter[str] = collections.Counter()
    worst = 0.0
    for name, case in cases:
        verdict = Trial(case, card).judge()
        tally[verdict.status] += 1
        worst = max(worst, verdict.error)
        print(f"{verdict.status:8}{name}: {verdict.detail}", flush=True)
    print(
        f"{card}: {tally['ok']} ok, {tally['refused']} refused, {tally['FAILED']} failed; "
        f"worst error {worst:.2f} of the allowance"
    )
    return tally["ok"] > 0 and not tally["FAILED"]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    words = sys.argv[2:] or [""]
    sys.exit(not run(sys.argv[1], [item for item in CASES.items() if any(word in item[0] for word in words)]))
