"""GBNF, the notation of a grammar: expressions, and the named rules that hold them.

An expression is its own GBNF text, and the functions here build larger ones from smaller. The empty expression matches
only the empty text, so a part that a format lacks can be passed as "".

    sequence(literal("a"), optional(one_of("bc")))     gives     "a" ([bc])?
"""

from collections.abc import Callable, Hashable, Iterable

GAP = "gap"  # the rule for the whitespace that may stand between two markers
_GAP_BODY = "[ \\n]{0,4}"
_EMPTY_LITERAL = '""'
_SPECIAL_IN_LITERAL = '"\\'
_SPECIAL_IN_CLASS = '"\\[]^-'
_LONGEST_REPEAT = 1000  # an engine writes a bounded repeat out, and refuses long ones
_LONGEST_GRAMMAR = 8_000_000  # characters; each use of a $ref is written out, so a short schema can make a long one


class GrammarTooLong(Exception):
    """A grammar is far longer than an engine could compile."""


def choice_grammar(texts: Iterable[str]) -> str:
    """A whole grammar that accepts these texts and no others."""
    options = [literal(text) or _EMPTY_LITERAL for text in texts]
    return "root ::= " + " | ".join(options)


# Expressions


def literal(text: str) -> str:
    """Exactly this text."""
    if not text:
        return ""
    return '"' + _spelt(text, _SPECIAL_IN_LITERAL) + '"'


def one_of(characters: Iterable[str]) -> str:
    """Any one of the characters."""
    return "[" + _spelt(sorted(characters), _SPECIAL_IN_CLASS) + "]"


def none_of(characters: Iterable[str]) -> str:
    """Any one character but these."""
    return "[^" + _spelt(sorted(characters), _SPECIAL_IN_CLASS) + "]"


def _spelt(characters: Iterable[str], special: str) -> str:
    spelt = []
    for character in characters:
        if character in special or not character.isprintable():
            character = escape(character)
        spelt.append(character)
    return "".join(spelt)


def escape(character: str) -> str:
    """A character by its code, for use in a literal or in a class."""
    code = ord(character)
    if code <= 0xFFFF:
        return f"\\u{code:04x}"
    return f"\\U{code:08x}"


def sequence(*parts: str) -> str:
    """The parts in a row. Two gaps that meet are one."""
    text = ""
    for part in filter(None, parts):
        ends_in_gap = text == GAP or text.endswith(f" {GAP}")
        begins_with_gap = part == GAP or part.startswith(f"{GAP} ")
        if ends_in_gap and begins_with_gap:
            text += part.removeprefix(GAP)
        elif text:
            text += f" {part}"
        else:
            text = part
    return text


def choice(*options: str) -> str:
    """Any one of the options. GBNF has no empty alternative, so an empty option makes the others optional."""
    distinct = list(dict.fromkeys(options))
    if len(distinct) == 1:
        return distinct[0]
    alternatives = " | ".join(filter(None, distinct))
    if "" in distinct:
        return f"({alternatives})?"
    return f"({alternatives})"


def repeat(part: str, least: int = 0, most: int | None = None) -> str:
    """The part from `least` to `most` times. A count that is too large for an engine is loosened."""
    if not part:
        return ""
    if most is None or most > _LONGEST_REPEAT:
        if least == 0:
            return f"({part})*"
        return f"({part}){{{min(least, _LONGEST_REPEAT)},}}"
    most = max(most, least)
    least = min(least, _LONGEST_REPEAT)
    if most == 0:
        return ""
    if least == 0 and most == 1:
        return f"({part})?"
    return f"({part}){{{least},{most}}}"


def optional(part: str) -> str:
    """The part, or nothing."""
    return repeat(part, 0, 1)


def marker(text: str) -> str:
    """A format's marker. Whitespace at its ends becomes a gap, since a reader accepts any amount there."""
    core = text.strip()
    if core[:1].isalnum():
        # A word keeps the whitespace before it. A gap may be empty, and the word would then run into a name.
        expression = literal(text.rstrip())
    elif text[:1].isspace():
        expression = sequence(GAP, literal(core))
    else:
        expression = literal(core)
    if text[-1:].isspace():
        return sequence(expression, GAP)
    return expression


