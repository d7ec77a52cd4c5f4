"""The grammar for the rest of a run of calls, from a place inside the first one to the end of the turn.

For hermes, one tool `weather(city)` and the place after the opener, it says in effect:

    root ::= call ("<tool_call>" call)*
    call ::= '{"name": "weather", "arguments": {"city": ' string '}}' "</tool_call>"

It covers each closer, since a model may end a value and its call with one token. It needs no end token, which most
engines would never match, and it bounds all whitespace.

For an engine that takes a JSON Schema but no grammar, `envelope_schema` says as much as a schema can.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .._format.description import ID, INDEX, JSON, NAME, NUMBER, Envelope, Format, canonical
from .._format.json_schema import ANY, Shapes, is_anchor
from .._format.writer import envelope_of
from .automata import ANY_TEXT, DIGITS, WORD, one_of
from .gbnf import gbnf, structural_tag
from .literals import SPACE, GrammarParts, LiteralGrammar
from .tags import TagGrammar
from .tree import GAP, Node, Rule, choice, optional, parts_of, repeat, sequence

_STARTS_OF_MARKUP = "<[{` \t\r\n\0"
_COUNT = repeat(DIGITS, 1, 6)
_PLACEHOLDERS = {ID: repeat(WORD | one_of("-"), 1, 40), INDEX: _COUNT, NUMBER: _COUNT}


class GrammarForm(Enum):
    """What a grammar is written for, and in which notation."""

    STRUCTURAL_TAG = auto()  # for xgrammar
    XGRAMMAR_GBNF = auto()
    LLAMA_CPP_GBNF = auto()

    @property
    def longest_string(self) -> int:
        """The greatest length that a string is held to. Each character is a state, and only xgrammar pays for those."""
        if self is GrammarForm.LLAMA_CPP_GBNF:
            return 1000
        return 128

    def text_of(self, root: Node) -> str:
        if self is GrammarForm.STRUCTURAL_TAG:
            return structural_tag(root)
        return gbnf(root)


@dataclass(frozen=True, slots=True)
class Signature:
    """A tool that may be called. If it is not strict, only the markup around its arguments is held to the format."""

    name: str
    parameters: Mapping[str, Any]
    strict: bool = True


class Place(Enum):
    """How much of a call has been written."""

    OPENED = "opened"  # through its opener
    BEFORE_NAME = "before name"  # as far as `start_of_call` goes when it is given no name
    NAMED = "named"  # all that comes before its arguments


# One whole call: a row of nodes, with each Place marked in it.
_Call = list[Node | Place]


def calls_grammar(
    form: GrammarForm,
    format: Format,
    tools: Sequence[Signature],
    place: Place,
    *,
    name: str = "",
    parallel: bool,
    in_list: bool = False,
    may_spell_end: bool = False,
) -> str:
    """The grammar's text. The order of the tools makes no difference to it.

    `name` is that of the first call, if it is written already. `parallel` lets more calls follow. `in_list` says that
    the model has put its calls in brackets, in a format where it may choose. With no tools, the grammar is that of an
    answer in which no call can begin. `may_spell_end` lets one of the format's end tokens follow, as text.
    """
    parts = GrammarParts(form.longest_string)
    if not tools:
        return form.text_of(_prose(parts, format))
    grammar = _CallGrammar(parts, format, listed=in_list or format.section.listed is True)
    calls = {tool.name: grammar.call(tool) for tool in sorted(tools, key=lambda tool: tool.name)}
    if name:
        first = _any_call([calls[name]], place)
    else:
        first = _any_call(calls.values(), place)
    others: Node = ""
    if parallel:
        others = repeat(grammar.further_call(calls.values()))
    root = sequence(first, others, grammar.end_of_turn())
    if may_spell_end and format.end:
        root = sequence(root, optional(choice(*format.end)))
    parts.finish()
    return form.text_of(root)


def json_grammar(form: GrammarForm, schema: object) -> str:
    """The text of the grammar for one JSON value that fits the schema."""
    parts = GrammarParts(form.longest_string)
    root = sequence(SPACE, LiteralGrammar(parts, JSON, Shapes(schema)).value(schema))
    parts.finish()
    return form.text_of(root)


def _prose(parts: GrammarParts, format: Format) -> Node:
    """A text with no call in it. It does not begin as markup does, or a model would write its call in other signs."""
    openers = format.openers
    if format.channels:
        openers = (format.channels.start,)
    first = ~one_of(_STARTS_OF_MARKUP + "".join(opener[0] for opener in openers))
    root = sequence(GAP, first, parts.strings.raw(ANY_TEXT, openers, ""))
    parts.finish()
    return root


def _any_call(calls: Iterable[_Call], start: Place | None = None) -> Node:
    """Any one of the calls, from a place in it or else from its very beginning.

    What all begin with is written once, since an engine follows each option until the text rules it out.
    """
    rows = []
    for call in calls:
        if start:
            call = call[call.index(start) :]
        rows.append([part for node in call if not isinstance(node, Place) for part in parts_of(node)])
    shared = 0
    for parts in zip(*rows, strict=False):
        if len(set(parts)) > 1:
            break
        shared += 1
    return sequence(*rows[0][:shared], choice(*(sequence(*row[shared:]) for row in rows)))


class _CallGrammar:
    """The writer of the rules for a format's calls. `listed` says that they stand in brackets."""

    def __init__(self, parts: GrammarParts, format: Format, *, listed: bool) -> None:
        self._parts = parts
        self._format = format
        self._listed = listed
        self._envelope = envelope_of(format)
        if listed:
            self._envelope = format.envelope
        # Some models write an id after the arguments. The reader skips it.
        own_id = sequence(",", SPACE, '"id":', SPACE, '"', _PLACEHOLDERS[ID], '"')
        self._envelope_end = Rule(sequence(optional(own_id), SPACE, "}"))

    def call(self, tool: Signature) -> _Call:
        """A call to the tool, with all that stands before a first call."""
        format = self._format
        call = self._header(tool.name)
        if not format.unmarked:
            call.append(_marker(canonical(format.section.open)))
        if self._listed:
            call.append("[")
        call += [_marker(canonical(format.call.open)), Place.OPENED]
        if self._envelope:
            call += self._enveloped(self._envelope, tool)
        else:
            call += self._head(tool.name)
            call += [Place.NAMED, GAP, self._arguments(tool)]
        call.append(self._call_close(tool.name))
        return call

    def further_call(self, calls: Iterable[_Call]) -> Node:
        """Any call that follows another, with all that stands between the two."""
        channels = self._format.channels
        if not channels:
            return self._call_in_same_message(calls)
        new_message = sequence(_marker(channels.close[0]), _marker(channels.start))
        call = sequence(self._section_close(), new_message, _any_call(calls))
        if NAME in channels.call_header:
            return call
        return choice(call, self._call_in_same_message(calls))

    def end_of_turn(self) -> Node:
        """All that follows the last call.

        Some models then close their answer, or begin a new line. If that were refused, they might make another call.
        """
        answer_closers = [sequence(closer, GAP) for closer in self._format.answer.close]
        return sequence(self._section_close(), GAP, choice("", *answer_closers))

    def _call_in_same_message(self, calls: Iterable[_Call]) -> Node:
        format = self._format
        separator = _marker(format.call.separator)
        if self._listed:
            separator = _marker(", ")
        elif format.section.per_call:
            return sequence(self._section_close(), GAP, separator, _any_call(calls))
        return sequence(GAP, separator, _marker(canonical(format.call.open)), _any_call(calls, Place.OPENED))

    def _section_close(self) -> Node:
        """All that follows the last call of a section."""
        format = self._format
        closer = canonical(format.section.close).strip()
        ending: Node = ""
        if closer:
            ending = sequence(GAP, closer)
        if format.unmarked or closer in format.end:
            ending = optional(ending)
        if self._listed:
            return sequence(GAP, "]", ending)
        return ending

    def _header(self, name: str) -> _Call:
        """The header of a call's message, in a format with channels."""
        channels = self._format.channels
        if not channels:
            return []
        before, has_name, after = channels.call_header.partition(NAME)
        if not has_name:
            return [before]
        return [before, Place.BEFORE_NAME, name, after]

    def _head(self, name: str) -> _Call:
        call: _Call = []
        for part in self._format.call.head:
            if isinstance(part, tuple):
                call.append(optional(sequence(*map(_head_part, part))))
            elif part == NAME:
                call += [Place.BEFORE_NAME, name]
            else:
                call.append(_head_part(part))
        return call

    def _enveloped(self, envelope: Envelope, tool: Signature) -> _Call:
        call: _Call = [Place.BEFORE_NAME, "{"]
        if envelope.keyed:
            return [*call, _envelope_key(tool.name), Place.NAMED, SPACE, self._arguments(tool), SPACE, "}"]
        if envelope.index:
            call += [_envelope_key(envelope.index), SPACE, '"', _COUNT, '",']
        call += [_envelope_key(envelope.name[0]), SPACE, _json_string(tool.name), ","]
        return [
            *call,
            _envelope_key(*envelope.arguments),
            Place.NAMED,
            SPACE,
            self._arguments(tool),
            self._envelope_end,
        ]

    def _arguments(self, tool: Signature) -> Node:
        shapes = Shapes(tool.parameters)
        objects = [shape for shape in shapes.of(tool.parameters) if shape["type"] == "object" and "enum" not in shape]
        if not objects:
            objects = [ANY]
        tags = self._format.arguments.tagged
        if tags:
            tagged = TagGrammar(self._parts, self._format, tags, shapes)
            if tool.strict:
                return Rule(choice(*map(tagged.arguments, objects)))
            return Rule(choice(*map(tagged.free_arguments, objects)))
        literals = LiteralGrammar(self._parts, self._format.arguments.literal, shapes)
        if tool.strict:
            return Rule(choice(*map(literals.arguments, objects)))
        return self._parts.rules.named("any arguments", lambda: literals.arguments(ANY))

    def _call_close(self, name: str) -> Node:
        closer = canonical(self._format.call.close).replace(NAME, name).strip()
        if not closer:
            return ""
        tags = self._format.arguments.tagged
        if tags and not tags.close.strip():
            return closer  # whitespace after a value that has no closer of its own would be a part of it
        return sequence(GAP, closer)


