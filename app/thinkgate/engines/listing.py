"""Reads an engine's /v1/models, and chooses the entry that a model's name stands for.

Some engines answer any name with their base model. So where an engine has adapters, a name that it does not list is
refused: a misspelt adapter must never be served by the base model.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.errors import SetupError
from ..core.json import Json
from .client import EngineClient

DEFAULT_MODEL = "default"  # a name for an engine's base model, whatever the engine calls it
LLAMA_SWAP = "llama-swap"  # the owner of all that this proxy lists, whatever servers stand behind it


@dataclass(frozen=True, slots=True)
class ListedModel:
    """One entry of /v1/models. Servers differ in what they fill in, so only the id is certain."""

    id: str
    owner: str = ""
    root: str = ""  # the model's folder or Hugging Face id
    parent: str = ""  # an adapter's base model
    context_size: int | None = None
    status: str = field(default="", compare=False)  # such as "loaded", on servers that load models on demand

    @property
    def is_asleep(self) -> bool:
        """Whether any question about the model would make its server load it, and perhaps unload another."""
        if self.owner == LLAMA_SWAP:  # Its earlier releases give no status.
            return self.status != "loaded"
        return self.owner == "llamacpp" and self.status not in ("", "loaded")


async def list_models(client: EngineClient) -> dict[str, ListedModel]:
    """The models that the engine serves now, by id."""
    answer = await client.request_json("/v1/models", optional=False)
    entries = answer.get("data")
    if not isinstance(entries, list):
        return {}
    models = [_read_entry(entry) for entry in entries if isinstance(entry, dict)]
    if models and models[0].owner == "lmdeploy":  # it lists its adapters after its model, with nothing to mark them
        base, *adapters = models
        models = [base, *(replace(adapter, parent=base.id) for adapter in adapters)]
    return {model.id: model for model in models if model.id}


def listed_name(name: str, listed: Collection[str]) -> str:
    """A name as it is listed. Ollama lets its usual tag be left out."""
    tagged = f"{name}:latest"
    if name not in listed and tagged in listed:
        return tagged
    return name


def base_model(models: dict[str, ListedModel]) -> ListedModel | None:
    """The one model that all entries are adapters of, or other names for. None if the server has several."""
    bases = [model for model in models.values() if not model.parent]
    paths = {model.root or model.id for model in bases}
    if len(paths) != 1:
        return None
    return bases[0]


def choose_model(models: dict[str, ListedModel], name: str, upstream_model: str | None) -> ListedModel:
    """The entry for a model. An adapter's entry gets its base model's path and context size."""
    wanted = listed_name(upstream_model or name, models)
    if wanted in models:
        entry = models[wanted]
        parent = models.get(entry.parent, entry)
        return replace(entry, root=parent.root or parent.id, context_size=parent.context_size)

    base = base_model(models)
    has_adapters = any(model.parent for model in models.values())
    if upstream_model:
        _, _, adapter = upstream_model.rpartition(":")  # SGLang spells one as "base:adapter"
        if not has_adapters or adapter in models:
            first = next(iter(models.values()), ListedModel(""))
            return replace(base or first, id=upstream_model)
    if not models:
        return ListedModel(name)
    if base and (wanted == DEFAULT_MODEL or not has_adapters):
        return base
    raise SetupError(
        f"the engine has no model '{wanted}', and serves several ({', '.join(models)}). "
        "Choose one with `upstream_model:` in the config, or with --upstream-model"
    )


def _read_entry(entry: Json) -> ListedModel:
    size = entry.get("max_model_len") or _member(entry.get("meta"), "n_ctx")
    if not isinstance(size, int):
        size = None
    return ListedModel(
        id=_text(entry.get("id")),
        owner=_text(entry.get("owned_by")),
        root=_text(entry.get("root")),
        parent=_text(entry.get("parent")),
        context_size=size,
        status=_text(_member(entry.get("status"), "value")),
    )


def _member(value: object, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(key)
    return None


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return ""
