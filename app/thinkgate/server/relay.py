"""Passes a request for one of an engine's other routes on to that engine, and its response back.

The routes are an allow-list, so that an engine's control routes stay out of reach. Nothing is rendered or parsed.
On the way in, the body is checked and the engine's name for the model takes the place of the client's.
On the way out, the client's name is put back, and the usage is noted for the log.
"""

import codecs
import json
import re
from email.message import Message
from urllib.parse import parse_qsl, urlencode

import httpx
import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.json import encode
from pydantic import TypeAdapter, ValidationError
from starlette.types import Receive, Scope, Send

from ..core.context import cache_scope, enter_session
from ..core.errors import ApiError, SetupError, bad_request, unavailable_model
from ..core.events import Usage
from ..core.json import Json, check_size
from ..core.limits import offload
from ..dialects.bodies import read_counted, read_json
from ..dialects.openai import error_document
from ..engines.base import PRIORITY, Engine, salt_fields
from ..engines.failures import EndedEarly
from ..models.registry import Model
from .context import RequestContext
from .generate import takes_json
from .sessions import session_id

router = APIRouter()

RELAYED = ("/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/score", "/infill", "/tokenize", "/detokenize")
_RELAYED_GETS = ("/tokenizer_info",)  # lm-eval's remote tokenizer needs it beside /tokenize
_ROUTES_WITHOUT_CACHE = ("/tokenize", "/detokenize")
_PASSED_HEADERS = (b"content-type", b"content-disposition", b"retry-after")
_BODY_SCHEMA = {"type": "object", "properties": {"model": {"type": "string"}}}

# In a request. A form's part that names the model has its headers in the first group, and the name in the second.
_MODEL_PART = re.compile(
    rb'(\r\ncontent-disposition: *form-data; *name="?model"?\r\n(?:.+\r\n){0,8}\r\n)(.*)\r\n', re.IGNORECASE
)
_MOST_PARTS = 256  # of a form, to search for the name in
_MEDIA_KEY = re.compile(r"(image|video|audio)(s|_url|_data)?")
_PLACE = re.compile(r"[/\\]|:\S|\.\w+\s*$")  # what a URL, a path or a file's name has
_KEYS_OF_TOKEN_IDS = ("input", "prompt", "tokens")
_KEYS_OF_TEXTS = ("input", "prompt", "messages", "content", "documents", "query", "input_prefix", "input_suffix")
_ONLY_NUMBERS = re.compile(rb"[\d\s,\[\]]*")
_COUNTS_OF_CHOICES = ("n", "best_of", "n_cmpl")
_as_count = TypeAdapter(int).validate_python  # as the engines read one, so "8" is 8
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

# In a response.
_TOKEN_COUNT = re.compile(rb'"((?:prompt|cached|completion)_tokens|tokens_(?:evaluated|predicted))": ?(\d{1,12})')
_CACHED_COUNT = re.compile(rb'("(?:cached_tokens|tokens_cached)": ?)\d+')
_LLAMACPP_PROGRESS = re.compile(rb'("(?:timings|prompt_progress)": ?)\{[^{}]*\}')  # nearly each member gives it away
_ENDING = re.compile(rb'"finish_reason": ?"\w|"stop": ?true|"error": ?["{]|^error:|^data: ?\[DONE\]', re.MULTILINE)
_LONGEST_MATCH = 1024  # bytes


async def relay_to_engine(http: Request) -> Response:
    return await _relay(http, http.scope["path"])


for _path in RELAYED:
    router.add_api_route(_path, relay_to_engine, methods=["POST"], openapi_extra=takes_json(_BODY_SCHEMA))
for _path in _RELAYED_GETS:
    router.add_api_route(_path, relay_to_engine, methods=["GET"])


async def pass_through(scope: Scope, receive: Receive, send: Send) -> None:
    """Serves a path that matches no route. It is relayed, with any method, if a model's `passthrough` lists it."""
    http = Request(scope, receive)
    context = RequestContext.of(http)
    path = context.log.path
    if not any(path in model.passthrough for model in context.gateway.config.models.values()):
        raise context.no_route()
    context.log.route = path
    response = await _relay(http, path)
    await response(scope, receive, send)


