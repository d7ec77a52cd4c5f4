from ..core.completion import EngineRequest
from ..core.json import Json
from ..core.prompt import Prompt
from .base import KEEP_SPECIAL_TOKENS, Engine, EngineCapabilities


class Lmdeploy(Engine):
    """LMDeploy's api_server."""

    kind = "lmdeploy"
    # It accepts the other penalties, but they have no effect.
    capabilities = EngineCapabilities(
        ("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty"), reduces_limit=True
    )

    async def body(self, request: EngineRequest) -> Json:
        # It removes a doubled BOS itself. A null limit means none, where leaving it out once meant 16.
        return self.common_fields(request) | KEEP_SPECIAL_TOKENS | {"max_tokens": request.max_tokens}

    async def count(self, prompt: Prompt) -> int | None:
        question = {"input": prompt.text.removeprefix(prompt.bos), "add_bos": True}
        return (await self.client.request_json("/v1/encode", question)).get("length") or await super().count(prompt)
