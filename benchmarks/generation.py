"""Generation with a pretrained model, beside transformers."""

import functools
import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np
import torch
import transformers

import jax_kv
from benchmarks.pretrained import SMOLLM2, prose
from benchmarks.race import Bound, Race, Wanted
from benchmarks.timing import interleave

_NEW_TOKENS = 33  # The first token comes from the prefill, which leaves 32 decode steps.


class _Clock:
    """A streamer for transformers. It is given the prompt first, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def races(repeats: int, wanted: Wanted) -> Iterator[Race]:
    """The three races share their set-up, so all three run if any is wanted."""
    works = "a decode step of batch 1", "prefill of 2,048 tokens", "a decode step of batch 8"
    batch_1, prefill, batch_8 = titles = [f"SmolLM2-135M, float32, {work}" for work in works]
    if not any(map(wanted, titles)):
        return
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model = jax_kv.load_model(SMOLLM2, dtype="float32")
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(device)

    def ours(prompts: list[list[int]]) -> tuple[list, np.ndarray]:
        """The new tokens, and the seconds from the start to each step."""
        start = time.perf_counter()
        with jax.default_matmul_precision("highest"):
            steps = jax_kv.stream(model, prompts, max_new_tokens=_NEW_TOKENS, stop_tokens=())
            times = [time.perf_counter() for _ in steps]
        return steps.result().tokens, np.array(times) - start

    def theirs(prompts: list[list[int]]) -> tuple[list, np.ndarray]:
        start, clock, ids = time.perf_counter(), _Clock(), torch.tensor(prompts, device=device)
        options = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "eos_token_id": None, "streamer": clock}
        out = peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return out[:, ids.shape[1] :].tolist(), np.array(clock.times) - start

    mismatches: list[str] = []

    def judged(title: str, seconds: dict[str, float], bounds: list[Bound]) -> Race:
        return Race(title, seconds, bounds, failed=bool(mismatches), notes=list(mismatches))

    def timings(batch: int, lengths: tuple[int, ...]) -> dict[str, list[np.ndarray]]:
        """When each token came, for prompts of each length. All contestants take turns in one race."""
        contestants = {}
        for length in lengths:
            prompts = [prose(SMOLLM2)[row * length : (row + 1) * length] for row in range(batch)]
            if ours(prompts)[0] != theirs(prompts)[0]:
                mismatches.append(
                    f"jax_kv and transformers disagree after {batch} prompts of {length} tokens."
                )
            contestants[f"jax_kv after {length:,}"] = functools.partial(ours, prompts)
            contestants[f"transformers after {length:,}"] = functools.partial(theirs, prompts)
        return {name: [at for _, at in runs] for name, runs in interleave(contestants, repeats).items()}

    def step_seconds(times: dict[str, list[np.ndarray]]) -> dict[str, float]:
        return {name: statistics.median(np.diff(at).mean() for at in runs) for name, runs in times.items()}

    def faster_than_peer(length: str, speedup: float) -> Bound:
        return Bound(f"transformers after {length}", f"jax_kv after {length}", at_least=speedup)

    times = timings(1, (16, 2048))
    bounds = [
        Bound("jax_kv after 2,048", "jax_kv after 16", at_most=1.25),
        faster_than_peer("16", 2.2),
        faster_than_peer("2,048", 1.6),
    ]
    yield judged(batch_1, step_seconds(times), bounds)
    first_token = {
        name: statistics.median(at[0] for at in times[f"{name} after 2,048"])
        for name in ("jax_kv", "transformers")
    }
    bounds = [Bound("transformers", "jax_kv", at_least=1.2)]
    yield judged(prefill, first_token, bounds)
    yield judged(batch_8, step_seconds(timings(8, (16,))), [faster_than_peer("16", 1.5)])
