"""Asks a server what it is, and which of its models a name stands for."""

import httpx

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError
from .base import Engine
from .client import EngineClient
from .listing import choose_model, list_models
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
    listed = choose_model(models, name, config.upstream_model)
    kind = ENGINES.get(config.engine) or next((kind for kind in ENGINES.values() if kind.recognises(listed)), Engine)
    engine = kind(client, listed)
    await engine.discover()
    engine.context_size = config.context_size or engine.context_size
    engine.extra_body = config.extra_body
    return engine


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
