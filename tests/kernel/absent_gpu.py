"""Compiling to machine code for a GPU that is not here. A process can do so for one architecture only."""

import contextlib
import dataclasses
import functools
import io
import pathlib
import re
import tempfile
from unittest import mock

import jax
import numpy as np

from tests.ptxsim import dumps


@dataclasses.dataclass
class Build:
    """What the compilers made of one program."""

    hlo: str
    thunks: list  # What XLA's runtime does, in order. A CUDA graph is one "kCommandBuffer".
    aliased_bytes: int
    temporary_bytes: int
    ptx: dict  # By kernel name. A kernel that this process compiled before is left out.
    spilled_bytes: int
    registers: int
    warnings: list  # ptxas says here that it has serialised wgmma or ignored setmaxnreg.
    shared_bytes: int


def build(function, args, device, donate=()):
    """`args` are shapes. Those without a sharding are put on `device`."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    here = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("one",)), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or here), args)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):
        with (
            dumps.capture() as dump,
            mock.patch.object(plgpu, "kernel", functools.partial(plgpu.kernel, debug=True)),
            contextlib.redirect_stdout(io.StringIO()) as modules,
        ):
            compiled = jax.jit(function, donate_argnums=donate).lower(*args).compile({"xla_dump_to": folder})
        thunks = "".join(path.read_text() for path in pathlib.Path(folder).glob("*thunk_sequence*after*"))
    reports = dump.text
    names = [(re.search(r"\.entry jax_kv_([a-z]+)", source), source) for source in dump.ptx]

    def largest(pattern, text):
        return max(map(int, re.findall(pattern, text)), default=0)

    memory = compiled.memory_analysis()
    return Build(
        hlo=compiled.as_text(),
        thunks=re.findall(r"^\d+: (\w+)", thunks, re.MULTILINE),
        aliased_bytes=memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        ptx={name[1]: source for name, source in names if name},
        spilled_bytes=largest(r"(\d+) bytes spill stores", reports),
        registers=largest(r"Used (\d+) registers", reports),
        warnings=re.findall(r"\(C75\d+\).*", reports),
        shared_bytes=largest(r"dynamic_shared_memory_size %c(\d+)", modules.getvalue())
        + largest(r"(\d+) bytes smem", reports),
    )
