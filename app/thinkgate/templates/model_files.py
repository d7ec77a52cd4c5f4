"""Makes a source of the files that transformers saves with a model, whether they are in a folder or on the hub."""

import codecs
import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from ..config.file import decode_saved
from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource
from ..core.request import Sampling
from .tokenizer_config import flags_special_tokens, named_templates, tokenizer_source

log = logging.getLogger("thinkgate")
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MAX_TEXT = 64 * 2**20  # bytes; it keeps a file of weights out of memory


class _AddedTokens(Struct):
    """All that is decoded of tokenizer.json. The vocabulary beside it can take tens of megabytes."""

    added_tokens: list[Json] | None = None


class ModelFiles:
    """A model's files. `locate` gives a file's path, or None if there is no such file."""

    def __init__(self, locate: Callable[[str], Path | None], origin: str) -> None:
        self._locate, self._origin = locate, origin

    def document(self, name: str) -> Json:
        return read_json(path) if (path := self._locate(name)) else {}

    def templates(self) -> dict[str, str]:
        """The model's own templates, by name. One in a file of its own wins over one inside a JSON file."""
        paths = {name: self._locate(file) for name, file in _TEMPLATE_FILES.items()}
        own = {name: text for name, path in paths.items() if path and (text := read_text(path))}
        for holder in _TEMPLATE_HOLDERS:
            if embedded := named_templates(self.document(holder), f"{holder} of {self._origin}"):
                return embedded | own
        return own

    def source(self, templates: Mapping[str, str], overrides: Json | None = None) -> TemplateSource:
        """The templates, with the facts about this model. `overrides` goes over the tokenizer's config."""
        config = self.document("special_tokens_map.json") | self.document("tokenizer_config.json") | (overrides or {})
        if not flags_special_tokens(config) and (added := self._added_tokens()):
            config["added_tokens_decoder"] = added
        source = tokenizer_source(config, templates, self._origin)
        return replace(source, sampling=self._sampling(), context_size=self._context_size())

    def _added_tokens(self) -> list[Json] | None:
        if not (path := self._locate("tokenizer.json")):
            return None
        try:
            return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_AddedTokens).added_tokens
        except (OSError, ValueError, msgspec.DecodeError) as error:  # a clone made without Git LFS has only a pointer
            log.warning("warning: %s cannot be read (%s), so not every special token is escaped.", path, error)
            return None

    def _sampling(self) -> Sampling:
        generation, where = self.document("generation_config.json"), f"generation_config.json of {self._origin}"
        try:
            sampling = msgspec.convert({key: generation.get(key) for key in _SAMPLING}, Sampling, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"{where}: {error}") from None
        for key, value in sampling.given().items():
            if isinstance(value, float) and not math.isfinite(value):
                raise SetupError(f"{where}: {key} is {value}")
        return sampling

    def _context_size(self) -> int | None:
        model = self.document("config.json")
        for section in (model.get("text_config"), model):
            with suppress(msgspec.ValidationError):  # then it is unknown, and the engine keeps its own limit
                size = section.get("max_position_embeddings") if isinstance(section, dict) else None
                if (size := msgspec.convert(size, int, strict=False)) > 0:
                    return size
        return None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(data) == _MAX_TEXT:
        raise SetupError(f"{path} is too large to be a template or a config")
    return decode_saved(data, str(path)).replace("\r\n", "\n")


def read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        document = json.loads(text) if text.strip() else None  # transformers writes Infinity, which msgspec refuses
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON: {error}") from None
    if document and not isinstance(document, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return document or {}
