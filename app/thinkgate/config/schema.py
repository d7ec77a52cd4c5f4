"""The configuration's schema, which a file and the command line's flags both go through.

docs/configuration.md describes each key. A configuration is frozen, and an unknown key in it is an error. The message
of a check here is shown to the operator after the key's name, so none repeats a value that may be a secret.
"""

import re
from contextlib import suppress
from ipaddress import ip_network
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    SecretStr,
    Tag,
    ValidationInfo,
)

from thinkgate_parsers import Format
from thinkgate_parsers.integration import MarkerPair, format_name

from ..core.request import SamplingFields

EVERY_MODEL = "*"  # As a model's name, this stands for each model that the engine lists.
MB = 2**20

EngineKind = Literal["auto", "vllm", "lmdeploy", "trtllm", "llamacpp", "sglang", "ollama", "transformers", "generic"]
Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Megabytes = Annotated[float, Field(gt=0)]
Hours = Annotated[float, Field(gt=0)]
Days = Annotated[float, Field(gt=0)]

# These tags tell the branches of a union apart, and are left out of error messages.
WORD = "<word>"
MAPPING = "<mapping>"

_LONGEST_KEY_NAME = 64
_OWN_ROUTES = re.compile(
    r"(/v1)?/(chat/completions(/render)?|(responses|messages|models|traces|inspector)(/.*)?)"
    r"|/(health|ready|metrics|inspect|openapi.json)"
)


# The checks of single values. Each gives the value in its normal form, or raises.


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    is_http = parts.scheme in ("http", "https") and bool(parts.hostname)
    if not is_http or parts.port == 0 or re.search(r"\s", url):
        raise ValueError("expected a URL such as http://127.0.0.1:8000")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("the URL must hold no credentials and no query; give a key with upstream_key")
    return url.rstrip("/").removesuffix("/v1")


def _one_url(url: object) -> object:
    if isinstance(url, list):
        raise ValueError("expected one URL; for several engines, give that of a router (docs/deployment.md has how)")
    return url


def _key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return key


def _key_name(name: str) -> str:
    name = name.strip()
    if not 1 <= len(name) <= _LONGEST_KEY_NAME or not name.isprintable():
        raise ValueError(f"a key's name must have 1 to {_LONGEST_KEY_NAME} printable characters")
    return name


def _store_url(url: str) -> str:
    if "://" in url and urlsplit(url).scheme not in ("redis", "rediss", "unix"):
        raise ValueError("expected a file path, a redis:// URL or none")
    return url


def _extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    for name in ("model", "prompt", "messages", "stream", "stream_options", "n", "stop", "echo"):
        if name in fields:
            raise ValueError(f"'{name}' is the gateway's to set")
    if "max_tokens" in fields:
        raise ValueError("give 'max_tokens' beside extra_body")
    for name in SamplingFields.model_fields:
        if name in fields:
            raise ValueError(f"give '{name}' under sampling")
    return fields


def _host(entry: str) -> str:
    """An entry of `image_hosts`. A bare address becomes a network of one, so every network has a slash."""
    with suppress(ValueError):
        return str(ip_network(entry.strip("[]"), strict=False))
    if not re.fullmatch(r"([\w-]+(\.[\w-]+)*|\[[\da-fA-F:]+\])(:\d{1,5})?", entry, re.ASCII):
        raise ValueError("expected a host such as cdn.example.com, with or without a port, or a network: 10.0.0.0/8")
    return entry.lower()


def _route(path: str) -> str:
    if not re.fullmatch(r"(/[\w~-][\w.~:-]*)+", path, re.ASCII):
        raise ValueError("expected one exact path, such as /v1/audio/speech")
    if _OWN_ROUTES.fullmatch(path):
        raise ValueError(f"the gateway serves {path} itself")
    return path


def _parser_name(name: str) -> str:
    if name == "auto":
        return name
    return format_name(name)


