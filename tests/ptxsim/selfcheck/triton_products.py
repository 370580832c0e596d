"""Two chained products as Triton compiles them. That PTX owes nothing to Mosaic, nor to our kernels."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from .. import decoder, launch
from ..cards import CARDS
from ..global_memory import GlobalMemory, address_of
from ..host import LaunchConfig
from ..lanes import Array, poison
from .check import Check, chained_products, small_integers

_QUERIES = 64
_TILE = 64
_TILES = 4
_LIVE = _TILE * _TILES - 21  # The last tile's copies fill in zeros.
_DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}


@triton.jit
def _chained(
    queries,
    keys,
    values,
    out,
    rows: tl.constexpr,
    dim: tl.constexpr,
    tile: tl.constexpr,
    tiles: tl.constexpr,
    live: tl.constexpr,
):
    feature = tl.arange(0, dim)[None, :]
    own = tl.arange(0, rows)[:, None] * dim + feature
    query = tl.load(queries + own)
    total = tl.zeros((rows, dim), tl.float32)
    for nth in range(tiles):
        slot = nth * tile + tl.arange(0, tile)[:, None]
        key = tl.load(keys + slot * dim + feature, slot < live, 0.0)
        value = tl.load(values + slot * dim + feature, slot < live, 0.0)
        total = tl.dot(tl.dot(query, tl.trans(key)).to(query.dtype), value, total)
    tl.store(out + own, total)


@dataclasses.dataclass
class _Emulated:
    """Stands in for `bridge.Emulated`: it compiles a Triton kernel, and runs it as one block."""

    kernel: Any
    card: str
    edit: Any = str
    launches: list[launch.Launch] = dataclasses.field(default_factory=list)

    def __call__(self, *inputs: Array) -> Array:
        major, minor = CARDS[self.card].capability
        target = GPUTarget("cuda", 10 * major + minor, 32)
        options = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": False}
        compiled = triton.compile(self.kernel, target=target, options=options)
        program = decoder.decode(self.edit(compiled.asm["ptx"]))
        memory = GlobalMemory([*inputs, poison(inputs[0].shape, np.float32)], [False, False, False, True])
        unused = [0] * (len(program.parameters) - 4)  # Triton adds pointers to scratch memory.
        arguments = (*map(address_of, range(4)), *unused)
        config = LaunchConfig((1, 1, 1), (128, 1, 1), compiled.metadata.shared, arguments, {}, False)
        self.launches = [launch.run(program, config, memory, 255, 0)]
        return memory.contents(3)


def with_mma() -> Iterator[Check]:
    for dim, dtype in ((128, "bf16"), (32, "fp16")):
        yield _check(dim, dtype, "cp.async ldmatrix mma.sync")


def with_wgmma() -> Iterator[Check]:
    for dim, dtype in ((128, "bf16"), (32, "fp16"), (16, "bf16")):
        yield _check(dim, dtype, "cp.async wgmma.mma_async")


def _check(dim: int, dtype: str, uses: str) -> Check:
    sizes = {"rows": _QUERIES, "dim": dim, "tile": _TILE, "tiles": _TILES, "live": _LIVE}
    pointers = dict.fromkeys(["queries", "keys", "values"], f"*{dtype}") | {"out": "*fp32"}
    aligned = {(nth,): [["tt.divisibility", 16]] for nth in range(len(pointers))}
    kernel = triton.compiler.ASTSource(_chained, pointers | dict.fromkeys(sizes, "constexpr"), sizes, aligned)
    queries = small_integers(0, (_QUERIES, dim), _DTYPES[dtype])
    keys, values = (small_integers(seed, (_TILE * _TILES, dim), _DTYPES[dtype]) for seed in (1, 2))
    expected = chained_products(queries, keys[:_LIVE], values[:_LIVE])
    name = f"Triton's products, D={dim}, {dtype}"
    return Check(name, kernel, (queries, keys, values), expected, uses=uses, emulator=_Emulated)
