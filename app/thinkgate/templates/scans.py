"""Finds a template's scans, and describes what each one does, so that `skipping.py` can pass over its idle items.

A scan is a loop that may run many times, since it stands in another loop or in a macro. Many templates scan all the
messages again for each message, and so take quadratic time. An item is idle if the scan's body would print nothing for
it, set nothing and raise nothing. To leave out such an item cannot change the prompt. The body itself is kept, and
whatever is not recognized here counts as an effect.

Theory of operation
-------------------
A body's outline has the body's own conditions and inner loops, and a report in place of each effect. Run once over a
list, it tells which items are idle in every later scan of that list. So it may test only what will not have changed:
the item, and a few inputs from outside the loop, whose values are noted. Five idioms are understood beyond that.

    a latch       if not ns.found ...           around the whole body: once it is shut, all further items are idle
    a key         if call.id == wanted          the outline reports the id, and the item is idle for other ones
    a bound       if loop.index0 < limit        around the whole body: the items beyond it are idle
    a counter     set ns.n = ns.n + 1           the outline counts, and the sum is added for the items passed over
    overwriting   set ns.last = loop.index0     as the only effect: of the items that have it, only the last matters

Example
-------
    the scan                                        its outline
    for m in messages                               for position, m in items
        if m.role == "assistant"                        if m.role == "assistant"
            for call in m.tool_calls                        for call in m.tool_calls
                if call.id == wanted                            report(position, key=call.id)
                    print call.function.name

The names that are added to a template begin with a digit, so that none of its own can be the same.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

WALK = "0walk"  # the filter that gives a scan its items, each with its index

# What gives the same for the same plain data, and changes nothing
_PURE_NODES = (
    *(nodes.Const, nodes.List, nodes.Tuple, nodes.Getattr, nodes.Getitem, nodes.CondExpr),
    *(nodes.And, nodes.Or, nodes.Not, nodes.Neg, nodes.Add, nodes.Sub, nodes.Compare, nodes.Operand),
)
_PURE_FILTERS = ("default", "length", "lower", "string", "trim", "upper")
_PURE_METHODS = ("endswith", "get", "lower", "startswith", "strip")


class OuterValue(NamedTuple):
    """A variable from outside a scan, or one member of it."""

    name: str
    member: str = ""
    by_get: bool = False  # it is read as `name.get(member)`


@dataclass(eq=False)
class Scan:
    """What is known of one scan."""

    names: list[str] = field(default_factory=list)  # the variables that its outer values belong to
    latch: OuterValue | None = None
    is_shut_by: bool = True  # the truth value that shuts the latch
    is_reversed: bool = False  # it runs over a slice, backwards
    indexed: str = ""  # the list in which it looks up its items, if those are the numbers of a range

    outline: nodes.Template | None = None  # None if no item is ever idle
    inputs: list[OuterValue] = field(default_factory=list)
    key: OuterValue | None = None
    bound: OuterValue | None = None
    comparison: str = ""  # of the index with the bound, by Jinja's name
    counter: OuterValue | None = None
    overwritten: list[OuterValue] = field(default_factory=list)


def rewrite_scans(tree: nodes.Template, scans: list[Scan]) -> None:
    """Makes the template's scans take their items from `WALK`, and adds them to `scans`."""
    assigned = [node for node in tree.find_all(nodes.Assign) if isinstance(node.target, nodes.NSRef)]
    if len(assigned) == len(list(tree.find_all(nodes.NSRef))):  # other ways to set a member can change a dict unseen
        _rewrite_within(tree, scans, is_repeated=False)


def _rewrite_within(parent: nodes.Node, scans: list[Scan], is_repeated: bool) -> None:
    for part in ("body", "elif_", "else_"):
        statements = getattr(parent, part, [])
        for at, statement in enumerate(statements):
            if is_repeated and isinstance(statement, nodes.For) and _can_skip(statement):
                statements[at] = _rewritten(statement, scans)
            _rewrite_within(statement, scans, is_repeated or isinstance(statement, nodes.For | nodes.Macro))


def _can_skip(loop: nodes.For) -> bool:
    """Whether nothing would notice a missing item, as `loop.previtem` or an `else` would."""
    if loop.else_ or loop.recursive or not isinstance(loop.target, nodes.Name):
        return False
    if any(loop.find(kind) for kind in (nodes.Macro, nodes.CallBlock, nodes.Block)):
        return False
    uses = [use for statement in loop.body for use in _uses_of_loop(statement)]
    if loop.test:
        return not uses
    return all(_is_index(use) for use in uses)