async def _relay(http: Request, path: str) -> Response:
    context = RequestContext.of(http)
    gateway = context.gateway
    content = await context.receive_body(http.receive)

    def read() -> RelayedBody:
        content_type = http.headers.get("content-type", "")
        body = RelayedBody(http.url.query, content, content_type, must_be_json=path in RELAYED)
        body.refuse_media_urls()
        body.count_choices(gateway.config.limits.choices)
        body.forget_texts()
        return body

    body = await offload(len(content), read)
    context.claim.add(0, body.values)
    name = body.model or await context.only_model_name()
    model = await context.find_model(name)
    if path not in RELAYED + _RELAYED_GETS and path not in model.config.passthrough:
        raise context.no_route()
    context.log.model = model.name
    context.refuse_other_adapters(body.fields)
    context.take_places(body.choices)
    enter_session(session_id(context.owner, context.headers, body.fields.get("prompt_cache_key")))
    return RelayedResponse(context, model, name, path, body)


class RelayedBody:
    """A relayed request's query and body. The body may be a JSON object, a form, or anything else."""

    def __init__(self, query: str, content: bytes, content_type: str, *, must_be_json: bool) -> None:
        self.content_type = content_type
        self.size = len(content)
        self.fields: Json = {}  # those of a JSON object, but for long lists of token ids
        self.values = 0  # how many JSON values those fields hold
        self.choices = 1  # how many texts it has the engine generate
        self._query = parse_qsl(query, keep_blank_values=True)
        self._content = content
        self._members: dict[str, msgspec.Raw] | None = None  # all of a JSON object's, undecoded
        self._boundary = b""  # of a form
        if must_be_json or _may_be_read_as_object(content, content_type):
            self.content_type = "application/json"
            self._read_object()
        else:
            self._boundary = _boundary_of(content_type)

    @property
    def model(self) -> str:
        name = self.fields.get("model") or self._model_in_form() or dict(self._query).get("model", "")
        if not isinstance(name, str):
            raise bad_request("'model' must be a string.", "model")
        return name

    def query_for(self, model: str) -> str:
        """The query with this name for the model, and with its "?" unless it is empty."""
        pairs = []
        for key, value in self._query:
            if key == "model":
                value = model
            pairs.append((key, value))
        if not pairs:
            return ""
        return "?" + urlencode(pairs)

    def content_for(self, model: str, salts: Json) -> bytes:
        """The body with this name for the model. `salts` are fields that take the place of the client's."""
        if self._members is not None:
            return encode(self._members | {"model": model} | salts)
        if not self._boundary:
            return self._content
        parts = []
        for part in self._form_parts():
            found = _MODEL_PART.fullmatch(part)
            if found:
                part = found[1] + model.encode() + b"\r\n"
            parts.append(part)
        return self._boundary.join(parts)

    def refuse_media_urls(self) -> None:
        """Some engines would fetch any URL, or open any path. Plain words, such as a caption, name neither."""
        unvisited: list[tuple[object, bool]] = [(self.fields, False)]  # each value, and whether it stands for media
        while unvisited:
            value, is_media = unvisited.pop()
            if isinstance(value, dict):
                for key, member in value.items():
                    holds_media = bool(_MEDIA_KEY.fullmatch(key)) or (is_media and key == "url")
                    unvisited.append((member, holds_media))
            elif isinstance(value, list):
                unvisited += [(item, is_media) for item in value]
            elif is_media and isinstance(value, str) and not value.startswith("data:") and _PLACE.search(value):
                raise bad_request("On this route, an image, a video or a sound must be given as a data: URL.")

    def count_choices(self, most: int) -> None:
        """Sets `choices`, and refuses more than `most` for one prompt."""
        for_each_prompt = 1
        nested = self.fields.get("sampling_params")  # on engines' native routes: one object, or one for each prompt
        if not isinstance(nested, list):
            nested = [nested]
        for fields in (self.fields, *nested):
            for name in _COUNTS_OF_CHOICES:
                if isinstance(fields, dict) and fields.get(name) is not None:
                    for_each_prompt = max(for_each_prompt, _checked_count(name, fields[name], most))
        self.choices = for_each_prompt * self._count_prompts()

    def forget_texts(self) -> None:
        """Lets go of the decoded texts, which may take four times their size. The engine still gets them."""
        self.fields = {name: value for name, value in self.fields.items() if name not in _KEYS_OF_TEXTS}

    def drop(self, name: str) -> None:
        """Keeps a field of a JSON object from the engine."""
        assert self._members
        del self._members[name]

    def _count_prompts(self) -> int:
        """/v1/completions takes a list of prompts, each a text or a list of token ids."""
        prompt = self.fields.get("prompt")
        if isinstance(prompt, list):
            return max(sum(isinstance(each, str | list | dict) for each in prompt), 1)
        if prompt is None and self._members and "prompt" in self._members:  # It holds only ids, and was not decoded.
            return max(bytes(self._members["prompt"]).count(b"[") - 1, 1)
        return 1

    def _read_object(self) -> None:
        content = self._content.removeprefix(codecs.BOM_UTF8)
        check_size(content, "A body", marks=(b":",))
        try:
            self._members = _decode_members(content)
        except (ValueError, RecursionError):
            read_json(content)  # it names the cause
            raise
        checked = {}
        for key, raw in self._members.items():
            is_token_ids = key in _KEYS_OF_TOKEN_IDS and _ONLY_NUMBERS.fullmatch(raw)
            if not is_token_ids:
                checked[key] = raw
        self.fields, self.values = read_counted(encode(checked))

    def _form_parts(self) -> list[bytes]:
        if not self._boundary:
            return []
        return self._content.split(self._boundary, _MOST_PARTS)

    def _model_in_form(self) -> str:
        for part in self._form_parts():
            found = _MODEL_PART.fullmatch(part)
            if found:
                return found[2].decode(errors="replace")
        return ""


