"""A chat template, compiled in the environment that transformers gives it."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource
from .sandbox import Sandbox

_plain_json = json.JSONEncoder(ensure_ascii=False).encode


class TemplateRefusal(Exception):
    """An error that the template raised on some input."""


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks text for training. Here it only prints its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body).set_lineno(line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if not (ensure_ascii or separators or sort_keys) and indent is None:
        return _plain_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_ENVIRONMENT = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_raise, strftime_now=lambda pattern: datetime.now().strftime(pattern))


_SEARCHES = ("replace", "split", "rsplit", "partition", "rpartition", "find", "rfind", "startswith", "endswith")


def _searched_words(tree: nodes.Template) -> Iterator[str]:
    """The strings that a template looks for in others, whether it spells them out there or has named them."""
    sought: list[nodes.Node] = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    sought += [use.args[0] for use in tree.find_all(nodes.Filter) if use.name in _SEARCHES and use.args]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            sought += call.args[:1]
    names = {node.name for node in sought if isinstance(node, nodes.Name)}
    sought += [node.node for node in tree.find_all(nodes.Assign) if getattr(node.target, "name", "") in names]
    for loop in tree.find_all(nodes.For):
        if getattr(loop.target, "name", "") in names:
            sought += loop.iter.find_all(nodes.Const)
    return (node.value for node in sought if isinstance(node, nodes.Const) and isinstance(node.value, str))


class Template:
    """A compiled chat template, with its special tokens and its default kwargs."""

    def __init__(self, source: TemplateSource, defaults: Mapping[str, Any]) -> None:
        self.text = source.text + source.tool_text
        try:
            trees = [_ENVIRONMENT.parse(text) for text in (source.text, source.tool_text) if text]
            self.variables = frozenset[str]().union(*map(meta.find_undeclared_variables, trees))
            self.searched_words = frozenset(word for tree in trees for word in _searched_words(tree) if word)
            self._compiled = [_ENVIRONMENT.from_string(tree) for tree in trees]
        except TemplateSyntaxError as error:
            raise SetupError(f"the template from {source.origin}, line {error.lineno}: {error.message}") from None
        self.tokens = {"bos_token": "", "eos_token": "", **source.tokens}
        self._defaults = (
            json.dumps(defaults) if defaults else ""
        )  # decoded for each request, since a template may change them

    def render(self, messages: list[Json], tools: list[Json] | None, generate: bool, kwargs: Json) -> str:
        variables: Json = {"documents": None, **self.tokens}
        if "datetime" in self.variables:
            variables["datetime"] = datetime.now().strftime("%b %d %Y")
        if "functions" in self.variables and "tools" not in self.variables:
            variables["functions"] = _to_json([tool["function"] for tool in tools or ()], indent=2)
        variables |= json.loads(self._defaults) | kwargs if self._defaults else kwargs
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": generate}
        try:
            return self._compiled[-1 if tools else 0].render(variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(str(error) or type(error).__name__) from error