def _uses_of_loop(node: nodes.Node) -> Iterator[nodes.Node]:
    """Each mention of `loop`, but for those in an inner loop's body, which mean that one."""
    if _is_index(node) or _is_name(node, "loop"):
        yield node
        return
    others = ("body",) * isinstance(node, nodes.For)
    for child in node.iter_child_nodes(exclude=others):
        yield from _uses_of_loop(child)


def _rewritten(loop: nodes.For, scans: list[Scan]) -> nodes.Node:
    """`for x in a[b:]` becomes `with parts = (a, b, none, none)`, around `for index, x in parts | WALK(...)`."""
    scan = _Outliner(loop).scan
    if not scan.latch and not scan.outline:
        return loop
    parts: list[nodes.Node] = [loop.iter]
    source = loop.iter
    if isinstance(source, nodes.Filter) and source.name == "reverse" and len(list(source.iter_child_nodes())) == 1:
        assert source.node
        source = source.node
    if isinstance(source, nodes.Getitem) and isinstance(source.arg, nodes.Slice):
        ends = (source.arg.start, source.arg.stop, source.arg.step)
        parts = [source.node, *(end or nodes.Const(None) for end in ends)]
        scan.is_reversed = source is not loop.iter

    index = f"{len(scans)}index"
    numbering = _IndexNamer(index, [use for statement in loop.body for use in _uses_of_loop(statement)])
    loop.body = [numbering.visit(statement) for statement in loop.body]
    loop.target = nodes.Tuple([nodes.Name(index, "store"), loop.target], "store")
    arguments = [nodes.Const(len(scans)), *map(_load, scan.names)]
    loop.iter = nodes.Filter(_load("0parts"), WALK, arguments, [], None, None)
    scans.append(scan)
    # What a name means depends on the scope that first reads it. The `with` keeps each where it was read before.
    wrapped = nodes.With([nodes.Name("0parts", "param")], [nodes.Tuple(parts, "load")], [loop])
    return wrapped.set_lineno(loop.lineno).set_environment(loop.environment)  # type: ignore[arg-type]


class _IndexNamer(NodeTransformer):
    """Puts a variable in place of a scan's `loop.index0`, which would count only the items that it is given."""

    def __init__(self, name: str, uses: list[nodes.Node]) -> None:
        self._name = name
        self._uses = set(map(id, uses))

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if id(node) not in self._uses:
            return self.generic_visit(node)
        if node.attr == "index":
            return nodes.Add(_load(self._name), nodes.Const(1))
        return _load(self._name)


