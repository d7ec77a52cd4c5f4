"""The Chat Completions route."""

from fastapi import APIRouter, Request, Response

from ..core import request as internal
from ..dialects.bodies import read_json, validated
from ..dialects.chat.decode import ChatBody, decode
from ..dialects.chat.encode import ChunkEncoder, CompletionEncoder
from ..pipeline.generation import Generation
from .gateway import Gateway
from .intake import off_loop_if_large, read_body
from .replies import reply


async def read_chat(gateway: Gateway, http: Request) -> tuple[ChatBody, internal.Request]:
    data = await read_body(http, gateway.config.limits)

    def work() -> tuple[ChatBody, internal.Request]:
        body = validated(ChatBody, read_json(data))
        return body, decode(body)

    return await off_loop_if_large(len(data), work)


def chat_routes(gateway: Gateway) -> APIRouter:
    router, config = APIRouter(), gateway.config

    @router.post("/v1/chat/completions")
    async def complete(http: Request) -> Response:
        body, request = await read_chat(gateway, http)
        generation = Generation(await gateway.models.find(request.model), request, config.limits)
        if not request.stream:
            return reply(gateway, generation, CompletionEncoder(request, config.reasoning_field))
        wants_usage = bool(body.stream_options.include_usage)
        return reply(gateway, generation, ChunkEncoder(request, config.reasoning_field, include_usage=wants_usage))

    return router
