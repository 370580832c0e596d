"""Loading the compiled kernel, if the installation built it. It needs no Python headers, only XLA's."""

import ctypes
import importlib.resources
import itertools
from typing import NamedTuple

import jax

TARGET = "jax_kv_attention"
_CURE = "reinstall jax-kv with a C++17 compiler (g++ or clang++) on the PATH, and pip's --no-cache-dir"


class Library(NamedTuple):
    instruction_sets: tuple[str, ...] = ()  # Those that this processor has, fastest first.
    obstacle: str | None = None  # Why the kernel cannot run, and the cure.


def _load() -> Library:
    file = importlib.resources.files(__package__) / "libjax_kv.so"
    if not file.is_file():
        return Library(obstacle=f"the CPU kernel was not built: {_CURE}")
    try:
        library = ctypes.CDLL(str(file))
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library[TARGET]), platform="cpu")
    except (OSError, RuntimeError) as error:  # Built for another system, or for an FFI that XLA has dropped.
        return Library(obstacle=f"the CPU kernel does not load ({error}): {_CURE}")
    library.jax_kv_instruction_set.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.jax_kv_instruction_set, itertools.count()))
    return Library(tuple(name.decode() for name in names))


# Loaded on import, so that a program that was compiled in another process finds its FFI target too.
LIBRARY = _load()
