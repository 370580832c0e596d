"""What the kernels cost, in warp instructions and bytes, as JSON. usage: python -m tests.ptxsim.count CARD

A loop's figure is the difference between two lengths, so set-up and merging cancel. It counts PTX, which
ptxas goes on to fuse and expand, and it is not a time.
"""

import dataclasses
import json
import sys

from .launch import Launch
from .trial import Case, Trial

_SHORT, _LONG = 256, 768
_MODEL = Case((0,), heads=32, kv_heads=8, head_dim=128, capacity=1000)
_TOKENS = 128
# For each figure, its case and its units of work for every 64 keys.
_LOOPS = {
    "bf16 decode, instructions for 64 keys": (_MODEL, _MODEL.kv_heads),
    "int8 decode, instructions for 64 keys": (dataclasses.replace(_MODEL, quantize="int8"), _MODEL.kv_heads),
    "prefill, instructions for 64 x 64": (
        dataclasses.replace(_MODEL, new=_TOKENS),
        _TOKENS * _MODEL.heads // 64,
    ),
}


def launches(case: Case, card: str, past: int) -> list[Launch]:
    """The launches of one call, which must give the right result."""
    trial = Trial(dataclasses.replace(case, past=(past,)), card)
    verdict = trial.judge()
    if verdict.status != "ok":
        sys.exit(f"{verdict.status}: {verdict.detail}")
    return trial.function.launches


def figures(card: str) -> dict[str, float]:
    found = {}
    for name, (case, units) in _LOOPS.items():
        short, long = (sum(x.warp_instructions for x in launches(case, card, n)) for n in (_SHORT, _LONG))
        found[name] = round((long - short) / (units * (_LONG - _SHORT) / 64))
    decode, merge = launches(dataclasses.replace(_MODEL, multiprocessors=None), card, _LONG)
    loaded = sum(operand.loaded_bytes for operand in merge.operands if operand.dtype == "float32")
    written = sum(operand.stored_bytes for operand in decode.operands if operand.dtype == "float32")
    return found | {"merge, bytes loaded over bytes written": round(loaded / written, 2)}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(figures(sys.argv[1]), indent=1))
