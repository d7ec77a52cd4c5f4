from ..core.request import Json
from .base import ALL_SAMPLING, KEEP_SPECIAL_TOKENS, Engine, EngineRequest, running_usage, same_names


class Trtllm(Engine):
    """It refuses any field that it does not know, and null in most that it does."""

    kind = "trtllm"
    sampling_names = same_names(*ALL_SAMPLING)
    constrains = has_logprobs = reduces_limit = True

    @classmethod
    def recognises(cls, listing: Json) -> bool:
        return listing.get("owned_by") == "tensorrt_llm"

    async def body(self, request: EngineRequest) -> Json:
        body = (
            self.common(request)
            | KEEP_SPECIAL_TOKENS
            | running_usage(request)
            | {"add_special_tokens": request.wants_bos}
        )
        if request.schema is not None:
            body["response_format"] = {"type": "json", "schema": request.schema}  # type json_schema may lose its schema
        return body
