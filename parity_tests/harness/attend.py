"""`attend` on every kind of cache, beside flash-attn's function on a plain one."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import jax
import torch
from torch import Tensor

import jax_kv
from parity_tests.harness.devices import Random, jax_dtype, to_jax, to_torch
from parity_tests.harness.judge import Judge, ParityError, Results, errors, exactly
from parity_tests.harness.script import BATCH, Padding, Script, as_read, first_slots
from tests.internals import CpuBackend
from torch_ref import Provider


@dataclass(frozen=True)
class AttendCase:
    """`heads` is (query, key/value). `ring` is a ring's capacity. `layer` indexes a cache of three layers."""

    heads: tuple[int, int] = (6, 3)
    head_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    padding: Padding = "left"
    ring: int | None = None
    page_size: int | None = None
    quantize: Literal["int8", "fp8"] | None = None
    layer: int | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    # ALiBi or sinks, never both: sinks are added through flash-attn's log-sum-exp, which ALiBi shifts.
    extra: Literal["alibi_heads", "alibi_rows", "sinks"] | None = None
    steps: int = 64
    short_chunk: bool = True


class AttendRun:
    """A case's inputs. `ours` runs jax_kv on them, and `theirs` a provider."""

    def __init__(self, case: AttendCase) -> None:
        self.case, rng = case, Random(1)
        self.script = Script.ragged(case.steps, case.padding, short_chunk=case.short_chunk)
        self.capacity = case.ring or self.script.longest
        (heads, kv_heads), width = case.heads, self.script.mask.shape[1]
        self.q, self.k, self.v = (
            rng.normal(BATCH, width, n, case.head_dim, dtype=case.dtype) for n in (heads, kv_heads, kv_heads)
        )
        slopes = 0.3 * rng.uniform(BATCH, heads)
        self.slopes = {"alibi_heads": slopes[0], "alibi_rows": slopes}.get(case.extra or "")
        self.sinks = 2 + rng.normal(heads) if case.extra == "sinks" else None
        self.stored = self._quantised() if case.quantize else (self.k, self.v)

    def _create(self, **options: Any) -> jax_kv.KVCache:
        case = self.case
        sizes = {"batch_size": BATCH, "num_kv_heads": case.heads[1], "head_dim": case.head_dim}
        return jax_kv.KVCache.create(**sizes, dtype=jax_dtype(case.dtype), quantize=case.quantize, **options)

    def _quantised(self) -> tuple[Tensor, ...]:
        """Keys and values as a plain quantised cache stores them, which is what attention must read."""
        keys = self.k.clone()
        # A row's first real key is its offset. Here nothing is masked, so that key replaces leading padding.
        keys[:, 0] = keys[range(BATCH), self.script.mask.int().argmax(1)]
        k, v = to_jax(keys), to_jax(self.v)
        write = jax.jit(lambda k, v, cache: jax_kv.attend(k, k, v, cache, implementation="xla")[1].read())
        stored = tuple(map(to_torch, write(k, v, self._create(capacity=k.shape[1]))))
        for kept, given, offset in zip(
            stored, (keys.double(), self.v.double()), (keys[:, :1], 0), strict=True
        ):
            largest, difference = given.abs().amax(-1, keepdim=True), (given - offset).abs()
            rounded = torch.where(difference.amax(-1, keepdim=True) < largest, difference, given.abs())
            # int8 has 127 steps up to a head's largest number, and fp8 has three mantissa bits.
            half_step = largest / 254 if self.case.quantize == "int8" else rounded / 16
            if (errors(kept, given) > half_step + largest * torch.finfo(kept.dtype).eps).any():
                raise ParityError(f"{self.case.quantize} lost more than half a step.")
        return stored

    def ours(self, implementation: str | CpuBackend) -> Results:
        case = self.case
        cache = self._create(
            capacity=self.capacity,
            ring=case.ring is not None,
            page_size=case.page_size,
            num_layers=None if case.layer is None else 3,
        )
        options = {"scale": case.scale, "window": case.window, "softcap": case.softcap}
        step = jax.jit(
            functools.partial(jax_kv.attend, **options, implementation=implementation), donate_argnums=3
        )
        extras = {"alibi_slopes": self.slopes, "sinks": self.sinks}
        traced = {name: to_jax(x) for name, x in extras.items() if x is not None} | {"layer": case.layer}

        def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            nonlocal cache
            out, cache = step(to_jax(q), to_jax(k), to_jax(v), cache, mask=to_jax(mask), **traced)
            return to_torch(out)

        results = self.script.play(call, self.q, self.k, self.v, with_padding=True)
        keys, values = map(to_torch, jax.jit(lambda cache: cache.read(case.layer))(cache))
        return results | {"keys": keys, "values": values, "lengths": to_torch(cache.lengths)}

    def theirs(self, provider: Provider, dtype: torch.dtype) -> Results:
        """Each row's real tokens go to flash-attn alone, so that the reference never sees padding."""
        case, slots = self.case, self.script.longest
        caches = self.k.new_zeros(2, BATCH, slots, *self.k.shape[2:], dtype=dtype)
        lengths, window = [0] * BATCH, case.window or case.ring

        def call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            out = torch.zeros_like(q)
            for row, real in enumerate(mask):
                if not real.any():
                    continue
                heads, lse = provider.flash_attn_with_kvcache(
                    q[row, real][None],
                    *caches[:, row, None],
                    k=k[row, real][None],
                    v=v[row, real][None],
                    cache_seqlens=lengths[row],
                    softmax_scale=case.scale,
                    causal=True,
                    window_size=(-1, -1) if window is None else (window - 1, 0),
                    softcap=case.softcap or 0.0,
                    alibi_slopes=None if self.slopes is None else self.slopes.expand(BATCH, -1)[row],
                    return_softmax_lse=True,
                )
                if self.sinks is not None:
                    heads = heads * torch.sigmoid(lse.mT - self.sinks)[..., None]
                out[row, real] = heads[0].to(dtype)
                lengths[row] += int(real.sum())
            return out

        results = self.script.play(call, *(x.to(dtype) for x in (self.q, *self.stored)), with_padding=True)
        taken = torch.tensor(lengths, device=caches.device)
        keys, values = (as_read(x, first_slots(taken, slots), self.capacity) for x in caches)
        return results | {"keys": keys, "values": values, "lengths": taken}


def check_attend(judge: Judge, case: AttendCase, implementation: str | CpuBackend) -> None:
    run = AttendRun(case)
    kinds = {"ring": case.ring, "paged": case.page_size, "quantised": case.quantize}
    judge.compare(
        ", ".join(["attend", *(kind for kind, chosen in kinds.items() if chosen)]),
        implementation,
        case.dtype,
        functools.partial(run.ours, implementation),
        run.theirs,
        rules=dict.fromkeys(("keys", "values", "lengths"), exactly),
        factor=3 if run.slopes is None else 5,
    )
