"""The Jinja environment that chat templates are written for, which is that of transformers.

It is set up here because `apply_chat_template` has no way to replace its clock, and because what
it passes to a template differs between versions, under the same fingerprint.
"""

import json
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


def compile_template(source: str) -> Template:
    """The caller supplies `strftime_now` with each render."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, namespace=_PlainNamespace)
    return sandbox.from_string(source)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja guards `x.update(...)`, but not the same call as `dict.update(x, ...)`.
        if isinstance(obj, type):
            return obj is dict and attr == "fromkeys"
        return super().is_safe_attribute(obj, attr, value)


class _PlainNamespace(Namespace):
    """Python's own code calls hooks such as `__html__`, so a template must not define them."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__class__", "_Namespace__attrs"):
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's tokens for trainers. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
