"""The saved cache: one safetensors file, which `docs/saving.md` describes, and its checks."""

import contextlib
import errno
import json
import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jax_kv.cache.admission import LONGEST_ROW
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec, normalise
from jax_kv.cache.state import LastStep
from jax_kv.cache.token_order import TokenOrder, count_held_pages
from jax_kv.cache.transfer import Snapshot
from jax_kv.errors import UnsupportedError

VERSION = 2  # Version 2 adds the key offsets of a quantised cache. Other caches are written as version 1.

# The only key of the metadata: safetensors writes several in random order, and equal caches would differ.
_VERSION_KEY = "jax_kv_format_version"
_LONGEST_TEXT = 1 << 20  # Bytes of JSON in one tensor.
_PARTS = ("keys", "key_scales"), ("values", "value_scales")
# The bits of fp8 are stored as U8, since safetensors cannot read its own fp8 into NumPy.
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "int8": "I8", "fp8": "U8"}


def write(path: str, snapshot: Snapshot) -> None:
    tensors = {name: np.ascontiguousarray(array) for name, array in _to_tensors(snapshot).items()}
    checksums = json.dumps({name: _crc(array) for name, array in tensors.items()}, sort_keys=True)
    tensors["crc32"] = np.frombuffer(checksums.encode(), np.uint8)
    version = VERSION if snapshot.spec.quantize else 1
    with _replace_atomically(path) as temporary:
        try:
            save_file(tensors, temporary, {_VERSION_KEY: str(version)})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is unchanged: {error}") from error


def _to_tensors(snapshot: Snapshot) -> dict[str, np.ndarray]:
    spec = snapshot.spec
    order = snapshot.order
    tensors: dict[str, np.ndarray] = {
        "options": np.frombuffer(spec.to_json().encode(), np.uint8),
        "lengths": order.lengths.astype(np.int32),
        "overflowed": snapshot.overflowed,
    }
    if spec.ring:
        tensors["oldest"] = order.oldest.astype(np.int32)
    if spec.page_size:
        tensors["pages"] = order.pages.astype(np.int32)
    if snapshot.last_step.any():
        tensors["last_step"] = snapshot.last_step
    if snapshot.rotated.any():
        tensors["rotated"] = snapshot.rotated
    for (data_name, scales_name), part in zip(_PARTS, snapshot.parts, strict=False):
        data = np.asarray(part.data)
        tensors[data_name] = data if spec.quantize else data.view(spec.dtype)
        if part.scales is not None:
            tensors[scales_name] = np.asarray(part.scales)[..., 0]
        if part.offsets is not None:  # An empty row's offset is a key that it has forgotten.
            in_use = (order.lengths > 0)[..., None, None]
            tensors["key_offsets"] = np.where(in_use, part.offsets.swapaxes(0, 1), 0)
    return tensors


