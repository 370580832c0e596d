"""A checkpoint's JSON files, read key by key with the type that each must have."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from jax_kv.errors import UnsupportedError
from jax_kv.escapes import escape_controls

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

MAX_COUNT = 2**63 - 1
MAX_FLOAT = float(np.finfo(np.float32).max)
_MIN_FLOAT = float(np.finfo(np.float32).tiny)


def to_number(value: Json) -> float | None:
    """The value if it is a number, which true and false are not."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


class Settings:
    """A JSON object whose errors name the file, the key and the value.

    A key that is omitted or null takes its default; only `is_on` tells the two apart. `aliases` maps a key to
    another spelling, which wins if both are present.
    """

    def __init__(
        self,
        where: str,
        values: Mapping[str, Json],
        defaults: Mapping[str, Json] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.where = where
        self.values = values
        self._defaults = defaults or {}
        self._aliases = aliases or {}

    @classmethod
    def read(cls, where: str, path: Path) -> "Settings":
        """Reads a file in UTF-8, 16 or 32, with or without a byte-order mark."""
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}). Mend it or download it again") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(values).__name__}")
        return cls(where, values)

    def get(self, key: str) -> Json:
        value = self.values.get(self._choose_spelling(key))
        return self._defaults.get(key) if value is None else value

    def is_on(self, key: str) -> bool:
        """Whether an optional feature is on. A null turns it off, as does a key that `defaults` lacks."""
        return key in self._defaults and self.values.get(key, self._defaults[key]) is not None

    def get_int(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self._get_number(key, default)
        if value is None or value % 1 or value < least:
            raise self.invalid(key, f"a whole number of at least {least}")
        if value > most:
            raise self.invalid(key, f"at most {most:,}")
        return int(value)

    def get_positive(self, key: str, default: float | None = None) -> float:
        value = self._get_number(key, default)
        if value is None or not _MIN_FLOAT <= value <= MAX_FLOAT:
            raise self.invalid(key, "a positive number within float32's range")
        return float(value)

    def get_bool(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if value not in (None, True, False):
            raise self.invalid(key, "true or false")
        return default if value is None else bool(value)

    def get_object(self, key: str) -> Mapping[str, Json]:
        value = self.get(key)
        if not isinstance(value, dict | None):
            raise self.invalid(key, "an object or null")
        return value or {}

    def get_choice(self, key: str, options: Collection[str]) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.invalid(key, f"one of {', '.join(options)}")
        if value not in options:
            raise self.unsupported(key, f"Supported: {', '.join(options)}")
        return value

    def invalid(self, key: str, expected: str) -> ValueError:
        """The error for a value that no checkpoint should have."""
        return ValueError(f"{self._describe(key)}, but it must be {expected}")

    def unsupported(self, key: str, cure: str) -> UnsupportedError:
        """The error for a value that the decoder cannot follow."""
        return UnsupportedError(f"{self._describe(key)}, which jax_kv does not support. {cure}")

    def _choose_spelling(self, key: str) -> str:
        alias = self._aliases.get(key, key)
        return key if self.values.get(alias) is None else alias

    def _get_number(self, key: str, default: float | None) -> float | None:
        value = self.get(key)
        return default if value is None else to_number(value)

    def _describe(self, key: str) -> str:
        value = self.get(key)
        is_missing = value is None and key not in self.values
        text = "missing" if is_missing else json.dumps(value, ensure_ascii=False)
        if len(text) > 120:
            text = f"{text[:120]}..."
        return escape_controls(f"{self.where}: {self._choose_spelling(key)} is {text}")
