"""What a template can print, which decides the repairs that a conversation needs."""

from dataclasses import dataclass, fields
from typing import Literal

from ..core.json import Json


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """What probing found out about one template. Each default means that it takes a conversation as OpenAI sends it."""

    content: Literal["text", "parts"] = "text"
    no_tools: Literal["none", "empty"] = "none"
    needs_reasoning_key: bool = False
    system: Literal["native", "user"] = "native"
    tools: Literal["native", "explained", "described"] = "native"
    schemas: Literal["whole", "repeated"] = "whole"
    calls: Literal["object", "string", "written"] = "object"
    results: Literal["native", "user"] = "native"
    parallel: Literal["native", "split"] = "native"
    alternates: bool = False
    bridges_results: bool = False
    needs_user: bool = False
    late_system: Literal["native", "user"] = "native"
    call_text: Literal["beside", "preamble", "before"] = "beside"
    empty_reply: Literal["native", "dropped"] = "native"
    reasoning: Literal["field", "part", "written", "dropped"] = "field"

    def without_tools(self) -> list[Json] | None:
        return [] if self.no_tools == "empty" else None

    def repairs(self) -> list[str]:
        changed = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [_REPAIRS[capability] for capability in changed if capability in _REPAIRS]


_REPAIRS: dict[tuple[str, object], str] = {
    ("content", "parts"): "text is passed as a list of content parts",
    ("no_tools", "empty"): "it needs an empty list when there are no tools",
    ("needs_reasoning_key", True): "every assistant message gets a reasoning field",
    ("system", "user"): "system text goes at the start of the first user message",
    ("tools", "explained"): "it lists tools but no call syntax, so the gateway explains that",
    ("tools", "described"): "it prints no tools, so the gateway describes them",
    ("schemas", "repeated"): "it drops parts of some schemas, so such a tool's description repeats its schema in full",
    ("calls", "string"): "past arguments are passed as a JSON string",
    (
        "calls",
        "written",
    ): "it prints past calls wrongly or not at all, so the gateway writes them into the assistant's text",
    ("results", "user"): "tool results are sent as user text",
    ("parallel", "split"): "parallel calls become one call and its result at a time",
    ("alternates", True): "roles must alternate, so neighbours are joined and gaps are filled",
    ("bridges_results", True): "a short assistant message goes between a tool result and a user message",
    ("needs_user", True): "a conversation with no user message gets one",
    ("late_system", "user"): "a system message in mid-conversation is sent in place, as user text",
    ("call_text", "preamble"): "text beside a call is written before it, under the format's header for that",
    ("call_text", "before"): "text beside a call becomes a message of its own",
    ("empty_reply", "dropped"): "it refuses an empty past reply or leaves it open, so that is left out",
    ("reasoning", "part"): "past reasoning is passed as a content part",
    ("reasoning", "written"): "the open tool loop's reasoning is written into the assistant's text",
    ("reasoning", "dropped"): "it has no place for past reasoning, so the model does not see it",
}
