"""Prints a grammar's tree in the two notations that engines take.

- GBNF is read by llama.cpp and by xgrammar.
- A structural tag is xgrammar's own, and is JSON. vLLM lets a model write its special tokens only under a tag. A tag's
  nodes cannot refer to one another, so ours holds one node: the rules in GBNF, with two of xgrammar's additions to it.
  One says "any text but these strings", and compiles some twenty times sooner than that text spelt out. The other says
  what follows a rule, which halves the cost of a quoted string's mask.

The same tree always gives the same text, since an engine's cache of compiled grammars goes by the text. Rules with the
same body are printed once, so an enum that many tools repeat costs no more than one.
"""

import json
from collections.abc import Iterable, Iterator

from .automata import ASCII, Characters
from .tree import Alternation, Concatenation, FreeText, Node, Repeat, Rule

_SPECIAL_IN_LITERAL = '"\\'
_SPECIAL_IN_CLASS = '"\\[]^-'
_LONGEST_GRAMMAR = 8_000_000  # characters


class GrammarTooLong(Exception):
    """A grammar is far longer than an engine could compile."""


def choice_grammar(texts: Iterable[str]) -> str:
    """A whole grammar that accepts these texts and no others."""
    return "root ::= " + " | ".join(map(_literal, texts))


def gbnf(root: Node) -> str:
    """The grammar in plain GBNF."""
    return _GbnfPrinter().grammar(root)


def structural_tag(root: Node) -> str:
    """The grammar as a structural tag.

    xgrammar before 0.1.30 would ignore the strings that a text must not hold. So the rules stand in a repeat of one,
    which releases before 0.1.33 refuse, and those are then sent plain GBNF.
    """
    rules = {"type": "grammar", "grammar": _TagPrinter().grammar(root)}
    once = {"type": "repeat", "min": 1, "max": 1, "content": rules}
    return json.dumps({"type": "structural_tag", "format": once}, ensure_ascii=False)


class _GbnfPrinter:
    """The printer of one grammar. It names each rule after all those that the rule uses, so that twins can be seen."""

    def __init__(self) -> None:
        self._names: dict[Rule, str] = {}
        self._names_by_body: dict[str, str] = {}
        self._bodies: list[str] = []  # that of the rule "r7" is at 7

    def grammar(self, root: Node) -> str:
        for rule in self._rules_under(root):
            body = self._body(rule.body) + self._hint(rule)
            if rule in self._names:  # It leads back to itself, and so was given a name early.
                self._bodies[int(self._names[rule][1:])] = body
            else:
                self._names[rule] = self._name_of_body(body)
        text = f"root ::= {self._body(root)}\n"
        text += "".join(f"r{number} ::= {body}\n" for number, body in enumerate(self._bodies))
        if len(text) > _LONGEST_GRAMMAR:
            raise GrammarTooLong
        return text

    def _rules_under(self, root: Node) -> Iterator[Rule]:
        """Each rule once, and after those that it uses, except where they form a loop."""
        seen: set[Rule] = set()
        path = [(Rule(root), self._rules_in(root))]
        while True:
            rule, used = path[-1]
            inner = next(used, None)
            if inner is None:
                path.pop()
                if not path:
                    return
                yield rule
            elif inner not in seen:
                seen.add(inner)
                path.append((inner, self._rules_in(inner.body)))

    def _rules_in(self, node: Node) -> Iterator[Rule]:
        match node:
            case Rule():
                yield node
            case Concatenation(children) | Alternation(children):
                for child in children:
                    yield from self._rules_in(child)
            case Repeat(Rule() as rule):
                yield rule
            case FreeText():
                yield from self._rules_of_free_text(node)

    def _name_of_body(self, body: str) -> str:
        if body.isalnum():  # It is only another rule's name.
            return body
        if body not in self._names_by_body:
            self._names_by_body[body] = self._new_name(body)
        return self._names_by_body[body]

    def _new_name(self, body: str) -> str:
        self._bodies.append(body)
        return f"r{len(self._bodies) - 1}"

    def _body(self, node: Node) -> str:
        if isinstance(node, Alternation):
            return " | ".join(map(self._expression, node.options))
        return self._expression(node)

    def _expression(self, node: Node) -> str:
        match node:
            case Rule():
                if node not in self._names:
                    self._names[node] = self._new_name("")
                return self._names[node]
            case str():
                return _literal(node.replace("\0", ""))  # A NUL in a literal aborts llama-server.
            case Concatenation(parts):
                return " ".join(map(self._expression, parts))
            case Characters():
                return _character_class(node)
            case Alternation():
                return f"({self._body(node)})"
            case Repeat(part, least, most):
                return self._expression(part) + _quantifier(least, most)
            case FreeText():
                return self._free_text(node)

    # What the printer of a tag does otherwise

    def _hint(self, rule: Rule) -> str:
        return ""

    def _rules_of_free_text(self, text: FreeText) -> Iterator[Rule]:
        yield text.spelt_out

    def _free_text(self, text: FreeText) -> str:
        return self._expression(text.spelt_out)


class _TagPrinter(_GbnfPrinter):
    """The printer of the rules inside a structural tag."""

    def _hint(self, rule: Rule) -> str:
        if rule.followed_by == "":
            return ""
        return f" (={self._expression(rule.followed_by)})"

    def _rules_of_free_text(self, text: FreeText) -> Iterator[Rule]:
        yield from ()

    def _free_text(self, text: FreeText) -> str:
        banned = ", ".join(map(_literal, text.banned))
        return self._name_of_body(f"TagDispatch(loop_after_dispatch=false, excludes=({banned}))")


def _quantifier(least: int, most: int | None) -> str:
    if most is not None:
        return f"{{{least},{most}}}"
    if least:
        return f"{{{least},}}"
    return "*"


def _literal(text: str) -> str:
    return '"' + "".join(_spelt(character, _SPECIAL_IN_LITERAL) for character in text) + '"'


def _character_class(characters: Characters) -> str:
    """A class is negated only if all that it leaves out is ASCII. Engines misread any other negated class."""
    left_out = ~characters
    if left_out and not left_out - ASCII:
        return f"[^{_ranges(left_out)}]"
    return f"[{_ranges(characters)}]"


def _ranges(characters: Characters) -> str:
    text = ""
    for first, last in characters.ranges:
        text += _spelt(chr(first), _SPECIAL_IN_CLASS)
        if last > first:
            text += "-" + _spelt(chr(last), _SPECIAL_IN_CLASS)
    return text


def _spelt(character: str, special: str) -> str:
    r"""The character, or else its code. A code is never written with \x, after which xgrammar reads too many digits."""
    if character.isprintable() and character not in special:
        return character
    code = ord(character)
    if code <= 0xFFFF:
        return f"\\u{code:04x}"
    return f"\\U{code:08x}"
