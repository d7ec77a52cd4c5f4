"""A case: a reply's text and how it was parsed, without the conversation. It is small enough for a bug report."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from thinkgate_parsers import Format
from thinkgate_parsers.integration import SteerableParser, stripped

from ..core.json import Json
from ..core.prompt import Prefilled, Prompt, Rendered
from .parsing import ParserSettings

_LONGEST_HEADER = 200  # characters


class CaseTool(BaseModel):
    """What the parser needs of a tool."""

    name: str
    parameters: Any = None


class Case(BaseModel):
    """The file that `thinkgate trace --case` writes."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    text: str
    cut: bool = False
    prompt_end: str = ""
    prefill: str = ""  # what the client wrote of the reply
    recover: bool = True
    only_offered: bool = False
    tools: list[CaseTool] = []
    format: Format

    def parser(self) -> SteerableParser:
        tools = [tool.model_dump() for tool in self.tools]
        settings = ParserSettings(self.format, tools, True, self.recover, self.only_offered)
        return settings.parser(Prompt((Rendered(self.prompt_end), Prefilled(self.prefill))))


def case_settings(settings: ParserSettings, prompt: Prompt) -> Json:
    """All of a case but its text."""
    return {
        "prompt_end": _end_of(prompt.conversation, settings.format),
        "prefill": prompt.reply,
        "recover": settings.recover,
        "only_offered": settings.only_offered,
        "tools": [{"name": tool["name"], "parameters": tool.get("parameters")} for tool in settings.tools],
        "format": settings.format.model_dump(mode="json", exclude_defaults=True),
    }


def case_of(trace: Json) -> Json:
    """The case for a trace's first choice that has a problem, or else for its first."""
    index = next((problem["choice"] for problem in trace["problems"] if "choice" in problem), 0)
    choice, settings = trace["reply"]["choices"][index], trace["parser"]
    text = "".join(span["text"] for span in choice["spans"])[len(settings["prefill"]) :]
    return {"version": 1, "text": text, "cut": choice["finish"] in ("length", None), **settings}


def _end_of(conversation: str, format: Format) -> str:
    """As little of a prompt's end as gives the same thinking mode."""
    if channels := format.channels:
        _, start, header = conversation[-_LONGEST_HEADER:].rpartition(channels.start)
        return start and start + header
    markers = stripped(*format.reasoning.open, *format.reasoning.close) if format.reasoning else ()
    return max(filter(conversation[-1000:].rstrip().endswith, markers), key=len, default="")
