"""Jinja's sandbox, with short cuts for what chat templates do on every message, and a limit on their time.

The sandbox's checks would take a third of a long conversation's cost. Each short cut covers an exact built-in type and
a name that those checks always allow, and gives what they would. All else goes through them.
"""

from collections.abc import MutableMapping
from itertools import cycle
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace, missing

from ..core.deadline import check_time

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
