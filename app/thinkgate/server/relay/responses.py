"""Reads a relayed response as it passes: it puts the client's name for the model back, and notes the usage.
Where owners share the engine's prefix cache, it also hides how much of the prompt was found there.

It searches the bytes, since an answer of many embeddings is too large to decode. In JSON, a quote inside a string is
escaped, so what looks like a key is one.
"""

import re

from msgspec.json import encode

from ...core.events import Usage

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
