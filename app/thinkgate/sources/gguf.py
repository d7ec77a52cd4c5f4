"""Picks a model's GGUF file as llama.cpp does, and makes a source of its metadata.

Only the metadata at the start of a file is read, and only forward, so the file may be a download. No length in it is
trusted beyond `MAX_METADATA`. The `gguf` package would read it too, but needs numpy and a file on the disk, and takes
many seconds over a vocabulary.

The layout is little-endian:

    file      "GGUF", a 32-bit version, 64-bit counts of the tensors and of the entries, and then the entries
    entry     a key, which is a string; a 32-bit type; and a value of that type
    string    a 64-bit length, and UTF-8
    array     its items' 32-bit type, a 64-bit count, and the items
"""

import re
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct, field

from ..core.errors import SetupError
from ..core.prompt import TemplateSource
from ..core.request import Sampling

MAX_METADATA = 256 * 2**20  # bytes; the largest vocabularies take under a tenth of this
_MAX_DEPTH = 8  # of arrays inside arrays
_VERSIONS = (2, 3)

# The types of values. Each type of number has its letter for `struct`.
_UINT32 = 4
_STRING = 8
_ARRAY = 9
_UINT64 = 10
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_CONTROL = 3  # a token's type
_TOKEN_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_USUAL_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
# Files that go beside a model, such as an image projector or a draft model, and the later parts of a split model.
_NO_MODEL = re.compile(r"(mmproj|imatrix|(mtp|dflash|eagle3|dspark)-)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$")


def gguf_models(names: Iterable[str]) -> list[str]:
    """The files that start with a model's metadata."""
    return [name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name)]


def pick_gguf(models: list[str], quantization: str, origin: str) -> str:
    """The file of that quantization. If none is named, it is that of a usual one, or else the first."""
    wanted: tuple[str, ...] = _USUAL_QUANTIZATIONS
    if quantization:
        wanted = (quantization,)
    for each in wanted:
        for name in models:
            if re.search(rf"(^|[-./]){re.escape(each)}[-.]", name, re.IGNORECASE):
                return name
    if quantization:
        raise SetupError(f"{origin} has no GGUF file for {quantization}; it has {', '.join(models) or 'none at all'}")
    return models[0]


class _GgufFields(Struct):
    """The entries that matter here, with the types that they must have."""

    architecture: str = field(name="general.architecture", default="")
    text: str = field(name="tokenizer.chat_template", default="")
    tool_text: str = field(name="tokenizer.chat_template.tool_use", default="")
    tokens: list[str] = field(name="tokenizer.ggml.tokens", default=[])
    token_types: list[int] = field(name="tokenizer.ggml.token_type", default=[])
    temperature: float | None = field(name="general.sampling.temp", default=None)
    top_p: float | None = field(name="general.sampling.top_p", default=None)
    top_k: int | None = field(name="general.sampling.top_k", default=None)
    min_p: float | None = field(name="general.sampling.min_p", default=None)
    repetition_penalty: float | None = field(name="general.sampling.penalty_repeat", default=None)

    def control_tokens(self) -> tuple[str, ...]:
        typed = zip(self.tokens, self.token_types, strict=False)
        return tuple(token for token, kind in typed if token and kind == _CONTROL)

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=_as_typed(self.temperature),
            top_p=_as_typed(self.top_p),
            top_k=self.top_k,
            min_p=_as_typed(self.min_p),
            repetition_penalty=_as_typed(self.repetition_penalty),
        )


def gguf_source(file: BinaryIO, origin: str) -> TemplateSource:
    """The file's template and facts. The source's `text` is empty if the file has no template."""
    return source_from_metadata(read_metadata(file, origin), origin)


def source_from_metadata(metadata: dict[str, Any], origin: str) -> TemplateSource:
    """The same, from metadata that has been read, or that an engine hands out."""
    try:
        fields = msgspec.convert(metadata, _GgufFields)
    except msgspec.ValidationError as error:
        raise SetupError(f"{origin} has GGUF metadata of the wrong type: {error}") from None

    tokens = {}
    for key, name in _TOKEN_NAMES.items():
        token_id = metadata.get(f"tokenizer.ggml.{name}_token_id")
        if type(token_id) is int and 0 <= token_id < len(fields.tokens):
            tokens[key] = fields.tokens[token_id]
    context_size = metadata.get(f"{fields.architecture}.context_length")
    if type(context_size) is not int or context_size <= 0:
        context_size = None
    return TemplateSource(
        origin,
        fields.text,
        fields.tool_text,
        tokens=tokens,
        special_tokens=fields.control_tokens(),
        sampling=fields.sampling(),
        context_size=context_size,
    )


def _as_typed(number: float | None) -> float | None:
    """The number as its author typed it: 32 bits hold 0.6 as 0.6000000238."""
    if number is None:
        return None
    return float(f"{number:.6g}")


def read_metadata(file: BinaryIO, origin: str) -> dict[str, Any]:
    if file.read(4) != b"GGUF":
        raise SetupError(f"{origin} is not a GGUF file: it does not start with the letters GGUF")
    return _MetadataReader(file, origin).entries()


class _MetadataReader:
    """Reads what follows the letters "GGUF", and stops before the tensors."""

    def __init__(self, file: BinaryIO, origin: str) -> None:
        self._file = file
        self._origin = origin
        self._left = MAX_METADATA

    def entries(self) -> dict[str, Any]:
        version = self._number(_UINT32)
        if version not in _VERSIONS:
            raise SetupError(f"{self._origin} has GGUF version {version}; only little-endian versions 2 and 3 are read")
        self._number(_UINT64)  # the count of tensors
        entries = {}
        for _ in range(self._count()):
            key = self._string()
            kind = self._number(_UINT32)
            entries[key] = self._value(kind, depth=0)
        return entries

    def _value(self, kind: int, depth: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            return self._array(depth)
        return self._number(kind)

    def _array(self, depth: int) -> list[Any]:
        if depth == _MAX_DEPTH:
            raise self._damaged("its arrays are nested too deeply")
        kind = self._number(_UINT32)
        count = self._count()
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        return self._numbers(kind, count)

    def _string(self) -> str:
        length = int.from_bytes(self._bytes(8), "little")
        return self._bytes(length).decode(errors="replace")  # some tokens are not whole characters

    def _count(self) -> int:
        count: int = self._number(_UINT64)
        if count > self._left // 8:  # in memory, each value takes at least a pointer's 8 bytes
            raise self._damaged(f"it claims to hold {count} values")
        return count

    def _number(self, kind: int) -> Any:
        return self._numbers(kind, 1)[0]

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise self._damaged(f"it has a value of the unknown type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        data = self._bytes(struct.calcsize(layout))
        return list(struct.unpack(layout, data))

    def _bytes(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise self._damaged(f"its metadata claims to be over {MAX_METADATA // 2**20} MB")
        data = self._file.read(size)
        if len(data) < size:
            raise SetupError(f"{self._origin} is truncated: it ends inside its GGUF metadata")
        return data

    def _damaged(self, sign: str) -> SetupError:
        return SetupError(f"{self._origin} is a damaged GGUF file: {sign}")
