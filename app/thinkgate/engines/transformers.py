import json

from msgspec import structs

from ..core.completion import EngineRequest
from ..core.json import Json
from ..core.prompt import Prompt
from .base import EngineCapabilities
from .chat_route import PRINT_FIRST_MESSAGE, ImagesThroughChat
from .listing import ListedModel
from .own_fields import TRANSFORMERS

_IN_GENERATION_CONFIG = ("top_k", "min_p", "repetition_penalty")


class Transformers(ImagesThroughChat):
    """`transformers serve`."""

    kind = "transformers"
    # It reads frequency_penalty as a repetition penalty, which is another thing.
    capabilities = EngineCapabilities(
        ("temperature", "top_p", "seed", *_IN_GENERATION_CONFIG), own_fields=TRANSFORMERS, shows_special_tokens=False
    )
    template_fields = {"chat_template_kwargs": {"chat_template": PRINT_FIRST_MESSAGE}}

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return bool(listed.status)  # its owned_by is the model's owner

    async def image_fault(self, sample: Prompt) -> str:
        """A model that cannot see would answer as if there were no image, so the image has to add tokens."""
        if fault := await super().image_fault(sample):
            return fault
        with_image, without = await self.count(sample), await self.count(structs.replace(sample, images=()))
        return "transformers has loaded it as a text model" if with_image == without else ""

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request) | {"prompt": await self.with_one_bos(request.prompt)}
        body.setdefault("max_tokens", self.context_size or 32768)  # the default is 1,024
        settings = {name: body.pop(name) for name in _IN_GENERATION_CONFIG if name in body}
        if body.get("temperature"):
            settings["do_sample"] = True
        return body | {"generation_config": json.dumps(settings)} if settings else body
