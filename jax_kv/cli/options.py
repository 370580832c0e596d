"""The command line's grammar, and the mistakes that can be found before a model is loaded."""

import argparse
import contextlib
import importlib.metadata
import math
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, get_args

from jax_kv.backends import Implementation
from jax_kv.escapes import escape_controls

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_CAPACITY = 4096
_LARGEST_SIZE = 2**29  # `KVCache.create`'s limit, which is not imported because that would start JAX.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_controls(message))  # argparse repeats some arguments unquoted.


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="jax-kv", description="Run language models on a JAX KV cache.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {_read_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for add_command in (_add_generate, _add_chat, _add_doctor):
        add_command(commands).add_argument(
            "--debug", action="store_true", help="show the library's log lines, and tracebacks"
        )
    if not arguments or arguments[0] not in commands.choices:
        return parser.parse_args(arguments)  # Prints help or the mistake, and exits.
    # Only a command's own parser can take prompts from both sides of an option.
    command = commands.choices[arguments[0]]
    options = command.parse_intermixed_args(arguments[1:], argparse.Namespace(command=arguments[0]))
    if options.command != "doctor" and (mistake := _find_conflict(options)):
        command.error(mistake)
    return options


def _read_version() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("jax-kv")
    with contextlib.suppress(OSError, KeyError):  # A checkout with nothing installed.
        project = Path(__file__).parents[2] / "pyproject.toml"
        return tomllib.loads(project.read_text(encoding="utf-8"))["project"]["version"]
    return "(version unknown)"


def _add_generate(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    about = "Continue each prompt as it stands."
    parser = commands.add_parser(
        "generate", help=about, description=about, usage="%(prog)s [options] PROMPT..."
    )
    parser.add_argument(
        "prompts", nargs="*", metavar="PROMPT", help="text to continue; default: standard input"
    )
    parser.add_argument(
        "-f", "--file", action="append", default=[], help="read a prompt from FILE, or - for standard input"
    )
    parser.add_argument("--lines", action="store_true", help="take each line of a file as its own prompt")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object at the end instead of text"
    )
    _add_model_options(parser, max_new_tokens=128, capacity="enough for this run")
    return parser


def _add_chat(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    about = "Talk to an instruction-tuned model, keeping its cache between turns."
    parser = commands.add_parser("chat", help=about, description=about, usage="%(prog)s [options] [MESSAGE]")
    parser.add_argument(
        "message",
        nargs="?",
        type=_to_message,
        metavar="MESSAGE",
        help="answer this one message, followed by any text on standard input, and leave",
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message; default: the template's")
    _add_model_options(
        parser, max_new_tokens=512, capacity=f"{CHAT_CAPACITY}, or the model's context if less"
    )
    return parser


def _add_doctor(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    about = "Show versions, devices and the back end, and check the kernel that this machine runs."
    parser = commands.add_parser("doctor", help=about, description=about)
    parser.add_argument(
        "--implementation",
        choices=get_args(Implementation),
        help="check this back end, and fail if it cannot run here",
    )
    return parser


def _add_model_options(parser: argparse.ArgumentParser, *, max_new_tokens: int, capacity: str) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", default=DEFAULT_MODEL, help="a hub name or a folder; default: %(default)s")
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="auto is the checkpoint's own; default: float32 on a CPU, else its own if 16-bit, or bfloat16",
    )
    add(
        "--implementation",
        choices=get_args(Implementation),
        help="the attention back end; default: the fastest that applies",
    )

    add = parser.add_argument_group("sampling").add_argument
    add(
        "-n",
        "--max-new-tokens",
        type=_to_count,
        default=max_new_tokens,
        metavar="N",
        help="default: %(default)s",
    )
    add("-t", "--temperature", type=_to_temperature, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=_to_count, metavar="K", help="sample from the K best tokens")
    add(
        "--top-p",
        type=_to_probability,
        metavar="P",
        help="sample from the best tokens whose probabilities reach P",
    )
    add(
        "--repetition-penalty",
        type=_to_penalty,
        metavar="R",
        help="above 1, discourages tokens that are already in the text; default: 1, which is none",
    )
    add("--seed", type=_to_seed, help="default: a new one, shown so that the run can be repeated")
    add(
        "--stop",
        action="append",
        default=[],
        type=_to_stop_text,
        metavar="TEXT",
        help="end a reply where TEXT would begin; may be repeated",
    )

    add = parser.add_argument_group("cache").add_argument
    add("--capacity", type=_to_size, metavar="N", help=f"tokens a row holds; default: {capacity}")
    add("--ring", action="store_true", help="keep only the last --capacity tokens")
    add("--quantize", choices=["int8", "fp8"], help="store keys and values in 8 bits")
    add("--page-size", type=_to_size, metavar="N", help="draw pages of N tokens from one pool")
    add("--num-pages", type=_to_size, metavar="N", help="the pool's size; default: enough for every row")


def _find_conflict(options: argparse.Namespace) -> str | None:
    if options.temperature is None and (options.top_k, options.top_p) != (None, None):
        return "--top-k and --top-p change nothing in greedy decoding: add --temperature, such as 0.8"
    # A chat needs no such limit, since its reply ends when the cache is full.
    if options.command == "generate" and options.max_new_tokens > _LARGEST_SIZE:
        return f"--max-new-tokens may be at most {_LARGEST_SIZE:,}"
    if options.ring and options.capacity is None:
        return "--ring needs --capacity, the number of tokens to keep"
    if options.num_pages is not None and options.page_size is None:
        return "--num-pages needs --page-size"
    return None


def _to_message(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected some text; leave it out to start a conversation")
    return text


def _to_stop_text(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError(
            "expected some text, since an empty text would end every reply at once"
        )
    return text


def _make_converter(kind: type, allowed: Callable[[float], bool], expected: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if allowed(value):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return convert


_to_count = _make_converter(int, lambda value: value >= 1, "a whole number from 1")
_to_size = _make_converter(
    int, lambda value: 1 <= value <= _LARGEST_SIZE, f"a whole number from 1 to {_LARGEST_SIZE:,}"
)
_to_seed = _make_converter(int, lambda value: 0 <= value < 2**32, f"a whole number from 0 to {2**32 - 1}")
_to_temperature = _make_converter(float, lambda value: 0 <= value < math.inf, "a number from 0")
_to_probability = _make_converter(float, lambda value: 0 < value <= 1, "a number above 0 and at most 1")
_to_penalty = _make_converter(float, lambda value: 0 < value < math.inf, "a number above 0, such as 1.1")
