"""`jax-kv chat`."""

import argparse
import contextlib
import itertools
import re
import signal
import sys
import threading
from collections.abc import Iterator

from jax_kv.cli import FAILED, INTERRUPTED, terminal
from jax_kv.cli.generate import Engine, load_tokenizer
from jax_kv.cli.options import CHAT_CAPACITY
from jax_kv.models.tokenizer import Tokenizer

_Messages = list[dict[str, str]]

_HELP = "/reset starts over, /exit or Ctrl-D leaves, Ctrl-C stops a reply. End a line with \\ to go on."
_CUT_SHORT = {
    "length": "; cut at the token limit",
    "cache_full": "; cut: the pool ran out of pages",
    "interrupted": "; interrupted",
}


def run(options: argparse.Namespace) -> int:
    message = None if options.message is None else _append_piped_text(options.message)
    if message is None and sys.stdin is None:
        raise ValueError('Standard input is closed. Give a message, as in: jax-kv chat "Hello".')
    tokenizer = load_tokenizer(options)
    opening = [] if options.system is None else [{"role": "system", "content": options.system}]
    first = message or "Hello"
    tokenizer.chat([*opening, {"role": "user", "content": first}])  # Refuses before the weights load.
    chat = _Chat(options, tokenizer, opening)
    if message is not None:
        return chat.answer(message)
    terminal.note(_HELP)
    statuses = set()
    for line in _read_messages():
        command = line.strip()
        if command in ("/exit", "/quit"):
            break
        if command == "/reset":
            chat.reset()
        elif re.fullmatch(r"/\w+", command):
            terminal.note(_HELP)
        elif command:
            statuses.add(chat.answer(line))
    # Whoever types has seen each refusal. A script has only the status.
    return FAILED if FAILED in statuses and terminal.is_piped() else 0


class _Chat:
    """The messages so far, and a cache that holds `_cached`, the ids that the model has seen."""

    def __init__(self, options: argparse.Namespace, tokenizer: Tokenizer, opening: _Messages) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._opening = opening
        self._messages = opening
        self._engine = Engine(options, tokenizer)
        model = self._engine.model
        self._cache = self._engine.create_cache(1, options.capacity or min(CHAT_CAPACITY, model.max_length))
        self._cached: list[int] = []
        self._limit = model.max_length_in(self._cache) if options.ring else self._cache.capacity
        self._turn = 0
        terminal.note(f"Back end {self._engine.name_backend(self._cache)}{self._engine.describe_seed()}")

    def reset(self) -> None:
        self._messages = self._opening
        self._cache = self._cache.reset()
        self._cached = []
        terminal.note("Starting over.")

    def answer(self, text: str) -> int:
        """Prints the reply, and gives an exit status. A turn that fails leaves the messages as they were."""
        try:
            with _catch_interrupt() as interrupted:
                return self._take_turn([*self._messages, {"role": "user", "content": text}], interrupted)
        except KeyboardInterrupt:
            if self._options.message is not None:
                raise
            # The cache may have been consumed, so the next turn reads the whole conversation again.
            self._cached = []
            self._cache = self._engine.create_cache(1, self._cache.capacity)
            terminal.note("\nThat turn is abandoned, and the earlier ones are kept. Ctrl-C again leaves.")
            return INTERRUPTED

    def _take_turn(self, messages: _Messages, interrupted: threading.Event) -> int:
        try:
            ids = self._tokenizer.chat(messages)
            budget = self._limit_reply(len(ids))
            kept = self._rewind_to(ids)
            generation = self._engine.start(
                [ids[kept:]],
                self._cache,
                budget,
                turn=self._turn,
                history=[ids[:kept]],
                interrupted=interrupted,
            )
        except ValueError as error:
            terminal.report_error(str(error))
            return FAILED
        generation.print_reply(0)
        terminal.write("\n")
        result = generation.finish()
        self._messages = [*messages, {"role": "assistant", "content": generation.replies[0].text}]
        self._cache = result.cache
        self._cached = (ids + result.tokens[0])[: int(result.cache.lengths[0])]
        self._turn += 1
        [reason] = result.finish_reasons
        capacity = self._cache.capacity
        fill = min(len(self._cached), capacity)
        usage = f"cache {fill}/{capacity} ({fill / capacity:.0%}), {kept} reused"
        terminal.note(f"{generation.summarize()}; {usage}{_CUT_SHORT.get(reason, '')}")
        return INTERRUPTED if reason == "interrupted" else 0

    def _limit_reply(self, prompt_size: int) -> int:
        """The most tokens that the reply may have. Raises if the conversation leaves room for none."""
        if self._limit is None:
            return self._options.max_new_tokens
        if prompt_size >= self._limit:
            can_grow = self._limit < self._engine.model.max_length
            larger = " Start with a larger --capacity for more." if can_grow else ""
            reset = ", or /reset" if self._options.message is None else ""
            raise ValueError(
                f"With this message the conversation has {prompt_size} tokens, and {self._limit} fit with "
                f"the reply. Send a shorter one{reset}.{larger}"
            )
        return min(self._options.max_new_tokens, self._limit - prompt_size)

    def _rewind_to(self, ids: list[int]) -> int:
        """Rewinds the cache to the prefix that it shares with `ids[:-1]`, and gives that prefix's length.

        A template may rewrite earlier turns, a reply's text need not encode to the ids that made it, and a
        stop text is in the cache but not in the reply.
        """
        pairs = zip(self._cached, ids[:-1], strict=False)
        kept = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        wrapped = len(self._cached) > self._cache.capacity
        if kept < len(self._cached) and wrapped:  # The ring has evicted keys that a rewind would need.
            self._cache = self._cache.reset()
            kept = 0
        elif kept < len(self._cached):
            self._cache = self._cache.rewind(len(self._cached) - kept)
        self._cached = ids[:kept]
        return kept


def _append_piped_text(message: str) -> str:
    if not terminal.is_piped():
        return message
    terminal.note("Reading standard input")  # A pipe that is left open would otherwise look like a hang.
    text = terminal.read_text("-")
    return f"{message}\n\n{text}" if text else message


def _read_messages() -> Iterator[str]:
    """What the user types, or each line of a pipe."""
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` line editing and history.
    lines: list[str] = []
    while True:
        prompt = "... " if lines else ">>> "
        if sys.stdin.isatty() and not at_terminal:
            print(prompt, end="", file=sys.stderr, flush=True)
        try:
            line = input(prompt if at_terminal else "").lstrip("\ufeff").removesuffix("\r")
        except (EOFError, KeyboardInterrupt) as ending:
            if sys.stdin.isatty():
                terminal.note("")
            if isinstance(ending, KeyboardInterrupt):
                raise
            yield "\n".join(lines)
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


@contextlib.contextmanager
def _catch_interrupt() -> Iterator[threading.Event]:
    """Turns a first Ctrl-C into a flag, so that the reply ends between two steps. A second Ctrl-C raises."""
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
