"""The relayed routes. They are an allow-list, so that an engine's control routes stay out of reach."""

import codecs
import json
import re
import time
from email.message import Message
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec.json import encode
from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..core.context import cache_scope
from ..core.errors import ApiError, SetupError, bad_request, unavailable_model
from ..core.events import Usage
from ..core.json import Json, check_size
from ..core.limits import offload
from ..dialects.bodies import read_counted, read_json
from ..dialects.openai import error_fields
from ..engines.base import Engine, salt_fields
from ..models.registry import Model
from .gateway import Gateway
from .intake import receive_body
from .log import RequestLog
from .supervision import supervise

# Checks a request that is relayed, finds the model's name in it, and puts the engine's name for it there.

_MODEL_PART = re.compile(
    rb'(\r\ncontent-disposition: *form-data; *name="?model"?\r\n(?:.+\r\n){0,8}\r\n)(.*)\r\n', re.I
)
_MEDIA_KEY = re.compile(r"(image|video|audio)(s|_url|_data)?")
_MOST_PARTS = 256  # of a form, to search for the name in
_BULK = ("input", "prompt", "tokens")
_ONLY_NUMBERS = re.compile(rb"[\d\s,\[\]]*")
_COUNTS_OF_CHOICES = ("n", "best_of", "n_cmpl")
_as_count = TypeAdapter(int).validate_python  # as the engines read one, so "8" is 8
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class RelayedBody:
    """A request's query and body. `fields` are those of a JSON object, but for long lists of token ids."""

    def __init__(self, query: str, content: bytes, content_type: str, *, must_be_json: bool) -> None:
        self._query, self._content = parse_qsl(query, keep_blank_values=True), content
        self._members: dict[str, msgspec.Raw] | None = None
        self._boundary = b""
        self.content_type, self.fields = content_type, Json()
        self.size, self.values = len(content), 0
        if must_be_json or _may_be_read_as_object(content, content_type):
            self.content_type = "application/json"
            self._read_object()
        else:
            header = Message()
            header["content-type"] = content_type
            self._boundary = f"--{boundary}".encode() if (boundary := header.get_boundary()) else b""

    @property
    def model(self) -> str:
        in_form = (
            found[2].decode(errors="replace") for part in self._parts() if (found := _MODEL_PART.fullmatch(part))
        )
        name = self.fields.get("model") or next(in_form, None) or dict(self._query).get("model", "")
        if not isinstance(name, str):
            raise bad_request("'model' must be a string.", "model")
        return name

    def for_engine(self, model: str, salts: Json) -> tuple[str, bytes]:
        """The query, with its "?", and the body. `salts` are fields that take the place of the client's."""
        query = urlencode([(key, model if key == "model" else value) for key, value in self._query])
        content = self._content
        if self._members is not None:
            content = msgspec.json.encode(self._members | {"model": model} | salts)
        elif self._boundary:
            parts = ((_MODEL_PART.fullmatch(part), part) for part in self._parts())
            content = self._boundary.join(
                found[1] + f"{model}\r\n".encode() if found else part for found, part in parts
            )
        return query and f"?{query}", content

    def refuse_media_urls(self) -> None:
        """Some engines would fetch any URL, or open any path."""
        level: list[tuple[bool, object]] = [(False, self.fields)]
        while level:
            is_media, node = level.pop()
            if isinstance(node, dict):
                level += [(bool(_MEDIA_KEY.fullmatch(k)) or (is_media and k == "url"), v) for k, v in node.items()]
            elif isinstance(node, list):
                level += [(is_media, item) for item in node]
            elif is_media and isinstance(node, str) and not node.startswith("data:"):
                raise bad_request("On this route, an image, a video or a sound must be given as a data: URL.")

    def refuse_more_choices(self, most: int) -> None:
        nested = self.fields.get("sampling_params")  # on engines' native routes: one object, or one for each prompt
        if not isinstance(nested, list):
            nested = [nested]
        for fields in (self.fields, *nested):
            for name in _COUNTS_OF_CHOICES:
                if isinstance(fields, dict) and fields.get(name) is not None:
                    _check_count(name, fields[name], most)

    def _read_object(self) -> None:
        self._content = self._content.removeprefix(codecs.BOM_UTF8)
        check_size(self._content, "A body", marks=(b":",))
        try:
            self._members = _decode_members(self._content)
        except (ValueError, RecursionError):
            read_json(self._content)  # it names the cause
            raise
        kept = {key: raw for key, raw in self._members.items() if not (key in _BULK and _ONLY_NUMBERS.fullmatch(raw))}
        self.fields, self.values = read_counted(msgspec.json.encode(kept))

    def _parts(self) -> list[bytes]:
        return self._content.split(self._boundary, _MOST_PARTS) if self._boundary else []


def _may_be_read_as_object(content: bytes, content_type: str) -> bool:
    """Whether an engine could find fields in this body. Python's servers also read JSON in UTF-16 and UTF-32."""
    if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return True
    is_called_json = not content_type or "json" in content_type.lower()
    return is_called_json and not json.detect_encoding(content).startswith("utf-8")


def _check_count(name: str, value: object, most: int) -> None:
    try:
        count = _as_count(value)
    except ValidationError:
        raise bad_request(f"'{name}' must be a whole number.", name) from None
    if count > most:
        raise bad_request(f"'{name}' may be at most {most}.", name)


# Reads a relayed response as it passes: it puts the client's name for the model back, and notes the usage.
# Where owners share the engine's prefix cache, it also hides how much of the prompt was found there.
#
# It searches the bytes, since an answer of many embeddings is too large to decode. In JSON, a quote inside a string is
# escaped, so what looks like a key is one.