class _Outliner:
    """Reads one loop, and leaves what it finds in `scan`. In its methods, `known` are the outline's own variables."""

    def __init__(self, loop: nodes.For) -> None:
        assert isinstance(loop.target, nodes.Name)
        self.scan = Scan()
        self._inner = {"loop", "self", *(node.name for node in loop.find_all(nodes.Name) if node.ctx != "load")}
        known = {loop.target.name}
        if isinstance(loop.iter, nodes.Call) and _is_name(loop.iter.node, "range"):
            self._find_indexed(loop, loop.target.name)
            known.add(self.scan.indexed)

        body = loop.body
        if loop.test:
            body = [nodes.If(loop.test, body, [], [])]
        self._find_latch(body)
        body = self._without_bound(body, known)
        self._find_overwritten(body, known)
        outline = self._block(body, known, key=None)
        if outline and not _is_report(outline[-1]):
            target = nodes.Tuple([nodes.Name("0position", "store"), loop.target], "store")
            self.scan.outline = nodes.Template([nodes.For(target, _load("0items"), outline, [], None, False)])

        scan = self.scan
        used = [scan.latch, scan.key, scan.bound, scan.counter, *scan.inputs, *scan.overwritten]
        scan.names = sorted({scan.indexed, *(value.name for value in used if value)} - {""})

    # The idioms that concern the whole body

    def _find_indexed(self, loop: nodes.For, target: str) -> None:
        for node in loop.find_all(nodes.Getitem):
            if _is_name(node.arg, target) and isinstance(node.node, nodes.Name) and node.node.name not in self._inner:
                self.scan.indexed = node.node.name
                self._inner.add(node.node.name)
                return

    def _find_latch(self, body: list[nodes.Node]) -> None:
        match body:
            case [nodes.If(test=test, elif_=[], else_=[])]:
                test = _conjuncts(test)[0]
                self.scan.is_shut_by = False
            case [nodes.If(test=test, body=[])]:
                self.scan.is_shut_by = True
            case _:
                return
        if isinstance(test, nodes.Not):
            test = test.node
            self.scan.is_shut_by = not self.scan.is_shut_by
        self.scan.latch = self._outer(test)

    def _without_bound(self, body: list[nodes.Node], known: set[str]) -> list[nodes.Node]:
        """The body as it is for the items within its bound. What is tested before the bound stays in the outline."""
        tests, rest = _guarded(body)
        for at, test in enumerate(tests):
            match test:
                case nodes.Compare(expr=nodes.Getattr(attr="index0") as index, ops=[limit]) if _is_index(index):
                    if limit.op in ("lt", "lteq", "gt", "gteq") and self._outer(limit.expr):
                        self.scan.bound = self._outer(limit.expr)
                        self.scan.comparison = limit.op
                        return _under(tests[:at] + tests[at + 1 :], rest)
            if not self._is_known(test, known):
                break
        return body

    def _find_overwritten(self, body: list[nodes.Node], known: set[str]) -> None:
        tests, rest = _guarded(body)
        if any(self._key_sides(test, known) for test in tests):
            return
        overwritten = []
        for statement in rest:
            match statement:
                case nodes.Assign(target=nodes.NSRef(name=name, attr=member), node=value) if name not in self._inner:
                    overwritten.append(OuterValue(name, member))
                    if not _is_index(value):
                        tests.append(value)
                case _:
                    return
        if self.scan.latch in overwritten or any(map(self._counted, rest)):
            return
        if all(self._is_known(test, known) for test in tests):
            self.scan.overwritten = overwritten

    # The outline. Beneath a test of the key, `key` is the item's side of that test, and the outline takes it to hold.

    def _block(self, body: list[nodes.Node], known: set[str], key: nodes.Expr | None) -> list[nodes.Node]:
        outline: list[nodes.Node] = []
        for statement in body:
            match statement:
                case nodes.If():
                    outline += self._branches(statement, known, key)
                case nodes.For(target=nodes.Name(name=name), iter=items, else_=[], test=None, recursive=False) if (
                    self._is_known(items, known)
                ):
                    inner = self._block(statement.body, known | {name}, key)
                    outline.append(nodes.For(statement.target, self._copied(items), inner, [], None, False))
                case nodes.Assign(target=nodes.Name(name=name), node=value) if not key and self._is_known(value, known):
                    outline.append(nodes.Assign(statement.target, self._copied(value)))
                    known = known | {name}
                case nodes.Assign(node=value) if self.scan.overwritten:
                    if not _is_index(value):
                        outline.append(nodes.ExprStmt(self._copied(value)))  # it may raise
                    if statement is body[-1]:
                        outline.append(_report(None))
                case nodes.Assign() if not key and not self.scan.counter and self._counted(statement):
                    self.scan.counter = self._counted(statement)
                    outline.append(_call("0count", _load("0position")))
                case _:
                    outline.append(_report(key))
            if outline and _is_report(outline[-1]):
                break
        return outline

    def _branches(self, branch: nodes.If, known: set[str], key: nodes.Expr | None) -> list[nodes.Node]:
        otherwise = branch.else_
        if branch.elif_:
            first, *others = branch.elif_
            otherwise = [nodes.If(first.test, first.body, others, branch.else_)]
        if otherwise:
            if not self._is_known(branch.test, known):
                return [_report(key)]
            body = self._block(branch.body, known, key)
            return [nodes.If(self._copied(branch.test), body, [], self._block(otherwise, known, key))]

        test, *later = _conjuncts(branch.test)
        body = _under(later, branch.body)
        sides = self._key_sides(test, known)
        if sides and not key:
            own_side, self.scan.key = sides
            inner = self._block(body, known, _load("0key"))
            return [nodes.With([nodes.Name("0key", "param")], [self._copied(own_side)], inner)]
        if not self._is_known(test, known):
            return [_report(key)]
        return [nodes.If(self._copied(test), self._block(body, known, key), [], [])]

    def _key_sides(self, test: nodes.Node, known: set[str]) -> tuple[nodes.Expr, OuterValue] | None:
        """A part of the item and the key, if the test compares those. A scan has only one key."""
        if not isinstance(test, nodes.Compare) or [operand.op for operand in test.ops] != ["eq"]:
            return None
        for own, other in ((test.expr, test.ops[0].expr), (test.ops[0].expr, test.expr)):
            key = self._outer(other)
            is_of_item = any(name.name in known for name in nodes.List([own]).find_all(nodes.Name))
            if key and self.scan.key in (None, key) and is_of_item and self._is_known(own, known):
                return own, key
        return None

    def _counted(self, statement: nodes.Node) -> OuterValue | None:
        """The counter that a statement adds 1 to, if that is what it does."""
        match statement:
            case nodes.Assign(target=nodes.NSRef() as target, node=nodes.Add(left=left, right=nodes.Const(value=step))):
                if type(step) is int and step == 1 and self._outer(left) == OuterValue(target.name, target.attr):
                    return self._outer(left)
        return None

    # Expressions

    def _outer(self, node: nodes.Node) -> OuterValue | None:
        match node:
            case nodes.Name(name=name):
                value = OuterValue(name)
            case nodes.Getattr(node=nodes.Name(name=name), attr=member):
                value = OuterValue(name, member)
            case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=str(member))) if member:
                value = OuterValue(name, member)
            case nodes.Call(
                node=nodes.Getattr(node=nodes.Name(name=name), attr="get"), args=[nodes.Const(value=str(member))]
            ) if member and len(list(node.iter_child_nodes())) == 2:
                value = OuterValue(name, member, by_get=True)
            case _:
                return None
        if name in self._inner or value.member.startswith("_") or hasattr(dict, value.member):
            return None
        return value

    def _is_known(self, node: nodes.Node, known: set[str]) -> bool:
        """Whether the outline can evaluate an expression, and will get what the body would."""
        if self._outer(node):
            return True
        match node:
            case nodes.Name(name=name):
                return name in known
            case nodes.Filter(name=name):
                is_pure = name in _PURE_FILTERS
            case nodes.Test(name=name):
                is_pure = name != "sameas"
            case nodes.Call(node=nodes.Getattr(attr=name) as method):
                is_pure = name in _PURE_METHODS and self._is_known(method.node, known) and not self._outer(method)
            case _:
                is_pure = isinstance(node, _PURE_NODES)
        return is_pure and all(self._is_known(child, known) for child in node.iter_child_nodes())

    def _copied(self, node: Any) -> Any:
        """A known expression for the outline, in which each outer value has become an input."""
        if isinstance(node, list):
            return [self._copied(child) for child in node]
        if not isinstance(node, nodes.Node):
            return node
        value = self._outer(node)
        if value:
            self.scan.inputs.append(value)
            return _load(f"{len(self.scan.inputs) - 1}input")
        copied = copy(node)
        for name, child in node.iter_fields():
            setattr(copied, name, self._copied(child))
        return copied


