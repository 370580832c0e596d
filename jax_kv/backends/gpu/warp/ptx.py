"""Inline PTX in a Pallas kernel: the way from traced arrays to one thread's registers, and back."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, overload

import jax
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jax_kv import compat
from jax_kv.backends.gpu.warp.kernel import Ref

if TYPE_CHECKING:
    from jax._src.pallas.mosaic_gpu.core import SomeLayout

Register: TypeAlias = ir.Value  # It differs from thread to thread.
Layout: TypeAlias = "SomeLayout"  # Which thread holds which elements of an array.
# An array with its layout, or a ref with `READ` or `WRITTEN`.
Operand: TypeAlias = "tuple[ArrayLike, Layout] | tuple[Ref, plgpu.RefType]"
# What Mosaic makes of an array, or of a `View`'s `ref` and `nth`.
_Lowered: TypeAlias = "mgpu.FragmentedArray | tuple[ir.Value, mgpu.FragmentedArray]"

SCALAR = plgpu.Layout.WG_SPLAT(())
WRITTEN = plgpu.RefType()
READ = WRITTEN if compat.LACKS_READ_ONLY_REFS else plgpu.RefType(write=False)
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


@dataclasses.dataclass(frozen=True)
class View:
    """An array in memory: the `nth` of the arrays of this `shape` that a Pallas ref holds."""

    ref: Ref
    shape: tuple[int, ...]
    nth: Array | int = 0

    @property
    def dtype(self) -> np.dtype:
        return self.ref.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Returned(NamedTuple):
    """The array that a primitive returns."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    layout: Layout


@overload
def inline(emit: Callable[..., object], *operands: Operand) -> None: ...
@overload
def inline(emit: Callable[..., object], *operands: Operand, result: Returned) -> Array: ...
def inline(emit: Callable[..., object], *operands: Operand, result: Returned | None = None) -> Array | None:
    """Calls `emit` while the kernel is lowered. It returns the registers of the `result`, if there is one.

    A scalar is passed as one register, an array as a NumPy array of the thread's registers, and a `View`
    as its address.
    """
    layouts = [(layout, SCALAR) if isinstance(value, View) else layout for value, layout in operands]
    returned = (
        None
        if result is None
        else plgpu.ShapeDtypeStruct(result.shape, np.dtype(result.dtype), result.layout)
    )

    @plgpu.inline_mgpu(arg_types=layouts, return_type=returned)
    def lower(_: object, *arguments: _Lowered) -> mgpu.FragmentedArray | None:
        pairs = zip(operands, arguments, strict=True)
        registers = emit(*(_to_registers(value, argument) for (value, _), argument in pairs))
        if result is None:
            return None
        dtype = np.dtype(result.dtype)
        layout = result.layout.to_mgpu()
        arranged = np.array(registers, object).reshape(layout.registers_shape(result.shape))
        signed = dtype.kind == "i" if dtype.kind in "biu" else None
        return mgpu.FragmentedArray(_registers=arranged, _layout=layout, _is_signed=signed)

    return lower(*(_lay_out(value, layout) for value, layout in operands))


def _lay_out(value: ArrayLike | Ref, layout: "Layout | plgpu.RefType") -> Array | tuple[Ref, Array]:
    if isinstance(value, View):
        return value.ref, jax.numpy.int32(value.nth)
    assert not isinstance(layout, plgpu.RefType)
    return jax.numpy.asarray(value) if layout is SCALAR else plgpu.layout_cast(value, layout)


def _to_registers(value: ArrayLike | Ref, argument: _Lowered) -> Register | np.ndarray:
    if isinstance(argument, mgpu.FragmentedArray):
        registers = argument.registers
        rank = len(argument.shape)
        return registers.reshape(registers.shape[:rank]) if rank else registers.item()
    assert isinstance(value, View)
    memref, nth = argument
    start = llvm.ptrtoint(integer(64), mgpu.utils.memref_ptr(memref))
    return element(start, nth.registers.item(), value.size * value.dtype.itemsize)


