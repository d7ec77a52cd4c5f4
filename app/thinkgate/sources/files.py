"""Finds a chat template, and the facts about its model that ship beside it.

`load_source` takes what an operator writes under `template:`, which is a file, a model's folder or a Hugging Face
repository. A folder and a repository are read by the same code, so they give the same source.

A model that ships an encoder in place of a template gets one from `encoders/`.

Whatever cannot be read is a `SetupError` that names the file and the cause. For a model that is left with no template,
the error says where to get one.
"""

import codecs
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct

from ..config.file import decode_saved
from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource, is_hub_id
from ..core.request import Sampling
from .encoders import Port, Tekken, Unreadable, mistral_port, port_of
from .gguf import MAX_METADATA, gguf_models, gguf_source, pick_gguf
from .tokenizer import flags_special_tokens, named_templates, tokenizer_source

log = logging.getLogger("thinkgate")

T = TypeVar("T")

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tekken.json")
# If an operator names one of these and it holds no template, then its folder is meant.
_STAND_FOR_THE_FOLDER = ("config.json", "generation_config.json", "special_tokens_map.json", *_TOKENIZER_FILES)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MAX_TEXT = 64 * 2**20  # bytes; it keeps a file of weights out of memory

SUPPLY_ONE = "Supply one with `template:` in the config, or with --template"

# Where to get a template for a model that ships none. docs/templates.md lists the same places.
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
}


def load_source(reference: str) -> TemplateSource:
    """The template that a path or a Hugging Face id stands for. A path that exists wins."""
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


def load_gguf(file_name: str) -> TemplateSource:
    """The template in a GGUF file of any name. Of any other file, only the first four bytes are read."""
    path = Path(file_name)
    try:
        if not path.is_file():
            raise SetupError(f"{path} is no file that the gateway can see")
        with path.open("rb") as file:
            return _from_gguf(file, file_name)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None


def _from_file(path: Path) -> TemplateSource:
    origin = str(path)
    suffix = path.suffix.lower()
    if suffix == ".gguf":
        return load_gguf(origin)
    if suffix != ".json":
        text = _read_text(path)
        if not text.strip():
            raise SetupError(f"{path} is empty")
        return _files_beside(path).source({"default": text})

    document = _read_json(path)
    templates = named_templates(document, origin)
    if templates:
        return _files_beside(path).source(templates, overrides=document)
    if path.name in _STAND_FOR_THE_FOLDER:
        return _from_folder(path.parent)
    raise SetupError(f"{path} has no chat_template key with a template in it")


def _from_folder(folder: Path) -> TemplateSource:
    files = _files_in(folder, str(folder))
    templates = files.templates()
    if templates:
        return files.source(templates)
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    models = gguf_models(names)
    if not models:
        return files.ported([path.relative_to(folder).as_posix() for path in folder.glob("encoding/*")] + names)
    if len(models) > 1:  # in a folder, unlike in a repository, they need not be one model
        raise SetupError(f"{folder} has several GGUF files; name one of them: {', '.join(models)}")
    return _from_file(folder / models[0])


@lru_cache(maxsize=256)
def _from_hub(reference: str) -> TemplateSource:
    """`reference` is `owner/name`, and may go on with `:quantization` and `@revision`."""
    from .hub import HubRepository  # imported late, since Hugging Face's client is slow to load

    model, _, revision = reference.partition("@")
    name, _, quantization = model.removesuffix(":latest").partition(":")
    origin = f"Hugging Face ({reference})"
    repository = HubRepository(name, revision or None)
    files = _ModelFiles(repository.path, origin)
    if not quantization:
        templates = files.templates()
        if templates:
            return files.source(templates)

    models = gguf_models(repository.names)
    try:
        if not quantization and not models:
            return files.ported(repository.names)
        chosen = pick_gguf(models, quantization, origin)
    except SetupError as error:
        if repository.outage:  # what the cache lacks, the hub may still have
            raise SetupError(f"{repository.outage}. Its cached part will not do: {error}") from None
        raise
    with repository.head(chosen, MAX_METADATA) as file:
        return _from_gguf(file, f"Hugging Face ({reference}, {chosen})")


def _from_gguf(file: BinaryIO, origin: str) -> TemplateSource:
    source = gguf_source(file, origin)
    if "{" not in source.text:  # it may be only the name of a template that is built into llama.cpp
        raise _no_template(origin, [])
    return source


def _no_template(origin: str, architectures: list[str], why_no_port: str = "") -> SetupError:
    lack = f"{origin} has no Jinja chat template"
    if why_no_port:
        lack += f", and none can be made from its encoder: {why_no_port}"
    urls = []
    for name in architectures:
        urls += PUBLIC_TEMPLATES.get(name, [])
    where = f"Public ones, for DeepSeek, Kimi, Mistral and others, are in {COLLECTION}"
    if urls:
        where = f"A public one for its architecture is at {' or '.join(urls)}"
    return SetupError(f"{lack}. {where} (download the file). {SUPPLY_ONE}")


class _AddedTokens(Struct):
    """All that is decoded of tokenizer.json. The vocabulary beside it can take tens of megabytes."""

    added_tokens: list[Json] | None = None


