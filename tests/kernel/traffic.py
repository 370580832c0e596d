"""Checks what an emulated decode step loads, and how it is shared.

usage: python -m tests.kernel.traffic CARD
"""

import sys

import numpy as np

from tests.ptxsim.trial import Case, Trial

PAST, WINDOW, MULTIPROCESSORS = (2500, 300, 70, 0, 40), 2000, 4


def main(card):
    case = Case(
        PAST, new=(1, 0, 1, 1, 1), heads=4, kv_heads=1, window=WINDOW, multiprocessors=MULTIPROCESSORS
    )
    trial = Trial(case, card)
    assert trial.judge().status == "ok"
    decode, merge = trial.function.launches

    stored = [operand for operand in decode.operands if len(operand.shape) == 5]
    slots = np.arange(stored[0].shape[3])
    seen = (slots < np.c_[[2500, 0, 70, 0, 40]]) & (slots > np.c_[list(PAST)] - WINDOW)
    loaded = np.any([operand.loaded for operand in stored], axis=0)
    np.testing.assert_array_equal(loaded, np.broadcast_to(seen[:, None, None, :, None], loaded.shape))
    assert sum(operand.loaded_bytes for operand in stored) == 2 * loaded.sum()

    written, read = (next(x for x in launch.operands if len(x.shape) == 3) for launch in (decode, merge))
    np.testing.assert_array_equal(read.loaded, written.stored)
    # The first row has nine tenths of the keys, so it is split over most of the 31 warps that take any.
    assert written.stored[:, 0, 0].argmin() >= 24

    first = np.asarray(trial.call()[0]).tobytes()
    trial.function.seed += 1  # The blocks run in another order.
    assert np.asarray(trial.call()[0]).tobytes() == first


if __name__ == "__main__":
    main(*sys.argv[1:])
