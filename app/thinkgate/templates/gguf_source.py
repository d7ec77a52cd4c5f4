"""Picks a model's GGUF file as llama.cpp does, and makes a source of its metadata."""

import re
from collections.abc import Iterable
from typing import BinaryIO

import msgspec
from msgspec import Struct, field

from ..core.errors import SetupError
from ..core.prompt import TemplateSource
from ..core.request import Sampling
from .gguf import read_metadata
from .public import no_template

_CONTROL = 3  # a token's type
_TOKEN_IDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_USUAL_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
# Files that go beside a model, such as an image projector or a draft model, and the later parts of a split model.
_NO_MODEL = re.compile(r"(mmproj|imatrix|(mtp|dflash|eagle3|dspark)-)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$")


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


def gguf_models(names: Iterable[str]) -> list[str]:
    """The files that start with a model's metadata."""
    return [name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name)]


def pick_gguf(models: list[str], quantization: str, origin: str) -> str:
    for wanted in [quantization] if quantization else _USUAL_QUANTIZATIONS:
        for name in models:
            if re.search(rf"(^|[-./]){re.escape(wanted)}[-.]", name, re.IGNORECASE):
                return name
    if quantization:
        raise SetupError(f"{origin} has no GGUF file for {quantization}; it has {', '.join(models) or 'none at all'}")
    return models[0]


def gguf_source(file: BinaryIO, origin: str) -> TemplateSource:
    metadata = read_metadata(file, origin)
    try:
        fields = msgspec.convert(metadata, _GgufFields)
    except msgspec.ValidationError as error:
        raise SetupError(f"{origin} has GGUF metadata of the wrong type: {error}") from None
    if "{" not in fields.text:  # it may be only the name of a template that is built into llama.cpp
        raise no_template(origin)
    ids = {key: metadata.get(f"tokenizer.ggml.{name}_token_id") for key, name in _TOKEN_IDS.items()}
    context_size = metadata.get(f"{fields.architecture}.context_length")
    return TemplateSource(
        origin,
        fields.text,
        fields.tool_text,
        tokens={key: fields.tokens[at] for key, at in ids.items() if type(at) is int and 0 <= at < len(fields.tokens)},
        special_tokens=tuple(
            token for token, kind in zip(fields.tokens, fields.token_types, strict=False) if kind == _CONTROL and token
        ),
        sampling=Sampling(
            temperature=_as_typed(fields.temperature),
            top_p=_as_typed(fields.top_p),
            top_k=fields.top_k,
            min_p=_as_typed(fields.min_p),
            repetition_penalty=_as_typed(fields.repetition_penalty),
        ),
        context_size=context_size if type(context_size) is int and context_size > 0 else None,
    )


def _as_typed(number: float | None) -> float | None:
    """The number that was meant: 32 bits hold 0.6 as 0.6000000238."""
    return None if number is None else float(f"{number:.6g}")
