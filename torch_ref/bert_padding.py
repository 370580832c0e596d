"""From a padded batch to packed tokens and back, with the results of flash-attn's module of this name."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpad_input(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The real tokens, their flat indices, the rows' offsets, the longest length, and every length."""
    real = mask.bool()
    places = torch.arange(real.numel(), device=real.device).view_as(real)
    lengths = real.count_nonzero(1).int()
    return x[real], places[real], F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max()), lengths


def pad_input(packed: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    zeros = packed.new_zeros(batch * seqlen, *packed.shape[1:])
    return zeros.index_copy(0, indices, packed).unflatten(0, (batch, seqlen))
