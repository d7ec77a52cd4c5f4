"""A Messages body, as the one request."""

from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field, model_validator

from ...core.errors import unsupported
from ...core.json import Json
from ...core.request import Request, ThinkingOptions, Turn
from ..bodies import NO_ENTRIES, Entries
from ..constraints import format_binding
from ..extensions import ExtensionFields, Stops, ThinkingSwitch
from ..turns import text_of
from .blocks import BlockReader, Blocks, MessageFields, OutputOptions
from .errors import thread_refusal
from .tools import ToolCatalog, ToolChoiceOptions


class MessagesBody(ExtensionFields):
    """The body of a request to create a message, or to count its tokens."""

    api = "messages"

    messages: Entries[MessageFields] = Field(min_length=1)
    system: Blocks = NO_ENTRIES
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # 0 asks only to fill the prefix cache
    stop_sequences: Stops = NO_ENTRIES
    tools: Entries[Json] = NO_ENTRIES
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    output_config: OutputOptions = OutputOptions()
    output_format: Json | None = None  # the older place of `output_config.format`
    compaction: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_thread(cls, fields: Any) -> Any:
        """This comes before all other checks, since a thread's later requests leave out what the server is to keep."""
        if isinstance(fields, dict) and fields.get("thread") is not None:
            raise thread_refusal()
        return fields

    @property
    def shows_reasoning(self) -> bool:
        is_omitted = isinstance(self.thinking, ThinkingSwitch) and self.thinking.display == "omitted"
        return super().shows_reasoning and not is_omitted


def decode(body: MessagesBody, size: int = 0) -> Request:
    """`size` is that of the body's JSON, in bytes."""
    catalog = ToolCatalog(body.tools)
    turns = BlockReader(catalog).turns(body.system, body.messages)
    if not turns:
        raise unsupported("messages", "none of them has any content")
    offer = catalog.offer(body.tool_choice)
    answer_format = format_binding(body.output_config.format or body.output_format, "output_config.format")
    return replace(
        body.as_request(turns, offer, answer_format, size),
        unshown_tools=catalog.hidden,
        thinking=_thinking(body),
        max_tokens=1 if body.max_tokens == 0 else body.n_predict or body.max_tokens,  # no engine takes 0
        stop=tuple(filter(None, body.stop_sequences)),
        continue_final=_is_prefill(turns[-1]),
        streamed_tools=catalog.eager,
    )


def _is_prefill(last: Turn) -> bool:
    return last.role == "assistant" and not last.calls and bool(text_of(last.content))


def _thinking(body: MessagesBody) -> ThinkingOptions:
    """Here an effort does not turn thinking on: Claude Code turns it off by leaving out all but the effort."""
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
    options = body.thinking_options(effort)
    return replace(options, prefers_off=bool(effort) and options.enabled is None and options.budget is None)
