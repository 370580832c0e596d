"""Reads a checkpoint's safetensors files, a little at a time, onto their devices."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int
from safetensors import SafetensorError, safe_open

from jax_kv.errors import UnsupportedError
from jax_kv.models.hub import Source

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# The stored dtypes that can be read, each with the nearest that a model can run in.
_FLOATS = {"F16": jnp.float16, "BF16": jnp.bfloat16, "F32": jnp.float32, "F64": jnp.float32}
_ELEMENTS_PER_READ = 1 << 20
_ALIGNMENT = 64  # In bytes. JAX on a CPU adopts a buffer with this alignment, and copies any other.

# Tensors that some versions of transformers store, but that are not weights. They are ignored.
_BUFFERS = ("rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias")


class Fusion(NamedTuple):
    """A weight's rows in a fused tensor, such as `qkv_proj`.

    Of every `period` rows, the weight has `rows`, starting at row `first`. The default is a whole tensor.
    """

    first: int = 0
    rows: int = 1
    period: int = 1


@dataclasses.dataclass(frozen=True)
class Weight:
    """A weight that the decoder needs: its shape and sharding, and the tensor `name` that stores it.

    The tensor is a matrix or a vector. Its columns run over the weight's `column_axes`, and its rows over the
    weight's other axes. If the column axes come first, the tensor is transposed as it is read.
    """

    name: str
    shape: tuple[int, ...]
    sharding: NamedSharding | None
    column_axes: tuple[int, ...]
    fusion: Fusion

    @property
    def stored_shape(self) -> tuple[int, ...]:
        columns = math.prod(self.shape[axis] for axis in self.column_axes)
        rows = math.prod(self.shape) // columns // self.fusion.rows * self.fusion.period
        return (rows, columns) if self.column_axes else (rows,)

    def locate_shard(self, index: tuple[slice, ...]) -> tuple[Int[np.ndarray, " rows"], slice]:
        """The stored rows and columns of a shard. A shard may cut only the first row or column axis."""

        def flatten(axes: Sequence[int]) -> slice:
            if not axes:
                return slice(None)
            start, stop, _ = index[axes[0]].indices(self.shape[axes[0]])
            inner = math.prod(self.shape[axis] for axis in axes[1:])
            return slice(start * inner, stop * inner)

        rows = flatten([axis for axis in range(len(self.shape)) if axis not in self.column_axes])
        repeat, offset = np.divmod(np.arange(rows.start, rows.stop), self.fusion.rows)
        return repeat * self.fusion.period + self.fusion.first + offset, flatten(self.column_axes)


class _Tensor(NamedTuple):
    """What a file's header says of a tensor."""

    path: Path
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """The tensors of a checkpoint. The constructor downloads the files and reads their headers.

    Tensors within the modules named in `unread` are skipped.
    """

    def __init__(self, source: Source, unread: Sequence[str]) -> None:
        self._name = source.name
        self._tensors: dict[str, _Tensor] = {}
        shards = _list_shards(source)
        for path, indexed in zip(source.fetch(*shards), shards.values(), strict=True):
            for name, stored in _read_header(path).items():
                # Where a tensor stands in two shards, the index says which copy counts.
                counts = name in indexed or name not in self._tensors
                if counts and set(unread).isdisjoint(name.split(".")):
                    self._tensors[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of most of the stored numbers. Some checkpoints keep their norms wider than the rest."""
        counts: collections.Counter[str] = collections.Counter(F32=0)
        for name, stored in self._tensors.items():
            if stored.dtype in _FLOATS and not name.endswith(_BUFFERS):
                counts[stored.dtype] += math.prod(stored.shape)
        return np.dtype(_FLOATS[counts.most_common(1)[0][0]])

    def discard_if_copy(self, name: str, original: str) -> None:
        """Forgets a tensor if it only repeats another."""
        first = self._tensors[name]
        second = self._tensors[original]
        if first.shape != second.shape or len(first.shape) != 2:
            return
        for rows in _split_rows(*first.shape):
            ours = self._read_rows(name, rows).astype(np.float32)
            theirs = self._read_rows(original, rows).astype(np.float32)
            if not np.array_equal(ours, theirs):
                return
        del self._tensors[name]

    def load(self, weights: Sequence[Weight], dtype: np.dtype) -> list[jax.Array]:
        """Reads `weights` onto their devices. They must account for every stored tensor."""
        self._check(weights)
        # A weight may briefly exist twice, so the largest are loaded first, while memory is emptiest.
        largest_first = sorted(weights, key=lambda weight: -math.prod(weight.shape))
        arrays = {weight: jax.block_until_ready(self._load_weight(weight, dtype)) for weight in largest_first}
        return [arrays[weight] for weight in weights]

    def _check(self, weights: Sequence[Weight]) -> None:
        for name, stored in self._tensors.items():
            if stored.dtype not in _FLOATS and not name.endswith(_BUFFERS):
                raise UnsupportedError(
                    f"{name} in {stored.path} is {stored.dtype}, so the checkpoint is quantised. Load the "
                    "float32, bfloat16 or float16 checkpoint that it was made from"
                )
        needed = dict.fromkeys(weight.name for weight in weights)
        if missing := [name for name in needed if name not in self._tensors]:
            raise ValueError(
                f"{self._name} lacks {_list_first_few(missing)}. Download it again, or check that "
                "config.json belongs to these weights"
            )
        for weight in weights:
            stored = self._tensors[weight.name]
            shape = weight.stored_shape
            if stored.shape != shape:
                raise ValueError(
                    f"{weight.name} in {stored.path} has shape {stored.shape}, but config.json implies "
                    f"{shape}. Check that config.json belongs to these weights"
                )
        if unused := [name for name in self._tensors if name not in needed and not name.endswith(_BUFFERS)]:
            raise UnsupportedError(
                f"{self._name} holds {_list_first_few(unused)}, for which the model in its config.json has "
                "no place. Ignoring weights could change the results: mend config.json, or remove them"
            )

    def _load_weight(self, weight: Weight, dtype: np.dtype) -> jax.Array:
        read = functools.partial(self._read_shard, weight, dtype)
        if weight.sharding is None:
            return jax.device_put(read(None))
        return jax.make_array_from_callback(weight.shape, weight.sharding, read)

    def _read_shard(self, weight: Weight, dtype: np.dtype, index: tuple[slice, ...] | None) -> np.ndarray:
        """One shard of a weight, or with no `index` all of it, converted on the way."""
        index = index or (slice(None),) * len(weight.shape)
        shape = tuple(len(range(size)[cut]) for cut, size in zip(index, weight.shape, strict=True))
        shard = _allocate_aligned(shape, dtype)
        rows, columns = weight.locate_shard(index)
        is_transposed = 0 in weight.column_axes
        as_stored = shard.reshape(-1, len(rows)).T if is_transposed else shard.reshape(len(rows), -1)
        for part in _split_rows(len(rows), math.prod(weight.stored_shape[1:])):
            wanted = rows[part]
            span = self._read_rows(weight.name, slice(int(wanted[0]), int(wanted[-1]) + 1))
            as_stored[part] = span.reshape(len(span), -1)[wanted - wanted[0], columns]
        return shard

    def _read_rows(self, name: str, rows: slice) -> np.ndarray:
        # The file is mapped, and its pages count as this process's memory until the file is closed.
        with safe_open(self._tensors[name].path, framework="numpy") as file:
            return file.get_slice(name)[rows]


def _choose_weights(source: Source) -> str:
    """The file of weights or the index that transformers would read."""
    config = source.read_settings("config.json")
    if (named := config.get("transformers_weights")) is not None:
        if not _is_plain_name(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
            raise config.unsupported(
                "transformers_weights", "Name a safetensors file or its index, in the checkpoint's own folder"
            )
        return named
    for filename in (_SINGLE, _INDEX):
        if source.has(filename):
            return filename
    raise _explain_missing_weights(source)


def _list_shards(source: Source) -> dict[str, set[str]]:
    """The files to read, each with the tensors that the index, if any, places in it."""
    chosen = _choose_weights(source)
    if chosen.endswith(".safetensors"):
        return {chosen: set()}
    weight_map = source.read_settings(chosen, required=True).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{chosen} of {source.name} has no weight_map. Download it again")
    shards: dict[str, set[str]] = {}
    for name, filename in weight_map.items():
        if not _is_plain_name(filename):
            raise ValueError(
                f"{chosen} of {source.name} places {name} in {filename!r}. Only the name of a file in the "
                "checkpoint's own folder is followed: put the shards there"
            )
        shards.setdefault(filename, set()).add(name)
    return shards


def _is_plain_name(filename: object) -> TypeGuard[str]:
    """Whether it names a file in the checkpoint's own folder. It may be a link, as in the hub's cache."""
    return isinstance(filename, str) and "/" not in filename and "\\" not in filename


def _explain_missing_weights(source: Source) -> Exception:
    files = sorted(file for file in source.files if "/" not in file)
    if any(file.startswith("model-") and file.endswith(".safetensors") for file in files):
        return source.explain_absence(_INDEX)
    if pickles := [file for file in files if file.endswith(_PICKLES) and file != "training_args.bin"]:
        return UnsupportedError(
            f"{source.name} has no {_SINGLE}, only pickled weights ({pickles[0]}), and reading those can run "
            "code. If you trust it, convert it to safetensors with transformers' from_pretrained and "
            "save_pretrained"
        )
    return source.explain_absence(_SINGLE)


def _read_header(path: Path) -> dict[str, _Tensor]:
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            return {name: _Tensor(path, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is cut short or damaged ({error}). Delete {path.resolve()} and download it again; in a "
            "git clone, run `git lfs pull`"
        ) from None


def _split_rows(rows: int, row_size: int) -> Iterator[slice]:
    """Slices of rows that are each small enough to read at once."""
    count = max(1, _ELEMENTS_PER_READ // row_size)
    return (slice(first, min(first + count, rows)) for first in range(0, rows, count))


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _list_first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more tensors" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
