"""The Jinja dialect that chat templates are written in, and the limits on what a template may cost."""

import contextvars
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox

MAX_STEPS = 1_000_000  # Loop iterations and calls, in one rendering.
MAX_CHARACTERS = 10_000_000  # Of the output or of a variable. Tokenising takes over 100 bytes a character.
_MAX_INTEGER_BITS = 2**16

_steps: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("steps")


@functools.lru_cache(maxsize=16)
def compile_template(text: str) -> jinja2.Template:
    """Compiles a template, with a count added to each loop and a size check to each assignment."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
    )
    sandbox.filters.update(tojson=_to_json, counted=_counted, bounded=_bounded)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    tree = sandbox.parse(text)
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = _filtered(loop.iter, "counted")
    for assignment in list(tree.find_all(jinja2.nodes.Assign)):
        assignment.node = _filtered(assignment.node, "bounded")
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


def render(template: jinja2.Template, values: Mapping[str, object]) -> str:
    _steps.set(itertools.count(1))
    pieces, size = [], 0
    for piece in template.generate(values):
        pieces.append(piece)
        _check_size(size := size + len(piece))
    return "".join(pieces)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        match left, right:
            case int(), int():
                bits = (
                    left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
                )
                if bits > _MAX_INTEGER_BITS:
                    _refuse(f"it makes a number past the limit of {_MAX_INTEGER_BITS:,} bits")
            case (str() | list() | tuple() as items, int() as times) | (
                int() as times,
                str() | list() | tuple() as items,
            ):
                _check_size(len(items) * times)
        return super().call_binop(context, operator, left, right)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _filtered(expression: jinja2.nodes.Node, name: str) -> jinja2.nodes.Filter:
    return jinja2.nodes.Filter(expression, name, [], [], None, None, lineno=expression.lineno)


def _bounded(value: object) -> object:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@jinja2.pass_context  # Keeps Jinja from running the filter while it compiles.
def _counted(_: jinja2.runtime.Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _count_step()
        yield item


def _count_step() -> None:
    if next(_steps.get()) > MAX_STEPS:
        _refuse(f"it ran past the limit of {MAX_STEPS:,} loop iterations and calls")


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        _refuse(f"it writes past the limit of {MAX_CHARACTERS:,} characters")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
