"""A scripted engine on a real socket. It is stricter than the real ones: any field that its kind lacks is refused."""

import asyncio
import json
import re
from collections import deque
from dataclasses import dataclass, field

CONTEXT = 8192
BOS = "<s>"
_COMMON = "model prompt stream stream_options max_tokens temperature top_p seed"
_PENALTIES = "presence_penalty frequency_penalty logit_bias"
_SPECIAL = "skip_special_tokens spaces_between_special_tokens"
_EXTRA = "top_k min_p repetition_penalty"
FIELDS = {
    kind: set(f"{_COMMON} {fields}".split())
    for kind, fields in {
        "vllm": f"{_PENALTIES} {_EXTRA} {_SPECIAL} add_special_tokens logprobs response_format",
        "trtllm": f"{_PENALTIES} {_EXTRA} {_SPECIAL} add_special_tokens logprobs response_format",
        "sglang": f"{_PENALTIES} {_EXTRA} skip_special_tokens logprobs json_schema",
        "lmdeploy": f"{_EXTRA} {_SPECIAL}",
        "llamacpp": f"{_PENALTIES} top_k min_p repeat_penalty logprobs json_schema preserved_tokens timings_per_token",
        "transformers": "generation_config",
        "generic": _PENALTIES,
    }.items()
}
_LISTINGS = {
    "vllm": {"owned_by": "vllm", "max_model_len": CONTEXT},
    "sglang": {"owned_by": "sglang", "max_model_len": CONTEXT},
    "lmdeploy": {"owned_by": "lmdeploy"},
    "trtllm": {"owned_by": "tensorrt_llm"},
    "llamacpp": {"owned_by": "llamacpp", "meta": {"n_ctx": CONTEXT}},
    "transformers": {"owned_by": "someone", "status": {"value": "loaded"}},
    "generic": {"owned_by": "someone"},
}
_CONTROL = r"<\|\w+\|>"


def tokens(text):
    return re.findall(rf"{_CONTROL}|</?\w+>|\s?\w+|.", text, re.DOTALL)


@dataclass
class Script:
    text: str | list = ""  # a list gives the frames' texts
    finish: str | None = "stop"
    gap: float = 0
    wait: float = 0
    then: bytes = b""  # raw bytes to send in place of the ending
    drop: bool = False
    hang: bool = False
    comments: bool = False  # it hangs, but keeps sending SSE comments
    frame_tokens: int = 1  # how many tokens each frame counts as
    status: int = 200
    error: object = None  # the body that goes with another status
    sent: int = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)


