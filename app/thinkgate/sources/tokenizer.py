"""Reads the templates and the special tokens in a tokenizer's config, in each shape that transformers has written."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# <|im_end|>, <｜User｜> and [INST], but not <think> or <table>, which are added tokens too and which people do write.
_CONTROL_SHAPE = re.compile(r"<[^<>]*[|｜][^<>]*>|\[/?[A-Z_]+\]")


def source_from_tokenizer_config(config: Json, origin: str) -> TemplateSource:
    """The source that a config alone gives. Its `text` is empty if the config holds no template."""
    return tokenizer_source(config, named_templates(config, origin), origin)


def tokenizer_source(config: Json, templates: Mapping[str, str], origin: str) -> TemplateSource:
    """A source with the config's tokens, and with those of the named templates that a chat uses."""
    if len(templates) > 1 and "default" not in templates:
        raise SetupError(f"{origin} has templates named {', '.join(templates)}, but none named default")
    text = templates.get("default") or next(iter(templates.values()), "")
    tool_text = templates.get("tool_use", "") if len(templates) > 1 else ""
    return TemplateSource(origin, text, tool_text, _named_tokens(config), tuple(dict.fromkeys(_special_tokens(config))))


def named_templates(document: Json, origin: str) -> dict[str, str]:
    """The templates under `chat_template`, by name. A lone string is named `default`."""
    value = document.get("chat_template") or {}
    if isinstance(value, dict) and "template" not in value:
        entries = [{"name": name, "template": text} for name, text in value.items()]
    else:
        entries = value if isinstance(value, list) else [value]
    templates = {}
    for entry in entries:
        match entry:
            case {"name": str(), "template": None | ""}:
                pass
            case {"name": str(), "template": str()}:
                templates[entry["name"]] = entry["template"]
            case str() if len(entries) == 1:
                templates["default"] = entry
            case _:
                shapes = "a string, a mapping of names to strings, or a list of objects with a name and a template"
                raise SetupError(f"{origin}: chat_template must be {shapes}")
    return templates


def flags_special_tokens(config: Json) -> bool:
    """Whether the config says which added tokens are special. transformers 5 leaves that to tokenizer.json."""
    return any(isinstance(token, dict) and "special" in token for token in _members(config.get("added_tokens_decoder")))


def _named_tokens(config: Json) -> dict[str, str]:
    """`bos_token` and the like. Null means that the model has none, and gives an empty text."""
    extra = config.get("extra_special_tokens")
    named = (extra if isinstance(extra, dict) else {}) | config
    texts = {key: "" if value is None else _text(value) for key, value in named.items() if key.endswith("_token")}
    return {key: text for key, text in texts.items() if text is not None}


def _special_tokens(config: Json) -> Iterator[str]:
    for token in _members(config.get("added_tokens_decoder")):
        if text := _text(token):
            flag = token.get("special") if isinstance(token, dict) else None
            if flag or (flag is None and _CONTROL_SHAPE.fullmatch(text)):
                yield text
    for key in _TOKEN_LISTS:
        yield from filter(None, map(_text, _members(config.get(key))))


def _members(group: Any) -> list[Any]:
    return list(group.values()) if isinstance(group, dict) else group if isinstance(group, list) else [group]


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
