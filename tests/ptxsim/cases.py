"""Small cases of `jax_kv.attend`, run as emulated PTX. usage: python -m tests.ptxsim.cases CARD [WORD ...]

With words, only the cases whose names hold one of them run.
"""

import collections
import random
import sys
from collections.abc import Iterable

from .cards import CARDS
from .trial import Case, Trial

MLA = {"kv_heads": 1, "head_dim": 576, "value_dim": 512, "values_in_keys": True}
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
    "chunk, 16 KV heads": Case((9, 0), new=17, heads=16, kv_heads=16, head_dim=16),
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
    "int8": Case((400, 0, 77), quantize="int8", layers=2),
    "int8, pages of 32, chunk": Case((140, 30), new=(33, 20), quantize="int8", page_size=32, dtype="float16"),
    "fp8": Case((400, 64), quantize="fp8"),
    "fp8, fp16, chunk, negative scale": Case(
        (70, 0), new=(40, 17), quantize="fp8", dtype="float16", head_dim=64, scale=-0.1, layers=2
    ),
    "int8, ring, 16 tokens": Case(
        (150, 9, 0), new=(16, 7, 5), quantize="int8", ring=True, capacity=48, head_dim=32
    ),
    "int8, D=256, fp16": Case((90,), new=2, quantize="int8", head_dim=256, dtype="float16"),
    "300 rows, pages": Case((3, 16, 40) * 100, heads=1, kv_heads=1, head_dim=16, page_size=16),
    "16 tokens, negative scale": Case((120, 0), new=(16, 11), kv_heads=1, scale=-0.1),
    "D=48, int8, negative scale": Case((90,), head_dim=48, quantize="int8", scale=-0.1),
    "D=33": Case((70, 5), new=(2, 1), head_dim=33),
    "chunk, long row, negative scale": Case((900,), new=24, heads=4, kv_heads=1, scale=-0.05),
    "chunk, split over the card": Case(
        (1100, 40), new=(20, 18), heads=2, kv_heads=1, sinks=True, multiprocessors=30
    ),
    "chunk, D=256": Case((200,), new=40, heads=4, kv_heads=1, head_dim=256),
    "chunk, D=192, int8": Case((50,), new=20, heads=2, kv_heads=1, head_dim=192, quantize="int8"),
    "chunk, every option": Case(
        (400, 0, 9), new=(50, 35, 0), window=150, softcap=5.0, alibi=True, sinks=True, layers=2, head_dim=72
    ),
    "every option": Case(
        (290, 45), new=(4, 2), window=150, softcap=5.0, alibi=True, sinks=True, quantize="int8", page_size=16
    ),
    "team, 16 tokens": Case((300, 0, 70), new=(16, 9, 16)),
    "team, 8 tokens, D=80, pages": Case((150, 31), new=(8, 3), head_dim=80, page_size=16),
    "team, two query tiles, options": Case(
        (200, 9), new=(16, 5), heads=12, kv_heads=1, window=90, softcap=5.0, alibi=True, sinks=True
    ),
    "wide, MLA, 16 heads": Case((200, 0, 33), heads=16, **MLA),
    "wide, MLA, 64 heads, pages": Case((170, 40), heads=64, page_size=16, layers=2, **MLA),
    "wide, MLA, fp8, 2 tokens": Case((100, 0), new=(2, 1), heads=20, quantize="fp8", dtype="float16", **MLA),
    "wide, MLA, chunk": Case((70, 0), new=(20, 17), heads=5, page_size=32, **MLA),
    "wide, D=512, ring": Case((150, 20), heads=8, kv_heads=1, head_dim=512, ring=True, capacity=64),
    "wide, D=512, chunk, int8": Case((40,), new=18, heads=2, kv_heads=1, head_dim=512, quantize="int8"),
    "wide, D=264 and 330, negative scale": Case(
        (90, 3), new=(3, 1), heads=3, kv_heads=1, head_dim=264, value_dim=330, scale=-0.05
    ),
    "packed, pages": Case((100, 0, 40, 7, 300), new=(1, 70, 0, 4, 5), packed=3, page_size=16, sinks=True),
    "packed, a long row split": Case(
        (1700, 30, 1100, 0), new=(20, 1, 9, 40), packed=2, heads=4, kv_heads=1, multiprocessors=12
    ),
    "packed, 40 rows, two heads split": Case(
        (5,) * 38 + (1100, 1200), new=(1, 9) * 19 + (9, 20), packed=0, head_dim=32, multiprocessors=80
    ),
    "packed, wide, MLA, split": Case((1100, 20), new=(3, 1), packed=1, heads=16, multiprocessors=4, **MLA),
    "packed, wide, a few queries": Case(
        (40, 9, 3), new=(1, 3, 1), packed=1, heads=2, kv_heads=1, head_dim=512
    ),
    "RoPE": Case((100, 0, 31), rotary_dim=128),
    "RoPE, interleaved, a part, padding": Case(
        (40, 5), new=(3, 2), head_dim=80, rotary_dim=20, interleaved=True
    ),
    "RoPE, team, a part, pages": Case((70, 0), new=(16, 5), head_dim=96, rotary_dim=24, page_size=16),
    "RoPE, D=256": Case((50,), new=2, heads=4, kv_heads=1, head_dim=256, rotary_dim=128),
    "RoPE, int8": Case((60, 0), new=(2, 1), head_dim=64, rotary_dim=64, quantize="int8"),
    "RoPE, narrow values": Case((60,), head_dim=48, value_dim=32, rotary_dim=48),
}
_RANDOM_CASES = 8


