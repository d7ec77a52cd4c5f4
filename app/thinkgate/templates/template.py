"""A chat template, compiled in the environment that transformers gives it.

A template is a program from outside, so it runs in Jinja's sandbox and under the request's time limit. Whatever it
raises leaves this module as a `TemplateRefusal`.

The short cuts
--------------
The sandbox's checks would take a third of a long conversation's cost. So `Sandbox` and `_Compiler` have short cuts for
what chat templates do on every message. Each one covers an exact built-in type and a name that those checks always
allow, and gives what they would. All else goes through the checks. The short cuts use Jinja's internals, which is why
its version is capped. No other module may, but for `scans.py` and `skipping.py`, which shorten a template's loops.
"""

import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from datetime import datetime
from itertools import cycle
from types import BuiltinMethodType, MethodDescriptorType
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateRuntimeError, TemplateSyntaxError, meta, nodes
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
from .scans import WALK, Scan, rewrite_scans
from .skipping import SKIPPER, Skipper, walk

# The filters and methods that look for one string in another
_SEARCHES = ("replace", "split", "rsplit", "partition", "rpartition", "find", "rfind", "startswith", "endswith")

_UNCHECKED_STEPS = 16  # loop turns and macro calls, between two looks at the clock
_DATA_TYPES = (str, list, dict)
_READING_METHODS = frozenset(("get", "items", "keys", "values", "index", "count"))  # others may change their object
_DICT_ATTRIBUTES = frozenset(dir(dict))
# What the sandbox always allows. `format` can reach any attribute, so the sandbox has a version of its own.
_PLAIN_ATTRIBUTES = {
    kind: frozenset(name for name in dir(kind) if not name.startswith(("_", "format")))
    for kind in (*_DATA_TYPES, LoopContext)
}

# The Python that is written in place of a call to a test or a filter. Each has to be one expression, which evaluates
# its operand once. The dots stand for the operand.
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

_plain_json = json.JSONEncoder(ensure_ascii=False).encode


class TemplateRefusal(Exception):
    """An error that the template raised on some input."""