def _marker(text: str) -> Node:
    """A format's marker. Whitespace at its ends becomes a gap, since a reader accepts any amount there."""
    core = text.strip()
    marker: Node = core
    if core[:1].isalnum():
        # A word keeps the whitespace before it. A gap may be empty, and the word would then run into a name.
        marker = text.rstrip()
    elif text[:1].isspace():
        marker = sequence(GAP, core)
    if text[-1:].isspace():
        return sequence(marker, GAP)
    return marker


def _head_part(part: str) -> Node:
    if part in _PLACEHOLDERS:
        return _PLACEHOLDERS[part]
    return _marker(part)


def _envelope_key(*spellings: str) -> Node:
    return sequence(SPACE, choice(*map(_json_string, spellings)), ":")


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def envelope_schema(format: Format, tools: Sequence[Signature]) -> dict[str, Any] | None:
    """The schema of the one object that holds a call's name and arguments, or None if the format has no such object.

    A schema for the arguments alone would forbid the token `}}`, and the model would write some other in its place.
    """
    envelope = envelope_of(format)
    if not envelope:
        return None
    definitions = {}
    calls = []
    for number, tool in enumerate(tools):
        definition = f"tool{number}"
        path = f"#/$defs/{definition}"
        if tool.strict:
            definitions[definition] = _moved(tool.parameters, path)
        else:
            definitions[definition] = {"type": "object"}
        if envelope.keyed:
            members = {tool.name: {"$ref": path}}
        else:
            members = {envelope.name[0]: {"const": tool.name}, envelope.arguments[0]: {"$ref": path}}
        calls.append({"type": "object", "properties": members, "required": [*members], "additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}


def _moved(node: Any, path: str) -> Any:
    """A copy of a schema whose references still hold when it stands at `path`."""
    if isinstance(node, list):
        return [_moved(item, path) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _moved(value, path) for key, value in node.items()}
    reference = copy.get("$ref")
    if isinstance(reference, str) and reference.startswith("#") and not is_anchor(reference):
        copy["$ref"] = path + reference.removeprefix("#")
    return copy
