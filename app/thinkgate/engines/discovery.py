"""Asks a server what it is, and which of its models a name stands for."""

from dataclasses import replace

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError
from .base import Engine
from .http.client import EngineClient
from .listing import DEFAULT_MODEL, ListedModel, base_model, list_models
from .llamacpp import LlamaCpp
from .lmdeploy import Lmdeploy
from .sglang import Sglang
from .transformers import Transformers
from .trtllm import Trtllm
from .vllm import Vllm

ENGINES: dict[str, type[Engine]] = {
    engine.kind: engine for engine in (Vllm, Sglang, Lmdeploy, Trtllm, LlamaCpp, Transformers, Engine)
}
_OLLAMA = (
    "this server is Ollama, which applies its own chat template to every prompt on /v1/completions, so each reply "
    "would be spoilt. Serve the model's GGUF file with llama-server instead"
)


async def discover(client: EngineClient, name: str, config: ModelConfig) -> Engine:
    listed = _choose(await list_models(client), name, config.upstream_model)
    kind = ENGINES.get(config.engine) or next((kind for kind in ENGINES.values() if kind.recognises(listed)), Engine)
    if not any(other.recognises(listed) for other in ENGINES.values()) and await _is_ollama(client):
        raise SetupError(_OLLAMA)
    engine = kind(client, listed)
    await engine.discover()
    engine.context_size = config.context_size or engine.context_size
    engine.extra_body = config.extra_body
    return engine


def _choose(models: dict[str, ListedModel], name: str, upstream_model: str | None) -> ListedModel:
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


async def _is_ollama(client: EngineClient) -> bool:
    try:
        return await client.request_bytes("/") == b"Ollama is running"
    except ApiError:  # another server may do anything at its root
        return False
