"""A JAX function compiled for the CPU, with each Mosaic kernel replaced by a call into the emulator.

All use of JAX's private modules is here and in `compiler`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas import mpmd
from jax.experimental.mosaic.gpu import core as mosaic

from . import cards, compiler, decoder, host, launch
from .errors import OutOfRange, Unsupported
from .global_memory import GlobalMemory, address_of
from .lanes import Array, poison

_decode = functools.lru_cache(maxsize=16)(decoder.decode)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    build: compiler.Build
    config: host.LaunchConfig
    outputs: Sequence[Any]  # Their shapes and dtypes.
    places: list[int]  # The buffer of each output: an input's if it is aliased, or else a new one.


class Emulated:
    """What `emulate` returns. Call it like the function; it compiles once for each set of shapes."""

    def __init__(self, function: Callable[..., Any], card: cards.Card):
        self.launches: list[launch.Launch] = []  # The launches of the last call.
        self.edit: Callable[[str], str] = lambda ptx: ptx  # Applied to each kernel just before it runs.
        self.seed = 0  # Draws the order in which blocks run.
        self._card, self._device = card, cards.devices(card)[0]
        self._errors: list[Exception] = []

        def as_on_the_card(*args: Any, **kwargs: Any) -> Any:
            with jax.default_device(self._device), mock.patch("jax.lax.platform_dependent", _cuda_branch):
                return function(*args, **kwargs)

        self._jitted = jax.jit(as_on_the_card)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.launches, self._errors = [], []
        interpreted = mpmd._mpmd_map_fallback_lowering

        def lower(context: Any, *operands: Any, **params: Any) -> Any:
            if params["interpret"]:
                return interpreted(context, *operands, **params)
            with jax.default_device(self._device):
                return mpmd._mpmd_map_mgpu_lowering(context, *operands, **params)

        with (
            mock.patch.object(mpmd, "_mpmd_map_fallback_lowering", lower),
            mock.patch.object(mosaic, "_mosaic_gpu_lowering_rule", self._emit_call),
            jax.default_device(jax.devices("cpu")[0]),
        ):
            results = jax.block_until_ready(self._jitted(*args, **kwargs))
        if self._errors:
            raise self._errors[0]
        return results

    def _emit_call(
        self, context: Any, *operands: Any, module: Any, input_output_aliases: Any, **_: Any
    ) -> Any:
        """Stands in for the rule that would emit XLA's custom call."""
        inputs, outputs = context.avals_in, context.avals_out
        if any(jax.dtypes.itemsize_bits(array.dtype) < 8 for array in (*inputs, *outputs)):
            raise Unsupported("An operand with numbers of fewer than 8 bits.")
        build = compiler.build(module, inputs, outputs, self._device)
        aliased = {output: source for source, output in input_output_aliases}
        fresh = itertools.count(len(inputs))
        places = [aliased[nth] if nth in aliased else next(fresh) for nth in range(len(outputs))]
        config = host.launch_config(build.host_code, [address_of(n) for n in (*range(len(inputs)), *places)])
        if config.shared_bytes > self._card.shared_bytes or max(config.grid[1:]) >= 2**16:
            raise OutOfRange(
                f"{self._card.name} cannot launch {config.grid} with {config.shared_bytes} bytes each."
            )
        run = functools.partial(self._run_or_record, _Kernel(build, config, outputs, places))
        return callback.emit_python_callback(
            context, run, None, list(operands), inputs, outputs, has_side_effect=False, returns_token=False
        )[0]

    def _run_or_record(self, kernel: _Kernel, *inputs: Array) -> tuple[Array, ...]:
        """XLA would turn an exception into text, so it is kept and raised once the program has ended."""
        if not self._errors:
            try:
                return self._run(kernel, inputs)
            except Exception as error:
                self._errors.append(error)
        return tuple(np.zeros(output.shape, output.dtype) for output in kernel.outputs)

    def _run(self, kernel: _Kernel, inputs: Sequence[Array]) -> tuple[Array, ...]:
        buffers = [np.asarray(array) for array in inputs]
        for output, place in zip(kernel.outputs, kernel.places, strict=True):
            if place >= len(inputs):
                buffers.append(poison(output.shape, output.dtype))
        memory = GlobalMemory(buffers, [nth in kernel.places for nth in range(len(buffers))])
        program = _decode(self.edit(kernel.build.ptx))
        self.launches.append(launch.run(program, kernel.config, memory, kernel.build.registers, self.seed))
        return tuple(memory.contents(place) for place in kernel.places)


def _cuda_branch(*args: Any, default: Any = None, **branches: Any) -> Any:
    return branches.get("cuda", default)(*args)


def emulate(function: Callable[..., Any], card: str, *, multiprocessors: int | None = None) -> Emulated:
    """Like `jax.jit(function)` on that card: Mosaic kernels run as emulated PTX, and the rest on the CPU.

    Args:
        card: A key of `CARDS`. A process can use one architecture only.
        multiprocessors: Shrinks the card. A persistent kernel then gives each block many tiles of even a
            small problem, which is what makes its pipeline wrap around.
    """
    if card not in cards.CARDS:
        raise ValueError(f"card must be one of {list(cards.CARDS)}, got {card!r}.")
    chosen = cards.CARDS[card]
    return Emulated(
        function, dataclasses.replace(chosen, multiprocessors=multiprocessors or chosen.multiprocessors)
    )
