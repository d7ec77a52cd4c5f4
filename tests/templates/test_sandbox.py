"""The sandbox's short cuts give what Jinja's own sandbox does, and open nothing that it closes."""

import re

from jinja2.sandbox import SandboxedEnvironment

from thinkgate.templates.template import Sandbox

EXPRESSIONS = [
    *("d.a", "d.b", "d.b is defined", "d.b.c", "d.none", "d.items is callable", "d['items']", "d._own", "d.get('a')"),
    *("d.__class__", "s.__class__", "ns.__class__", "ns._Namespace__attrs", "loop._iterator", "loop.__class__"),
    *("s.format(d)", "'{0.__class__}'.format(d)", "'{a.__class__}'.format_map(d)", "ns.f(d)", "s.upper.__self__"),
    *(
        "s.split('a')",
        "l.append(1)",
        "l.pop()",
        "l.length",
        "absent.a",
        "absent is string",
        "s is not string",
        "ns.n",
        "ns.absent",
    ),
    *(
        "loop.first",
        "loop.previtem is defined",
        "loop.cycle(1, 2)",
        "s|trim",
        "5|trim",
        "s|trim('a ')",
        "(s|safe)|trim is escaped",
    ),
    *(
        f"{operand}{use}"
        for operand in ("d", "l", "s", "(s|safe)", "5", "absent", "d.none", "d.items()", "{'a': d}.a.a")
        for use in (" is mapping", " is iterable", " is sequence", "|trim", "|string", "|string is escaped", ".a.b")
    ),
    *("m(d.a, {'b': s|trim}.b)", "(loop|first).first"),
    *("m(1)", "m(1, 3)", "m()", "m(1, 2, 3)", "m(1, b=4)", "many(1, 2, k=3)", "m._func", "range(10**7)"),
]
# To compile is what takes the time, so an expression gets only the definitions that it names.
DEFINITIONS = {
    "m": "{% macro m(a, b=2) %}{{ a }}<{{ b }}{% endmacro %}",
    "many": "{% macro many() %}{{ varargs }}{{ kwargs }}{% endmacro %}",
    "ns": "{% set ns = namespace(n=1, f='{0.__class__}'.format) %}",
}
FRAME = """
{% for _ in [1, 2] %}{{ EXPRESSION }}{% autoescape true %}{{ EXPRESSION }}{% endautoescape %}{% endfor %}
"""


def outcome(environment, expression):
    data = {"d": {"a": 1, "none": None, "items": 2, "_own": 3, "__class__": 4}, "s": " a{0} ", "l": [0] * 4}
    definitions = "".join(text for name, text in DEFINITIONS.items() if re.search(rf"\b{name}\b", expression))
    try:
        return environment.from_string(definitions + FRAME.replace("EXPRESSION", expression)).render(data)
    except Exception as error:
        return type(error), str(error)


def test_every_expression_gives_what_it_does_in_jinjas_own_sandbox():
    ours, theirs = Sandbox(), SandboxedEnvironment()
    assert {text: outcome(ours, text) for text in EXPRESSIONS} == {text: outcome(theirs, text) for text in EXPRESSIONS}