class Template:
    """A compiled chat template, with its special tokens and its default kwargs."""

    def __init__(self, source: TemplateSource, defaults: Mapping[str, Any]) -> None:
        self.text = source.text + source.tool_text
        self.tokens = {"bos_token": "", "eos_token": "", **source.tokens}
        self.variables: set[str] = set()  # those that it reads
        self.searched_words: set[str] = set()  # the strings that it looks for in others
        self._scans: list[Scan] = []
        compiled = []
        try:
            for text in filter(None, (source.text, source.tool_text)):
                tree = _ENVIRONMENT.parse(text)
                self.variables |= meta.find_undeclared_variables(tree)
                self.searched_words.update(_searched_words(tree))
                rewrite_scans(tree, self._scans)
                compiled.append(_ENVIRONMENT.from_string(tree))
        except TemplateSyntaxError as error:
            raise SetupError(f"the template from {source.origin}, line {error.lineno}: {error.message}") from None
        self._compiled = compiled  # the last one is for requests with tools

        self._defaults_as_json = ""  # decoded for each request, since a template may change what it is given
        if defaults:
            self._defaults_as_json = json.dumps(defaults)

    def render(self, messages: list[Json], tools: list[Json] | None, generate: bool, kwargs: Json) -> str:
        """What the template prints. With `generate`, that ends with the opening of the assistant's next turn."""
        variables: Json = {"documents": None, **self.tokens}
        if "datetime" in self.variables:
            variables["datetime"] = datetime.now().strftime("%b %d %Y")
        if "functions" in self.variables and "tools" not in self.variables:
            functions = [tool["function"] for tool in tools or ()]
            variables["functions"] = _to_json(functions, indent=2)
        if self._defaults_as_json:
            variables |= json.loads(self._defaults_as_json)
        variables |= kwargs
        variables["messages"] = messages
        variables["tools"] = tools
        variables["add_generation_prompt"] = generate
        variables[SKIPPER] = Skipper(_ENVIRONMENT, self._scans)
        try:
            if tools:
                return self._compiled[-1].render(variables)
            return self._compiled[0].render(variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(str(error) or type(error).__name__) from error


def _searched_words(tree: nodes.Template) -> Iterator[str]:
    """The strings that a template looks for in others, whether it spells them out there or has named them."""
    sought = list(_searched_expressions(tree))
    names = {node.name for node in sought if isinstance(node, nodes.Name)}
    for assignment in tree.find_all(nodes.Assign):
        if _name_of(assignment.target) in names:
            sought.append(assignment.node)
    for loop in tree.find_all(nodes.For):
        if _name_of(loop.target) in names:
            sought += loop.iter.find_all(nodes.Const)
    for node in sought:
        if isinstance(node, nodes.Const) and isinstance(node.value, str) and node.value:
            yield node.value


def _searched_expressions(tree: nodes.Template) -> Iterator[nodes.Node]:
    """Each `x` in `x in text`, `text | replace(x, ...)`, `text.split(x)` and the like."""
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin"):
            yield comparison.expr
    for use in tree.find_all(nodes.Filter):
        if use.name in _SEARCHES and use.args:
            yield use.args[0]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES and call.args:
            yield call.args[0]


def _name_of(node: nodes.Node) -> str:
    return getattr(node, "name", "")


# The sandbox and its short cuts


class _Compiler(CodeGenerator):
    """Jinja's compiler of templates to Python, which writes some of the short cuts into the code."""

    def enter_frame(self, frame: Frame) -> None:
        """Makes each loop and macro check the time, since some templates are quadratic in the number of messages."""
        super().enter_frame(frame)
        self.writeline("if environment.is_check_due(): environment.check_time()")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """Reads `message.role` and `loop.first` straight from what turns out to be a dict or a loop."""
        key = repr(node.attr)
        otherwise = f"else environment.getattr(x, {key}))"
        if _name_of(node.node) == "loop" and node.attr in _PLAIN_ATTRIBUTES[LoopContext]:
            self._write_around(f"(x.{node.attr} if type(x := ...) is LoopContext {otherwise}", node.node, frame)
        elif node.attr not in _DICT_ATTRIBUTES:
            self._write_around(f"(x[{key}] if type(x := ...) is dict and {key} in x {otherwise}", node.node, frame)
        else:
            super().visit_Getattr(node, frame)

    def visit_Assign(self, node: nodes.Assign, frame: Frame) -> None:
        """Has `set ns.text = ns.text ~ more` extend the text, since some templates gather the whole prompt that way."""
        is_plain_text = not (frame.eval_ctx.autoescape or frame.eval_ctx.volatile)
        match node:
            case nodes.Assign(target=nodes.NSRef() as target, node=nodes.Concat(nodes=parts)) if is_plain_text:
                namespace = nodes.Name(target.name, "load")
                if parts[0] == nodes.Getattr(namespace, target.attr, "load"):
                    self.writeline(f"environment.extend_text({target.attr!r}, ", node)
                    self._write_around("..., ", namespace, frame)
                    self._write_around("...)", nodes.List(parts), frame)
                    return
        super().visit_Assign(node, frame)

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
    is_check_due = cycle([True] + [False] * _UNCHECKED_STEPS).__next__  # a counter that needs no Python frame

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        return {**self.globals, **(d or {})}  # every render copies them, which is slow for Jinja's own ChainMap

    def extend_text(self, name: str, namespace: object, parts: list[Any]) -> None:
        """Sets a namespace's member to `parts`, joined. Python extends a string in place if nothing else holds it."""
        if not isinstance(namespace, Namespace):
            raise TemplateRuntimeError("cannot assign attribute on non-namespace object")
        text = str(parts.pop(0))
        tail = "".join(map(str, parts))
        namespace[name] = None
        text += tail
        namespace[name] = text

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            if attribute in obj:
                return obj[attribute]
            return self.undefined(obj=obj, name=attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str, list, dict):
                return value
        elif attribute in _PLAIN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(obj)
        if kind is BuiltinMethodType or kind is MethodDescriptorType:
            may_change = obj.__name__ not in _READING_METHODS and type(getattr(obj, "__self__", None)) is not str
            if may_change and SKIPPER in context.parent:
                context.parent[SKIPPER].forget()
        is_method_of_data = kind is BuiltinMethodType and type(obj.__self__) in _DATA_TYPES
        if kind is not Macro and not is_method_of_data:
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)  # Jinja adds these two to a call, for functions that ask for the context
        kwargs.pop("_block_vars", None)
        if is_method_of_data:
            return obj(*args, **kwargs)
        return _call_macro(obj, context, args, kwargs)


def _call_macro(macro: Macro, context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a macro's function directly, where Jinja would have nothing to do but pad the arguments."""
    left_out = len(macro.arguments) - len(args)
    is_plain_call = not kwargs and left_out >= 0 and not context.eval_ctx.autoescape
    takes_extras = macro.caller or macro.catch_kwargs or macro.catch_varargs
    if is_plain_call and not takes_extras:
        padding = (missing,) * left_out
        return macro._func(*args, *padding)
    return macro(context.eval_ctx, *args, **kwargs)


# What transformers adds to Jinja


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks text for training. Here it only prints its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body).set_lineno(line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own escapes HTML and sorts keys, and models were not trained on that."""
    if ensure_ascii or separators or sort_keys or indent is not None:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _plain_json(value)


_ENVIRONMENT = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.filters[WALK] = walk
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
