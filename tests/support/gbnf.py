"""Finds one of the shortest texts that a grammar accepts. A scripted model writes that when it is overruled."""

import re

_TOKEN = re.compile(r'TagDispatch.*|"[^"]*"|\[[^\]]*\]|[a-z][a-z0-9]*|[()|*]|\{\d+,\d*\}')
_CODE = re.compile(r"\\u([0-9a-f]{4})|\\U([0-9a-f]{8})")
_CHARACTERS = "a1" + "".join(map(chr, range(32, 127))) + "\né"


def shortest_text(gbnf):
    rules = dict(line.split(" ::= ", 1) for line in gbnf.splitlines())
    texts, earlier = {}, None
    while texts != earlier:  # A rule's text may get shorter once those of others are known.
        earlier = dict(texts)
        for name, body in rules.items():
            without_hint = body.partition(" (=[")[0]
            texts[name] = _shortest_in_group(iter(_TOKEN.findall(without_hint)), texts)
    return texts["root"]


def _shortest_in_group(tokens, texts):
    """None stands for a text that is not known yet."""
    options = [[]]
    for token in tokens:
        row = options[-1]
        if token == ")":
            break
        if token == "|":
            options.append([])
        elif token == "(":
            row.append(_shortest_in_group(tokens, texts))
        elif token == "*" or token.startswith("{"):
            row[-1:] = row[-1:] * int(re.sub(r"\D*(\d*).*", r"0\1", token, count=1))
        elif token.startswith("["):
            row.append(re.search(token, _CHARACTERS + _CODE.sub(_character, token))[0])
        elif token.startswith('"'):
            row.append(_CODE.sub(_character, token[1:-1]))
        elif not token.startswith("TagDispatch"):
            row.append(texts.get(token))
    return min(("".join(row) for row in options if None not in row), key=len, default=None)


def _character(code):
    return chr(int(code[1] or code[2], 16))