class StandIn:
    def __init__(self, kind="vllm", template="", models=("m",), key=None, tls=None):
        self.kind, self.template, self.models, self.key, self.tls = kind, template, models, key, tls
        self.port = 0
        self.scripts = deque()
        self.choose = lambda body: self.scripts.popleft() if self.scripts else Script("Hello.")
        self.requests, self.prompts, self.headers = [], [], []
        self.silent_closes = 0
        self.adds_bos = True  # a tokenizer's capability; Qwen's adds none
        self.reports_usage = True
        self._tasks = set()

    def writes(self, text="", **options):
        """Each completion takes the next script."""
        self.scripts.append(script := Script(text, **options))
        return script

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, ssl=self.tls, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())
        try:
            while True:
                line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (field.partition(": ") for field in fields)}
                body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "{}")
                self.headers.append(headers)
                if self.key and headers.get("authorization") != f"Bearer {self.key}":
                    self._reply(writer, 401, {"error": f"bad key {headers.get('authorization')}"})
                elif line.split()[1] != "/v1/completions":
                    self._reply(writer, *self._describe(line.split()[1], body))
                elif not await self._complete(body, reader, writer):
                    return
        except (asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            pass
        finally:
            self._tasks.discard(task)
            writer.close()

    def _reply(self, writer, status, document):
        data = json.dumps(document).encode()
        writer.write(b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(data), data))

    def _describe(self, path, body):
        match path, self.kind:
            case "/health", _:
                return 200, {}
            case "/v1/models", _:
                return 200, {"data": [{"id": name} | _LISTINGS[self.kind] for name in self.models]}
            case "/props", "llamacpp":
                return 200, {"chat_template": self.template, "bos_token": BOS, "eos_token": "<|im_end|>"}
            case "/tokenize", "llamacpp":
                return 200, {"tokens": [1] * (body["add_special"] and self.adds_bos) + [*map(ord, body["content"])]}
            case "/tokenize", "vllm" | "sglang":
                ids = [*map(ord, self._bos(body) + body["prompt"])]
                return 200, {"tokens": ids, "count": len(ids)}
        return 404, {"detail": "Not Found"}

    def _prompt(self, body):
        """As the model sees it, once the engine has added its own BOS."""
        prompt = body["prompt"]
        if isinstance(prompt, list):
            return "".join(map(chr, prompt))
        if self.kind == "lmdeploy":
            return BOS + prompt.removeprefix(BOS)
        return self._bos(body) + prompt

    def _bos(self, body):
        return BOS * (self.adds_bos and body.get("add_special_tokens", True))

    def _objection(self, body):
        limit = body.get("max_tokens", 16)
        if unknown := body.keys() - FIELDS[self.kind]:
            return f"unknown fields {unknown}"
        if self.kind != "lmdeploy" and None in body.values():
            return "a null field"
        if body.get("top_k") == {"sglang": 0, "lmdeploy": -1}.get(self.kind, "any"):
            return "bad top_k"
        if self.kind in ("vllm", "sglang") and limit + len(body["prompt"]) * (self.kind == "sglang") > CONTEXT:
            return "the limit is beyond the context"
        return body["model"] not in self.models and "unknown model"

    async def _complete(self, body, reader, writer):
        """Says whether the connection stays open."""
        if self.silent_closes:
            self.silent_closes -= 1
            return False
        if objection := self._objection(body):
            self._reply(writer, 400, {"error": objection})
            return True
        # One token is too few to show a script, so such a request uses none up.
        script = Script("x") if body.get("max_tokens") == 1 else self.choose(body)
        if body.get("max_tokens") != 1:
            self.requests.append(body)
            self.prompts.append(self._prompt(body))
        if script.status != 200:
            self._reply(writer, script.status, script.error)
            return True
        script.started.set()
        streaming = asyncio.create_task(self._stream(body, script, writer))
        closing = asyncio.create_task(reader.read(1))
        try:
            await asyncio.wait([streaming, closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            finished = streaming.done() and not streaming.exception()
            streaming.cancel()
            closing.cancel()
            await asyncio.gather(streaming, closing, return_exceptions=True)
        if not finished:
            script.hung_up.set()
        return finished and not script.drop

    async def _stream(self, body, script, writer):
        def send(data):
            writer.write(b"%x\r\n%s\r\n" % (len(data), data))

        def frame(choices, count=None):
            prompt, document = len(tokens(self._prompt(body))), {"choices": choices, "usage": None}
            if count is not None and self.kind == "llamacpp" and choices:
                document["timings"] = {"cache_n": 1, "prompt_n": prompt - 1, "predicted_n": count}
            elif count is not None and self.reports_usage:
                cache = {"prompt_tokens_details": {"cached_tokens": 1}}
                document["usage"] = {"prompt_tokens": prompt, "completion_tokens": count} | cache
            send(b"data: %s\n\n" % json.dumps(document, ensure_ascii=False).encode())

        pieces, finish = tokens(script.text) if isinstance(script.text, str) else script.text, script.finish
        limit = body.get("max_tokens") or {"llamacpp": None, "lmdeploy": None, "trtllm": None}.get(self.kind, 16)
        if limit and len(pieces) > limit:
            pieces, finish = pieces[:limit], "length"
        running = body["stream_options"].get("continuous_usage_stats") or body.get("timings_per_token")
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        await asyncio.sleep(script.wait)
        for count, piece in enumerate(pieces, 1):
            choice = {"text": piece if self._shows(piece, body) else "", "logprobs": self._logprobs(piece, body)}
            frame([choice], count * script.frame_tokens if running else None)
            script.sent += 1
            await writer.drain()
            await asyncio.sleep(script.gap)
        while script.comments:
            send(b": keep-alive\n\n")
            await asyncio.sleep(0.02)
        if script.hang:
            await asyncio.Event().wait()
        if script.then:
            for at in range(0, len(script.then), 331):  # so that reads end in the middle of frames
                send(script.then[at : at + 331])
                await asyncio.sleep(0)
        elif finish and not script.drop:
            frame([{"text": "", "finish_reason": finish}])
            frame([], len(pieces) * script.frame_tokens)
            send(b"data: [DONE]\n\n")
        if not script.drop:
            send(b"")

    def _shows(self, piece, body):
        if not re.fullmatch(_CONTROL, piece) or self.kind == "generic":
            return True
        return piece in body.get("preserved_tokens", ()) or body.get("skip_special_tokens") is False

    def _logprobs(self, piece, body):
        if "logprobs" not in body:
            return None
        if self.kind == "llamacpp":
            own = {"token": piece, "logprob": -0.5, "bytes": [*piece.encode()]}
            return {"content": [own | {"top_logprobs": [own, {"token": "?", "logprob": -3.0, "bytes": [63]}]}]}
        return {"tokens": [piece], "token_logprobs": [-0.5], "top_logprobs": [{"?": -3.0, piece: -0.5}]}
