"""Typed access to the keys of a checkpoint's JSON files."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_kv.errors import UnsupportedError
from jax_kv.escapes import escape_controls

MAX_FLOAT = float(np.finfo(np.float32).max)
_MIN_FLOAT = float(np.finfo(np.float32).tiny)
MAX_COUNT = 2**63 - 1


class Settings:
    """A JSON object whose errors name the file, the key and the value.

    A key that is omitted or null takes its default; only `is_on` tells the two apart. `aliases` maps a key to
    another spelling, which wins if both are present.
    """

    def __init__(
        self,
        where: str,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.where = where
        self.values = values
        self._defaults = defaults or {}
        self._aliases = aliases or {}

    def get(self, key: str) -> Any:
        value = self.values.get(self._spelling(key))
        return self._defaults.get(key) if value is None else value

    def is_on(self, key: str) -> bool:
        """Whether an optional feature is on. A null turns it off, as does a key that `defaults` lacks."""
        return key in self._defaults and self.values.get(key, self._defaults[key]) is not None

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self._number(key, default)
        if value is None or value % 1 or value < least:
            raise self.invalid(key, f"a whole number of at least {least}")
        if value > most:
            raise self.invalid(key, f"at most {most:,}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._number(key, default)
        if value is None or not _MIN_FLOAT <= value <= MAX_FLOAT:
            raise self.invalid(key, "a positive number within float32's range")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if value not in (None, True, False):
            raise self.invalid(key, "true or false")
        return default if value is None else bool(value)

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.get(key)
        if not isinstance(value, dict | None):
            raise self.invalid(key, "an object or null")
        return value or {}

    def choice(self, key: str, options: Collection[str]) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.invalid(key, f"one of {', '.join(options)}")
        if value not in options:
            raise self.unsupported(key, f"Supported: {', '.join(options)}")
        return value

    def invalid(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self.where}: {self._describe(key)}, but it must be {expected}")

    def unsupported(self, key: str, cure: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where}: {self._describe(key)}, which jax_kv does not support. {cure}")

    def _spelling(self, key: str) -> str:
        alias = self._aliases.get(key, key)
        return key if self.values.get(alias) is None else alias

    def _number(self, key: str, default: float | None) -> float | None:
        value = self.get(key)
        if value is None:
            return default
        return value if type(value) in (int, float) else None

    def _describe(self, key: str) -> str:
        value = self.get(key)
        text = (
            "missing" if value is None and key not in self.values else json.dumps(value, ensure_ascii=False)
        )
        return escape_controls(f"{self._spelling(key)} is {text if len(text) <= 120 else text[:120] + '...'}")
