"""Finds a template and the facts that ship beside it: in a file, a model folder or a Hugging Face repository."""

import os
from functools import lru_cache
from pathlib import Path

from ..core.errors import SetupError
from ..core.prompt import TemplateSource, is_hub_id
from .gguf import MAX_METADATA
from .gguf_source import gguf_models, gguf_source, pick_gguf
from .model_files import ModelFiles, read_json, read_text
from .public import SUPPLY_ONE, no_template
from .tokenizer_config import named_templates, source_from_tokenizer_config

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
            return gguf_source(file, origin)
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


def _files_in(folder: Path, origin: str) -> ModelFiles:
    return ModelFiles(lambda name: folder / name if (folder / name).is_file() else None, origin)


@lru_cache(maxsize=256)
def _from_hub(reference: str) -> TemplateSource:
    from ..hub.repository import HubRepository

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
        return gguf_source(file, f"Hugging Face ({reference}, {chosen})")