def _shape(value: object) -> str:
    """Which branch of a union a value is meant for, so that only that branch's errors are shown."""
    if isinstance(value, str):
        return WORD
    return MAPPING


def _not_left_empty(value: object) -> object:
    """A key with no value is null in YAML. For a restriction, that must not pass for having none."""
    if value is None:
        raise ValueError("it has no value; give it one, or leave it out")
    return value


Key = Annotated[SecretStr, AfterValidator(_key)]
_Names = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
_ParserWord = Annotated[str, AfterValidator(_parser_name), Tag(WORD)]
_ParserMapping = Annotated[Format, Tag(MAPPING)]
_ReasoningWord = Annotated[Literal["auto", "none"], Tag(WORD)]
_ReasoningMapping = Annotated[MarkerPair, Tag(MAPPING)]


# The sections.


class Settings(BaseModel):
    """A section of the configuration. An unknown key in it is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class SamplingDefaults(Settings, SamplingFields):
    """A model's `sampling`."""


class Timeouts(Settings):
    """How long to wait for a model's engine."""

    connect: Seconds = 10
    first_token: Seconds = 600
    idle: Seconds = 300


class ModelConfig(Settings):
    """One entry under `models`."""

    upstream: Annotated[str, BeforeValidator(_one_url), AfterValidator(_base_url)]
    upstream_model: str | None = None
    upstream_key: Key | None = None
    upstream_ca: str | None = None
    aliases: list[Annotated[str, Field(min_length=1)]] = []
    passthrough: list[Annotated[str, AfterValidator(_route)]] = []
    image_hosts: list[Annotated[str, AfterValidator(_host)]] = []
    image_placeholder: str | None = Field(default=None, min_length=3)
    engine: EngineKind = "auto"
    template: str | None = None
    template_kwargs: dict[str, Any] = {}
    extra_body: Annotated[dict[str, Any], AfterValidator(_extra_body)] = {}
    parser: Annotated[_ParserWord | _ParserMapping, Discriminator(_shape)] = "auto"
    reasoning: Annotated[_ReasoningWord | _ReasoningMapping, Discriminator(_shape)] = "auto"
    tool_calls: Literal["incremental", "whole"] | None = None  # None leaves it to the API of each request
    recover: bool = True
    strict_tools: Literal["requested", "all", "none"] = "requested"
    escape_markers: bool = True
    context_size: Count | None = None
    max_tokens: Count | None = None
    thinking_budget: int | None = Field(default=None, ge=0)
    break_loops: bool = True
    token_ids: Literal["auto", "never"] = "auto"
    invalid_output: Literal["error", "return"] = "error"
    sampling: SamplingDefaults = SamplingDefaults()
    timeouts: Timeouts = Timeouts()


def _distinct_names(models: dict[str, ModelConfig]) -> dict[str, ModelConfig]:
    stands_for = {name: name for name in models}
    for name, model in models.items():
        for alias in model.aliases:
            meant = stands_for.setdefault(alias, name)
            if meant != name:
                raise ValueError(f"'{alias}' cannot be an alias of {name}, since it stands for {meant}")
    return models


class Limits(Settings):
    """The sizes and counts that the gateway refuses to go beyond."""

    body_mb: Megabytes = 64
    reply_mb: Megabytes = 32
    frame_mb: Megabytes = 16
    image_mb: Megabytes = 20
    images: Count = 256
    choices: Count = 128
    concurrent_requests: Count | None = None
    in_flight_mb: Megabytes | None = None
    client_seconds: Seconds = 60

    @property
    def in_flight_bytes(self) -> int:
        """By default there is room for four of the largest bodies, and for no less than 256 MB."""
        megabytes = self.in_flight_mb or max(256, 4 * self.body_mb)
        return int(megabytes * MB)


