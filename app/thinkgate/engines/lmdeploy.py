from ..core.request import Json
from .base import KEEP_SPECIAL_TOKENS, Engine, EngineRequest, same_names


class Lmdeploy(Engine):
    kind = "lmdeploy"
    # It accepts the other penalties, but they have no effect.
    sampling_names = same_names("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty")
    reduces_limit = True

    async def body(self, request: EngineRequest) -> Json:
        # It removes a doubled BOS itself. A null limit means none, where leaving it out once meant 16.
        return self.common(request) | KEEP_SPECIAL_TOKENS | {"max_tokens": request.max_tokens}

    async def count(self, request: EngineRequest) -> int:
        question = {"input": request.prompt.removeprefix(request.bos), "add_bos": True}
        return int(
            (await self.client.request_json("/v1/encode", question)).get("length") or await super().count(request)
        )
