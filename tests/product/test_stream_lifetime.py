"""A stream that is interrupted or dropped."""

import gc
import itertools
import pathlib
import signal
import sys
import weakref

import jax
import pytest

import jax_kv
from jax_kv import generation
from jax_kv.generation import request
from jax_kv.generation.runner import Runner
from tests.product.models import Table, stored_tokens


def start(model, capacity=64):
    return jax_kv.stream(
        model, [[1], [20]], max_new_tokens=3, stop_tokens=[21], cache=model.init_cache(2, capacity)
    )


def check_result(steps):
    result = steps.result()
    assert result.tokens in ([[], []], [[2], [21]], [[2, 3], [21]], [[2, 3, 4], [21]])
    assert list(map(len, result.logprobs)) == list(map(len, result.tokens))
    assert result.finish_reasons[1] == ("stop" if result.tokens[1] else "interrupted")
    assert stored_tokens(result.cache) == [[1, *result.tokens[0]], [20, *result.tokens[1]]]
    return len(result.tokens[0])


def test_an_interrupt_at_any_bytecode_leaves_the_tokens_so_far_and_their_cache():
    folder, model, counts = str(pathlib.Path(generation.__file__).parent), Table.counting(), set()
    list(start(model))

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(ticks) == moment:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folder) else None

    for moment in itertools.count():  # noqa: B007
        steps, ticks, tracer = start(model), itertools.count(), sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this when tracing starts.
        sys.settrace(trace)
        try:
            next(steps)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        counts.add(check_result(steps))
    assert counts == {0, 1}


def test_ctrl_c_waits_while_a_programs_first_launch_returns_through_python():
    model = Table.counting()
    steps = jax_kv.stream(model, [[0, 1], [0, 20]], max_new_tokens=3, cache=model.init_cache(2, 37))
    buffer = max(jax.tree.leaves(steps.result().cache), key=lambda leaf: leaf.size)

    def press_once_donated(frame, event, _):
        if buffer.is_deleted():
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(press_once_donated)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(steps)
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert stored_tokens(steps.result().cache) == [[0, 1], [0, 20]]


@pytest.mark.parametrize("chunks_read", [0, 1, 2, 3])
def test_an_interrupt_while_the_prompts_are_read_loses_no_cache(monkeypatch, chunks_read):
    def forward(runner, *chunk):
        if runner.launches < chunks_read:
            undisturbed(runner, *chunk)
        if runner.launches == chunks_read:
            monkeypatch.setattr(Runner, "forward", undisturbed)
            raise KeyboardInterrupt

    model, undisturbed, prompts = Table.counting(), Runner.forward, [list(range(40)), [20]]
    cache = jax_kv.generate(model, [[7], [8]], max_new_tokens=0).cache
    monkeypatch.setattr(request, "PREFILL_CHUNK", 16)
    monkeypatch.setattr(Runner, "forward", forward)
    if not chunks_read:
        with pytest.raises(KeyboardInterrupt):
            jax_kv.stream(model, prompts, max_new_tokens=2, cache=cache)
        assert stored_tokens(cache) == [[7], [8]]
        return
    steps = jax_kv.stream(model, prompts, max_new_tokens=2, cache=cache)
    with pytest.raises(KeyboardInterrupt):
        next(steps)
    result = steps.result()
    assert (result.tokens, result.finish_reasons) == ([[], []], ["interrupted"] * 2)
    assert stored_tokens(result.cache) == [[7, *range(40)], [8, 20]]
    assert [step.tokens for step in steps] == [[40, 21], [41, 22]]


def test_an_interrupted_generate_raises_and_its_cache_then_names_the_cure(monkeypatch):
    def forward(runner, *chunk):
        undisturbed(runner, *chunk)
        raise KeyboardInterrupt

    model, undisturbed = Table.counting(), Runner.forward
    cache = model.init_cache(2, 64)
    monkeypatch.setattr(Runner, "forward", forward)
    with pytest.raises(KeyboardInterrupt):
        jax_kv.generate(model, [[1], [2]], max_new_tokens=0, cache=cache)
    with pytest.raises(ValueError, match="interrupted, pass the whole text and a new cache"):
        jax_kv.generate(model, [[1], [2]], max_new_tokens=0, cache=cache)


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_a_dropped_stream_frees_its_cache_without_the_collector(taken):
    gc.disable()
    try:
        steps = start(Table.counting())
        list(itertools.islice(steps, taken))
        buffers = [weakref.ref(leaf) for leaf in jax.tree.leaves(steps.result().cache)]
        del steps
        assert [buffer() for buffer in buffers] == [None] * len(buffers)
    finally:
        gc.enable()
