"""A back end that runs the kernels' real PTX in the emulator, so that any test can be run on it."""

import dataclasses
import functools

from jax_kv.backends.mosaic import backend
from jax_kv.backends.mosaic.machine import interpreter
from jax_kv.backends.mosaic.machine.card import Card
from jax_kv.backends.mosaic.tiles import Gpu, Settings
from tests import ptxsim
from tests.ptxsim import cards


@dataclasses.dataclass(frozen=True)
class EmulatedBackend(backend.InterpretedBackend):
    card: str = ""

    @classmethod
    def of(cls, card):
        gpu = Gpu.of(cards.devices(cards.CARDS[card])[0])
        return cls(dataclasses.replace(gpu, multiprocessors=2), card)

    def _run(self, program, static, in_parts, *operands):
        return interpreter.on_host(
            _emulated(
                self.card, program, (Card(self.gpu), Settings(fixed_splits=self.fixed_splits), *static)
            ),
            *operands,
        )


@functools.cache
def _emulated(card, program, static):
    return ptxsim.emulate(functools.partial(backend._compiled, program, static), card)
