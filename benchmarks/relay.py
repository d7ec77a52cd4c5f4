"""The yardstick: a relay on the same stack, written the obvious way. It renders nothing and parses nothing."""

import json
import sys

import httpx
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sse_starlette import EventSourceResponse

app = FastAPI()
engine = httpx.AsyncClient(base_url=sys.argv[2], limits=httpx.Limits(max_connections=None), timeout=60, trust_env=False)


class Question(BaseModel):
    messages: list[dict]
    seed: int


class Piece(BaseModel):
    id: str
    model: str
    choices: list[dict]
    object: str = "chat.completion.chunk"


async def pieces(question):
    body = {"prompt": str(question.messages), "seed": question.seed, "stream": True}
    async with engine.stream("POST", "/v1/completions", json=body) as upstream:
        async for line in upstream.aiter_lines():
            payload = line.removeprefix("data: ")
            if payload == "[DONE]":
                yield payload
            elif payload:
                frame = json.loads(payload)
                choices = [
                    {"delta": {"content": c["text"]}, "finish_reason": c["finish_reason"]} for c in frame["choices"]
                ]
                yield Piece(id=frame["id"], model=frame["model"], choices=choices).model_dump_json()


@app.post("/v1/chat/completions")
async def complete(question: Question):
    return EventSourceResponse(pieces(question))


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
