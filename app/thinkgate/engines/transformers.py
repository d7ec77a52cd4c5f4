import json

from ..core.request import Json
from .base import Engine, EngineRequest, same_names

_IN_GENERATION_CONFIG = ("top_k", "min_p", "repetition_penalty")


class Transformers(Engine):
    kind = "transformers"
    # It reads frequency_penalty as a repetition penalty, which is another thing.
    sampling_names = same_names("temperature", "top_p", "seed", *_IN_GENERATION_CONFIG)
    shows_special_tokens = False

    @classmethod
    def recognises(cls, listing: Json) -> bool:
        return isinstance(listing.get("status"), dict)  # its owned_by is the model's owner

    async def body(self, request: EngineRequest) -> Json:
        body = self.common(request) | {"prompt": await self.with_one_bos(request)}
        body.setdefault("max_tokens", self.context_size or 32768)  # the default is 1,024
        settings = {name: body.pop(name) for name in _IN_GENERATION_CONFIG if name in body}
        if body.get("temperature"):
            settings["do_sample"] = True
        return body | {"generation_config": json.dumps(settings)} if settings else body
