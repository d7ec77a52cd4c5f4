"""Asks for a message through the anthropic SDK, streamed or not, and validates every event."""

from dataclasses import dataclass

import anthropic
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from .samples import HELLO, WEATHER

EVENT = TypeAdapter(RawMessageStreamEvent)
WEATHER_TOOL = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}


def sdk_for(client, **options):
    """The anthropic SDK, for the gateway that an OpenAI client points at."""
    url = str(client.base_url).removesuffix("/").removesuffix("/v1")
    return anthropic.AsyncAnthropic(base_url=url, max_retries=0, **options or {"api_key": "unused"})


@dataclass
class Asker:
    sdk: anthropic.AsyncAnthropic
    streams: bool = False

    async def __call__(self, messages=HELLO, **fields):
        options = {"model": "m", "max_tokens": 500, "messages": messages, "extra_body": fields}
        if not self.streams:
            return Message.model_validate((await self.sdk.messages.create(**options)).to_dict())
        async with self.sdk.messages.stream(**options) as stream:
            return await stream.get_final_message()

    async def events(self, into=None, **fields):
        events = [] if into is None else into
        options = {"model": "m", "max_tokens": 500, "messages": HELLO, "extra_body": fields}
        async with await self.sdk.messages.create(stream=True, **options) as stream:
            async for event in stream:
                events.append(EVENT.validate_python(event.to_dict()))
        return events


def blocks(message):
    """Each block as its type and what it says."""
    said = {"thinking": lambda b: b.thinking, "text": lambda b: b.text, "tool_use": lambda b: (b.name, b.input)}
    return [(block.type, said[block.type](block)) for block in message.content]


def user(*content):
    return {"role": "user", "content": [*content]}


def text(words):
    return {"type": "text", "text": words}


def tool_loop(*content, name="weather", **fields):
    """A conversation that ends with one call's result."""
    call = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [*content], **fields}
    return [*HELLO, {"role": "assistant", "content": [call]}, user(result)]
