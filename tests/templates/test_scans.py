"""Skipping idle items leaves every prompt as Jinja's own sandbox prints it, and makes the steps grow with the turns."""

import itertools
import random

import pytest
from jinja2.ext import loopcontrols
from jinja2.sandbox import SandboxedEnvironment

from tests.support.prompts import profile_of
from tests.support.samples import EXHAUSTIVE, SHARED, needs_shared, public_templates, tool
from thinkgate.core.deadline import OutOfTime, within
from thinkgate.core.prompt import TemplateSource
from thinkgate.templates import skipping
from thinkgate.templates import template as templates
from thinkgate.templates.adapting import TextTurn, adapt_messages
from thinkgate.templates.template import Sandbox, Template
from thinkgate_parsers import ToolCall

JINJA = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[templates._GenerationTag, loopcontrols])
JINJA.filters["tojson"] = templates._to_json
JINJA.globals["raise_exception"] = templates._raise_exception
KWARGS = {"bos_token": "<s>", "eos_token": "</s>", "functions": "[]", "datetime": "today", "documents": None}
KWARGS |= {"strftime_now": lambda pattern: "today", "late": "given"}
TOOLS = [tool("read", path={"type": "string", "description": "Where"})]
TOOLS[0]["function"]["description"] = "Reads."
SCANNING = [
    SHARED / "templates" / f"{name}.jinja"
    for name in (
        *("Cohere2MoE", "CohereForAI-c4ai-command-r7b-12-2024-tool_use", "deepseek-ai-DeepSeek-V3.2"),
        *("google-gemma-4-31B-it", "google-gemma-4-31B-it-current", "openai-gpt-oss-120b", "upstage-Solar-Open-100B"),
    )
    if SHARED.is_dir()
]


@pytest.fixture(autouse=True)
def short_lists_are_surveyed(monkeypatch):
    monkeypatch.setattr(skipping, "_SHORT", 0)


def outcome(render):
    try:
        return render()
    except Exception as error:
        return ("refused", str(error))


def compare(text, makers):
    """Each maker gives a fresh conversation, since a template may change it. The result is how many were printed."""
    ours, theirs = Template(TemplateSource("a test", text), {}), JINJA.from_string(text)
    printed = 0
    for make in makers:
        given = KWARGS | {"messages": make(), "tools": TOOLS, "add_generation_prompt": True}
        expected = outcome(lambda: theirs.render(given))  # noqa: B023
        assert outcome(lambda: ours.render(make(), TOOLS, True, KWARGS)) == expected, text  # noqa: B023
        printed += isinstance(expected, str)
    return printed


def awkward_turns(seed):
    """Ids repeat, results go missing, and roles come in any order and in long runs."""
    rng, turns = random.Random(seed), [TextTurn("user", "Go.")]
    weights = [rng.choice((0, 1, 6)) for _ in range(3)] + [4]
    for at in range(rng.choice((3, 15, 30))):
        role = rng.choices(("user", "assistant", "system", "calls"), weights)[0]
        text, thought = rng.choice(("", f"text {at}", "é </think> ")), rng.choice(("", f"why {at}"))
        if role != "calls":
            turns.append(TextTurn(role, text, thought * (role == "assistant")))
            continue
        ids = [rng.choice((f"c{at:04}{n:04}", f"c{at:04}{n:04}", "repeated0")) for n in range(rng.choice((1, 1, 3)))]
        calls = tuple(ToolCall(id, rng.choice(("read", "list")), f'{{"path": "{at}"}}') for id in ids)
        turns.append(TextTurn("assistant", text, thought, calls))
        turns += [TextTurn("tool", f"result {at}", call_id=id) for id in ids if rng.random() < 0.9]
    return turns


def steps(monkeypatch, template, messages):
    """How many times a loop's body or a macro is entered."""
    count = itertools.count()
    monkeypatch.setattr(Sandbox, "is_check_due", lambda _: next(count) < 0)
    template.render(messages, TOOLS, True, KWARGS)
    return next(count)


