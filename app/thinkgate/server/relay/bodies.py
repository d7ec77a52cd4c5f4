"""Checks a request that is relayed, finds the model's name in it, and puts the engine's name for it there."""

import codecs
import json
import re
from email.message import Message
from urllib.parse import parse_qsl, urlencode

import msgspec
from pydantic import TypeAdapter, ValidationError

from ...core.errors import bad_request
from ...core.json import Json, check_size
from ...dialects.base import read_counted, read_json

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
