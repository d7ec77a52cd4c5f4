"""Finds a template and the facts that ship beside it: in a file, a model folder or a Hugging Face repository."""

import codecs
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from ..config.file import decode_saved
from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource, is_hub_id
from ..core.request import Sampling
from .gguf import MAX_METADATA, gguf_models, gguf_source, pick_gguf
from .tokenizer import flags_special_tokens, named_templates, source_from_tokenizer_config, tokenizer_source

# Where to get a template for a model that ships none. docs/templates.md lists the same places.

SUPPLY_ONE = "Supply one with `template:` in the config, or with --template"
COLLECTION = "https://github.com/ggml-org/llama.cpp/tree/master/models/templates"
_LLAMA_CPP = "https://github.com/ggml-org/llama.cpp/raw/master/models/templates"
_TRL = "https://github.com/huggingface/trl/raw/v1.20.0/trl/chat_templates"

# By the name under `architectures` in config.json. One architecture may cover releases whose templates differ.
PUBLIC_TEMPLATES = {
    "DeepseekV32ForCausalLM": [f"{_LLAMA_CPP}/deepseek-ai-DeepSeek-V3.2.jinja"],
    "DeepseekV4ForCausalLM": [
        f"{_LLAMA_CPP}/deepseek-ai-DeepSeek-V4.jinja",
        f"{_LLAMA_CPP}/deepseek-ai-DeepSeek-V4-Flash-0731.jinja",
    ],
    "DeepseekV41ForCausalLM": [f"{_TRL}/deepseekv4_1_flash.jinja"],
    "KimiK3ForConditionalGeneration": [f"{_LLAMA_CPP}/Kimi-K3.jinja"],
    "InklingForConditionalGeneration": [f"{_LLAMA_CPP}/thinkingmachines-Inkling.jinja"],
    "Inkling2ForConditionalGeneration": [f"{_LLAMA_CPP}/thinkingmachines-Inkling-2-Small.jinja"],
}


def no_template(origin: str, architectures: object = None) -> SetupError:
    names = architectures if isinstance(architectures, list) else [architectures]
    urls = [url for name in names for url in PUBLIC_TEMPLATES.get(str(name), ())]
    where = f"Public ones, for DeepSeek, Kimi, Mistral and others, are in {COLLECTION}"
    if urls:
        where = f"A public one for its architecture is at {' or '.join(urls)}"
    return SetupError(f"{origin} has no Jinja chat template. {where} (download the file). {SUPPLY_ONE}")


# Makes a source of the files that transformers saves with a model, whether they are in a folder or on the hub.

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


__all__ = ["SUPPLY_ONE", "load_source", "source_from_tokenizer_config"]

_STAND_FOR_THE_FOLDER = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def load_source(reference: str) -> TemplateSource:
    path = Path(os.path.expanduser(reference))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    try:
        if path.is_dir():
            return _from_folder(path)
        if path.exists():
            return _from_file(path)
    except OSError as error:
        raise SetupError(f"{error.filename or path}: {error.strerror}") from None
    if is_hub_id(reference):
        return _from_hub(reference)
    if "://" in reference:
        raise SetupError(f"{reference} is a URL; download the file and give its path, or give a Hugging Face id")
    raise SetupError(f"{reference} does not exist")


def _from_file(path: Path) -> TemplateSource:
    origin, suffix, document = str(path), path.suffix.lower(), {}
    if suffix == ".gguf":
        with path.open("rb") as file:
            return _from_gguf(file, origin)
    if suffix == ".json":
        document = read_json(path)
        if not (templates := named_templates(document, origin)):
            if path.name in _STAND_FOR_THE_FOLDER:
                return _from_folder(path.parent)
            raise SetupError(f"{path} has no chat_template key with a template in it")
    elif (text := read_text(path)).strip():
        templates = {"default": text}
    else:
        raise SetupError(f"{path} is empty")
    # A file inside a model folder goes with that model's tokens. Elsewhere a config.json may be anybody's.
    in_model = any((path.parent / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json"))
    files = _files_in(path.parent, origin) if in_model else ModelFiles(lambda name: None, origin)
    return files.source(templates, document)


def _from_folder(folder: Path) -> TemplateSource:
    files = _files_in(folder, str(folder))
    if templates := files.templates():
        return files.source(templates)
    match gguf_models(sorted(path.name for path in folder.iterdir() if path.is_file())):
        case []:
            raise no_template(str(folder), files.document("config.json").get("architectures"))
        case [name]:
            return _from_file(folder / name)
        case names:  # in a folder, unlike in a repository, they need not be one model
            raise SetupError(f"{folder} has several GGUF files; name one of them: {', '.join(names)}")


def _from_gguf(file: BinaryIO, origin: str) -> TemplateSource:
    source = gguf_source(file, origin)
    if "{" not in source.text:  # it may be only the name of a template that is built into llama.cpp
        raise no_template(origin)
    return source


def _files_in(folder: Path, origin: str) -> ModelFiles:
    return ModelFiles(lambda name: folder / name if (folder / name).is_file() else None, origin)


@lru_cache(maxsize=256)
def _from_hub(reference: str) -> TemplateSource:
    from .hub import HubRepository

    model, _, revision = reference.partition("@")
    name, _, quantization = model.removesuffix(":latest").partition(":")
    repository, origin = HubRepository(name, revision or None), f"Hugging Face ({reference})"
    files, models = ModelFiles(repository.path, origin), gguf_models(repository.names)
    if not quantization and (templates := files.templates()):
        return files.source(templates)
    try:
        if not quantization and not models:
            raise no_template(origin, files.document("config.json").get("architectures"))
        chosen = pick_gguf(models, quantization, origin)
    except SetupError as error:
        if repository.outage:  # what the cache lacks, the hub may still have
            raise SetupError(f"{repository.outage}. Its cached part will not do: {error}") from None
        raise
    with repository.head(chosen, MAX_METADATA) as file:
        return _from_gguf(file, f"Hugging Face ({reference}, {chosen})")
