"""The order of a cache's live tokens in a file: by layer, then by *run*, then by position.

A run is a row of an unpaged cache, or a page of a paged one. Pages are numbered as they first appear, row by
row, so their places in the pool do not show, and a page that rows share is listed once.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jax_kv.cache.pages import NO_PAGE, pages_for
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata


class Tokens(NamedTuple):
    """Some tokens, each named by three integers. A token on a shared page names its longest row."""

    layers: np.ndarray
    rows: np.ndarray
    positions: np.ndarray


@dataclasses.dataclass(frozen=True)
class TokenOrder:
    """Which tokens are live. The arrays are int64, on the host."""

    lengths: np.ndarray  # [L, B]
    oldest: np.ndarray  # [L, B]: 0 unless a ring has evicted tokens
    page_size: int | None
    pages: np.ndarray  # Each row's page numbers, the rows end to end. Without pages, each row's own number.

    @classmethod
    def of(cls, spec: Spec, metadata: CacheMetadata) -> "TokenOrder":
        """From a cache's metadata, on the host."""
        lengths = np.asarray(metadata.lengths, np.int64).T
        if metadata.table is not None:
            held = np.asarray(metadata.table)[_list_held_entries(lengths, spec.slots)]
            return cls.from_pages(lengths, spec.slots, held)
        oldest = np.asarray(metadata.oldest, np.int64).T if spec.ring else np.zeros_like(lengths)
        return cls.from_rows(lengths, oldest)

    @classmethod
    def from_rows(cls, lengths: np.ndarray, oldest: np.ndarray) -> "TokenOrder":
        return cls(lengths, oldest, None, np.arange(lengths.shape[1]))

    @classmethod
    def from_pages(cls, lengths: np.ndarray, page_size: int, identities: np.ndarray) -> "TokenOrder":
        """`identities` names the page of each held table entry, by an integer or a line of integers.

        Entries in the same column of the table that have equal identities share a page.
        """
        _, columns = _list_held_entries(lengths, page_size)
        lines = np.column_stack([columns, identities])
        _, first, inverse = np.unique(lines, axis=0, return_index=True, return_inverse=True)
        return cls(lengths, np.zeros_like(lengths), page_size, np.argsort(np.argsort(first))[inverse.ravel()])

    @property
    def num_runs(self) -> int:
        return int(self.pages.max(initial=-1)) + 1

    @property
    def num_tokens(self) -> int:
        return int(self._starts[-1])

    def tokens_at(self, indices: np.ndarray) -> Tokens:
        """The tokens that stand at these indices of the order."""
        nth = np.searchsorted(self._starts, indices, side="right") - 1
        layers, runs = np.divmod(nth, self.num_runs)
        holders = self._longest_holders[layers, runs]
        rows = self._entries[0][holders]
        columns = self._entries[1][holders]
        first = columns * self.page_size if self.page_size else self.oldest[layers, rows]
        return Tokens(layers, rows, first + indices - self._starts[nth])

    def indices_of(self, tokens: Tokens) -> np.ndarray:
        """The reverse of `tokens_at`. A shared token may be named by any row that holds it."""
        layers, rows, positions = tokens
        if self.page_size:
            columns, slots = np.divmod(positions, self.page_size)
            runs = self.pages[self._row_starts[rows] + columns]
        else:
            runs = rows
            slots = positions - self.oldest[layers, rows]
        return self._starts[layers * self.num_runs + runs] + slots

    def to_table(self, width: int) -> np.ndarray:
        """The page table of a pool in which the pages lie in this order."""
        table = np.full((self.lengths.shape[1], width), NO_PAGE, np.int32)
        table[self._entries] = self.pages
        return table

    def repage(self, page_size: int) -> "TokenOrder":
        """With this page size. Rows share a new page if they shared all the old pages that it covers."""
        rows, columns = _list_held_entries(self.lengths, page_size)
        if not self.page_size:
            return TokenOrder.from_pages(self.lengths, page_size, rows)
        overlaps = min(pages_for(page_size, self.page_size), np.diff(self._row_starts).max())
        old = (self._row_starts[rows] + columns * page_size // self.page_size)[:, None] + np.arange(overlaps)
        exists = old < self._row_starts[rows + 1, None]
        return TokenOrder.from_pages(
            self.lengths, page_size, np.where(exists, self.pages[old * exists], NO_PAGE)
        )

    @functools.cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each element of `pages`."""
        if self.page_size:
            return _list_held_entries(self.lengths, self.page_size)
        return self.pages, np.zeros_like(self.pages)

    @functools.cached_property
    def _row_starts(self) -> np.ndarray:
        """`[B + 1]`: where each row begins in `pages`."""
        return np.searchsorted(self._entries[0], np.arange(self.lengths.shape[1] + 1))

    @functools.cached_property
    def _longest_holders(self) -> np.ndarray:
        """`[L, runs]`: where each run stands in `pages`, in the row that is longest in that layer.

        A shorter row may have none of the page's tokens in that layer, and may then decode them wrongly.
        """
        rows, _ = self._entries
        firsts = np.searchsorted(np.sort(self.pages), np.arange(self.num_runs))
        return np.array([np.lexsort((-lengths[rows], self.pages))[firsts] for lengths in self.lengths])

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """`[L * runs + 1]`: each run's first index. A shared page has the tokens of its longest row."""
        counts = self.lengths - self.oldest
        if self.page_size:
            rows, columns = self._entries
            counts = np.zeros((len(self.lengths), self.num_runs), np.int64)
            for of_layer, lengths in zip(counts, self.lengths, strict=True):
                held = np.minimum(lengths[rows] - columns * self.page_size, self.page_size)
                np.maximum.at(of_layer, self.pages, held)
        return np.concatenate([[0], np.cumsum(counts)])


def count_held_pages(lengths: np.ndarray, page_size: int) -> np.ndarray:
    """`[B]`: the number of pages that each row holds, which is enough for its longest layer."""
    return pages_for(lengths.max(0), page_size)


def _list_held_entries(lengths: np.ndarray, page_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of the page table's entries that hold a page, row by row."""
    counts = count_held_pages(lengths, page_size)
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
