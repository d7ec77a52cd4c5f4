"""A chat template, compiled in the environment that transformers gives it."""

import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import datetime
from itertools import cycle
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace, missing

from ..core.deadline import check_time
from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource

# Jinja's sandbox, with short cuts for what chat templates do on every message, and a limit on their time.
#
# The sandbox's checks would take a third of a long conversation's cost. Each short cut covers an exact built-in type
# and
# a name that those checks always allow, and gives what they would. All else goes through them.

_DICT_ATTRIBUTES = frozenset(dir(dict))
_DATA_TYPES = (str, list, dict)
_PLAIN_ATTRIBUTES = {  # `format` can reach any attribute, so the sandbox has its own
    kind: frozenset(name for name in dir(kind) if not name.startswith(("_", "format")))
    for kind in (*_DATA_TYPES, LoopContext)
}
# The Python that is written in place of a call. The dots stand for the operand.
_TESTS = {
    "defined": "(not isinstance(..., Undefined))",
    "string": "isinstance(..., str)",
    "mapping": "(type(x) is dict if type(x := ...) in (str, list, dict) else environment.tests['mapping'](x))",
    "iterable": "(type(x := ...) in (str, list, dict) or environment.tests['iterable'](x))",
    "sequence": "(type(x := ...) in (str, list, dict) or environment.tests['sequence'](x))",
}
_FILTERS = {
    "trim": "(x.strip() if type(x := ...) is str else environment.filters['trim'](x))",
    "string": "(x if type(x := ...) is str else environment.filters['string'](x))",
}


class _Compiler(CodeGenerator):
    """Jinja's compiler of templates to Python."""

    def enter_frame(self, frame: Frame) -> None:
        """Makes each loop and macro check the time, since some templates are quadratic in the number of messages."""
        super().enter_frame(frame)
        self.writeline("if environment.is_check_due(): environment.check_time()")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """Reads `message.role` and `loop.first` straight from what turns out to be a dict or a loop."""
        key = repr(node.attr)
        otherwise = f"else environment.getattr(x, {key}))"
        if getattr(node.node, "name", "") == "loop" and node.attr in _PLAIN_ATTRIBUTES[LoopContext]:
            self._write_around(f"(x.{node.attr} if type(x := ...) is LoopContext {otherwise}", node.node, frame)
        elif node.attr not in _DICT_ATTRIBUTES:
            self._write_around(f"(x[{key}] if type(x := ...) is dict and {key} in x {otherwise}", node.node, frame)
        else:
            super().visit_Getattr(node, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name in _TESTS and _has_only_operand(node):
            self._write_around(_TESTS[node.name], node.node, frame)
        else:
            super().visit_Test(node, frame)

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name in _FILTERS and node.node and _has_only_operand(node):
            self._write_around(_FILTERS[node.name], node.node, frame)
        else:
            super().visit_Filter(node, frame)

    def _write_around(self, code: str, operand: nodes.Node, frame: Frame) -> None:
        before, after = code.split("...")
        self.write(before)
        self.visit(operand, frame)
        self.write(after)


def _has_only_operand(node: nodes.Test | nodes.Filter) -> bool:
    return not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)


class Sandbox(SandboxedEnvironment):
    """The environment of all templates. Some append to their own lists, so it allows mutation."""

    code_generator_class = _Compiler
    check_time = staticmethod(check_time)
    is_check_due = cycle([True] + [False] * 16).__next__

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        return {**self.globals, **(d or {})}  # every render copies them, which is slow for Jinja's own ChainMap

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str, list, dict):
                return value
        elif attribute in _PLAIN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_macro = type(obj) is Macro
        if not (is_macro or (type(obj) is BuiltinMethodType and type(obj.__self__) in _DATA_TYPES)):
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return _call_macro(obj, context, args, kwargs) if is_macro else obj(*args, **kwargs)


def _call_macro(macro: Macro, context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    left_out = len(macro.arguments) - len(args)
    if (
        kwargs
        or left_out < 0
        or macro.caller
        or macro.catch_kwargs
        or macro.catch_varargs
        or context.eval_ctx.autoescape
    ):
        return macro(context.eval_ctx, *args, **kwargs)
    return macro._func(*args, *(missing,) * left_out)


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