def _may_be_read_as_object(content: bytes, content_type: str) -> bool:
    """Whether an engine could find fields in this body. Python's servers also read JSON in UTF-16 and UTF-32."""
    if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return True
    is_called_json = not content_type or "json" in content_type.lower()
    return is_called_json and not json.detect_encoding(content).startswith("utf-8")


def _boundary_of(content_type: str) -> bytes:
    """What stands between the parts of a form, or nothing if this is not the type of one."""
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if not boundary:
        return b""
    return f"--{boundary}".encode()


def _checked_count(name: str, value: object, most: int) -> int:
    try:
        count = _as_count(value)
    except ValidationError:
        raise bad_request(f"'{name}' must be a whole number.", name) from None
    if count > most:
        raise bad_request(f"'{name}' may be at most {most}.", name)
    return count


class RelayedResponse(Response):
    """The engine's response, which is asked for while this one is being sent. `name` is the client's for the model."""

    def __init__(self, context: RequestContext, model: Model, name: str, path: str, body: RelayedBody) -> None:
        self.background = None  # FastAPI reads this of every response
        self._context = context
        self._model = model
        self._name = name
        self._path = path
        self._body = body
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._context.while_connected(self._ask_engine(send), receive)
        except ApiError as error:
            if not self._has_begun:
                raise
            self._context.log.record_failure(error)
            # A stream ends with an error frame. Any other body is left unfinished, which closes the connection.
            if self._context.log.stream:
                frame = b"\n\ndata: %s\n\n" % encode(error_document(error))
                await self._context.send_body({"type": "http.response.body", "body": frame})

    async def _ask_engine(self, send: Send) -> None:
        try:
            engine = await self._model.upstream.engine()
        except SetupError as error:
            raise unavailable_model(error) from None
        body = self._body
        await offload(0, lambda: engine.check_relayed(body.fields))
        if engine.jumps_queue(body.fields):
            body.drop(PRIORITY)
        salted = engine.capabilities.cache_salts
        if self._path in _ROUTES_WITHOUT_CACHE:
            salted = ()
        scope = cache_scope()
        content = await offload(
            body.size, lambda: body.content_for(engine.model, salt_fields(scope, body.fields, salted))
        )
        target = self._path + body.query_for(engine.model)
        method = self._context.log.method
        gives_json = self._path in RELAYED + _RELAYED_GETS
        async with engine.client.relay(method, target, content, body.content_type, gives_json=gives_json) as response:
            await self._pass_on(engine, response, send)

    async def _pass_on(self, engine: Engine, response: httpx.Response, send: Send) -> None:
        log = self._context.log
        content_type = response.headers.get("content-type", "")
        passing = ResponseFilter(
            content_type, engine.model, self._name, log.relayed_usage, hides_cache=engine.shares_cache
        )
        headers = [(name.lower(), value) for name, value in response.headers.raw if name.lower() in _PASSED_HEADERS]
        if passing.is_stream:
            headers.append((b"x-accel-buffering", b"no"))
        log.stream = passing.is_stream
        if response.status_code >= 400:
            log.engine_status = response.status_code
        self._has_begun = True
        await send({"type": "http.response.start", "status": response.status_code, "headers": headers})

        timeouts = self._model.config.timeouts
        timeout = timeouts.first_token
        while data := await response.extensions["body"].read(timeout):
            if log.first_token is None:
                log.record_first_token()
                timeout = timeouts.idle
            await self._context.send_body({"type": "http.response.body", "body": passing.feed(data), "more_body": True})
        if passing.is_stream and self._path in RELAYED and not passing.has_ending:
            raise EndedEarly
        await self._context.send_body({"type": "http.response.body", "body": passing.finish()})