_COUNT = re.compile(rb'"((?:prompt|cached|completion)_tokens|tokens_(?:evaluated|predicted))": ?(\d{1,12})')
_KINDS = {b"prompt_tokens": "prompt", b"tokens_evaluated": "prompt", b"cached_tokens": "cached"}
_CACHED = re.compile(rb'("(?:cached_tokens|tokens_cached)": ?)\d+')
_LLAMACPP_PROGRESS = re.compile(rb'("(?:timings|prompt_progress)": ?)\{[^{}]*\}')  # nearly each member gives it away
_LONGEST_MATCH = 1024  # bytes


class ResponseFilter:
    """The filter of one response."""

    def __init__(
        self, content_type: str, engines_name: str, clients_name: str, usage: Usage, *, hides_cache: bool = False
    ) -> None:
        self.is_stream, self._is_json = "event-stream" in content_type, "json" in content_type
        self._name = re.compile(b'"model": ?' + re.escape(encode(engines_name)))
        self._new_name, self._usage = b'"model":' + encode(clients_name), usage
        self._hides_cache = hides_cache
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """What can be sent now. A stream waits only for the end of a line, so no token is delayed."""
        if not (self.is_stream or self._is_json):
            return data
        data = self._name.sub(lambda _: self._new_name, self._held + data)
        if self._hides_cache:
            data = _CACHED.sub(rb"\g<1>0", data)
            data = _LLAMACPP_PROGRESS.sub(rb"\g<1>{}", data)
        for key, count in _COUNT.findall(data):
            setattr(self._usage, _KINDS.get(key, "completion"), int(count))
        end = max(data.rfind(b"\n") + 1, len(data) - _LONGEST_MATCH)
        self._held = data[end:]
        return data[:end]

    def finish(self) -> bytes:
        return self._held


RELAYED = ("/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/score", "/infill", "/tokenize", "/detokenize")
_WITHOUT_V1 = {"/completions": "/v1/completions", "/embeddings": "/v1/embeddings", "/rerank": "/v1/rerank"}
_WITHOUT_CACHE = ("/tokenize", "/detokenize")
_PASSED_HEADERS = (b"content-type", b"content-disposition", b"retry-after")


class Relay:
    """The ASGI app for the relayed routes. It also gets unknown paths, which a model's `passthrough` may list."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[Route]:
        return [Route(path, self, methods=["POST"]) for path in (*RELAYED, *_WITHOUT_V1)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, http, entry = self._gateway, Request(scope, receive), scope["log"]
        asked: str = scope["path"]
        path = _WITHOUT_V1.get(asked, asked)
        if path not in RELAYED and not any(path in model.passthrough for model in gateway.config.models.values()):
            raise _no_route(http)
        entry.route = path
        content = await receive_body(scope, receive, gateway.config.limits)
        body = await offload(len(content), lambda: self._read(http, path, content))
        scope["claim"].add(0, body.values)
        name = body.model or await gateway.models.only_name()
        model = await gateway.models.find(name)
        if path not in (*RELAYED, *model.config.passthrough):
            raise _no_route(http)
        entry.model = model.name
        passage = Passage(send, entry)
        try:
            await supervise(gateway, model.name, passage.run(model, name, http.method, path, body), receive)
        except ApiError as error:
            await passage.fail(error)

    def _read(self, http: Request, path: str, content: bytes) -> RelayedBody:
        content_type = http.headers.get("content-type", "")
        body = RelayedBody(http.url.query, content, content_type, must_be_json=path in RELAYED)
        body.refuse_media_urls()
        body.refuse_more_choices(self._gateway.config.limits.choices)
        return body


class Passage:
    """One request's way to the engine, and its response's way back."""

    def __init__(self, send: Send, entry: RequestLog) -> None:
        self._send, self._entry = send, entry
        self._has_begun = False

    async def run(self, model: Model, name: str, method: str, path: str, body: RelayedBody) -> None:
        engine, entry = await _engine_of(model), self._entry
        await offload(0, lambda: engine.check_relayed(body.fields))
        scope = cache_scope()
        salted = engine.capabilities.cache_salts
        if path in _WITHOUT_CACHE:
            salted = ()
        query, content = await offload(
            body.size, lambda: body.for_engine(engine.model, salt_fields(scope, body.fields, salted))
        )
        async with engine.client.relay(method, path + query, content, body.content_type) as response:
            content_type = response.headers.get("content-type", "")
            passing = ResponseFilter(content_type, engine.model, name, entry.usage, hides_cache=engine.shares_cache)
            headers = [(key.lower(), value) for key, value in response.headers.raw if key.lower() in _PASSED_HEADERS]
            headers += [(b"x-accel-buffering", b"no")] if passing.is_stream else []
            self._has_begun, entry.stream = True, passing.is_stream
            await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            wait = model.config.timeouts.first_token
            while data := await response.extensions["body"].read(wait):
                entry.first_token, wait = (
                    entry.first_token or time.monotonic() - entry.started,
                    model.config.timeouts.idle,
                )
                await self._send({"type": "http.response.body", "body": passing.feed(data), "more_body": True})
            await self._send({"type": "http.response.body", "body": passing.finish()})

    async def fail(self, error: ApiError) -> None:
        """Ends a stream with an error frame. Any other body is left unfinished, which closes the connection."""
        if not self._has_begun:
            raise error
        self._entry.record_failure(error)
        if self._entry.stream:
            frame = b"\n\ndata: %s\n\n" % encode({"error": error_fields(error)})
            await self._send({"type": "http.response.body", "body": frame})


async def _engine_of(model: Model) -> Engine:
    try:
        return await model.upstream.engine()
    except SetupError as error:
        raise unavailable_model(error) from None


def _no_route(http: Request) -> ApiError:
    return ApiError(404, f"Not Found: {http.method} {http.scope['path'][:200]}", code="unknown_route")
