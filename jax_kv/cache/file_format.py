"""The saved cache: one safetensors file, which `docs/saving.md` describes, and its checks."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jax_kv.cache import description, quantize
from jax_kv.cache.append import LONGEST_ROW
from jax_kv.cache.last_step import LastStep
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec, checked
from jax_kv.cache.token_order import TokenOrder, pages_held
from jax_kv.cache.transfer import Contents, RowNotes, part_dims
from jax_kv.errors import UnsupportedError

VERSION = 2  # Version 2 adds the key offsets of a quantised cache. Other caches are written as version 1.

# The only key of the metadata: safetensors writes several in random order, and equal caches would differ.
_VERSION_KEY = "jax_kv_format_version"
_LONGEST_TEXT = 1 << 20  # Bytes of JSON in one tensor.
_PARTS = ("keys", "key_scales"), ("values", "value_scales")
# The bits of fp8 are stored as U8, since safetensors cannot read its own fp8 into NumPy.
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int8": "I8", "fp8": "U8"}


def write(path: Path, spec: Spec, order: TokenOrder, notes: RowNotes, contents: Contents) -> None:
    integers = {"lengths": order.lengths}
    if spec.ring:
        integers["oldest"] = order.oldest
    if spec.page_size:
        integers["pages"] = order.pages
    tensors: dict[str, Any] = {name: array.astype(np.int32) for name, array in integers.items()}
    tensors["overflowed"] = notes.overflowed
    tensors |= {name: array for name in ("last_step", "rotated") if (array := getattr(notes, name)).any()}
    for (data_name, scales_name), (data, scales) in zip(_PARTS, contents.parts, strict=False):
        tensors[data_name] = data if spec.quantize else data.view(spec.dtype)
        if scales is not None:
            tensors[scales_name] = scales[..., 0]
    if spec.quantize:
        tensors["key_offsets"] = contents.key_offsets
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    tensors["options"] = np.frombuffer(description.to_json(spec).encode(), np.uint8)
    checksums = json.dumps({name: _crc(array) for name, array in tensors.items()}, sort_keys=True)
    tensors["crc32"] = np.frombuffer(checksums.encode(), np.uint8)
    save_file(tensors, path, {_VERSION_KEY: str(VERSION if spec.quantize else 1)})


@contextlib.contextmanager
def opened(path: str) -> Iterator["SavedCache"]:
    with open(path, "rb") as raw:  # For Python's own errors about a missing or unreadable file.
        start = raw.read(9)
    try:
        file = safe_open(path, framework="np")
    except SafetensorError as error:
        # A safetensors header is a JSON object, after the 8 bytes of its length.
        if start[8:] not in (b"", b"{"):
            raise _foreign(path, "it is not a safetensors file") from error
        raise ValueError(f"{path} is cut short or damaged ({error}). Copy or save it again.") from error
    with file:
        yield SavedCache(path, file)


class SavedCache:
    """An open file. The constructor reads and checks all but the tokens, which `read_contents` reads."""

    def __init__(self, path: str, file: safe_open) -> None:
        self._path = path
        self._file = file
        self._names = set(file.keys())
        self._version = self._checked_version(file.metadata() or {})
        checksums = self._text("crc32")
        with self._parsing("checksums"):
            self._checksums = dict(json.loads(checksums))
        options = self._text("options")
        self._verify("options", zlib.crc32(options))
        rows = self._shape("lengths")[1:]
        self._require(len(rows) == 1 and rows[0] > 0, "its tensor 'lengths' has no rows")
        self.batch_size = rows[0]
        with self._parsing("options"):
            self.spec = checked(description.from_json(options), self.batch_size)
        self.notes = self._read_notes()
        self.order = self._read_order()

    def read_contents(self) -> Contents:
        spec = self.spec
        parts = []
        shape = (self.order.num_tokens, spec.num_kv_heads)
        dtype = _DTYPES[spec.quantize or spec.dtype.name]
        for (data_name, scales_name), dim in zip(_PARTS, part_dims(spec), strict=False):
            data = self._read(data_name, dtype, *shape, dim)
            scales = self._read(scales_name, "F32", *shape)[..., None] if spec.quantize else None
            parts.append(
                Encoded._make((data.view(quantize.storage_dtype(spec.dtype, spec.quantize)), scales))
            )
        if not spec.quantize:
            return Contents(parts, None)
        heads = spec.layers, self.batch_size, spec.num_kv_heads, spec.head_dim
        if self._version == 1:
            return Contents(parts, np.zeros(heads, np.float32))
        return Contents(parts, self._read("key_offsets", "F32", *heads))

    def _checked_version(self, header: dict[str, str]) -> int:
        if _VERSION_KEY not in header:
            raise _foreign(self._path, f"it is a safetensors file whose metadata has no {_VERSION_KEY}")
        with self._parsing("version"):
            version = int(header[_VERSION_KEY])
        if version > VERSION:
            raise UnsupportedError(
                f"{self._path} has format version {version}, which is newer than the version {VERSION} that "
                "this release reads. Upgrade jax-kv."
            )
        self._require(version >= 1, f"there is no format version {version}")
        return version

    def _read_notes(self) -> RowNotes:
        overflowed = self._read("overflowed", "BOOL", self.spec.layers, self.batch_size)
        last_step = np.zeros((self.batch_size, len(LastStep._fields)), np.int32)
        rotated = np.zeros(self.batch_size, bool)
        return RowNotes(
            overflowed,
            self._read("last_step", "I32", *last_step.shape) if "last_step" in self._checksums else last_step,
            self._read("rotated", "BOOL", *rotated.shape) if "rotated" in self._checksums else rotated,
        )

    def _read_order(self) -> TokenOrder:
        spec = self.spec
        rows = (self.spec.layers, self.batch_size)
        lengths = self._read("lengths", "I32", *rows).astype(np.int64)
        oldest = self._read("oldest", "I32", *rows).astype(np.int64) if spec.ring else np.zeros_like(lengths)
        live = lengths - oldest
        valid = (oldest >= 0) & (live >= 0) & (live <= spec.capacity) & (lengths <= LONGEST_ROW)
        self._require(valid.all(), f"its lengths are impossible at capacity {spec.capacity}")
        if not spec.page_size:
            return TokenOrder.unpaged(lengths, oldest)
        pages = self._read("pages", "I32", int(pages_held(lengths, spec.page_size).sum()))
        order = TokenOrder.paged(lengths, spec.page_size, pages)
        self._require(np.array_equal(order.pages, pages), "its pages are not numbered in order")
        self._require(order.num_runs <= (spec.num_pages or 0), "it uses more pages than its num_pages")
        return order

    def _read(self, name: str, dtype: str, *shape: int) -> np.ndarray:
        self._check_type(name, dtype, list(shape))
        array = self._file.get_tensor(name)
        self._verify(name, _crc(array))
        return array

    def _text(self, name: str) -> bytes:
        shape = self._shape(name)
        self._check_type(name, "U8", [min([*shape, _LONGEST_TEXT])])
        return self._file.get_tensor(name).tobytes()

    def _shape(self, name: str) -> list[int]:
        self._require(name in self._names, f"it lacks the tensor {name!r}")
        return self._file.get_slice(name).get_shape()

    def _check_type(self, name: str, dtype: str, shape: list[int]) -> None:
        actual = self._shape(name)
        found = f"{self._file.get_slice(name).get_dtype()} {actual}"
        wanted = f"{dtype} {shape}"
        self._require(found == wanted, f"its tensor {name!r} is {found}, but should be {wanted}")

    def _verify(self, name: str, checksum: int) -> None:
        self._require(self._checksums.get(name) == checksum, f"the checksum of {name!r} does not match")

    def _require(self, condition: bool | np.bool_, cause: str) -> None:
        if not condition:
            raise self._damaged(cause)

    @contextlib.contextmanager
    def _parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(f"its {what} cannot be read ({type(error).__name__}: {error})") from error

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} is damaged: {cause}. Copy or save it again.")


def _foreign(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} is not a saved cache: {cause}. load_cache opens what save_cache wrote.")


def _crc(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)
