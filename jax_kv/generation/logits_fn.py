"""Splits a caller's `logits_fn` into its arrays, which are traced, and a static part that is compiled in."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jax_kv.generation.model import is_array
from jax_kv.generation.sampling import LogitsFn


class StaticLogitsFn:
    """All of a `logits_fn` but its arrays, and the programs compiled with it.

    It refers to the caller's functions and objects weakly, and drops its programs when any of them is freed.
    So a caller that makes a new closure for each call leaks nothing.
    """

    def __init__(self, structure: Any, leaves: list[Callable[[], object] | None]) -> None:
        self._structure, self._leaves = structure, leaves  # A reference to each leaf, or None for an array.
        # `program(build, *options)` gives `build(self, *options)`, built once.
        self.program = functools.lru_cache(maxsize=256)(self._build)

    def with_arrays(self, arrays: Sequence[jax.Array]) -> LogitsFn | None:
        if self._structure is None:
            return None
        remaining = iter(arrays)
        function, args, keywords = self._structure.unflatten(
            [next(remaining) if leaf is None else leaf() for leaf in self._leaves]
        )
        return functools.partial(function, *args, **keywords)

    def _build(self, build: Callable[..., Any], *options: Hashable) -> Any:
        return build(self, *options)


_NO_FUNCTION = StaticLogitsFn(None, [])
_known: dict[Hashable, StaticLogitsFn] = {}
_MAX_KNOWN = 64  # Bounds `_known` where a long-lived function gets new constants at each call.


def split(logits_fn: LogitsFn | None) -> tuple[StaticLogitsFn, list[Any]]:
    """The static part and the arrays. Functions that differ only in their arrays share their static part.

    The caller must keep `logits_fn` alive while using the static part.
    """
    if logits_fn is None:
        return _NO_FUNCTION, []
    if not callable(logits_fn):
        raise TypeError(
            f"logits_fn is a {type(logits_fn).__name__}; expected a function of logits, tokens and step."
        )
    leaves, structure = jax.tree.flatten(_as_call(logits_fn))
    key = structure, tuple(None if _is_argument(leaf) else _identity(leaf) for leaf in leaves)
    if (static_fn := _known.get(key)) is None:
        references = [None if _is_argument(leaf) else _reference(leaf, key) for leaf in leaves]
        static_fn = _known[key] = StaticLogitsFn(structure, references)
        for oldest in list(_known)[:-_MAX_KNOWN]:
            _forget(_known, oldest, None)
    return static_fn, [leaf for leaf in leaves if _is_argument(leaf)]


def _as_call(function: Any) -> tuple[Any, tuple, dict]:
    """The function, and the arguments that are bound to it.

    A `Partial` hides its function from `flatten`, and each access to a method makes a new bound object.
    """
    args, keywords = (), {}
    if isinstance(function, jax.tree_util.Partial):
        function, args, keywords = function.func, function.args, function.keywords
    if inspect.ismethod(function):
        return function.__func__, (function.__self__, *args), keywords
    return function, args, keywords


def _is_argument(leaf: object) -> bool:
    """Arrays and floats are traced. A Python int is compiled in, since the code may use it as a shape."""
    return is_array(leaf) or isinstance(leaf, float)


def _identity(leaf: object) -> object:
    """An object with no hash, such as a set, may have changed since the last call, so it matches nothing."""
    if not isinstance(leaf, Hashable):
        return object()
    return (type(leaf), leaf) if isinstance(leaf, int | str | bytes) else id(leaf)


def _reference(leaf: object, key: Hashable) -> Callable[[], object]:
    try:
        return weakref.ref(leaf, functools.partial(_forget, _known, key))
    except TypeError:  # Numbers and strings have no weak references.
        return lambda: leaf


def _forget(known: dict[Hashable, StaticLogitsFn], key: Hashable, _: object) -> None:
    if (static_fn := known.pop(key, None)) is not None:
        static_fn.program.cache_clear()
