"""A chat template as it is shipped. Files, the Hugging Face hub and some engines can each supply one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from .sampling import Sampling

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?|\w[\w.-]*)(@\S+)?")


@dataclass(frozen=True, slots=True)
class TemplateSource:
    """A template's text, and the facts about its model that came with it."""

    origin: str
    text: str
    tool_text: str = ""  # a second template, for requests with tools
    tokens: Mapping[str, str] = field(default_factory=dict, hash=False)  # bos_token and the like
    special_tokens: tuple[str, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    context_size: int | None = None


def is_hub_id(reference: str) -> bool:
    """Whether a reference that is no file or folder can name a repository, as `owner/name:quantization@revision`."""
    return bool(_HUB_ID.fullmatch(reference)) and not reference.lower().endswith((".jinja", ".json", ".gguf"))
