"""The route of Chat Completions."""

from ...core.limits import offload
from ...core.request import Request
from ..base import Exchange, Incoming, Route
from ..fields import read_body
from ..openai import OpenAIDialect
from .decode import ChatBody, decode
from .encode import ChunkEncoder, CompletionEncoder, ReplyStyle


class ChatDialect(OpenAIDialect):
    """Chat Completions. `reasoning_field` is the name that its replies give to the reasoning, or `both`."""

    prefixes = ("/",)  # so it also answers for the gateway's own routes, and for unknown ones

    def __init__(self, reasoning_field: str) -> None:
        self._reasoning_fields = ("reasoning_content", "reasoning") if reasoning_field == "both" else (reasoning_field,)

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/chat/completions", self._complete, "Create a chat completion", ChatBody, is_traced=True)
        ]

    async def _complete(self, incoming: Incoming) -> Exchange:
        body, request = await _read(incoming)
        style = ReplyStyle(
            reasoning_fields=self._reasoning_fields if body.shows_reasoning else (),
            as_function_call=bool(body.functions),
            custom_tools=body.custom_tools(),
            include_usage=bool(body.stream_options.include_usage),
        )
        return Exchange(request, (ChunkEncoder if request.stream else CompletionEncoder)(request, style))


async def _read(incoming: Incoming) -> tuple[ChatBody, Request]:
    body, size = await read_body(ChatBody, incoming), len(incoming.body)
    return body, await offload(size, lambda: decode(body, size), is_light=True)
