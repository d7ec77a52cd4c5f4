"""Describes how one choice was read: what became of each span of its text, and the parts that the client got."""

from bisect import bisect_right
from itertools import accumulate, pairwise

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from thinkgate_parsers.integration import MarkingParser, merged

from ..core.json import Json
from ..core.prompt import Generated, Prompt, Rendered


def spans_of(prompt: Prompt, parser: MarkingParser) -> list[Json]:
    """The text of the prompt's reply, divided wherever its kind or its writer changes. A recovery has no text."""
    segments = [segment for segment in prompt.segments if not isinstance(segment, Rendered)]
    text, ends, spans = prompt.reply, [*accumulate(len(segment.text) for segment in segments)], parser.spans()
    slips: dict[int, list[Json]] = {}
    for recovery in parser.placed_recoveries():
        slip = {"kind": "recovery", "text": "", "slip": str(recovery.kind)}
        slips.setdefault(min(recovery.position, len(text)), []).append(slip)
    span_ends = [span.end for span in spans]
    cuts = sorted({0, *ends, *slips, *(min(edge, len(text)) for span in spans for edge in (span.start, span.end))})
    described = slips.get(0, [])
    for start, end in pairwise(cuts):
        at = bisect_right(span_ends, start)
        kind = spans[at].kind if at < len(spans) and spans[at].start <= start else "markup"
        by_model = isinstance(segments[bisect_right(ends, start)], Generated)
        described += [{"kind": kind, "text": text[start:end], "by_model": by_model}, *slips.get(end, ())]
    return described


def parts_of_reply(events: list[Event]) -> list[Json]:
    """The reasoning, the content and the calls, in order. A call's `status` says how it ended."""
    parts: list[Json] = []
    for event in merged(events):
        is_in_call = bool(parts) and parts[-1].get("status") == "unfinished"
        match event:
            case Reasoning(text) | Text(text) if text:
                parts.append({"type": "reasoning" if isinstance(event, Reasoning) else "content", "text": text})
            case CallStart():
                parts.append({"type": "call", "id": event.id, "name": event.name, "text": "", "status": "unfinished"})
            case CallArguments(text) if is_in_call:
                parts[-1]["text"] += text
            case CallEnd() if is_in_call:
                parts[-1]["status"] = "complete"
            case CallAbort(cut=cut) if is_in_call:
                parts[-1]["status"] = "cut" if cut else "malformed"
    return parts