def _guarded(body: list[nodes.Node]) -> tuple[list[nodes.Node], list[nodes.Node]]:
    """The tests that stand around a whole body, in the order in which they run, and the statements inside them."""
    match body:
        case [nodes.If(test=test, body=inner, elif_=[], else_=[])]:
            tests, rest = _guarded(inner)
            return _conjuncts(test) + tests, rest
    return [], body


def _under(tests: list[nodes.Node], body: list[nodes.Node]) -> list[nodes.Node]:
    for test in reversed(tests):
        body = [nodes.If(test, body, [], [])]
    return body


def _conjuncts(test: nodes.Node) -> list[nodes.Node]:
    if isinstance(test, nodes.And):
        return _conjuncts(test.left) + _conjuncts(test.right)
    return [test]


def _report(key: nodes.Expr | None) -> nodes.Node:
    return _call("0report", nodes.Tuple([_load("0position"), *filter(None, [key])], "load"))


def _is_report(node: nodes.Node) -> bool:
    return isinstance(node, nodes.ExprStmt) and _is_name(getattr(node.node, "node", node), "0report")


def _call(name: str, argument: nodes.Expr) -> nodes.Node:
    return nodes.ExprStmt(nodes.Call(_load(name), [argument], [], None, None))


def _load(name: str) -> nodes.Name:
    return nodes.Name(name, "load")


def _is_name(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name


def _is_index(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Getattr) and node.attr in ("index0", "index") and _is_name(node.node, "loop")
