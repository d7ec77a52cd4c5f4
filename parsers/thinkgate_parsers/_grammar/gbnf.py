"""The notation of a grammar. An expression is its GBNF text, and an empty one matches nothing but the empty text."""

from collections.abc import Callable, Hashable, Iterable

GAP = "gap"  # the whitespace that may stand between two markers
_LONGEST_REPEAT = 1000  # an engine writes a bounded repeat out, and refuses long ones
_LONGEST_GRAMMAR = 8_000_000  # characters; each use of a $ref is written out, so a short schema can make a long one


class GrammarTooLong(Exception):
    """A grammar is far longer than an engine could compile."""


def _character(character: str) -> str:
    """A character as both engines read it, in a literal or in a class."""
    if character.isprintable() and character not in '"\\[]^-':
        return character
    return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"


def literal(text: str) -> str:
    return '"' + "".join(c if c in "[]^-" else _character(c) for c in text) + '"' if text else ""


def one_of(characters: Iterable[str]) -> str:
    return f"[{''.join(map(_character, sorted(characters)))}]"


def none_of(characters: Iterable[str]) -> str:
    return "[^" + one_of(characters)[1:]


def sequence(*parts: str) -> str:
    """The parts in a row. Two gaps that meet are one."""
    text = ""
    for part in filter(None, parts):
        meets = (text == GAP or text.endswith(f" {GAP}")) and (part == GAP or part.startswith(f"{GAP} "))
        text += part.removeprefix(GAP) if meets else f" {part}" if text else part
    return text


def choice(*options: str) -> str:
    distinct = [*dict.fromkeys(options)]
    if len(distinct) == 1:
        return distinct[0]
    return f"({' | '.join(filter(None, distinct))})" + "?" * ("" in distinct)


def repeat(part: str, least: int = 0, most: int | None = None) -> str:
    least, most = min(least, _LONGEST_REPEAT), None if most is None or most > _LONGEST_REPEAT else max(most, least)
    if most == 0 or not part:
        return ""
    return f"({part})" + {(0, None): "*", (0, 1): "?"}.get((least, most), f"{{{least},{'' if most is None else most}}}")


def optional(part: str) -> str:
    return repeat(part, 0, 1)


def marker(text: str) -> str:
    """A format's marker. Whitespace at its ends becomes a gap, since a reader accepts any amount there."""
    if text.strip()[:1].isalnum():  # with no whitespace before it, a word would run into a name
        return sequence(literal(text.rstrip()), GAP * text[-1:].isspace())
    return sequence(GAP * text[:1].isspace(), literal(text.strip()), GAP * text[-1:].isspace())


class Rules:
    """The named rules of one grammar."""

    def __init__(self) -> None:
        self._bodies = {GAP: "[ \\n]{0,4}"}
        self._names: dict[Hashable, str] = {}

    def named(self, key: Hashable, make: Callable[[], str]) -> str:
        """The name of the rule for `key`. `make` gives its body the first time, and may refer to the rule itself."""
        if key not in self._names:
            name = self._names[key] = f"r{len(self._names)}"
            self._bodies[name] = make() or '""'
        return self._names[key]

    def shared(self, expression: str) -> str:
        """A name for an expression that is used several times."""
        return expression and self.named(expression, lambda: expression)

    def text_without(self, banned: Iterable[str]) -> str:
        """Any text that holds none of the strings.

        A state is the longest start of a banned string that the text ends with. Most characters leave it empty. From
        any other state, the text either gets back to the empty one or ends.
        """
        strings = tuple(sorted(set(banned)))
        states = {string[:size] for string in strings for size in range(len(string))}

        def steps(state: str) -> tuple[str, list[tuple[str, str]]]:
            """The characters that lead back to the empty state, and each one that leads to another."""
            ends = [state[at:] for at in range(len(state) + 1)]
            characters = {s[len(end)] for s in strings for end in ends if s.startswith(end) and s != end}
            allowed = [c for c in sorted(characters) if not (state + c).endswith(strings)]
            return none_of(characters), [(c, next(end + c for end in ends if end + c in states)) for c in allowed]

        def onward(state: str, *, returns: bool) -> list[str]:
            return [sequence(literal(c), rule(following, returns=returns)) for c, following in steps(state)[1]]

        def rule(state: str, *, returns: bool) -> str:
            last = steps(state)[0] if returns else ""
            return self.named((strings, state, returns), lambda: choice(last, *onward(state, returns=returns)))

        def body() -> str:
            loop = repeat(choice(steps("")[0], *onward("", returns=True)))
            return sequence(loop, choice("", *onward("", returns=False)))

        return self.named(strings, body)

    def grammar(self, root: str) -> str:
        text = "".join(f"{name} ::= {body}\n" for name, body in {"root": root, **self._bodies}.items())
        if len(text) > _LONGEST_GRAMMAR:
            raise GrammarTooLong
        return text


def in_order(rules: Rules, members: list[tuple[str, bool]], extra: str, separator: str) -> str:
    """Members in their own order, each with whether it is required, and then any number of `extra`."""
    rest = repeat(sequence(separator, extra)) if extra else ""  # all that may follow a member
    firsts = [sequence(extra, rest), ""] if extra else [""]  # each way to begin, the last one first
    for member, required in reversed(members):
        member, rest = rules.shared(member), rules.shared(rest)
        if required:
            firsts.clear()
        firsts.append(sequence(member, rest))
        rest = sequence(sequence(separator, member) if required else optional(sequence(separator, member)), rest)
    return choice(*reversed(firsts))


def choice_grammar(texts: Iterable[str]) -> str:
    """A whole grammar that accepts these texts and no others."""
    return "root ::= " + " | ".join(literal(text) or '""' for text in texts)
