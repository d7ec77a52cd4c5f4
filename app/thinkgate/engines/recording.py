"""Notes what an engine is sent and what it answers, for a trace."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..core.completion import Delta, EngineRequest, SentRequest
from ..core.errors import ApiError
from .http.client import StreamRequest

_PROMPT_FIELDS = ("prompt", "text", "messages", "chat_template", "chat_template_kwargs", "image_data", "input_ids")


async def recorded(
    stream: AsyncGenerator[list[Delta], None], request: EngineRequest, asked: StreamRequest
) -> AsyncGenerator[list[Delta], None]:
    """The same stream, noted in `request.sent`."""
    assert request.sent is not None
    fields = {name: value for name, value in asked.body.items() if name not in _PROMPT_FIELDS}
    request.sent.append(note := SentRequest(asked.path, fields, request.prompt.reply))
    try:
        async with aclosing(stream):
            async for deltas in stream:
                for delta in deltas:
                    note.texts.append(delta.text or "")
                    note.finish = delta.finish or note.finish
                yield deltas
    except ApiError as error:
        note.error = error.message
        raise
