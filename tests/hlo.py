"""Reading a compiled program's optimised HLO."""

import math
import re

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?[\w.-]+ = (.+?) ([a-z][a-z-]*)\(", re.MULTILINE)
_COPIES = {"copy", "copy-start", "convert"}
_REARRANGEMENTS = {"transpose", "pad", "concatenate", "gather", "dynamic-slice", "slice"}
# For a loop or a branch, a GPU sends the predicate to the host.
_HOST_WAITS = {"while", "conditional", "infeed", "outfeed", "send", "recv"}


def operations(hlo):
    """The opcode of each instruction, inside fusions too, and the element count of its largest result."""
    for shapes, name in _INSTRUCTION.findall(hlo):
        sizes = [
            math.prod(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\[([\d,]*)\]", shapes)
        ]
        yield name, max(sizes, default=0)


def moves(hlo, elements):
    """The instructions that copy, convert or rearrange at least that many elements."""
    return [name for name, size in operations(hlo) if name in _COPIES | _REARRANGEMENTS and size >= elements]


def unwrap_kernels(hlo):
    """The program, with a kernel shown as a custom call even if XLA fused it with its operands' slices."""
    wrapper = re.compile(r"^(%dynamic-slice-fusion\S*) .*?^}", re.MULTILINE | re.DOTALL)
    for match in wrapper.finditer(hlo):
        (kernel,) = set(re.findall(r"jax_kv_[a-z]+", match[0])) or [""]
        hlo = re.sub(rf" fusion(\(.*) calls={re.escape(match[1])},", rf" custom-call\1 {kernel},", hlo)
    return wrapper.sub("", hlo)


def launches(hlo):
    """The instructions of the entry computation that launch a kernel or a copy."""
    entry = hlo[hlo.index("\nENTRY") :].split("\n}")[0]
    return [name for name, _ in operations(entry) if name in ("fusion", "custom-call", "copy")]


def collectives(hlo):
    """The name and size of each instruction that communicates between devices."""
    kinds = ("all-", "collective-", "reduce-scatter", "ragged-all-to-all")
    return [(name, size) for name, size in operations(hlo) if name.startswith(kinds)]


def host_waits(hlo):
    """Each instruction and callback at which the device waits for the host."""
    names = [name for name, _ in operations(hlo) if name in _HOST_WAITS]
    return sorted(names) + re.findall(r'custom_call_target="([^"]*callback[^"]*)"', hlo)
