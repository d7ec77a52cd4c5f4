import json

from ..core.completion import EngineRequest
from ..core.json import Json
from .base import Engine, EngineCapabilities
from .listing import ListedModel
from .own_fields import TRANSFORMERS

_IN_GENERATION_CONFIG = ("top_k", "min_p", "repetition_penalty")


class Transformers(Engine):
    """`transformers serve`."""

    kind = "transformers"
    # It reads frequency_penalty as a repetition penalty, which is another thing.
    capabilities = EngineCapabilities(
        ("temperature", "top_p", "seed", *_IN_GENERATION_CONFIG), own_fields=TRANSFORMERS, shows_special_tokens=False
    )

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return bool(listed.status)  # its owned_by is the model's owner

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | {"prompt": await self.with_one_bos(request.prompt)}
        body.setdefault("max_tokens", self.context_size or 32768)  # the default is 1,024
        settings = {name: body.pop(name) for name in _IN_GENERATION_CONFIG if name in body}
        if body.get("temperature"):
            settings["do_sample"] = True
        return body | {"generation_config": json.dumps(settings)} if settings else body
