"""A trace: the record of one request, from the client's body to the reply. docs/traces.md describes it for users.

These types are a stored format, traces version 1. A field's name is its name in the JSON, and what a release has
stored must still decode. So a field may be added, with a default, but none may be renamed or change its type.

A field that holds one of a few words is a plain `str`, since hiding an API key may have put stars into any string.
"""

from typing import Any, Self

import msgspec
from msgspec import Struct

from .json import Json

_SHORTEST_HIDDEN_KEY = 6  # A shorter key would be found in ordinary words.
_LONGEST_EXCERPT = 200  # characters

# The gravest comes first.
PROBLEM_KINDS = ("error", "malformed", "off_schema", "left", "cut", "empty", "forbidden", "circle", "recovered")


class TracedTokens(Struct):
    """A request's token counts. `cached` is a part of `prompt`."""

    prompt: int
    cached: int
    reasoning: int
    answer: int


class LogLine(Struct, kw_only=True, omit_defaults=True):
    """What is logged of a request once it has ended. It holds no API key, and no text of a conversation."""

    time: float
    id: str
    method: str
    path: str
    status: int
    ms: float
    key: str = ""  # the key's name
    error: str = ""  # the error's code
    param: str = ""  # the field that the error blames
    engine_status: int | None = None  # the status of the engine's response, if that was the error
    asked_model: str = ""  # the name that the client asked for, unless that is `model`
    model: str = ""
    stream: bool | None = None
    tokens: TracedTokens | None = None
    malformed_calls: int = 0
    cut_calls: int = 0
    off_schema_calls: int = 0
    recoveries: dict[str, int] = {}  # how often each kind of slip was recovered
    broken_loops: int = 0  # how often reasoning was closed because it went round in a circle
    restored_thoughts: int = 0  # turns whose reasoning is in the prompt, though the client did not send it
    reply_id: str = ""
    finish: str = ""
    ignored_fields: list[str] = []
    first_token_ms: float | None = None


class TraceFacts(LogLine, kw_only=True):
    """A request's log line, and what served the request. The last three are empty if it was never rendered."""

    trace_id: str
    route: str
    engine: str = ""
    format: str = ""
    thinking: str = ""


class TraceSummary(TraceFacts, kw_only=True):
    """A trace as a listing shows it."""

    problems: list[str]  # each kind of problem that it has, once
    asked: str = ""  # the start of the user's last message
    wrong: str = ""  # the start of the message of its gravest problem


class Problem(Struct, kw_only=True, omit_defaults=True):
    """Something that went wrong in a request."""

    kind: str  # one of PROBLEM_KINDS
    choice: int | None = None  # None for what ends every choice
    message: str


class TracedEngineRequest(Struct):
    """One request to the engine, and the text that it gave."""

    choice: int
    path: str
    fields: Json  # without the prompt, the images and the operator's own fields
    continues: str  # what the prompt had of the reply
    finish: str | None  # None if the gateway closed the stream, or it failed
    error: str | None
    raw: str


class TracedPart(Struct, kw_only=True, omit_defaults=True):
    """A part of what the client got. Only a call has an id, a name and a status, and its text is its arguments."""

    type: str  # reasoning, content or call
    id: str | None = None
    name: str | None = None
    text: str
    status: str | None = None  # complete, cut, malformed or unfinished


class TracedSpan(Struct, omit_defaults=True):
    """A stretch of a reply's raw text, and what became of it.

    Two kinds only mark a place, and have no text: `recovery` has a slip, and `fault` has why a call is malformed.
    """

    kind: str
    text: str
    by_model: bool | None = None  # False for a prefill
    slip: str | None = None
    reason: str | None = None


class TracedChoice(Struct):
    """One choice, both as the client got it and as the parser read it."""

    finish: str | None  # None if the request failed or the client left
    parts: list[TracedPart]
    spans: list[TracedSpan]


class TracedReply(Struct):
    """All the choices of a request."""

    choices: list[TracedChoice]


class TracedParser(Struct):
    """The settings with which a reply was parsed. With the reply's text, they make a case file."""

    prompt_end: str
    prefill: str
    recover: bool
    only_offered: bool
    tools: list[Json]
    format: Json


class GenerationReport(Struct, omit_defaults=True):
    """All that happened in a generation. The inspector is sent one too, for a request that it runs."""

    problems: list[Problem]
    prompt: str
    raw: str  # all that the model wrote for the first choice
    engine_requests: list[TracedEngineRequest]
    reply: TracedReply | None
    parser: TracedParser | None = None

    @classmethod
    def of_refusal(cls, problems: list[Problem]) -> Self:
        """The report of a request that was refused before it was rendered."""
        return cls(problems, prompt="", raw="", engine_requests=[], reply=None)


class _RequestText(Struct):
    """The one field of a stored trace that is neither a fact nor a part of its report."""

    request_text: str


class Trace(Struct):
    """The whole record of one request. It is stored as one flat JSON object, with the fields of all three parts."""

    facts: TraceFacts
    report: GenerationReport
    request_text: str  # the client's body, exactly as written

    @classmethod
    def decode(cls, document: bytes) -> Self:
        facts = msgspec.json.decode(document, type=TraceFacts)
        report = msgspec.json.decode(document, type=GenerationReport)
        body = msgspec.json.decode(document, type=_RequestText)
        return cls(facts, report, body.request_text)

    def encode(self, hidden_key: str) -> bytes:
        """The document to store. It has stars for `hidden_key`, the caller's API key, which some clients repeat."""
        texts = msgspec.to_builtins(self.report)
        texts["request_text"] = self.request_text
        return msgspec.json.encode(msgspec.to_builtins(self.facts) | _without_key(hidden_key, texts))

    def summary(self, asked: str, hidden_key: str) -> TraceSummary:
        """`asked` is the user's last message."""
        problems = self.report.problems
        kinds = dict.fromkeys(problem.kind for problem in problems)
        wrong = ""
        if problems:
            wrong = min(problems, key=lambda problem: PROBLEM_KINDS.index(problem.kind)).message
        return TraceSummary(
            **msgspec.structs.asdict(self.facts),
            problems=list(kinds),
            asked=_excerpt(_without_key(hidden_key, asked)),
            wrong=_excerpt(_without_key(hidden_key, wrong)),
        )


def with_request(document: bytes) -> bytes:
    """A stored trace as its readers get it. It gains `request`: the client's body as JSON, or else as text.

    The stored fields are passed on undecoded, so that none is lost if a later release wrote the trace.
    """
    fields = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    body = msgspec.json.decode(fields["request_text"])
    try:
        fields["request"] = msgspec.json.decode(body, type=msgspec.Raw)
    except (ValueError, RecursionError):
        fields["request"] = fields["request_text"]
    return msgspec.json.encode(fields)


def _excerpt(text: str) -> str:
    """The start of a text, on one line."""
    text = text.strip()
    excerpt = " ".join(text[:_LONGEST_EXCERPT].split())
    if len(text) > _LONGEST_EXCERPT:
        return excerpt + "…"
    return excerpt


def _without_key(key: str, value: Any) -> Any:
    if len(key) < _SHORTEST_HIDDEN_KEY:
        return value
    return _with_stars_for(key, value)


def _with_stars_for(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(key, "*" * len(key))
    if isinstance(value, dict):
        return {name: _with_stars_for(key, member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_with_stars_for(key, item) for item in value]
    return value
