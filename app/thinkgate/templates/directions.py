"""Tells the model what a request demands of its reply, at a place where that leaves earlier prompts as they were.

A direction is the gateway's own text: an answer's schema, or which tools may be called. At the start of a running
conversation it would cost the engine all of its cache, so it goes at the end.

A schema must then stay where it is for as long as the client goes on sending it, and the gateway keeps no record of
that place. The conversation shows it instead. The schema stands before the first of the latest replies that were
written under it. An answer shows that by fitting it, and a call by the mark that ends its id.

    system text   question   call   result   [schema]   call_s1a2b3c   result   call_s1a2b3c   result
"""

import re
from typing import NamedTuple

import msgspec

from ..core.deadline import check_time
from ..core.json import Json
from ..core.request import AnswerSchema, Request, Showing
from . import instructions
from .adapting import TextTurn
from .escaping import Escaper

_STARTS_AS_JSON = re.compile(r"\s*[\[{]")


class Direction(NamedTuple):
    """A text of the gateway's, and its place."""

    text: str  # escaped
    before: int | None  # the index of the turn that it precedes, or None if it ends the system text


def directions_for(request: Request, turns: list[TextTurn], end: int, escaper: Escaper) -> list[Direction]:
    """The request's directions, in their order. The reply begins at the turn with the index `end`."""
    directions = []
    wanted = request.answer_schema
    if wanted:
        schema, description = escaper.for_template([wanted.schema, wanted.description])
        text = instructions.ask_for_json(schema, description)
        place = _place_of(wanted, turns[:end])
        if place is not None and request.tools:
            text = instructions.calls_come_first(text)
        directions.append(Direction(text, place))
    if request.tool_choice.showing is Showing.TOLD:
        names = escaper.for_template([tool.name for tool in request.callable_tools])
        directions.append(Direction(instructions.allow_only(names), end))
    return directions


def with_directions(turns: list[TextTurn], directions: list[Direction]) -> list[TextTurn]:
    """The turns with each direction that has its place among them. One that follows a user's message joins it."""
    turns = [*turns]
    added = 0
    for text, before in directions:
        if before is None:
            continue
        at = before + added
        if at and turns[at - 1].role == "user":
            turns[at - 1] = turns[at - 1].followed_by(text)
        else:
            turns.insert(at, TextTurn("user", text, is_note=True))
            added += 1
    return turns


def _place_of(wanted: AnswerSchema, turns: list[TextTurn]) -> int | None:
    """None if every reply so far was written under the schema, as in a new conversation."""
    mark = wanted.id_mark
    place = len(turns)
    for at in reversed(range(len(turns))):
        turn = turns[at]
        if turn.role != "assistant":
            continue
        check_time()
        if turn.calls:
            was_under_schema = turn.calls[0].id.endswith(mark)
        else:
            was_under_schema = _seems_to_fit(turn.content, wanted.schema)
        if not was_under_schema:
            return place
        place = at
    return None


def _seems_to_fit(answer: str, schema: Json) -> bool:
    """Judges by the outermost keys alone. A wrong guess only moves the direction."""
    if not _STARTS_AS_JSON.match(answer):
        return False
    try:
        members = msgspec.json.decode(answer, type=dict[str, msgspec.Raw] | list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    if isinstance(members, list):
        return schema.get("type") == "array"
    required = schema.get("required")
    if isinstance(required, list) and required:
        return all(str(key) in members for key in required)
    properties = schema.get("properties")
    if isinstance(properties, dict) and properties:
        return members.keys() <= properties.keys()
    return True