class StoreConfig(Settings):
    """Where responses and remembered reasoning are stored, and for how long."""

    url: Annotated[str, AfterValidator(_store_url)] | None = Field(default=None, repr=False)
    retention_days: Days = 30
    max_mb: Megabytes = 1024
    reasoning_hours: Hours = 12
    reasoning_mb: Megabytes = 256


class TraceConfig(Settings):
    """Which requests are recorded, and for how long."""

    keep: Literal["none", "failures", "all"]
    retention_days: Days = 7
    max_mb: Megabytes = 256


class ApiKey(Settings):
    """A key that clients may send. Several keys may have one name, as they do while one replaces another."""

    key: Key
    name: Annotated[str, AfterValidator(_key_name)] | None = None
    models: Annotated[_Names | None, BeforeValidator(_not_left_empty)] = None  # None is all
    concurrent_requests: Count | None = None

    @property
    def is_limited(self) -> bool:
        return bool(self.models or self.concurrent_requests)


def _one_meaning_each(keys: list[ApiKey]) -> list[ApiKey]:
    """A key may be listed twice, but not with two names or two sets of limits."""
    names: dict[SecretStr, str] = {}
    limited: dict[SecretStr, ApiKey] = {}
    for key in keys:
        if key.name and names.setdefault(key.key, key.name) != key.name:
            raise ValueError(f"{names[key.key]} and {key.name} have the same key")
        if key.is_limited and limited.setdefault(key.key, key) != key:
            raise ValueError("one key is listed twice, with different settings")
    return keys


def _name_known_models(keys: list[ApiKey], info: ValidationInfo) -> list[ApiKey]:
    """With a "*" entry, a key may name any model, since its engine may come to list it."""
    models: dict[str, ModelConfig] | None = info.data.get("models")
    if models is None or EVERY_MODEL in models:
        return keys
    known = set(models).union(*(model.aliases for model in models.values()))
    for key in keys:
        for name in key.models or ():
            if name not in known:
                whose = key.name or "a key"
                raise ValueError(f"{whose} may use '{name}', which is not one of the models: {', '.join(models)}")
    return keys


def _no_api_key(key: SecretStr, info: ValidationInfo) -> SecretStr:
    if any(key == each.key for each in info.data.get("api_keys", ())):
        raise ValueError("it is for /metrics alone, so it cannot be one of api_keys too")
    return key


def _short_for(key: str) -> BeforeValidator:
    """Lets one word stand for a section that has only this key."""

    def expand(value: object) -> object:
        if isinstance(value, str):
            return {key: value}
        return value

    return BeforeValidator(expand)


class Config(Settings):
    """The whole configuration."""

    models: Annotated[dict[str, ModelConfig], AfterValidator(_distinct_names)] = Field(min_length=1)
    api_keys: Annotated[
        list[Annotated[ApiKey, _short_for("key")]],
        AfterValidator(_one_meaning_each),
        AfterValidator(_name_known_models),
    ] = []
    metrics_key: Annotated[Key | None, BeforeValidator(_not_left_empty), AfterValidator(_no_api_key)] = None
    no_auth: bool = False
    cors_origins: list[str] = []
    reasoning_field: Literal["reasoning_content", "reasoning", "both"] = "reasoning_content"
    responses_reasoning: Literal["both", "summary"] = "both"
    remember_reasoning: bool = True
    store: Annotated[StoreConfig, _short_for("url")] = StoreConfig()
    traces: Annotated[TraceConfig, _short_for("keep")] = TraceConfig(keep="none")
    limits: Limits = Limits()
    heartbeat: Seconds = 10
    shutdown_grace: Seconds = 30
    inspector: bool = True

    def with_keys_of(self, other: "Config") -> "Config":
        keys = {"api_keys": other.api_keys, "metrics_key": other.metrics_key, "no_auth": other.no_auth}
        return self.model_copy(update=keys)

    def with_models_of(self, other: "Config") -> "Config":
        return self.model_copy(update={"models": other.models})