class _ModelFiles:
    """The files that transformers saves with a model, whether they are in a folder or on the hub.

    `locate` gives a file's path, or None if there is no such file.
    """

    def __init__(self, locate: Callable[[str], Path | None], origin: str) -> None:
        self._locate = locate
        self._origin = origin

    def templates(self) -> dict[str, str]:
        """The model's own templates, by name. One in a file of its own wins over one inside a JSON file."""
        in_own_files = {}
        for name, file in _TEMPLATE_FILES.items():
            text = self._text(file)
            if text:
                in_own_files[name] = text
        for holder in _TEMPLATE_HOLDERS:
            embedded = named_templates(self._document(holder), f"{holder} of {self._origin}")
            if embedded:
                return embedded | in_own_files
        return in_own_files

    def source(self, templates: Mapping[str, str], overrides: Json | None = None) -> TemplateSource:
        """The templates, with the facts about this model. `overrides` goes over the tokenizer's config."""
        config = self._document("special_tokens_map.json") | self._document("tokenizer_config.json")
        if overrides:
            config |= overrides
        if not flags_special_tokens(config):
            tokenizer = self._part_of_tokenizer("tokenizer.json", _AddedTokens)
            if tokenizer and tokenizer.added_tokens:
                config["added_tokens_decoder"] = tokenizer.added_tokens
        source = tokenizer_source(config, templates, self._origin)
        if self._tekken:
            source = source.with_control_ids(self._tekken.control_ids)
        return replace(source, sampling=self._sampling(), context_size=self._context_size())

    def ported(self, names: list[str]) -> TemplateSource:
        """The source for a model that has no template, and the files with these names."""
        try:
            port = self._port(names)
        except Unreadable as error:
            raise _no_template(self._origin, self._architectures(), str(error)) from None
        if port is None:
            raise _no_template(self._origin, self._architectures())
        source = self.source({"default": port.text})
        origin = f"the encoder {port.encoder} of {self._origin}"
        return replace(
            source, origin=origin, tokens={**source.tokens, **port.tokens}, is_port=True, joining=port.joining
        )

    def _port(self, names: list[str]) -> Port | None:
        if self._tekken:
            return mistral_port(self._tekken)
        return port_of(str(self._document("config.json").get("model_type")), names, self._text)

    def _text(self, name: str) -> str:
        """A file's text, or "" if there is no such file."""
        path = self._locate(name)
        if not path:
            return ""
        return _read_text(path)

    def _architectures(self) -> list[str]:
        names = self._document("config.json").get("architectures")
        if not isinstance(names, list):
            names = [names]
        return [str(name) for name in names]

    def _document(self, name: str) -> Json:
        """A JSON file's object, or {} if there is no such file."""
        path = self._locate(name)
        if not path:
            return {}
        return _read_json(path)

    @cached_property
    def _tekken(self) -> Tekken | None:
        return self._part_of_tokenizer("tekken.json", Tekken)

    def _part_of_tokenizer(self, name: str, part: type[T]) -> T | None:
        """What is needed of a file that holds a whole vocabulary. It is None if that is missing or cannot be read."""
        path = self._locate(name)
        if not path:
            return None
        try:
            return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=part)
        except (OSError, ValueError, msgspec.DecodeError) as error:  # a clone made without Git LFS has only a pointer
            log.warning("warning: %s cannot be read (%s), so not every special token is escaped.", path, error)
            return None

    def _sampling(self) -> Sampling:
        config = self._document("generation_config.json")
        where = f"generation_config.json of {self._origin}"
        try:
            sampling = msgspec.convert({key: config.get(key) for key in _SAMPLING}, Sampling, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"{where}: {error}") from None
        for key, value in sampling.given().items():
            if isinstance(value, float) and not math.isfinite(value):
                raise SetupError(f"{where}: {key} is {value}")
        return sampling

    def _context_size(self) -> int | None:
        """None if the config gives no usable size. The engine then keeps to its own."""
        config = self._document("config.json")
        for section in (config.get("text_config"), config):
            if not isinstance(section, dict):
                continue
            try:
                size = msgspec.convert(section.get("max_position_embeddings"), int, strict=False)
            except msgspec.ValidationError:
                continue
            if size > 0:
                return size
        return None


def _files_in(folder: Path, origin: str) -> _ModelFiles:
    def locate(name: str) -> Path | None:
        path = folder / name
        if path.is_file():
            return path
        return None

    return _ModelFiles(locate, origin)


def _files_beside(path: Path) -> _ModelFiles:
    """A template inside a model's folder goes with that model's files. Elsewhere a config.json may be anybody's."""
    if any((path.parent / name).is_file() for name in _TOKENIZER_FILES):
        return _files_in(path.parent, str(path))
    return _ModelFiles(lambda name: None, str(path))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    if len(data) == _MAX_TEXT:
        raise SetupError(f"{path} is too large to be a template or a config")
    return decode_saved(data, str(path)).replace("\r\n", "\n")


def _read_json(path: Path) -> Json:
    text = _read_text(path)
    if not text.strip():
        return {}
    try:
        document = json.loads(text)  # transformers writes Infinity, which msgspec refuses
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON: {error}") from None
    if not document:
        return {}
    if not isinstance(document, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return document
