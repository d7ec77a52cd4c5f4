"""Asks a server what it is, and which of its models a name stands for."""

from dataclasses import replace

import httpx

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError
from .base import DEFAULT_MODEL, Engine, ListedModel, base_model, list_models
from .client import EngineClient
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
_MLX_LM = (
    "this server is mlx_lm.server, which takes reasoning and tool calls out of the text on /v1/completions, so they "
    "would be lost. Serve a GGUF file of the model with llama-server instead"
)


async def discover(client: EngineClient, name: str, config: ModelConfig) -> Engine:
    models = await list_models(client)
    if not any(kind.recognises(model) for kind in ENGINES.values() for model in models.values()):
        await _refuse_if_not_raw(client)
    listed = _choose(models, name, config.upstream_model)
    kind = ENGINES.get(config.engine) or next((kind for kind in ENGINES.values() if kind.recognises(listed)), Engine)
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


async def _refuse_if_not_raw(client: EngineClient) -> None:
    """Refuses the servers whose /v1/completions changes the text. Neither names itself, but each has its own root."""
    try:
        root = await client.request("/")
    except ApiError:  # another server may do anything there
        return
    if root.data == b"Ollama is running":
        raise SetupError(_OLLAMA)
    content_type = httpx.Headers(root.headers).get("content-type", "")
    if (root.status, root.data) == (404, b"Not Found") and content_type.startswith("application/json"):
        raise SetupError(_MLX_LM)
