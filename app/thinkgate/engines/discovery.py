"""Asks a server what it is, and makes the `Engine` for one of its models.

This is the only module that knows every kind of engine. A server that would spoil prompts or replies with no error is
refused here, before it is sent any.
"""

from urllib.parse import quote, urlencode

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError
from .base import Engine
from .client import EngineClient
from .listing import LLAMA_SWAP, ListedModel, choose_model, list_models
from .llamacpp import LlamaCpp, is_llama_servers
from .lmdeploy import Lmdeploy
from .ollama import Ollama
from .sglang import Sglang
from .transformers import Transformers
from .trtllm import Trtllm
from .vllm import Vllm

ENGINES: dict[str, type[Engine]] = {
    engine.kind: engine for engine in (Vllm, Sglang, Lmdeploy, Trtllm, LlamaCpp, Ollama, Transformers, Engine)
}
_OLLAMA_AS_ANOTHER = (
    "this server is Ollama, which applies its own chat template to every prompt on /v1/completions, so each reply "
    "would be spoilt. Leave `engine:` out, or set it to ollama"
)
_MLX_LM = (
    "this server is mlx_lm.server, which takes reasoning and tool calls out of the text on /v1/completions, so they "
    "would be lost. Serve a GGUF file of the model with llama-server instead"
)
_NOT_PASSED_BY_LLAMA_SWAP = ("/tokenize", "/detokenize")


async def discover(client: EngineClient, name: str, config: ModelConfig) -> Engine:
    """The engine for the model with this name. What the configuration says wins over what the server does."""
    models = await list_models(client)
    by_root = None
    if not any(_kind_by_listing(model) for model in models.values()):
        by_root = await _kind_by_root(client)
    listed = choose_model(models, name, config.upstream_model)
    kind = ENGINES.get(config.engine) or _kind_by_listing(listed) or by_root
    if by_root is Ollama and kind is not Ollama:
        raise SetupError(_OLLAMA_AS_ANOTHER)
    if listed.owner == LLAMA_SWAP:
        client, is_llama_server = await _through_llama_swap(client, listed.id)
        if is_llama_server:
            kind = kind or LlamaCpp

    engine = (kind or Engine)(client, listed)
    await engine.discover()
    engine.configure(config.context_size, config.extra_body)
    engine.wants_text = config.token_ids == "never"
    return engine


def _kind_by_listing(listed: ListedModel) -> type[Engine] | None:
    for kind in ENGINES.values():
        if kind.recognises(listed):
            return kind
    return None


async def _kind_by_root(client: EngineClient) -> type[Engine] | None:
    """Finds Ollama, and refuses mlx_lm.server.

    Neither names itself in /v1/models, but each has its own answer to a request for "/".
    """
    try:
        root = await client.request("/")
    except ApiError:  # another server may do anything there
        return None
    if root.data == b"Ollama is running":
        return Ollama
    is_called_json = root.headers.get("content-type", "").startswith("application/json")
    if root.status == 404 and root.data == b"Not Found" and is_called_json:
        raise SetupError(_MLX_LM)
    return None


async def _through_llama_swap(client: EngineClient, model: str) -> tuple[EngineClient, bool]:
    """A client for all routes of the server behind one of llama-swap's models, and whether that is llama-server.

    llama-swap passes only some routes on by the model's name, and all of them under /upstream. Asking loads the model.
    """
    direct = f"/upstream/{quote(model)}"
    detours = {path: direct + path for path in _NOT_PASSED_BY_LLAMA_SWAP}
    for props in (f"/props?{urlencode({'model': model})}", f"{direct}/props"):  # Earlier releases lack the first.
        if is_llama_servers(await client.request_json(props, may_load=True)):
            return client.with_detours(detours | {"/props": props}), True
    return client.with_detours(detours), False
