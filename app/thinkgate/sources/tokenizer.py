"""Reads the templates and the special tokens in a tokenizer's config, in each shape that transformers has written.

The config may come from a file or from an engine, so this module opens no file.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# <|im_end|>, <｜User｜> and [INST], but not <think> or <table>, which are added tokens too and which people do write.
_CONTROL_SHAPE = re.compile(r"<[^<>]*[|｜][^<>]*>|\[/?[A-Z_]+\]")
_TEMPLATE_SHAPES = "a string, a mapping of names to strings, or a list of objects with a name and a template"


def source_from_tokenizer_config(config: Json, origin: str) -> TemplateSource:
    """The source that a config alone gives. Its `text` is empty if the config holds no template."""
    return tokenizer_source(config, named_templates(config, origin), origin)


def tokenizer_source(config: Json, templates: Mapping[str, str], origin: str) -> TemplateSource:
    """A source with the config's tokens, and with those of the named templates that a chat uses."""
    tool_text = ""
    if len(templates) > 1:
        if "default" not in templates:
            raise SetupError(f"{origin} has templates named {', '.join(templates)}, but none named default")
        tool_text = templates.get("tool_use", "")
    text = templates.get("default") or next(iter(templates.values()), "")  # a lone one may have any name
    special_tokens = tuple(dict.fromkeys(_special_tokens(config)))
    return TemplateSource(origin, text, tool_text, _named_tokens(config), special_tokens)


def named_templates(document: Json, origin: str) -> dict[str, str]:
    """The templates under `chat_template`, by name. A lone string is named `default`."""
    value = document.get("chat_template") or {}
    if isinstance(value, list):
        entries = value
    elif isinstance(value, dict) and "template" not in value:
        entries = [{"name": name, "template": text} for name, text in value.items()]
    else:
        entries = [value]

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
                raise SetupError(f"{origin}: chat_template must be {_TEMPLATE_SHAPES}")
    return templates


def flags_special_tokens(config: Json) -> bool:
    """Whether the config says which added tokens are special. transformers 5 leaves that to tokenizer.json."""
    added = _as_list(config.get("added_tokens_decoder"))
    return any(isinstance(token, dict) and "special" in token for token in added)


def _named_tokens(config: Json) -> dict[str, str]:
    """`bos_token` and the like. Null means that the model has none, and gives an empty text."""
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        config = extra | config
    tokens = {}
    for key, value in config.items():
        if not key.endswith("_token"):
            continue
        text = _text(value)
        if text is not None:
            tokens[key] = text
        elif value is None:
            tokens[key] = ""
    return tokens


def _special_tokens(config: Json) -> Iterator[str]:
    for token in _as_list(config.get("added_tokens_decoder")):
        text = _text(token)
        if text and _is_special(token, text):
            yield text
    for key in _TOKEN_LISTS:
        for token in _as_list(config.get(key)):
            text = _text(token)
            if text:
                yield text


def _is_special(token: Any, text: str) -> bool:
    """An added token that has no flag is judged by its shape."""
    if isinstance(token, dict) and token.get("special") is not None:
        return bool(token["special"])
    return bool(_CONTROL_SHAPE.fullmatch(text))


def _as_list(tokens: Any) -> list[Any]:
    if isinstance(tokens, dict):
        return list(tokens.values())
    if isinstance(tokens, list):
        return tokens
    return [tokens]


def _text(token: Any) -> str | None:
    """A token's text. A config gives either that or an object with the text under `content`."""
    if isinstance(token, dict):
        token = token.get("content")
    if isinstance(token, str):
        return token
    return None
