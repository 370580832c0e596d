"""Reading a compiled program's optimised HLO."""

import math
import re

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?[\w.-]+ = (.+?) ([a-z][a-z-]*)\(", re.MULTILINE)


def operations(hlo):
    """Each instruction's name and the elements of its largest result, those inside fusions too."""
    for shapes, name in _INSTRUCTION.findall(hlo):
        sizes = [
            math.prod(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\[([\d,]*)\]", shapes)
        ]
        yield name, max(sizes, default=0)


def moves(hlo, elements):
    """The instructions that copy, convert or rearrange at least that many elements."""
    moving = {
        "copy",
        "copy-start",
        "convert",
        "transpose",
        "pad",
        "concatenate",
        "gather",
        "dynamic-slice",
        "slice",
    }
    return [name for name, size in operations(hlo) if name in moving and size >= elements]


def launches(hlo):
    entry = hlo[hlo.index("\nENTRY") :].split("\n}")[0]
    return [name for name, _ in operations(entry) if name in ("fusion", "custom-call", "copy")]


def collectives(hlo):
    kinds = ("all-", "collective-", "reduce-scatter", "ragged-all-to-all")
    return [(name, size) for name, size in operations(hlo) if name.startswith(kinds)]


def host_waits(hlo):
    """Loops and branches make a GPU report their predicate to the host; the rest talk to it outright."""
    names = {name for name, _ in operations(hlo)} & {
        "while",
        "conditional",
        "infeed",
        "outfeed",
        "send",
        "recv",
    }
    return sorted(names) + re.findall(r'custom_call_target="([^"]*callback[^"]*)"', hlo)
