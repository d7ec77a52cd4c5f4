"""Reads a GBNF grammar, to match texts against it and to draw texts from it. It refuses what it does not know."""

import re
from functools import cache

_TOKEN = re.compile(r'\s*("[^"]*"|\[[^\]]*\]|[a-z][a-z0-9]*|[()|*?]|\{\d+,\d*\})')
_ESCAPE = re.compile(r"\\(?:u([0-9a-f]{4})|U([0-9a-f]{8})|([nt]))")
_CODE = r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}"
_CLASS = re.compile(rf"\[\^?(({_CODE}|\\[nt]|[^\\\]\[^-])(-({_CODE}|[^\\\]]))?)+\]")
_ALPHABET = "ab19 \n<>/\"'\\{}[],:=|&-é潮🌊"


class Gbnf:
    def __init__(self, text):
        lines = (line.partition(" ::= ") for line in text.removesuffix("\n").split("\n"))
        self._rules = {name: _parse(body) for name, _, body in lines}

    def longest_match(self, text):
        """The length of the longest start of the text that the grammar accepts, or None."""

        @cache
        def ends(node, at):
            kind, *parts = node
            if kind == "text":
                return {at + len(parts[0])} if text.startswith(parts[0], at) else set()
            if kind == "class":
                return {at + 1} if re.match(parts[0], text[at : at + 1]) else set()
            if kind == "rule":
                return ends(self._rules[parts[0]], at)
            if kind == "choice":
                return {end for option in parts for end in ends(option, at)}
            places = {at}
            if kind == "sequence":
                for part in parts:
                    places = {end for place in places for end in ends(part, place)}
                return places
            part, least, most = parts
            found, count = set(), 0
            while places and count <= most:
                found |= places if count >= least else set()
                places, count = {end for place in places for end in ends(part, place)} - found, count + 1
            return found

        return max(ends(("rule", "root"), 0), default=None)

    def accepts(self, text):
        return self.longest_match(text) == len(text)

    def draw(self, random, bait=(), node=("rule", "root"), depth=0):
        """A text that the grammar accepts. With no `random` it is one of the shortest."""
        kind, *parts = node
        is_free = random and depth < 14
        if kind == "text":
            return parts[0]
        if kind == "class":
            fitting = _members(parts[0])
            return random.choice(fitting) if random else fitting[0]
        if kind == "rule":
            if is_free and bait and random.random() < 0.3:  # a marker, or most of one, wherever a rule takes it
                piece = random.choice(bait)
                piece = piece[: random.choice([len(piece), len(piece) - 1])]
                if self._from(parts[0]).accepts(piece):
                    return piece
            return self.draw(random, bait, self._rules[parts[0]], depth + 1)
        if kind == "choice":
            return self.draw(random, bait, random.choice(parts) if is_free else parts[0], depth)
        if kind == "repeat":
            part, least, most = parts
            parts = [part] * min(least + (random.randrange(3) if is_free else 0), most)
        return "".join(self.draw(random, bait, part, depth) for part in parts)

    def _from(self, name):
        other = object.__new__(Gbnf)
        other._rules = self._rules | {"root": self._rules[name]}
        return other


@cache
def _members(pattern):
    return re.findall(pattern, _ALPHABET) or re.findall(pattern, "".join(map(chr, range(9, 127))))


def _parse(body):
    tokens = _TOKEN.findall(body)
    assert "".join("".join(tokens).split()) == "".join(body.split()), body
    groups = [[[]]]
    for token in tokens:
        parts = groups[-1][-1]
        if token == "(":
            groups.append([[]])
        elif token == "|":
            groups[-1].append([])
        elif token == ")":
            closed = _group(groups.pop())
            groups[-1][-1].append(closed)
        elif token[0] in "*?{":
            least, most = {"*": "0,", "?": "0,1"}.get(token, token[1:-1]).split(",")
            parts[-1] = ("repeat", parts[-1], int(least), int(most or 10**9))
        elif token[0] == "[":
            assert _CLASS.fullmatch(token), token
            parts.append(("class", token))
        else:
            parts.append(("text", _ESCAPE.sub(_unescaped, token[1:-1])) if token[0] == '"' else ("rule", token))
    (whole,) = groups
    return _group(whole)


def _group(options):
    assert all(options), "an empty alternative"
    return ("choice", *(("sequence", *option) for option in options))


def _unescaped(match):
    return {"n": "\n", "t": "\t"}[match[3]] if match[3] else chr(int(match[1] or match[2], 16))