@contextlib.contextmanager
def _replace_atomically(path: str) -> Iterator[Path]:
    """A temporary file to write, which takes the place of `path` if the block ends without an exception.

    Even after a crash, a reader finds either the whole old file or the whole new one.
    """
    target = Path(os.path.realpath(path))  # A symbolic link is followed, not replaced.
    temporary = target.parent / f".{target.name[:40]}.{secrets.token_hex(6)}.tmp"
    try:
        if target.is_dir() or path.endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "Not a regular file")
        temporary.touch(exist_ok=False)
        try:
            # The mode is set after writing, since the writer may replace the file with a private file.
            mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
            temporary.chmod(0o600)
            yield temporary
            temporary.chmod(mode)
            _flush(temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from error  # The caller's name, not the temporary.
    with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
        _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def open_file(path: str) -> Iterator["SavedCache"]:
    with open(path, "rb") as raw:  # For Python's own errors about a missing or unreadable file.
        start = raw.read(9)
    try:
        file = safe_open(path, framework="np")
    except SafetensorError as error:
        # A safetensors header is a JSON object, after the 8 bytes of its length.
        if start[8:] not in (b"", b"{"):
            raise _make_foreign_error(path, "it is not a safetensors file") from error
        raise ValueError(f"{path} is cut short or damaged ({error}). Copy or save it again.") from error
    with file:
        yield SavedCache(path, file)


class SavedCache:
    """An open file. The constructor reads and checks all but the tokens, which `read` reads."""

    def __init__(self, path: str, file: safe_open) -> None:
        self._path = path
        self._file = file
        self._names = set(file.keys())
        self._version = self._check_version(file.metadata() or {})
        checksums = self._read_text("crc32")
        with self._parse("checksums"):
            self._checksums = dict(json.loads(checksums))
        options = self._read_text("options")
        self._verify("options", zlib.crc32(options))
        rows = self._read_shape("lengths")[1:]
        self._require(len(rows) == 1 and rows[0] > 0, "its tensor 'lengths' has no rows")
        self.batch_size = rows[0]
        with self._parse("options"):
            self.spec = normalise(Spec.from_json(options), self.batch_size)
        self._overflowed = self._read("overflowed", "BOOL", self.spec.layers, self.batch_size)
        self._last_step = self._read_or_zeros("last_step", "I32", self.batch_size, len(LastStep._fields))
        self._rotated = self._read_or_zeros("rotated", "BOOL", self.batch_size)
        self.order = self._read_order()

    def read(self) -> Snapshot:
        spec = self.spec
        shape = (self.order.num_tokens, spec.num_kv_heads)
        dtype = _DTYPES[spec.quantize or spec.dtype.name]
        parts: list[Encoded] = []
        for (data_name, scales_name), dim in zip(_PARTS, spec.part_dims, strict=False):
            data = self._read(data_name, dtype, *shape, dim).view(spec.number_format.storage_dtype)
            scales = self._read(scales_name, "F32", *shape)[..., None] if spec.quantize else None
            offsets = self._read_offsets() if spec.quantize and data_name == "keys" else None
            parts.append(Encoded._make((data, scales, offsets)))
        return Snapshot(spec, self.order, parts, self._overflowed, self._last_step, self._rotated)

    def _read_offsets(self) -> np.ndarray:
        shape = self.spec.layers, self.batch_size, self.spec.num_kv_heads, self.spec.head_dim
        offsets = (
            self._read("key_offsets", "F32", *shape) if self._version > 1 else np.zeros(shape, np.float32)
        )
        return offsets.swapaxes(0, 1)

    def _check_version(self, header: dict[str, str]) -> int:
        if _VERSION_KEY not in header:
            raise _make_foreign_error(
                self._path, f"it is a safetensors file whose metadata has no {_VERSION_KEY}"
            )
        with self._parse("version"):
            version = int(header[_VERSION_KEY])
        if version > VERSION:
            raise UnsupportedError(
                f"{self._path} has format version {version}, which is newer than the version {VERSION} that "
                "this release reads. Upgrade jax-kv."
            )
        self._require(version >= 1, f"there is no format version {version}")
        return version

    def _read_order(self) -> TokenOrder:
        spec = self.spec
        rows = (self.spec.layers, self.batch_size)
        lengths = self._read("lengths", "I32", *rows).astype(np.int64)
        oldest = self._read("oldest", "I32", *rows).astype(np.int64) if spec.ring else np.zeros_like(lengths)
        live = lengths - oldest
        valid = (oldest >= 0) & (live >= 0) & (live <= spec.capacity) & (lengths <= LONGEST_ROW)
        self._require(valid.all(), f"its lengths are impossible at capacity {spec.capacity}")
        if not spec.page_size:
            return TokenOrder.from_rows(lengths, oldest)
        pages = self._read("pages", "I32", int(count_held_pages(lengths, spec.page_size).sum()))
        order = TokenOrder.from_pages(lengths, spec.page_size, pages)
        self._require(np.array_equal(order.pages, pages), "its pages are not numbered in order")
        self._require(order.num_runs <= (spec.num_pages or 0), "it uses more pages than its num_pages")
        return order

    def _read(self, name: str, dtype: str, *shape: int) -> np.ndarray:
        self._check_type(name, dtype, list(shape))
        array = self._file.get_tensor(name)
        self._verify(name, _crc(array))
        return array

    def _read_or_zeros(self, name: str, dtype: str, *shape: int) -> np.ndarray:
        """For a tensor that is left out when it is all zeros."""
        if name in self._checksums:
            return self._read(name, dtype, *shape)
        return np.zeros(shape, bool if dtype == "BOOL" else np.int32)

    def _read_text(self, name: str) -> bytes:
        shape = self._read_shape(name)
        self._check_type(name, "U8", [min([*shape, _LONGEST_TEXT])])
        return self._file.get_tensor(name).tobytes()

    def _read_shape(self, name: str) -> list[int]:
        self._require(name in self._names, f"it lacks the tensor {name!r}")
        return self._file.get_slice(name).get_shape()

    def _check_type(self, name: str, dtype: str, shape: list[int]) -> None:
        actual = self._read_shape(name)
        found = f"{self._file.get_slice(name).get_dtype()} {actual}"
        wanted = f"{dtype} {shape}"
        self._require(found == wanted, f"its tensor {name!r} is {found}, but should be {wanted}")

    def _verify(self, name: str, checksum: int) -> None:
        self._require(self._checksums.get(name) == checksum, f"the checksum of {name!r} does not match")

    def _require(self, condition: bool | np.bool_, cause: str) -> None:
        if not condition:
            raise self._make_error(cause)

    @contextlib.contextmanager
    def _parse(self, what: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise self._make_error(f"its {what} cannot be read ({type(error).__name__}: {error})") from error

    def _make_error(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} is damaged: {cause}. Copy or save it again.")


def _make_foreign_error(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} is not a saved cache: {cause}. load_cache opens what save_cache wrote.")


def _crc(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)