def asm(
    text: str, *inputs: Register, results: Sequence[ir.Type] = (), updated: Sequence[Register] = ()
) -> list[Register]:
    """In `text`, the new `results` or the `updated` registers are `$0`, `$1` and so on. The inputs follow."""
    types = [*results, *(register.type for register in updated)]
    kinds = [f"={_CONSTRAINTS[str(kind)]}" for kind in types] + [_CONSTRAINTS[str(x.type)] for x in inputs]
    kinds += map(str, range(len(updated)))
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    out = llvm.inline_asm(returned, [*inputs, *updated], text, ",".join(kinds), has_side_effects=True)
    return [llvm.extractvalue(kind, out, [n]) for n, kind in enumerate(types)] if len(types) > 1 else [out]


def format_operands(first: int, count: int) -> str:
    """A vector operand for `asm`, such as `{$4, $5}`."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def integer(bits: int = 32) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def constant(value: int, bits: int = 32) -> Register:
    return mgpu.c(value, integer(bits))


def single(value: float) -> Register:
    return mgpu.c(value, ir.F32Type.get())


def lane() -> Register:
    return arith.andi(mgpu.thread_idx(), constant(31))


def linear(*terms: tuple[Register, int], plus: int = 0) -> Register:
    """A sum of 32-bit registers, each times a number."""
    total = constant(plus)
    for register, factor in terms:
        total = arith.addi(total, arith.muli(register, constant(factor)))
    return total


def divide(register: Register, divisor: int) -> tuple[Register, Register]:
    return arith.divui(register, constant(divisor)), arith.remui(register, constant(divisor))


def below(register: Register, limit: Register) -> Register:
    """Negative numbers count as above any limit."""
    return arith.cmpi(arith.CmpIPredicate.ult, register, limit)


def bit(register: Register, nth: int) -> Register:
    return arith.cmpi(arith.CmpIPredicate.ne, arith.andi(register, constant(1 << nth)), constant(0))


def element(address: Register, index: Register, size: int) -> Register:
    """The address of element `index` in an array of `size` bytes each. Arrays may be past 4 GiB."""
    return arith.addi(address, arith.muli(arith.extsi(integer(64), index), constant(size, 64)))


def vector_of(length: int, dtype: DTypeLike) -> ir.Type:
    return ir.VectorType.get((length,), mgpu.utils.dtype_to_ir_type(dtype))


def split(register: Register) -> list[Register]:
    length = ir.VectorType(register.type).shape[0]
    return [vector.extract(register, dynamic_position=[], static_position=[n]) for n in range(length)]


def join(*scalars: Register) -> Register:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), list(scalars))


def to_words(register: Register) -> list[Register]:
    """The bits of a vector, 32 at a time."""
    bits = mgpu.bitwidth(register.type)
    if bits < 32:
        return [arith.extui(integer(), mgpu.utils.bitcast(register, integer(bits)))]
    return split(vector.bitcast(vector_of(bits // 32, np.int32), register))


def from_words(words: Sequence[Register], kind: ir.Type) -> Register:
    bits = mgpu.bitwidth(kind)
    if bits < 32:
        return mgpu.utils.bitcast(arith.trunci(integer(bits), words[0]), kind)
    return vector.bitcast(kind, join(*words))


def load(
    space: str, address: Register, offset: int, kind: ir.Type, where: Register | None = None
) -> Register:
    """A vector of up to 16 bytes, or zeros unless `where`."""
    count, suffix = _describe_access(kind)
    text = f"ld.{space}.{suffix} {format_operands(0, count) if count > 1 else '$0'}, [${count}+{offset}];"
    if where is None:
        return from_words(asm(text, address, results=[integer()] * count), kind)
    text = "".join(f"mov.b32 ${n}, 0; " for n in range(count)) + f"@${count + 1} {text}"
    return from_words(asm(text, address, where, results=[integer()] * count), kind)


def store(space: str, address: Register, offset: int, value: Register, where: Register | None = None) -> None:
    count, suffix = _describe_access(value.type)
    text = f"st.{space}.{suffix} [$0+{offset}], {format_operands(1, count) if count > 1 else '$1'};"
    if where is None:
        asm(text, address, *to_words(value))
    else:
        asm(f"@${count + 1} {text}", address, *to_words(value), where)


def _describe_access(kind: ir.Type) -> tuple[int, str]:
    """The registers that a vector fills, and the suffix of the instruction that moves it."""
    bits = mgpu.bitwidth(kind)
    return max(bits // 32, 1), {8: "u8", 16: "u16", 32: "b32", 64: "v2.b32", 128: "v4.b32"}[bits]
