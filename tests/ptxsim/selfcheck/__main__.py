"""usage: python -m tests.ptxsim.selfcheck CARD [WORD ...]

With words, only the checks whose names hold one of them run.
"""

import sys

from ..cards import CARDS
from . import arithmetic, ordering, triton_products, upstream


def main(card: str, words: list[str]) -> bool:
    families = [
        arithmetic.operators,
        arithmetic.narrow_operands,
        arithmetic.rare_instructions,
        ordering.between_blocks,
    ]
    if CARDS[card].capability >= (9, 0):
        families += [ordering.around_tma, ordering.between_kernels, ordering.between_warpgroups]
    if CARDS[card].capability == (9, 0):
        families += [upstream.attention, upstream.products, upstream.swizzles, triton_products.with_wgmma]
    if CARDS[card].capability < (9, 0):
        families += [triton_products.with_mma]
    passed = failed = 0
    for check in (check for family in families for check in family()):
        if any(word in check.name for word in words):
            finding = check.finding(card)
            right = type(finding) is (check.fault or type(None))
            passed, failed = passed + right, failed + (not right)
            outcome = (
                f"{type(finding).__name__}: {str(finding).splitlines()[0]}" if finding else "right result"
            )
            notes = [] if right else getattr(finding, "__notes__", [])
            print(f"{'ok' if right else 'FAILED':8}{check.name}: {outcome}", *notes, flush=True)
    print(f"{card}: {passed} as expected, {failed} not")
    return passed > 0 and not failed


if len(sys.argv) < 2:
    sys.exit(__doc__)
sys.exit(not main(sys.argv[1], sys.argv[2:] or [""]))