def tool_loop(length, tasks=False):
    messages = [{"role": "user", "content": "Go."}]
    for at in range(length):
        call = {"id": f"c{at}", "type": "function", "function": {"name": f"f{at}", "arguments": {}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
        messages += [{"role": "tool", "content": "ok", "tool_call_id": f"c{at}"}]
        if tasks and at % 7 == 6:
            messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More."}]
    return messages


# Public templates


@needs_shared
@pytest.mark.parametrize("path", sorted({*SCANNING, *public_templates()}), ids=lambda path: path.stem)
def test_a_public_template_prints_what_it_does_in_jinja(path):
    text = path.read_text(encoding="utf-8")
    profile = profile_of(text)

    def adapted(seed):
        return adapt_messages(awkward_turns(seed), profile.capabilities, profile.format, [])

    def nameless(seed):
        return [{key: value for key, value in message.items() if key != "name"} for message in adapted(seed)]

    seeds = range(15 if EXHAUSTIVE else 3)
    assert compare(text, [lambda make=make, seed=seed: make(seed) for seed in seeds for make in (adapted, nameless)])


@needs_shared
@pytest.mark.parametrize("path", sorted({*SCANNING, *public_templates()}), ids=lambda path: path.stem)
def test_a_public_template_takes_steps_in_proportion_to_the_turns(path, monkeypatch):
    profile = profile_of(path.read_text(encoding="utf-8"))

    def steps_for(length):
        turns = [TextTurn("user", "Go.")]
        for at in range(length):
            turns += [TextTurn("assistant", calls=(ToolCall(f"c{at}", "read", "{}"),))]
            turns += [TextTurn("tool", "ok", call_id=f"c{at}")]
        return steps(monkeypatch, profile.template, adapt_messages(turns, profile.capabilities, profile.format, []))

    assert steps_for(120) < 5 * steps_for(30)


# Small templates. A scan is written as lines, and a line that begins with > is printed.

FRAME = """
set state = namespace(n=0, on=false)
for message in messages
set at = loop.index0
set wanted = message.tool_call_id or 'c3'
set ns = namespace(found=false, last=-1, n=0, wanted=wanted, limit=at, text='')
set alias = ns
SCAN
>[ns.found, ns.last, ns.n, ns.text, state.n]
endfor
set late = 'set'
"""
CALLS = "for m in messages; if m.tool_calls; for c in m.tool_calls; {}; endfor; endif; endfor"
LATER = "for m in messages[at + 1:]; {}; endfor"
EVERY = "for m in messages; {}; endfor"
NEXT = "for k in range(at + 1, messages | length); {}; endfor"
LOOKUP = CALLS.format("if c.id == wanted; >c.function.name; endif")

UNDERSTOOD = [
    NEXT.format("if not ns.found; if messages[k].role != 'tool'; set ns.found = true; >k; endif; endif"),
    NEXT.format("if ns.found; elif messages[k].role != 'tool'; set ns.found = true; else; >k; endif"),
    NEXT.format("set m = messages[k]; if m['role'] == 'user'; set ns.last = k; break; endif"),
    LATER.format("if m.role == 'assistant' and 'tool_calls' not in m; set ns.found = true; endif"),
    LATER.format("if m.get('role') | lower == 'user'; set ns.last = loop.index; break; endif"),
    EVERY.format("if m.tool_calls and loop.index0 < at; set ns.last = loop.index0; endif"),
    EVERY.format("if loop.index0 <= at and m.role == 'user'; set ns.n = ns.n + 1; endif"),
    EVERY.format("if loop.index0 > at and m.role == 'user'; set ns.last = loop.index0; break; endif"),
    EVERY.format("if loop.index0 >= at; if m.role == 'tool'; set ns.n = ns.n + 1; endif; endif"),
    "for m in messages[:at] | reverse; if not ns.found and m.role == 'user'; set ns.found = loop.index; endif; endfor",
    "for m in messages[at::-1]; if m.role == 'user'; set ns.last = loop.index0; endif; endfor",
    "for m in messages if m.tool_call_id is defined and m.tool_call_id == wanted; >m.content; endfor",
    LOOKUP,
    EVERY.format("if m.tool_call_id == wanted; set ns.last = loop.index0; endif"),
    EVERY.format("if loop.index0 > at and m.content; set ns.n = ns.n + 1; endif"),
    CALLS.format("if message.get('content') == c.function.name; >c.id; endif"),
    CALLS.format("if c.id == wanted and not ns.found; >ns.n; set ns.found = true; endif; set ns.n = ns.n + 1"),
]
NEARLY = [
    # latches
    NEXT.format("if not ns.found; set ns.found = true; else; set ns.last = k; endif"),
    NEXT.format("if not ns.found; set ns.found = true; endif; set ns.last = k"),
    NEXT.format("if not ns.found or k is even; set ns.found = true; >k; endif"),
    NEXT.format("if messages[k].content.absent.x and ns.found; >k; endif"),
    NEXT.format("if ns.found; >k; else; set ns.found = true; endif"),
    NEXT.format("if ns.found; endif; >k"),
    NEXT.format("if absent.found; >k; endif"),
    "set rest = messages | select; for m in rest; if ns.found; >1; endif; endfor; >rest | list | length",
    # what notices a missing item
    *(
        EVERY.format(f"if m.role == 'user'; >loop.{name}; endif")
        for name in ("last", "first", "revindex", "length", "previtem", "nextitem", "cycle(1, 2, 3)")
    ),
    "for m in messages; if m.role == 'none'; >1; endif; else; >'empty'; endfor",
    "for m in messages if m.role != 'tool'; if m.role == 'user'; >loop.index0; endif; endfor",
    EVERY.format("if m.role == 'user'; for n in [loop.index0]; >[n, loop.index0]; endfor; endif"),
    # keys
    CALLS.format("if c.id == wanted; >1; else; set ns.n = ns.n + 1; endif"),
    CALLS.format("if c.id != wanted; >1; endif"),
    CALLS.format("if c.id == wanted; for c in [m]; >c.role; endfor; endif"),
    CALLS.format("if c.id == ns.wanted; >c.id; set alias.wanted = 'c' ~ (c.id[1:] | int + 5); endif"),
    CALLS.format("if c.id == wanted; >1; endif; if c.function.name == message.content; >2; endif"),
    CALLS.format("set wanted = c.id; if c.id == wanted; >1; endif"),
    CALLS.format("if c.id == wanted; set ns.n = ns.n + 1; endif"),
    CALLS.format("if c.id == wanted; set m = message; endif; if m.role == 'tool'; >1; endif"),
    "set wanted = wanted | safe; " + LOOKUP,
    EVERY.format("if m.tool_call_id == message.absent; >1; endif"),
    EVERY.format("if m.content | length == at; >1; endif"),
    EVERY.format("if m.tool_calls == wanted; >1; endif"),
    # bounds, counters and overwriting
    EVERY.format("if loop.index0 < ns.limit and m.role == 'tool'; set alias.limit = loop.index0; endif"),
    EVERY.format("if loop.index0 < at or m.role == 'user'; set ns.last = loop.index0; endif"),
    EVERY.format("if loop.index0 < wanted and m.role == 'user'; >1; endif"),
    EVERY.format("if state.n < 9 and loop.index0 < -1; >1; endif"),
    EVERY.format("if m.role == 'tool' and alias.n < 5; set ns.n = ns.n + 1; endif"),
    EVERY.format("if m.role == 'tool'; set ns.n = ns.n + 2; endif"),
    EVERY.format("if m.role == 'tool'; set ns.n = ns.n + 1; set state.n = state.n + 1; endif"),
    EVERY.format("if m.role == 'tool'; set ns.n = ns.n + 1; endif; if m.role == 'user'; >ns.n; endif"),
    EVERY.format("if m.role == 'tool' and not alias.found; set ns.found = true; set ns.last = loop.index0; endif"),
    EVERY.format("if m.role == 'tool'; set ns.text = alias.last; set ns.last = loop.index0; endif"),
    EVERY.format("if m.role == 'tool'; set ns.last = loop.index0; elif m.role == 'user'; set ns.n = loop.index; endif"),
    "if at > 25; set ns = {'n': 0}; endif; " + EVERY.format("if m.role == 'tool'; set ns.n = ns.n + 1; endif"),
    # inputs, and data that changes
    "set state.on = at > 20; " + EVERY.format("if state.on and m.role == 'user'; >1; endif"),
    "set state.on = true if at > 20 else 1; "
    + EVERY.format("if state.on | string | length > 1 and m.content; >1; endif"),
    EVERY.format("if m.role == 'user' and late is defined; >late; endif"),
    *(
        f"if at == 20; {change}; endif; " + LOOKUP
        for change in (
            ">messages[1].tool_calls[0].update(id='c12')",
            ">dict.update(messages[1].tool_calls[0], id='c12')",
            "set add = messages[1].tool_calls.append; >add({'id': 'c12', 'function': {'name': 'new'}})",
            ">messages.reverse()",
            "set first = messages[1].tool_calls[0]; set first.id; >'c12'; endset",
        )
    ),
    "if at == 0; >messages[1].update(tool_calls=[state]); set state.function = {'name': 1}; endif; "
    + f"set state.id = wanted; {LOOKUP}",
    *(
        scan.format("if m.role == 'user' and at == 20 and messages | length < 60; >messages.insert(9, m); endif")
        for scan in (EVERY, LATER)
    ),
    EVERY.format("if m.role == 'user'; >loop.index; if at == 20; >messages[12].update(m); endif; endif"),
    # errors in items that do nothing else
    "for m in messages[0 if at > 20 else 1:]; if m.role != 'tool'; set ns.last = m.tool_calls[0].id; endif; endfor",
    LATER.format("if m.tool_calls[0].id == wanted; >1; break; endif"),
    EVERY.format("if loop.index0 < at and m.content == 'More.' and m.tool_calls[0].id; >1; endif"),
    "for k in range(at - 30, at - 15); if messages[k].role == 'user'; >k; endif; endfor",
    "for m in messages[at::2]; if m.role == 'user'; >loop.index0; endif; endfor",
    # text that is extended in place
    "set before = ns.text; set ns.text = ns.text ~ at ~ none ~ absent; >before",
    "set ns.text = '<' | safe; set ns.text = ns.text ~ '<'; >ns.text is escaped",
    "set ns.n = ns.n ~ ns; set ns.absent = ns.absent ~ 1; >ns.absent",
    "autoescape true; set ns.text = ns.text ~ '<' ~ ('<' | safe); >ns.text; endautoescape",
    "set message.content = message.content ~ 'a'",
]


def jinja_of(scan):
    lines = FRAME.replace("SCAN", scan.replace("; ", "\n")).split("\n")
    return "".join(f"{{{{ {line[1:]} }}}}" if line[0] == ">" else f"{{% {line} %}}" for line in lines if line)


CONVERSATIONS = [lambda: tool_loop(16), lambda: tool_loop(16, tasks=True), lambda: tool_loop(2)]


@pytest.mark.parametrize("scan", UNDERSTOOD + NEARLY)
def test_a_scan_prints_what_it_does_in_jinja(scan):
    compare(jinja_of(scan), CONVERSATIONS)


@pytest.mark.parametrize("scan", UNDERSTOOD)
def test_a_scan_that_is_understood_takes_steps_in_proportion_to_the_turns(scan, monkeypatch):
    template = Template(TemplateSource("a test", jinja_of(scan)), {})
    for tasks in (False, True):
        short, long = (steps(monkeypatch, template, tool_loop(length, tasks)) for length in (42, 168))
        assert long < 6 * short


def random_scan(rng):
    tests = ["m.role == 'user'", "m.role != 'tool'", "m.tool_calls", "m.tool_call_id == wanted", "m.content == ns.text"]
    tests += ["not ns.found", "alias.found", "ns.n < 4", "loop.index0 < at", "loop.index0 >= ns.last", "state.on"]
    effects = ["set ns.found = true", "set ns.last = loop.index0", "set ns.n = ns.n + 1", "set ns.text = m.content"]
    effects += [">loop.index", ">ns.n", "break", "continue", "set m = message", "set state.on = not state.on"]
    effects += ["for c in m.tool_calls; if c.id == wanted; >ns.n; endif; set alias.n = alias.n + 1; endfor"]

    def block(depth):
        return "; ".join(statement(depth) for _ in range(rng.choice((1, 1, 1, 2))))

    def statement(depth):
        if rng.random() < (0.1, 0.7, 1)[depth]:
            return rng.choice(effects)
        test = rng.choice((" and ", " and ", " or ")).join(rng.sample(tests, rng.choice((1, 2))))
        otherwise = rng.choice(("", "", "", "", "else", f"elif {rng.choice(tests)}"))
        return f"if {test}; {block(depth + 1)}; " + (otherwise and f"{otherwise}; {block(depth + 1)}; ") + "endif"

    source = rng.choice(("messages", "messages", "messages[at:]", "messages[:at] | reverse", "messages[-2:2:-1]"))
    return f"for m in {source}; {block(0)}; endfor"


@pytest.mark.parametrize("few", [0, skipping._FEW])
def test_random_scans_print_what_they_do_in_jinja(few, monkeypatch):
    monkeypatch.setattr(skipping, "_FEW", few)
    rng = random.Random(few)
    for _ in range(200 if EXHAUSTIVE else 30):
        assert compare(jinja_of(random_scan(rng)), [lambda: tool_loop(14, tasks=True)])


def test_a_survey_keeps_the_time_limit():
    """The scan itself stops at the first result, so only its survey comes to the slow one."""
    slow = "for a in m.many; for b in m.many; if a < 0; >1; endif; endfor; endfor"
    text = jinja_of(EVERY.format(f"if m.role == 'tool'; break; endif; {slow}"))
    messages = [*tool_loop(30), {"role": "user", "many": list(range(100_000))}]
    with pytest.raises(OutOfTime):
        within(0.05, lambda: Template(TemplateSource("a test", text), {}).render(messages, None, True, {}))
