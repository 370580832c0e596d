"""`jax-kv generate`."""

import argparse
import json

from jax_kv.cli import terminal
from jax_kv.cli.engine import Engine, Generation, load_tokenizer
from jax_kv.cli.prompts import read_prompts
from jax_kv.cli.reply import Reply
from jax_kv.generation.generate import Result
from jax_kv.generation.request import Request


def run(options: argparse.Namespace) -> int:
    prompts = read_prompts(options)
    tokenizer = load_tokenizer(options)
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    engine = Engine(options, tokenizer)
    capacity = options.capacity or Request(ids, options.max_new_tokens).capacity(engine.model.max_length)
    cache = engine.new_cache(len(ids), capacity)
    backend = engine.backend(cache)
    generation = engine.start(ids, cache, options.max_new_tokens)
    result = _run_to_end(generation, None if options.json else _Printer(prompts))
    if options.json:
        rows = [
            {
                "prompt": prompts[row],
                "prompt_tokens": ids[row],
                "text": generation.replies[row].text,
                "tokens": result.tokens[row],
                "logprobs": result.logprobs[row],
                "finish_reason": result.finish_reasons[row],
                "stop_text": generation.replies[row].stop_text,
            }
            for row in range(len(prompts))
        ]
        report = {
            "model": options.model,
            "implementation": backend,
            "seed": engine.seed,
            "tokens_per_second": generation.tokens_per_second,
            "results": rows,
        }
        terminal.write(json.dumps(report) + "\n")
    if cut := [row + 1 for row, reason in enumerate(result.finish_reasons) if reason == "cache_full"]:
        terminal.note(f"The pool ran out of pages for prompts {cut}: raise --num-pages.", style="yellow")
    seed = "" if engine.seed is None else f", seed {engine.seed}"
    terminal.note(f"{generation.summary()}, back end {backend}{seed}")
    return 0


class _Printer:
    """Prints the rows one after another: the first unfinished row as it grows, and the rest in turn."""

    def __init__(self, prompts: list[str]) -> None:
        self._prompts = prompts
        self._row = 0
        self._printed = 0

    def show(self, replies: list[Reply]) -> None:
        while self._row < len(replies):
            text = "\n" * (self._row > 0) + self._prompts[self._row] + replies[self._row].text
            new = text[self._printed :]
            self._printed = len(text)
            terminal.write(new)
            if not replies[self._row].finished:
                return
            terminal.write("\n")
            self._row = self._row + 1
            self._printed = 0

    def end_line(self) -> None:
        if self._printed:
            terminal.write("\n")


def _run_to_end(generation: Generation, printer: _Printer | None) -> Result:
    try:
        for _ in generation:
            if printer:
                printer.show(generation.replies)
        result = generation.finish()
        if printer:
            printer.show(generation.replies)
        return result
    finally:
        if printer:
            printer.end_line()
