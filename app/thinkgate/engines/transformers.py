"""`transformers serve`, which `--local` starts for a model that is no GGUF file.

- It always drops special tokens from its output, so it suits only models whose markers are ordinary text.
- It takes no constraint, and gives no log probabilities.
- Some sampling settings go in `generation_config`, which is JSON inside a string.
- Images go through its chat route. A model that it has loaded as a text model ignores them, with no error.
"""

import json
from collections.abc import Collection

from msgspec import structs

from ..core.completion import EngineRequest
from ..core.json import Json
from ..core.prompt import Prompt, TemplateSource
from .base import EngineCapabilities
from .chat_route import PRINT_FIRST_MESSAGE, ImagesThroughChat
from .listing import LLAMA_SWAP, ListedModel
from .own_fields import TRANSFORMERS

_IN_GENERATION_CONFIG = ("top_k", "min_p", "repetition_penalty")
_OTHERS_WITH_A_STATUS = (LLAMA_SWAP, "koboldcpp")
_LARGE_LIMIT = 32768  # tokens, where the context's size is not known; its own default is only 1,024


class Transformers(ImagesThroughChat):
    """A model on `transformers serve`."""

    kind = "transformers"
    capabilities = EngineCapabilities(
        # It reads frequency_penalty as a repetition penalty, which is another thing.
        ("temperature", "top_p", "seed", *_IN_GENERATION_CONFIG),
        own_fields=TRANSFORMERS,
    )
    template_fields = {"chat_template_kwargs": {"chat_template": PRINT_FIRST_MESSAGE}}

    @classmethod
    def recognises(cls, listed: ListedModel) -> bool:
        return bool(listed.status) and listed.owner not in _OTHERS_WITH_A_STATUS  # its owned_by is the model's owner

    def hidden_tokens(self, source: TemplateSource) -> Collection[str]:
        return source.special_tokens

    async def image_fault(self, sample: Prompt) -> str:
        """A model that cannot see would answer as if there were no image, so the image has to add tokens."""
        fault = await super().image_fault(sample)
        if fault:
            return fault
        with_image = await self.count(sample)
        without_image = await self.count(structs.replace(sample, images=()))
        if with_image == without_image:
            return "transformers has loaded it as a text model"
        return ""

    async def body(self, request: EngineRequest) -> Json:
        body = self.common_fields(request)
        body["prompt"] = await self.with_one_bos(request.prompt)
        body.setdefault("max_tokens", self.context_size or _LARGE_LIMIT)
        settings = {name: body.pop(name) for name in _IN_GENERATION_CONFIG if name in body}
        if body.get("temperature"):
            settings["do_sample"] = True
        if settings:
            body["generation_config"] = json.dumps(settings)
        return body
