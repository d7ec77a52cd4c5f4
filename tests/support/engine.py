"""A scripted engine on a real socket. habits.py has what sets each kind apart."""

import asyncio
import json
import re
from collections import deque
from dataclasses import dataclass, field, replace

from .grammar import constrained, is_constrained
from .habits import (
    BOS,
    CHAT,
    COMPLETIONS,
    CONTEXT,
    CONTROL,
    END,
    GENERATE,
    IMAGE_TOKENS,
    NATIVE,
    Habits,
    ids_of,
    tokens,
)
from .image_routes import as_completion
from .samples import split


@dataclass
class Script:
    """What the model writes for one request, and how that request goes."""

    text: str | list = ""  # a list gives the tokens
    finish: str | None = "stop"  # for a request by ids, "stop" adds the end token
    gap: float = 0
    wait: float = 0
    then: bytes = b""  # raw bytes to send in place of the ending
    drop: bool = False
    hang: bool = False
    comments: bool = False  # it hangs, but keeps sending SSE comments
    status: int = 200
    error: object = None  # the body that goes with another status
    sent: int = 0
    ids: list = field(default_factory=list)  # of the tokens that it has sent
    started: asyncio.Event = field(default_factory=asyncio.Event)
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)  # the gateway has ended it, by a close or a stop


