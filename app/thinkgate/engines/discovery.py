"""Asks a server what it is, and makes the `Engine` for one of its models.

This is the only module that knows every kind of engine. A server that would spoil prompts or replies with no error is
refused here, before it is sent any.
"""

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError
from .base import Engine
from .client import EngineClient
from .listing import ListedModel, choose_model, list_models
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
    """The engine for the model with this name. What the configuration says wins over what the server does."""
    models = await list_models(client)
    if not any(_recognised_kind(model) for model in models.values()):
        await _refuse_if_not_raw(client)
    listed = choose_model(models, name, config.upstream_model)
    kind = ENGINES.get(config.engine) or _recognised_kind(listed) or Engine
    engine = kind(client, listed)
    await engine.discover()
    if config.context_size:
        engine.context_size = config.context_size
    engine.extra_body = config.extra_body
    engine.wants_text = config.token_ids == "never"
    return engine


def _recognised_kind(listed: ListedModel) -> type[Engine] | None:
    for kind in ENGINES.values():
        if kind.recognises(listed):
            return kind
    return None


async def _refuse_if_not_raw(client: EngineClient) -> None:
    """Refuses the servers whose /v1/completions changes the text.

    Neither names itself in /v1/models, but each has its own answer to a request for "/".
    """
    try:
        root = await client.request("/")
    except ApiError:  # another server may do anything there
        return
    if root.data == b"Ollama is running":
        raise SetupError(_OLLAMA)
    is_called_json = root.headers.get("content-type", "").startswith("application/json")
    if root.status == 404 and root.data == b"Not Found" and is_called_json:
        raise SetupError(_MLX_LM)