class ResponseFilter:
    """Reads one relayed response as it passes: it puts the client's name for the model back, and notes the usage.

    With `hides_cache`, for owners who share the engine's prefix cache, it also hides how much of a prompt was there.

    It searches the bytes, since an answer of many embeddings is too large to decode. In JSON, a quote inside a string
    is escaped, so what looks like a key is one.
    """

    def __init__(
        self, content_type: str, engines_name: str, clients_name: str, usage: Usage, *, hides_cache: bool = False
    ) -> None:
        self.is_stream = "event-stream" in content_type
        self._is_json = "json" in content_type
        self._engines_name = re.compile(b'"model": ?' + re.escape(encode(engines_name)))
        self._clients_name = b'"model":' + encode(clients_name)
        self._usage = usage
        self._hides_cache = hides_cache
        self.has_ending = False  # a stream has said that it is finished, or has failed
        self._held = b""  # it may end with the start of a match

    def feed(self, data: bytes) -> bytes:
        """What can be sent now. A stream waits only for the end of a line, so no token is delayed."""
        if not (self.is_stream or self._is_json):
            return data
        data = self._engines_name.sub(lambda _: self._clients_name, self._held + data)
        if self._hides_cache:
            data = _CACHED_COUNT.sub(rb"\g<1>0", data)
            data = _LLAMACPP_PROGRESS.sub(rb"\g<1>{}", data)
        for key, count in _TOKEN_COUNT.findall(data):
            self._note_count(key, int(count))
        if self.is_stream and not self.has_ending:
            self.has_ending = bool(_ENDING.search(data))
        end_of_last_line = data.rfind(b"\n") + 1
        end = max(end_of_last_line, len(data) - _LONGEST_MATCH)
        self._held = data[end:]
        return data[:end]

    def finish(self) -> bytes:
        """What was still held back."""
        return self._held

    def _note_count(self, key: bytes, count: int) -> None:
        if key in (b"prompt_tokens", b"tokens_evaluated"):
            self._usage.prompt = count
        elif key == b"cached_tokens":
            self._usage.cached = count
        else:
            self._usage.completion = count
