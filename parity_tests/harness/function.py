"""A maintainer's own JAX function, which `--function` puts in jax_kv's place."""

import contextlib
import difflib
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any

import jax

from torch_ref.providers.maths import Maths

KVCACHE, VARLEN = "flash_attn_with_kvcache", "flash_attn_varlen_func"
_OUTSIDE_THE_GRID = ("dropout_p", "return_attn_probs")


class LoadError(Exception):
    """`--function` does not name a function with one of flash-attn's signatures."""


class FunctionError(AssertionError):
    """The function raised an error, or returned the wrong kind of thing."""


class DeclinedError(Exception):
    """The function raised `NotImplementedError`, which is how it says that it lacks a case."""


class Function:
    """Calls `function` as flash-attn's is called, less the options that it has no parameter for."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self._function = function
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise LoadError(f"expected a Python function; got {_describe(function)}.") from None
        own = signature.parameters
        kinds = {parameter.kind for parameter in own.values()}
        self.level = _choose_level(name, signature)

        flash = inspect.signature(getattr(Maths(), self.level)).parameters
        required = [key for key, parameter in flash.items() if parameter.default is Parameter.empty]
        defaults = {key: parameter.default for key, parameter in flash.items() if key not in required}
        absent = [key for key in defaults if key not in own and Parameter.VAR_KEYWORD not in kinds]
        self.missing = [key for key in absent if key not in _OUTSIDE_THE_GRID]
        # Where the function has no default for an option, it is given flash-attn's.
        self._defaults = {k: x for k, x in defaults.items() if k in own and own[k].default is Parameter.empty}

        leading = [key for key, each in own.items() if each.kind < Parameter.VAR_POSITIONAL][: len(required)]
        self._positional = required if Parameter.VAR_POSITIONAL in kinds else leading
        options = [key for key in defaults if key not in absent]
        try:
            if leading != required[: len(leading)]:
                raise TypeError(f"it starts with {', '.join(leading)}")
            signature.bind(*self._positional, **dict.fromkeys(required[len(self._positional) :] + options))
        except TypeError as error:
            raise LoadError(
                f"it cannot be called as {self.level}({', '.join(required)}, ...) is: {error}. "
                "Name a wrapper that has flash-attn's parameters, and defaults for any others."
            ) from None

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        given = self._defaults | {key: x for key, x in arguments.items() if key not in self.missing}
        positional = [given.pop(key) for key in self._positional]
        return self._function(*positional, **given)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Gives the function's name to an error in a call of it, or in its backward pass."""
        try:
            yield
        except FunctionError:
            raise
        except NotImplementedError as error:
            raise DeclinedError(str(error).partition("\n")[0] or "no reason given") from error
        except Exception as error:
            details = "".join(traceback.format_exception(error))
            raise FunctionError(f"{self.name} raised {type(error).__name__}: {error}\n\n{details}") from error

    def check_result(self, result: Any, expected: Mapping[str, Any]) -> list[jax.Array]:
        """The result's arrays, which must have the shapes and dtypes of the `expected` ones."""
        many = len(expected) > 1
        arrays = list(result) if many and isinstance(result, tuple | list) else [result]
        wanted = [_describe_array(each) for each in expected.values()]
        if [_describe(each) for each in arrays] != wanted:
            parts = ", ".join(f"{key}: {text}" for key, text in zip(expected, wanted, strict=True))
            form = f"the JAX arrays ({parts})" if many else f"the JAX array {parts}"
            raise FunctionError(f"{self.name} returned {_describe(result)}, but must return {form}.")
        return arrays


def _describe_array(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    return _describe_array(value) if isinstance(value, jax.Array) else type(value).__name__


def _choose_level(name: str, signature: inspect.Signature) -> str:
    """Which of flash-attn's functions this is. A wrapper that takes `*args` is known by its own name."""
    for level, parameter in {KVCACHE: "k_cache", VARLEN: "cu_seqlens_q"}.items():
        if parameter in signature.parameters:
            return level
    for level, word in {KVCACHE: "kvcache", VARLEN: "varlen"}.items():
        if word in name.partition(":")[2]:
            return level
    raise LoadError(
        f"its parameters are ({', '.join(signature.parameters)}), with neither {KVCACHE}'s k_cache nor "
        f"{VARLEN}'s cu_seqlens_q. Use flash-attn's names for them."
    )


def load_function(name: str) -> Function:
    """The function that `module:name` names."""
    module, _, path = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{path}".split(".")) or module.endswith(".py"):
        raise LoadError("expected module:name, such as my_package.attention:decode, with no path or .py.")
    try:
        found = importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise LoadError(
                f"there is no module {error.name} in the working directory or installed."
            ) from None
        raise LoadError(f"importing {module} failed.\n{''.join(traceback.format_exception(error))}") from None
    for part in path.split("."):
        if not hasattr(found, part):
            hints = [f" Did you mean {near}?" for near in difflib.get_close_matches(part, dir(found), n=1)]
            raise LoadError(f"{module} has no {path}.{''.join(hints)}")
        found = getattr(found, part)
    return Function(name, found)