def random_case(seed: int) -> Case:
    draw = random.Random(seed)
    rows, kv_heads, tokens = draw.randint(1, 4), draw.randint(1, 3), draw.choice([1, 1, 3, 16, 17, 70])
    capacity, layout = draw.choice([100, 400]), draw.choice(["plain", "ring", "paged"])
    longest = 3 * capacity if layout == "ring" else capacity - tokens
    return Case(
        past=tuple(draw.randint(0, longest) for _ in range(rows)),
        new=(tokens, *(draw.randint(0, tokens) for _ in range(rows - 1))),
        heads=kv_heads * draw.choice([1, 2, 3, 8]),
        kv_heads=kv_heads,
        head_dim=draw.choice([16, 40, 64, 96, 128, 192]),
        dtype=draw.choice(["bfloat16", "float16"]),
        window=draw.choice([None, draw.randint(1, capacity)]),
        softcap=draw.choice([None, None, 8.0]),
        alibi=draw.random() < 0.3,
        sinks=draw.random() < 0.3,
        capacity=capacity,
        ring=layout == "ring",
        page_size=draw.choice([16, 64]) if layout == "paged" else None,
        quantize=draw.choice([None, None, "int8", "fp8"]),
        layers=draw.choice([None, 3]),
        multiprocessors=draw.randint(1, 4),
        seed=seed,
    )


def cases_for(card: str) -> dict[str, Case]:
    """Each card has random cases of its own."""
    first = 100 * list(CARDS).index(card)
    return CASES | {f"random {seed}": random_case(seed) for seed in range(first, first + _RANDOM_CASES)}


def run(card: str, cases: Iterable[tuple[str, Case]]) -> bool:
    """Prints a line for each case and a summary. It is a pass if some case ran and none failed."""
    tally: collections.Counter[str] = collections.Counter()
    worst = 0.0
    for name, case in cases:
        verdict = Trial(case, card).judge()
        tally[verdict.status] += 1
        worst = max(worst, verdict.error)
        print(f"{verdict.status:8}{name}: {verdict.detail}", flush=True)
    print(f"{card}: {tally['ok']} ok, {tally['FAILED']} failed; worst error {worst:.2f} of the allowance")
    return tally["ok"] > 0 and not tally["FAILED"]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    words = sys.argv[2:] or [""]
    sys.exit(
        not run(
            sys.argv[1],
            [item for item in cases_for(sys.argv[1]).items() if any(word in item[0] for word in words)],
        )
    )
