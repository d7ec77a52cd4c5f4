"""Asks the same question on either API, streamed or not, through the OpenAI SDK, and validates every reply."""

import json
from dataclasses import dataclass, field

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from .samples import HELLO

WAYS = ["chat", "chat-stream", "responses", "responses-stream"]
every_way = pytest.mark.parametrize("way", WAYS)
EVENT = TypeAdapter(ResponseStreamEvent)


@dataclass
class Received:
    reasoning: str = ""
    content: str = ""
    raw_calls: list = field(default_factory=list)  # each: id, name, arguments
    finish: str | None = None
    usage: tuple = ()  # prompt, completion, reasoning, cached
    events: list = field(default_factory=list)

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for _, name, arguments in self.raw_calls]

    @property
    def summary(self):
        return self.reasoning, self.content, self.calls, self.finish


async def ask(client, way, messages=HELLO, model="m", **options):
    """Messages and options are in Chat's spelling."""
    if way.startswith("chat"):
        return await _chat(client, model, messages, way.endswith("stream"), options)
    return await _respond(client, model, as_items(messages), way.endswith("stream"), _as_responses(options))


def as_items(messages):
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": message["tool_call_id"],
                    "output": _parts(message["content"]),
                }
            )
            continue
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]})
        if message.get("content"):
            items.append({"role": message["role"], "content": _parts(message["content"])})
        items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", ())]
    return items


def _parts(content):
    def part(chat):
        is_image = chat["type"] == "image_url"
        return {"type": "input_image", "image_url": chat["image_url"]["url"]} if is_image else chat

    return content if isinstance(content, str) else [*map(part, content)]


def followed_by(answer, result):
    """The answer as history, with a result for each call."""
    calls = [{"id": id, "type": "function", "function": {"name": n, "arguments": a}} for id, n, a in answer.raw_calls]
    turn = {"role": "assistant", "content": answer.content, "reasoning_content": answer.reasoning, "tool_calls": calls}
    return [turn, *({"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls)]


def _as_responses(options):
    def flat(entry):
        return {"type": "function", **entry["function"]}

    options = dict(options)
    if "tools" in options:
        options["tools"] = [*map(flat, options["tools"])]
    match options.get("tool_choice"):
        case {"function": _} as choice:
            options["tool_choice"] = flat(choice)
        case {"allowed_tools": {"mode": mode, "tools": tools}}:
            options["tool_choice"] = {"type": "allowed_tools", "mode": mode, "tools": [*map(flat, tools)]}
    if wanted := options.pop("response_format", None):
        options["text"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
    if effort := options.pop("reasoning_effort", None):
        options["reasoning"] = {"effort": effort}
    if "max_tokens" in options:
        options["max_output_tokens"] = options.pop("max_tokens")
    return options


async def _chat(client, model, messages, stream, options):
    answer, streaming = Received(), {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = await client.chat.completions.create(model=model, messages=messages, extra_body=options, **streaming)
    answer.events = [chunk async for chunk in reply] if stream else [reply]
    for document in answer.events:
        (ChatCompletionChunk if stream else ChatCompletion).model_validate(document.to_dict())
        if usage := document.usage:
            details = usage.completion_tokens_details.reasoning_tokens, usage.prompt_tokens_details.cached_tokens
            answer.usage = (usage.prompt_tokens, usage.completion_tokens, *details)
        for choice in document.choices:
            message = choice.delta if stream else choice.message
            answer.reasoning += getattr(message, "reasoning_content", None) or ""
            answer.content += message.content or ""
            answer.finish = choice.finish_reason or answer.finish
            for call in message.tool_calls or ():
                if call.id:
                    answer.raw_calls.append([call.id, call.function.name, ""])
                assert not stream or (
                    call.index == len(answer.raw_calls) - 1 and bool(call.id) == bool(call.function.name)
                )
                answer.raw_calls[-1][2] += call.function.arguments
    return answer


async def _respond(client, model, items, stream, options):
    answer = Received()
    response = await client.responses.create(model=model, input=items, stream=stream, extra_body=options)
    if stream:
        answer.events = [EVENT.validate_python(event.to_dict()) async for event in response]
        assert [event.sequence_number for event in answer.events] == list(range(len(answer.events)))
        response = answer.events[-1].response
    for item in Response.model_validate(response.to_dict()).output:
        if item.type == "function_call":
            text, kind = item.arguments, "function_call_arguments"
            answer.raw_calls.append([item.call_id, item.name, text])
        elif item.type == "reasoning":
            text, kind = item.content[0].text, "reasoning_text"
            answer.reasoning += text
        else:
            text, kind = item.content[0].text, "output_text"
            answer.content += text
        deltas = [e.delta for e in answer.events if e.type == f"response.{kind}.delta" and e.item_id == item.id]
        assert not stream or "".join(deltas) == text
    usage = response.usage
    details = usage.output_tokens_details.reasoning_tokens, usage.input_tokens_details.cached_tokens
    answer.usage = (usage.input_tokens, usage.output_tokens, *details)
    answer.finish = {"completed": "tool_calls" if answer.raw_calls else "stop", "incomplete": "length"}[response.status]
    return answer
