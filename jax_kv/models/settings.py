"""Typed access to the keys of a checkpoint's JSON files."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from jax_kv.errors import UnsupportedError


class Settings:
    """A JSON object whose errors name the file, the key and the value.

    A key that is omitted takes its default. So does a null, except through `optional`.
    """

    def __init__(
        self,
        where: str,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.where, self.values = where, values
        self._defaults, self._aliases = defaults or {}, aliases or {}

    def get(self, key: str) -> Any:
        value = self.values.get(self._spelling(key))
        return self._defaults.get(key) if value is None else value

    def optional(self, key: str) -> bool:
        """Whether something that null turns off is on. It is off in a family that lacks it."""
        return key in self._defaults and self.values.get(key, self._defaults[key]) is not None

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._number(key, default)
        if value is None or value != int(value) or value < least:
            raise self.invalid(key, f"a whole number of at least {least}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._number(key, default)
        if value is None or value <= 0:
            raise self.invalid(key, "a positive number")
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
        return ValueError(f"{self.where}: {self._state(key)}, but it must be {expected}")

    def unsupported(self, key: str, cure: str) -> UnsupportedError:
        return UnsupportedError(f"{self.where}: {self._state(key)}, which jax_kv does not support. {cure}")

    def _spelling(self, key: str) -> str:
        alias = self._aliases.get(key, key)
        return key if self.values.get(alias) is None else alias

    def _number(self, key: str, default: float | None) -> float | None:
        value = self.get(key)
        if value is None:
            return default
        return value if type(value) in (int, float) and math.isfinite(value) else None

    def _state(self, key: str) -> str:
        value = self.get(key)
        text = "missing" if value is None else json.dumps(value, ensure_ascii=False)
        return f"{self._spelling(key)} is {text if len(text) <= 120 else text[:120] + '...'}"
