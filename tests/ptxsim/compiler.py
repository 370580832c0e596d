"""Compiling one Mosaic module with the real compiler, and collecting what it dumps."""

import contextlib
import dataclasses
import hashlib
import math
import os
import pathlib
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
from jax._src import config
from jax.experimental.mosaic.gpu import core as mosaic
from jaxlib.mlir import ir

from .errors import Unsupported


@dataclasses.dataclass(frozen=True)
class Build:
    ptx: str
    host_code: str
    registers: int  # For each thread, as ptxas allotted them.


_builds: dict[str, Build] = {}
_architectures: set[str] = set()


def build(module: ir.Module, inputs: Sequence[Any], outputs: Sequence[Any], device: Any) -> Build:
    """`inputs` and `outputs` have a shape and a dtype."""
    if _architectures - {device.compute_capability}:
        raise RuntimeError(
            f"Mosaic compiles for one architecture a process. Start another for {device.device_kind}."
        )
    _architectures.add(device.compute_capability)
    attributes = module.operation.attributes
    attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get("kernel", module.context)
    key = hashlib.sha256(str(module).encode()).hexdigest()
    if key not in _builds:
        # Mosaic dumps nothing for a module that the process has compiled before, so ours is made to differ.
        attributes["mosaic_gpu.emulated"] = ir.StringAttr.get(key, module.context)
        _builds[key] = _compile(module, inputs, outputs, device)
    return _builds[key]


def _compile(module: ir.Module, inputs: Sequence[Any], outputs: Sequence[Any], device: Any) -> Build:
    def call(*operands: Any) -> Any:
        return mosaic.mosaic_gpu_p.bind(*operands, module=module, out_types=results, inout_types=())

    there = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there) for x in inputs]
    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        with (
            mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=name),
            _stderr_to(folder / "stderr"),
            config.persistent_cache_min_compile_time_secs(math.inf),  # A cached program would dump nothing.
        ):
            jax.jit(call, out_shardings=there).lower(*shapes).compile()
        ptx, report, passes = (_only(folder, suffix) for suffix in ("ptx", "ptxas", "mlir-passes.log"))
    launch = passes.rindex("gpu.launch_func")
    host_code = passes[passes.rindex("\nmodule", 0, launch) : passes.index("\n", launch)]
    return Build(ptx, host_code, int(re.findall(r"Used (\d+) registers", report)[0]))


def _only(folder: pathlib.Path, suffix: str) -> str:
    paths = list(folder.glob(f"*.{suffix}"))
    if len(paths) != 1:
        raise Unsupported(f"Mosaic dumped {len(paths)} files *.{suffix}. Is a compilation cache in use?")
    return paths[0].read_text()


@contextlib.contextmanager
def _stderr_to(path: pathlib.Path) -> Iterator[None]:
    """Dumping makes the compiler complain that it has no disassembler. Its output shows only if it fails."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with path.open("w") as file:
            os.dup2(file.fileno(), 2)
            yield
    except Exception as error:
        error.add_note(path.read_text()[-2000:])
        raise
    finally:
        os.dup2(original, 2)
        os.close(original)
