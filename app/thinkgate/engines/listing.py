"""Reads an engine's /v1/models."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..core.errors import SetupError
from ..core.json import Json
from .client import EngineClient

DEFAULT_MODEL = "default"  # a name for an engine's base model, whatever the engine calls it


@dataclass(frozen=True, slots=True)
class ListedModel:
    """One entry of /v1/models. Servers differ in what they fill in, so only the id is certain."""

    id: str
    owner: str = ""
    root: str = ""  # the model's folder or Hugging Face id
    parent: str = ""  # an adapter's base model
    context_size: int | None = None
    status: str = field(default="", compare=False)  # such as "loaded", on servers that load models on demand


async def list_models(client: EngineClient) -> dict[str, ListedModel]:
    entries = (await client.request_json("/v1/models", optional=False)).get("data")
    models = [_read(entry) for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    if models and models[0].owner == "lmdeploy":  # it lists its adapters after its model, with nothing to mark them
        models[1:] = [replace(adapter, parent=models[0].id) for adapter in models[1:]]
    return {model.id: model for model in models if model.id}


def base_model(models: dict[str, ListedModel]) -> ListedModel | None:
    """The one model that all entries are adapters of, or other names for. None if the server has several."""
    bases = [model for model in models.values() if not model.parent]
    return bases[0] if len({model.root or model.id for model in bases}) == 1 else None


def _read(entry: Json) -> ListedModel:
    size = entry.get("max_model_len") or _member(entry.get("meta"), "n_ctx")
    return ListedModel(
        id=_text(entry.get("id")),
        owner=_text(entry.get("owned_by")),
        root=_text(entry.get("root")),
        parent=_text(entry.get("parent")),
        context_size=size if isinstance(size, int) else None,
        status=_text(_member(entry.get("status"), "value")),
    )


def _member(value: object, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def choose_model(models: dict[str, ListedModel], name: str, upstream_model: str | None) -> ListedModel:
    """The entry for a model. An adapter's has its base model's path and context size."""
    wanted, base = upstream_model or name, base_model(models)
    if entry := models.get(wanted):
        parent = models.get(entry.parent, entry)
        return replace(entry, root=parent.root or parent.id, context_size=parent.context_size)
    # Some engines answer any name with their base model, which must not pass for a misspelt adapter.
    has_adapters = any(model.parent for model in models.values())
    if upstream_model and (not has_adapters or upstream_model.rpartition(":")[2] in models):
        return replace(base or next(iter(models.values()), ListedModel("")), id=upstream_model)
    if not models or (base and (wanted == DEFAULT_MODEL or not has_adapters)):
        return base or ListedModel(name)
    raise SetupError(
        f"the engine has no model '{wanted}', and serves several ({', '.join(models)}). "
        "Choose one with `upstream_model:` in the config, or with --upstream-model"
    )
