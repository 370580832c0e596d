"""`jax-kv generate`, and the `Engine` on which `chat` runs too."""

import argparse
import json
import secrets
import threading
from collections.abc import Mapping

import jax

import jax_kv
from jax_kv.attention.attend import choose_backend
from jax_kv.cache import KVCache
from jax_kv.cli import terminal
from jax_kv.cli.reply import Generation, Reply, Stops
from jax_kv.generation.request import Request
from jax_kv.models.tokenizer import Tokenizer


def run(options: argparse.Namespace) -> int:
    prompts = _read_prompts(options)
    tokenizer = load_tokenizer(options)
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    engine = Engine(options, tokenizer)
    capacity = options.capacity or Request(ids, options.max_new_tokens).capacity(engine.model.max_length)
    cache = engine.create_cache(len(ids), capacity)
    backend = engine.name_backend(cache)
    generation = engine.start(ids, cache, options.max_new_tokens)
    if not options.json:
        _print_rows(prompts, generation)
    result = generation.finish()
    if options.json:
        rows = [
            {
                "prompt": prompts[row],
                "prompt_tokens": ids[row],
                "text": reply.text,
                "tokens": result.tokens[row],
                "logprobs": result.logprobs[row],
                "finish_reason": result.finish_reasons[row],
                "stop_text": reply.stop_text,
            }
            for row, reply in enumerate(generation.replies)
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
    terminal.note(f"{generation.summarize()}, back end {backend}{engine.describe_seed()}")
    return 0


def _read_prompts(options: argparse.Namespace) -> list[str]:
    """The arguments as they stand, then what each file holds."""
    prompts = list(options.prompts)
    files = options.file
    if "" in prompts:
        raise ValueError(f"Prompt {prompts.index('') + 1} is empty; expected some text to continue.")
    if not files and not prompts and not terminal.is_piped():
        raise ValueError('No prompt. Give one, as in: jax-kv generate "Once upon a time", or use --file.')
    if not files and prompts in ([], ["-"]):
        prompts = []
        files = ["-"]
    for file in files:
        text = terminal.read_text(file)
        if not text:
            raise ValueError(f"{terminal.name_file(file)} is empty; expected some text to continue.")
        prompts += [line for line in text.split("\n") if line.strip()] if options.lines else [text]
    return prompts


def _print_rows(prompts: list[str], generation: Generation) -> None:
    for row, prompt in enumerate(prompts):
        try:
            terminal.write(f"\n{prompt}" if row else prompt)
            generation.print_reply(row)
        finally:  # The line ends even after Ctrl-C or an error.
            terminal.write("\n")


def load_tokenizer(options: argparse.Namespace) -> Tokenizer:
    """Call this before loading the weights, so that a mistake in the text costs no long download."""
    terminal.note(f"Loading {options.model}")  # No spinner: a download draws its own bar.
    return jax_kv.load_tokenizer(options.model, revision=options.revision)


class Engine:
    """A loaded model, with the command line's cache and sampling settings."""

    def __init__(self, options: argparse.Namespace, tokenizer: Tokenizer) -> None:
        self._options = options
        self._tokenizer = tokenizer
        stops = Stops.from_texts(options.stop, tokenizer)
        self.model = jax_kv.load_model(
            options.model,
            revision=options.revision,
            dtype=options.dtype,
            implementation=options.implementation,
        )
        _note_unused_settings(self.model.sampling_defaults, options)
        self._stops = stops.with_tokens(self.model.stop_tokens, self.model.vocab_size)
        self.seed: int | None = None
        if options.temperature:
            self.seed = secrets.randbelow(2**31) if options.seed is None else options.seed

    def create_cache(self, batch_size: int, capacity: int) -> KVCache:
        options = self._options
        return self.model.init_cache(
            batch_size,
            capacity,
            ring=options.ring,
            quantize=options.quantize,
            page_size=options.page_size,
            num_pages=options.num_pages,
        )

    def name_backend(self, cache: KVCache) -> str:
        return choose_backend(cache, self._options.implementation).backend.name

    def describe_seed(self) -> str:
        return "" if self.seed is None else f", seed {self.seed}"

    def start(
        self,
        prompts: list[list[int]],
        cache: KVCache,
        max_new_tokens: int,
        *,
        turn: int = 0,
        history: list[list[int]] | None = None,
        interrupted: threading.Event | None = None,
    ) -> Generation:
        """Reads the prompts into the cache, and takes the first step.

        In a chat, each `turn` draws its own random numbers, and `history` has the ids that the cache holds.
        """
        options = self._options
        key = None if self.seed is None else jax.random.key(self.seed)
        if key is not None and turn > 0:
            key = jax.random.fold_in(key, turn)
        # A continuation keeps its leading space, and a reply in a chat is a text of its own.
        contexts = prompts if options.command == "generate" else [[]]
        replies = [Reply(self._tokenizer, self._stops, context) for context in contexts]
        with terminal.show_spinner(f"Compiling, and reading {sum(map(len, prompts))} prompt tokens"):
            steps = jax_kv.stream(
                self.model,
                prompts,
                max_new_tokens=max_new_tokens,
                temperature=options.temperature or 0.0,
                top_k=options.top_k,
                top_p=options.top_p,
                key=key,
                repetition_penalty=options.repetition_penalty,
                stop_tokens=list(self._stops.tokens),
                cache=cache,
                history=history,
            )
            return Generation(steps, replies, interrupted)


def _note_unused_settings(defaults: Mapping[str, object], options: argparse.Namespace) -> None:
    """Names the checkpoint's sampling settings that no flag sets, since they are never applied unasked."""
    unused = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    if unused.get("temperature", options.temperature) == 0:  # In greedy decoding only the penalty counts.
        unused = {name: value for name, value in unused.items() if name == "repetition_penalty"}
    if unused:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in unused.items())
        advice = f"Not using the checkpoint's settings for {', '.join(unused)}. To use them, add: {flags}"
        terminal.note(advice, style="yellow")
