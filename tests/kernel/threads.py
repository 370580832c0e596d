"""Finds races on global memory between the threads of one block, which the emulator leaves unchecked.

It knows only a warp's own barrier, so it suits kernels whose warps work alone. It compares only the
first byte of each access, so all the accesses to an array must be equally wide.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

from tests.ptxsim import Race, launch


class _Watch:
    """For each address, who has stored to it and who has loaded it, since their warps last met."""

    def __init__(self, memory):
        self._load = memory.load
        self._store = memory.store
        self._storers = {}
        self._loaders = {}
        self._threads = None
        memory.load = self.load
        memory.store = self.store

    def execute(self, instruction, strand):
        opcode = instruction.statement.opcode
        block = strand.block
        self._threads = block.index * block.threads + strand.gather(strand.group.thread_of)
        if opcode.startswith("bar.warp.sync"):
            self._storers = self._forget(self._storers)
        # No lane passes an exchange before the others have made their earlier loads.
        if opcode.startswith(("bar.warp.sync", "shfl.sync", "redux.sync")):
            self._loaders = self._forget(self._loaders)
        return instruction.step(strand)

    def load(self, addresses, size, block, **options):
        for thread, address in zip(self._threads.tolist(), addresses.tolist(), strict=True):
            if thread not in self._storers.get(address, {thread}):
                raise Race("A thread loads what another has stored, with no barrier between.")
            self._loaders.setdefault(address, set()).add(thread)
        return self._load(addresses, size, block, **options)

    def store(self, addresses, values, block):
        storers = {}
        for thread, address in zip(self._threads.tolist(), addresses.tolist(), strict=True):
            storers.setdefault(address, set()).add(thread)
        for address, threads in storers.items():
            if self._loaders.get(address, set()) - threads:
                raise Race("A thread stores over what another has loaded, with no barrier between.")
        self._storers |= storers
        self._store(addresses, values, block)

    def _forget(self, accesses):
        met = set(self._threads.tolist())
        return {address: threads - met for address, threads in accesses.items() if threads - met}


@contextlib.contextmanager
def watching_threads():
    """Emulated launches in this context raise `Race` for such a race."""
    run = launch.run

    def run_watched(program, config, memory, *others):
        watch = _Watch(memory)
        watched = [
            each._replace(step=functools.partial(watch.execute, each)) for each in program.instructions
        ]
        return run(dataclasses.replace(program, instructions=watched), config, memory, *others)

    with mock.patch.object(launch, "run", run_watched):
        yield
