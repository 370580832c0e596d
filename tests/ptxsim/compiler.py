"""Compiling one Mosaic module with the real compiler, and collecting what it dumps."""

import dataclasses
import hashlib
import io
import json
import math
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, lib
from jax.experimental.mosaic.gpu import core as mosaic
from jaxlib.mlir import ir

from . import dumps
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
    code = io.BytesIO()
    module.operation.write_bytecode(code)  # It has the source's line numbers, which the PTX repeats.
    compilers = f"{jax.__version__} {lib.cuda_path} {device.compute_capability}"
    key = hashlib.sha256(compilers.encode() + code.getvalue()).hexdigest()
    if key not in _builds:
        # Mosaic dumps nothing for a module that the process has compiled before, so ours is made to differ.
        attributes["mosaic_gpu.emulated"] = ir.StringAttr.get(key, module.context)
        _builds[key] = _load_or_compile(key, lambda: _compile(module, inputs, outputs, device))
    return _builds[key]


def _load_or_compile(key: str, compile_module: Callable[[], Build]) -> Build:
    """Processes share their builds through the folder of JAX's compilation cache, if there is one."""
    if not jax.config.jax_compilation_cache_dir:
        return compile_module()
    path = pathlib.Path(jax.config.jax_compilation_cache_dir, f"ptxsim-{key}.json")
    if path.exists():
        return Build(**json.loads(path.read_text()))
    built = compile_module()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")  # So that no other process reads half a file.
    draft.write_text(json.dumps(dataclasses.asdict(built)))
    draft.replace(path)
    return built


def _compile(module: ir.Module, inputs: Sequence[Any], outputs: Sequence[Any], device: Any) -> Build:
    def call(*operands: Any) -> Any:
        return mosaic.mosaic_gpu_p.bind(*operands, module=module, out_types=results, inout_types=())

    there = jax.NamedSharding(jax.sharding.Mesh([device], ("device",)), jax.P())
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there) for x in inputs]
    results = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs)
    # A program from JAX's compilation cache would dump nothing.
    with dumps.capture() as dump, config.persistent_cache_min_compile_time_secs(math.inf):
        jax.jit(call, out_shardings=there).lower(*shapes).compile()
    if len(dump.ptx) != 1 or len(dump.host_llvm) != 1:
        raise Unsupported(f"Mosaic dumped {len(dump.ptx)} kernels, and not one:\n{dump.text[:2000]}")
    return Build(dump.ptx[0], dump.host_llvm[0], int(re.findall(r"Used (\d+) registers", dump.text)[0]))
