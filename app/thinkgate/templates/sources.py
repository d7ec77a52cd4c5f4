"""Finds a template and the facts that ship beside it: in a file, a model folder or a Hugging Face repository."""

import json
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ..core.errors import SetupError
from ..core.json import Json
from ..core.sampling import Sampling
from ..core.template_source import TemplateSource, is_hub_id
from .tokenizer_config import named_templates, source_from_tokenizer_config, tokenizer_source

__all__ = ["SUPPLY_ONE", "load_source", "source_from_tokenizer_config"]

_TEMPLATE, _TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
_METADATA = ("tokenizer_config", "special_tokens_map", "chat_template", "generation_config", "config")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
SUPPLY_ONE = "Supply one with `template:` in the config, or with --template"


def load_source(reference: str) -> TemplateSource:
    path = Path(reference).expanduser()
    if path.is_file() and path.suffix != ".json":
        # A file inside a model folder goes with that model's tokens.
        return _read(path.parent, str(path), _text(path))
    if path.exists():
        return _read(path if path.is_dir() else path.parent, str(path))
    if not is_hub_id(reference):
        raise SetupError(f"{reference} does not exist")
    return _read(_download(reference), f"Hugging Face ({reference})")


@lru_cache(maxsize=256)
def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and often not needed

    files = [_TEMPLATE, _TOOL_TEMPLATE, *(f"{name}.json" for name in _METADATA)]
    name, _, revision = repository.partition("@")
    try:
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=files))
    except Exception as error:  # the hub's client raises errors of many unrelated kinds
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"'{repository}' is no file or folder, and Hugging Face did not give it: {reason}") from None


def _read(folder: Path, origin: str, text: str = "") -> TemplateSource:
    beside_tokenizer = (folder / "tokenizer_config.json").is_file() or not text
    tokenizer, token_map, processor, generation, model = (
        _json(folder / f"{name}.json") if beside_tokenizer else {} for name in _METADATA
    )
    templates = {"default": text}
    if not text:
        files = {"default": _text(folder / _TEMPLATE), "tool_use": _text(folder / _TOOL_TEMPLATE)}
        templates = named_templates(tokenizer, origin) or named_templates(processor, origin)
        templates |= {name: text for name, text in files.items() if text}
    if not templates:
        raise SetupError(f"{origin} has no Jinja chat template. {SUPPLY_ONE}")
    return replace(
        tokenizer_source(token_map | tokenizer, templates, origin),
        sampling=Sampling(**{key: generation.get(key) for key in _SAMPLING}),
        context_size=model.get("text_config", model).get("max_position_embeddings"),
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"{path} cannot be read as UTF-8 text: {error}") from None


def _json(path: Path) -> Json:
    try:
        document = json.loads(_text(path) or "{}")
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}") from None
    return document if isinstance(document, dict) else {}