class Rules:
    """The named rules of one grammar."""

    def __init__(self) -> None:
        self._bodies = {GAP: _GAP_BODY}
        self._names: dict[Hashable, str] = {}

    def named(self, key: Hashable, make: Callable[[], str]) -> str:
        """The name of the rule for `key`. `make` gives its body the first time, and may refer to the rule itself."""
        if key not in self._names:
            name = f"r{len(self._names)}"
            self._names[key] = name
            self._bodies[name] = make() or _EMPTY_LITERAL
        return self._names[key]

    def shared(self, expression: str) -> str:
        """A name for an expression that is used several times."""
        if not expression:
            return ""
        return self.named(expression, lambda: expression)

    def text_without(self, banned: Iterable[str]) -> str:
        """Any text that holds none of the strings."""
        strings = tuple(sorted(set(banned)))
        return self.named(strings, lambda: _TextWithout(self, strings).body())

    def grammar(self, root: str) -> str:
        """The whole grammar, which begins with the expression `root`."""
        bodies = {"root": root, **self._bodies}
        text = "".join(f"{name} ::= {body}\n" for name, body in bodies.items())
        if len(text) > _LONGEST_GRAMMAR:
            raise GrammarTooLong
        return text


class _TextWithout:
    """The rules for a text that holds none of some strings. GBNF cannot negate, so they spell out a state machine.

    A state is the longest start of a banned string that the text ends with. Most characters leave it empty. From any
    other state, the text either returns to the empty one or ends, and each state has a rule for either case.
    """

    def __init__(self, rules: Rules, banned: tuple[str, ...]) -> None:
        self._rules = rules
        self._banned = banned
        self._states = {string[:size] for string in banned for size in range(len(string))}

    def body(self) -> str:
        plain_character = none_of(self._continuations(""))
        loop = repeat(choice(plain_character, *self._transitions("", returns=True)))
        ending = choice("", *self._transitions("", returns=False))
        return sequence(loop, ending)

    def _rule(self, state: str, *, returns: bool) -> str:
        def make() -> str:
            last = ""
            if returns:
                last = none_of(self._continuations(state))
            return choice(last, *self._transitions(state, returns=returns))

        return self._rules.named((self._banned, state, returns), make)

    def _transitions(self, state: str, *, returns: bool) -> list[str]:
        """Each character that leads to another state without finishing a banned string, and that state's rule."""
        transitions = []
        for character in sorted(self._continuations(state)):
            text = state + character
            if not text.endswith(self._banned):
                following = next(suffix for suffix in _suffixes(text) if suffix in self._states)
                transitions.append(sequence(literal(character), self._rule(following, returns=returns)))
        return transitions

    def _continuations(self, state: str) -> set[str]:
        """The characters that would begin or continue a banned string. Any other leads to the empty state."""
        characters = set()
        for suffix in _suffixes(state):
            for string in self._banned:
                if string.startswith(suffix) and string != suffix:
                    characters.add(string[len(suffix)])
        return characters


def _suffixes(text: str) -> list[str]:
    """Every end of the text, from the whole of it to the empty one."""
    return [text[at:] for at in range(len(text) + 1)]


def in_order(rules: Rules, members: list[tuple[str, bool]], extra: str, separator: str) -> str:
    """Members in their own order, each given with whether it is required, and then any number of `extra`.

    The first one written has no separator before it, and it may be any member up to the first required one. So there
    is an alternative for each way to begin. They are built from the last member backwards.
    """
    rest = ""  # all that may follow the member in hand
    beginnings = [""]
    if extra:
        rest = repeat(sequence(separator, extra))
        beginnings = [sequence(extra, rest), ""]
    for member, is_required in reversed(members):
        member = rules.shared(member)
        rest = rules.shared(rest)
        separated = sequence(separator, member)
        if is_required:
            beginnings.clear()
        else:
            separated = optional(separated)
        beginnings.append(sequence(member, rest))
        rest = sequence(separated, rest)
    return choice(*reversed(beginnings))
