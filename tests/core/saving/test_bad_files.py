"""Damaged, inconsistent and foreign files are refused, with the cause and the path."""

import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_kv import load_cache
from tests.core.saving.helpers import released, rewrite


def assert_refused(path, message, error=ValueError):
    """Whatever sizes the file claims, the refusal takes under a megabyte and makes no JAX array."""
    arrays_before = len(jax.live_arrays())
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message) as caught:
            load_cache(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**20
    assert len(jax.live_arrays()) <= arrays_before  # The traceback keeps the loader's arrays alive.
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("plain", {"version": "3"}, "version 3, which is newer.*Upgrade"),
        ("plain", {"version": "0"}, "no format version 0"),
        ("plain", {"version": "one"}, "version cannot be read"),
        ("plain", {"crc32": "["}, "checksums cannot be read"),
        ("plain", {"options": {"capacity": 10**15}}, "capacity must be at most"),
        ("plain", {"options": {"capacity": 2**29, "head_dim": 2**20}}, "too large"),
        ("plain", {"options": {"head_dim": 10**30}}, "head_dim must be at most"),
        ("plain", {"options": {"num_layers": 10**8}}, r"should be BOOL \[100000000, 2\]"),
        ("paged", {"options": {"num_pages": 2**29}}, "too large"),
        ("paged", {"options": {"page_size": 2**70}}, "page_size must be at most"),
        ("plain", {"options": {"dtype": "int4"}}, "options cannot be read"),
        ("plain", {"options": {"colour": "red"}}, "colour"),
        ("plain", {"options": {"sharding": {"axis_names": 3}}}, "options cannot be read"),
        (
            "plain",
            {"options": {"head_dim": 5}},
            r"'keys' is BF16 \[5, 2, 4\], but should be BF16 \[5, 2, 5\]",
        ),
        ("plain", {"lengths": np.int32([[9, 0]])}, "lengths are impossible"),
        ("plain", {"lengths": np.int32([[6, -1]])}, "lengths are impossible"),
        ("plain", {"lengths": np.int32([[5, 1]])}, r"should be BF16 \[6, 2, 4\]"),
        ("plain", {"lengths": None}, "lacks the tensor 'lengths'"),
        ("plain", {"lengths": np.int32([5, 0])}, "has no rows"),
        ("ring", {"oldest": np.int32([[69, 0]])}, "lengths are impossible"),
        ("int8", {"version": "2"}, "lacks the tensor 'key_offsets'"),
        ("int8", {"key_scales": None}, "lacks the tensor 'key_scales'"),
        ("paged", {"pages": np.int32([0, 1, 2, 1, 7])}, "not numbered in order"),
        ("paged", {"pages": np.int32([0, 1, 1, 1, 2])}, "not numbered in order"),
        ("paged", {"options": {"num_pages": 2}}, "more pages than"),
        ("paged", {"options": {"capacity": 2**29}, "lengths": np.int32([[2**29] * 3])}, "'pages' is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_files(path, name, changes, message):
    rewrite(released(name), path, **changes)
    assert_refused(path, message)


def test_every_cut_is_noticed(path):
    whole = released("int8").read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert_refused(path, "cut short")


@pytest.mark.parametrize("name", ["int8", "ring", "paged"])
def test_a_flipped_bit_in_any_byte_is_noticed(path, name):
    whole = released(name).read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 1 << index % 8]) + whole[index + 1 :])
        assert_refused(path, "damaged|not a saved cache|newer")


def test_foreign_and_missing_files(path):
    assert_refused(path, "No such file", FileNotFoundError)
    assert_refused(path.parent, "directory", IsADirectoryError)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(path, "not a saved cache: it is not a safetensors file")
    save_file({"weight": np.ones(3)}, path)
    assert_refused(path, "not a saved cache: it is a safetensors file")
    path.write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert_refused(path, "cut short or damaged")