class StandIn(Habits):
    def __init__(self, kind="vllm", template="", models=("m",), key=None, tls=None):
        super().__init__(kind, template, models)
        self.key, self.tls, self.port = key, tls, 0
        self.scripts = deque()
        self.choose = lambda body: self.scripts.popleft() if self.scripts else Script("Hello.")
        self.requests, self.prompts = [], []  # one of each for every script that was begun
        self.prompt_ids = []  # and the ids that the model read for it
        self.refused = []  # the bodies of the requests that it objected to
        self.paths, self.headers = [], []  # of all requests
        self.canned, self.relayed = {}, []  # a whole HTTP response for some paths, and the bodies that those got
        self.pack = 1  # tokens in a frame
        self.drops_constraints = False
        self.reports_usage = True
        self.silent_closes = 0
        self.release_delay = 0  # how long a closed stream keeps its slot, and so its cache, from the next request
        self.busy_slots = []  # how many were taken when each request came
        self._running = 0
        self._interrupted = {}  # the rest of each script that a stop string ended, by the prompt that resumes it
        self._tasks = set()

    def writes(self, text="", **options):
        """Each completion takes the next script."""
        self.scripts.append(script := Script(text, **options))
        return script

    def answers(self, path, body, content_type="application/json", status=200, missing=0):
        """Gives one answer on a path, and closes the connection, `missing` bytes short of the stated length."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"HTTP/1.1 {status} X\r\ncontent-type: {content_type}\r\nconnection: close\r\nx-slot: 3\r\n"
        self.canned[path] = f"{head}content-length: {len(data) + missing}\r\n\r\n".encode() + data

    def always_writes(self, reply):
        """The model goes on with one reply from wherever the prompt has got to. A function picks it from the prompt."""

        def go_on(body):
            text, prompt = reply(body["prompt"]) if callable(reply) else reply, "".join(body["prompt"].split())
            at = next(at for at in range(len(text), -1, -1) if prompt.endswith("".join(text[:at].split())))
            return Script(split(text[at:]))

        self.choose = go_on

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

    def stop_listening(self):
        """Takes no new connections, and goes on serving those that are open."""
        self._server.close()

    async def _serve(self, reader, writer):
        self._tasks.add(task := asyncio.current_task())
        try:
            while True:
                line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (field.partition(": ") for field in fields)}
                data = await reader.readexactly(int(headers.get("content-length", 0)))
                body = json.loads(data) if data.startswith(b"{") else {}
                self.paths.append(path := line.split()[1])
                self.headers.append(headers)
                if self.key and headers.get("authorization") != f"Bearer {self.key}":
                    _reply(writer, 401, {"error": f"bad key {headers.get('authorization')}"})
                elif (canned := self.canned.get(path.partition("?")[0])) is not None:
                    self.relayed.append(data)
                    writer.write(canned)
                    if b"connection: keep-alive" not in canned:
                        return
                elif not body.get("stream"):
                    await self._answer(path, body, writer)
                elif not await self._complete(path, body, reader, writer):
                    return
        except (asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            pass
        finally:
            self._tasks.discard(task)
            writer.close()

    async def _answer(self, path, body, writer):
        _reply(writer, *self.describe(path, body))

    def _take_prompt(self, path, body):
        """How many of its tokens were cached, and the frames that come before the reply."""
        return 1, []

    async def _complete(self, path, body, reader, writer):
        """Says whether the connection stays open."""
        if self.silent_closes:
            self.silent_closes -= 1
            return False
        body, images = as_completion(self.kind, path, body)
        body["images"] = images
        if objection := self.objection(path, body):
            self.refused.append(body)
            fails = self.kind == "vllm" and self.grammar_backend == "early xgrammar" and "grammar" in objection
            _reply(writer, 500 if fails else 400, {"error": objection})
            return True
        script = self._script_for(body)
        if script.status != 200:
            _reply(writer, script.status, script.error)
            return True
        script.started.set()
        self.busy_slots.append(self._running)
        self._running += 1
        streaming = asyncio.create_task(self._stream(path, body, script, writer))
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
            await asyncio.sleep(self.release_delay)
        self._running -= 1
        return finished and not script.drop

    def _script_for(self, body):
        prompt = self.prompt(body)
        if prompt in self._interrupted and not is_constrained(body):
            return self._interrupted.pop(prompt)
        counts_so = (
            self.kind in ("generic", "transformers")
            or prompt in (BOS, BOS * 2)
            or body["images"]
            or "the tide goes out" in prompt
        )
        if body.get("max_tokens") == 1 and counts_so:  # the only way to count
            return Script("x")
        if body.get("max_tokens") == 1 and prompt.endswith("Hello") and is_constrained(body):  # a sample of a grammar
            return Script("x")
        self.requests.append(body)
        self.prompts.append(prompt)
        self.prompt_ids.append(self.read_ids(body))
        return self.choose(body | {"prompt": prompt})

    def _output(self, body, script):
        """The tokens that the engine sends, and the last frame's choice."""
        pieces, ending = tokens(script.text) if isinstance(script.text, str) else script.text, script.finish
        is_held = is_constrained(body) and ending == "stop" and not self.drops_constraints
        if is_held and (text := constrained("".join(pieces), body)) != "".join(pieces):
            pieces = tokens(text)
        default = None if self.kind in ("llamacpp", "lmdeploy", "trtllm") else 16
        limit = min(body.get("max_tokens") or default or CONTEXT, CONTEXT - len(self.read_ids(body)))
        if self.gives_ids(body) and ending == "stop" and not script.hang:
            pieces = [*pieces, END]
        if len(pieces) > limit:
            pieces, ending = pieces[:limit], "length"
        for count in range(1, len(pieces) + 1 if body.get("stop") else 0):
            text = "".join(pieces[:count])
            if stop := next((stop for stop in body["stop"] if stop in text), None):
                before, _, lost = text.partition(stop)
                rest = replace(script, text=[lost, *pieces[count:]] if lost else pieces[count:], wait=0)
                self._interrupted[self.prompt(body) + before + stop] = rest
                script.hung_up.set()
                why = "stop_reason" if self.kind == "vllm" else "matched_stop"
                return _clipped(pieces[:count], len(before)), {"finish_reason": "stop", why: stop}
        return pieces, {"finish_reason": ending}

    async def _stream(self, path, body, script, writer):
        def send(data):
            writer.write(b"%x\r\n%s\r\n" % (len(data), data))

        def send_frame(document):
            send(b"data: %s\n\n" % json.dumps(document, ensure_ascii=False).encode())

        pieces, ending = self._output(body, script)
        prompt_size = len(self.read_ids(body)) + IMAGE_TOKENS * len(body["images"]) * self.sees
        is_stopped, is_cumulative = len(ending) > 1, (self.kind, path) == ("sglang", GENERATE)
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        cached, reports = self._take_prompt(path, body)
        for report in reports:
            send_frame(report)
        await asyncio.sleep(script.wait)
        count, last, pack = len(pieces), [], self.pack
        if self.gives_ids(body) and path == NATIVE:  # each token has a frame, the end token too
            pack = 1
        elif self.gives_ids(body) and ending["finish_reason"] in ("stop", "abort") and not script.hang:
            pieces, last = pieces[:-1], pieces[-1:]
        for at in range(0, len(pieces), pack):
            packed = pieces[at : at + pack]
            script.ids += ids_of(packed)
            packed = pieces[: at + pack] if is_cumulative else packed
            send_frame(self._frame(path, body, packed, {}, prompt_size, min(at + pack, len(pieces))))
            script.sent += 1
            await writer.drain()
            await asyncio.sleep(script.gap)
        while script.comments:
            send(b": keep-alive\n\n")
            await asyncio.sleep(0.02)
        if script.hang and not is_stopped:
            await asyncio.Event().wait()
        for at in range(0, len(script.then), 331):  # so that reads end in the middle of frames
            send(script.then[at : at + 331])
            await asyncio.sleep(0)
        if ending["finish_reason"] and not (script.drop or script.then):
            script.ids += ids_of(last)
            send_frame(self._frame(path, body, pieces if is_cumulative else last, ending, prompt_size, count))
            if self.reports_usage and path not in (GENERATE, NATIVE):
                usage = {"prompt_tokens": prompt_size, "completion_tokens": count}
                cache = {"prompt_tokens_details": {"cached_tokens": cached}}
                has_cache = self.kind != "lmdeploy" or path == CHAT
                send_frame({"choices": [], "usage": usage | cache if has_cache else usage})
            send(b"data: [DONE]\n\n")
        if not script.drop:
            send(b"")

    def _frame(self, path, body, pieces, ending, prompt_size, count):
        text = "".join(piece for piece in pieces if self._shows(piece, body))
        if ending.get("finish_reason") == "stop" and path == COMPLETIONS:
            text = text.removesuffix(END)
        usage = {"prompt_tokens": prompt_size, "completion_tokens": count}
        if path == GENERATE:
            reason = ending and {"type": ending["finish_reason"]}
            return {"text": text, "meta_info": usage | {"finish_reason": reason or None}}
        if path == CHAT and self.kind == "lmdeploy":
            return {"choices": [{"delta": {"content": text}, "output_ids": ids_of(pieces)} | ending]}
        logprobs = self._logprobs(pieces, body, listed=self.kind == "llamacpp" or path == CHAT)
        if path == NATIVE:
            frame = {"content": text, "stop": bool(ending), "tokens_evaluated": prompt_size, "tokens_predicted": count}
            frame["tokens"] = ids_of(pieces)
            frame["completion_probabilities"] = logprobs and logprobs["content"]
            return frame | {"stop_type": "limit" if ending.get("finish_reason") == "length" else "eos"}
        said = (
            {"delta": {"reasoning" if self.has_reasoning_parser else "content": text}}
            if path == CHAT
            else {"text": text}
        )
        said |= {"token_ids": ids_of(pieces)} if self.gives_ids(body) else {}
        frame = {"choices": [said | {"logprobs": logprobs} | ending]}
        if body.get("timings_per_token"):
            return frame | {"timings": {"cache_n": 1, "prompt_n": prompt_size - 1, "predicted_n": count}}
        return frame | {"usage": usage} if body["stream_options"].get("continuous_usage_stats") else frame

    def _shows(self, piece, body):
        if not re.fullmatch(CONTROL, piece) or self.kind == "generic":
            return True
        return piece in body.get("preserved_tokens", ()) or body.get("skip_special_tokens") is False

    def _logprobs(self, pieces, body, listed):
        if "logprobs" not in body:
            return None
        if listed:
            entries = [{"token": piece, "logprob": -0.5, "bytes": [*piece.encode()]} for piece in pieces]
            other = {"token": "?", "logprob": -3.0, "bytes": [63]}
            return {"content": [entry | {"top_logprobs": [entry, other]} for entry in entries]}
        tops = [{"?": -3.0, piece: -0.5} for piece in pieces]
        return {"tokens": pieces, "token_logprobs": [-0.5] * len(pieces), "top_logprobs": tops}


def _reply(writer, status, document):
    data = document if isinstance(document, bytes) else json.dumps(document).encode()
    writer.write(b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(data), data))


def _clipped(pieces, length):
    """The same number of tokens, with no text beyond `length` characters."""
    clipped = []
    for piece in pieces:
        clipped.append(piece[:length])
        length -= len(clipped[-1])
    return clipped
