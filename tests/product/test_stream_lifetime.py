"""`generate` and `stream` when they are interrupted, fail or are dropped."""

import contextlib
import functools
import gc
import itertools
import pathlib
import signal
import sys
import weakref

import jax
import jax.numpy as jnp
import pytest

import jax_kv
from tests.product.models import Recurrent, Table, stored_tokens

FOLDER = str(pathlib.Path(jax_kv.__file__).parent / "generation")
PROMPTS = [[1] * 512 + [2], [20]]  # Two chunks.


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """Also in a process that was started with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


@contextlib.contextmanager
def pressing_ctrl_c(is_due):
    """Presses once, at the first call or return under generation's code at which `is_due()`."""

    def watch(frame, event, _):
        outermost = frame.f_back.f_code.co_filename == __file__ and event == "return"
        if frame.f_code.co_filename.startswith(FOLDER) and not outermost and is_due():
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def at_event(moment):
    ticks = itertools.count()
    return lambda: next(ticks) == moment


def once_consumed(cache):
    return max(jax.tree.leaves(cache), key=lambda leaf: leaf.size).is_deleted


def start(model):
    return jax_kv.stream(
        model, [[1], [20]], max_new_tokens=3, stop_tokens=[21], cache=model.init_cache(2, 64)
    )


def test_ctrl_c_anywhere_in_a_step_leaves_the_tokens_so_far_and_their_cache():
    model, counts = Table.counting(), set()
    for moment in itertools.count():
        steps = start(model)
        with contextlib.suppress(KeyboardInterrupt), pressing_ctrl_c(at_event(moment)):
            next(steps)
            break
        result = steps.result()
        assert result.tokens in ([[], []], [[2], [21]])
        assert list(map(len, result.logprobs)) == list(map(len, result.tokens))
        assert result.finish_reasons == ["interrupted", "stop" if result.tokens[1] else "interrupted"]
        assert stored_tokens(result.cache) == [[1, *result.tokens[0]], [20, *result.tokens[1]]]
        assert [step.tokens for step in steps] == [[2, 21], [3, None], [4, None]]
        counts.add(len(result.tokens[0]))
    assert counts == {0, 1}


def interrupt_generate(when):
    """Presses Ctrl-C once `when(cache)()` holds. Gives how far `generate` came, or None if it had ended."""
    model = Recurrent.counting()
    cache = jax_kv.generate(model, [[7], [8]], max_new_tokens=0, cache=model.init_cache(2, 520)).cache
    try:
        with pressing_ctrl_c(when(cache)):
            jax_kv.generate(model, PROMPTS, max_new_tokens=2, stop_tokens=[21], cache=cache)
        return None
    except KeyboardInterrupt as error:
        result = error.result
    assert result.tokens in ([[], []], [[3], [21]], [[3, 4], [21]])
    first, second = ([], []) if result.cache is cache else PROMPTS
    texts = [[7, *first, *result.tokens[0]], [8, *second, *result.tokens[1]]]
    assert stored_tokens(result.cache) == texts
    assert result.cache["sums"].tolist() == [list(map(sum, texts))] * 2
    return "untouched" if result.cache is cache else len(result.tokens[0])


def test_ctrl_c_anywhere_in_generate_leaves_a_result():
    def after_consuming(moment, cache):
        is_consumed, is_due = once_consumed(cache), at_event(moment)
        return lambda: is_consumed() and is_due()

    assert interrupt_generate(lambda _: lambda: False) is None  # Tracing has events of its own.
    for moment in (20, 200, 600):
        assert interrupt_generate(lambda _, moment=moment: at_event(moment)) == "untouched"
    outcomes = (interrupt_generate(functools.partial(after_consuming, at)) for at in itertools.count(0, 7))
    assert set(itertools.takewhile(lambda outcome: outcome is not None, outcomes)) == {0, 1, 2}


def test_ctrl_c_while_stream_reads_the_prompts_is_raised_by_the_first_step():
    model = Recurrent.counting()
    cache = model.init_cache(2, 520)
    with pressing_ctrl_c(once_consumed(cache)):
        steps = jax_kv.stream(model, PROMPTS, max_new_tokens=2, cache=cache)
    with pytest.raises(KeyboardInterrupt):
        next(steps)
    result = steps.result()
    assert (result.tokens, result.finish_reasons) == ([[], []], ["interrupted"] * 2)
    assert stored_tokens(result.cache) == PROMPTS
    assert [step.tokens for step in steps] == [[3, 21], [4, 22]]


def test_a_second_ctrl_c_has_the_result_too(monkeypatch):
    def result(steps):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    model = Recurrent.counting()
    cache = model.init_cache(2, 520)
    monkeypatch.setattr(jax_kv.Stream, "result", result)
    with pytest.raises(KeyboardInterrupt) as caught, pressing_ctrl_c(once_consumed(cache)):
        jax_kv.generate(model, PROMPTS, max_new_tokens=2, cache=cache)
    assert isinstance(caught.value.__context__, KeyboardInterrupt)
    assert stored_tokens(caught.value.result.cache) == PROMPTS


def test_a_row_that_fails_loses_neither_the_tokens_nor_the_cache():
    def forbid_all(logits, tokens, step):
        return logits.at[1].add(jnp.where(step == 2, -jnp.inf, 0))

    model = Recurrent.counting()
    cache = model.init_cache(2, 2, ring=True)
    with pytest.raises(FloatingPointError, match=r"token 2 of rows \[1\]") as caught:
        jax_kv.generate(model, [[1], [20]], max_new_tokens=4, logits_fn=forbid_all, cache=cache)
    result = caught.value.result
    assert (result.tokens, result.finish_reasons) == ([[2, 3], [21, 22]], ["interrupted"] * 2)
    assert stored_tokens(result.cache) == [[2, 3], [21, 22]]  # The step that failed evicted nothing.
    assert result.cache["sums"].tolist() == [[6, 63]] * 2
    assert jax_kv.generate(model, [[4], [23]], max_new_tokens=1, cache=result.cache).tokens == [[5], [24]]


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
