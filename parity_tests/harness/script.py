"""The calls that a test makes on a ragged batch: a prefill, chunks, then teacher-forced decode steps."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from parity_tests.harness.devices import Random, device
from parity_tests.harness.judge import Results

Padding = Literal["left", "right", "anywhere"]
BATCH = 3


@dataclass(frozen=True)
class Script:
    """Each call has the name of its phase, and a mask `[B, T]` of real tokens."""

    phases: list[str]
    masks: list[Tensor]

    @classmethod
    def ragged(cls, steps: int, padding: Padding = "left", *, short_chunk: bool = True) -> "Script":
        """Row 1 is idle in a chunk and in every fifth step. `short_chunk` adds a width, so a compilation."""
        # Each call's phase, its width, and each row's real tokens.
        calls = [("prefill", 40, (40, 17, 1)), ("chunks", 40, (31, 0, 40))]
        calls += [("chunks", 4, (4, 2, 3))] * short_chunk
        calls += [("decode", 1, (1, int(step % 5 != 1), 1)) for step in range(steps)]
        rng, masks = Random(0), []
        for _, width, counts in calls:
            order = torch.arange(width, device=device())
            ranks = {"right": order, "left": order.flip(0), "anywhere": rng.permutation(width)}[padding]
            masks.append(ranks < torch.tensor(counts, device=device())[:, None])
        return cls([phase for phase, _, _ in calls], masks)

    @property
    def mask(self) -> Tensor:
        """The masks of all calls, end to end. The script's inputs are laid out the same way."""
        return torch.cat(self.masks, dim=1)

    @property
    def longest(self) -> int:
        return int(self.mask.sum(1).max())

    def play(self, call: Callable[..., Tensor], *inputs: Tensor, with_padding: bool = False) -> Results:
        """Runs `call(*inputs, mask)` for each call in turn, and gathers each phase's outputs."""
        widths = [mask.shape[1] for mask in self.masks]
        outputs = defaultdict(list)
        for phase, mask, *parts in zip(
            self.phases, self.masks, *(x.split(widths, dim=1) for x in inputs), strict=True
        ):
            out = call(*parts, mask)
            outputs[phase].append(out.flatten(0, 1) if with_padding else out[mask])
        return {phase: torch.cat(parts) for phase, parts in outputs.items()}


def as_read(stored: Tensor, real: Tensor, capacity: int) -> Tensor:
    """What `KVCache.read` should give for these slots: each row's newest real tokens, then zeros."""
    result = stored.new_zeros(len(stored), capacity, *stored.shape[2:])
    for row, (tokens, keep) in enumerate(zip(stored, real, strict=True)):
        newest = tokens[keep][-capacity:]
        result[row, : len(newest)] = newest
    return result


def first_slots(lengths: Tensor, slots: int) -> Tensor:
    """Bool `[B, slots]`, which marks each row's first `lengths` slots."""
    return torch.arange(slots, device=lengths.device) < lengths[:, None]
