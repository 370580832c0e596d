"""A back end that runs the kernels' real PTX in the emulator, so that any test can be run on it."""

import dataclasses
import functools

import jax
import numpy as np

from jax_kv.backends.gpu import backend
from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.card import Card
from tests import ptxsim
from tests.ptxsim import cards


@dataclasses.dataclass(frozen=True)
class EmulatedBackend(backend.InterpretedBackend):
    card: str = ""

    @classmethod
    def of(cls, card):
        gpu = Gpu.of(cards.devices(cards.CARDS[card])[0])
        return cls(dataclasses.replace(gpu, multiprocessors=2), card)

    def _run(self, program, reference, *operands):
        tuning = Tuning(fixed_splits=self.fixed_splits)
        return _on_host(_emulated(self.card, program, Card(self.gpu), tuning), *operands)


@functools.cache
def _emulated(card, *static):
    return ptxsim.emulate(functools.partial(backend.run_program, *static), card)


def _on_host(program, *operands):
    """Behind a callback, `program` is compiled once for all layers, and works under `vmap`."""

    def run(*operands):
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return jax.tree.map(np.asarray, program(*jax.tree.map(np.asarray, operands)))

    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), operands)
    return jax.pure_callback(run, jax.eval_shape(program, *shapes), *operands, vmap_method="sequential")
