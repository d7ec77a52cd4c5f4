"""The configuration's schema. docs/configuration.md describes each key."""

import re
from contextlib import suppress
from ipaddress import ip_network
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, SecretStr, Tag

from thinkgate_parsers import Format
from thinkgate_parsers.integration import MarkerPair, format_name

from ..core.request import SamplingFields

EngineKind = Literal["auto", "vllm", "lmdeploy", "trtllm", "llamacpp", "sglang", "transformers", "generic"]
Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]

# These tags tell the branches of a union apart, and are left out of error messages.
WORD, MAPPING = "<word>", "<mapping>"
_BY_SHAPE = Discriminator(lambda value: WORD if isinstance(value, str) else MAPPING)
_OWN_ROUTES = re.compile(
    r"(/v1)?/(chat/completions|(responses|messages|models|traces|inspector)(/.*)?)|/(health|ready|metrics|inspect|openapi.json)"
)


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
        raise ValueError("expected a URL such as http://127.0.0.1:8000")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("the URL must hold no credentials and no query; give a key with upstream_key")
    return url.rstrip("/").removesuffix("/v1")


def _key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return key


def _key_name(name: str) -> str:
    if not (name := name.strip()) or len(name) > 64 or not name.isprintable():
        raise ValueError("a key's name must have 1 to 64 printable characters")
    return name


def _store_url(url: str) -> str:
    if "://" in url and urlsplit(url).scheme not in ("redis", "rediss", "unix"):
        raise ValueError("expected a file path, a redis:// URL or none")
    return url


def _extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    for name in ("model", "prompt", "messages", "stream", "stream_options", "n", "stop", "echo"):
        if name in fields:
            raise ValueError(f"'{name}' is the gateway's to set")
    for name in ("max_tokens", *SamplingFields.model_fields):
        if name in fields:
            raise ValueError(f"give '{name}' {'beside extra_body' if name == 'max_tokens' else 'under sampling'}")
    return fields


def _host(entry: str) -> str:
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


Key = Annotated[SecretStr, AfterValidator(_key)]
FormatName = Annotated[str, AfterValidator(lambda name: name if name == "auto" else format_name(name))]
ReasoningWord = Annotated[Literal["auto", "none"], Tag(WORD)]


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

    upstream: Annotated[str, AfterValidator(_base_url)]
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
    parser: Annotated[Annotated[FormatName, Tag(WORD)] | Annotated[Format, Tag(MAPPING)], _BY_SHAPE] = "auto"
    reasoning: Annotated[ReasoningWord | Annotated[MarkerPair, Tag(MAPPING)], _BY_SHAPE] = "auto"
    tool_calls: Literal["incremental", "whole"] | None = None  # None leaves it to the API of each request
    recover: bool = True
    strict_tools: Literal["requested", "all", "none"] = "requested"
    escape_markers: bool = True
    context_size: Count | None = None
    max_tokens: Count | None = None
    thinking_budget: int | None = Field(default=None, ge=0)
    sampling: SamplingDefaults = SamplingDefaults()
    timeouts: Timeouts = Timeouts()


def _distinct_names(models: dict[str, ModelConfig]) -> dict[str, ModelConfig]:
    owners = {name: name for name in models}
    for name, model in models.items():
        for alias in model.aliases:
            if owners.setdefault(alias, name) != name:
                raise ValueError(f"'{alias}' cannot be an alias of {name}, since it stands for {owners[alias]}")
    return models


class Limits(Settings):
    """The sizes and counts that the gateway refuses to go beyond."""

    body_mb: Annotated[float, Field(gt=0)] = 64
    reply_mb: Annotated[float, Field(gt=0)] = 32
    frame_mb: Annotated[float, Field(gt=0)] = 16
    image_mb: Annotated[float, Field(gt=0)] = 20
    images: Count = 256
    choices: Count = 128
    concurrent_requests: Count | None = None
    in_flight_mb: Annotated[float, Field(gt=0)] | None = None
    client_seconds: Seconds = 60

    @property
    def in_flight_bytes(self) -> int:
        return int((self.in_flight_mb or max(256, 4 * self.body_mb)) * MB)


class StoreConfig(Settings):
    """Where responses are stored, and for how long."""

    url: Annotated[str, AfterValidator(_store_url)] | None = Field(default=None, repr=False)
    retention_days: Annotated[float, Field(gt=0)] = 30
    max_mb: Annotated[float, Field(gt=0)] = 1024


class TraceConfig(Settings):
    """Which requests are recorded, and for how long."""

    keep: Literal["none", "failures", "all"]
    retention_days: Annotated[float, Field(gt=0)] = 7
    max_mb: Annotated[float, Field(gt=0)] = 256


class ApiKey(Settings):
    """A key that clients may send. Several keys may have one name, as they do while one replaces another."""

    key: Key
    name: Annotated[str, AfterValidator(_key_name)] | None = None


def _one_name_each(keys: list[ApiKey]) -> list[ApiKey]:
    names: dict[SecretStr, str] = {}
    for key in keys:
        if key.name and names.setdefault(key.key, key.name) != key.name:
            raise ValueError(f"{names[key.key]} and {key.name} have the same key")
    return keys


def _short_for(key: str) -> BeforeValidator:
    """Lets one word stand for a section that has only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class Config(Settings):
    """The whole configuration."""

    models: Annotated[dict[str, ModelConfig], AfterValidator(_distinct_names)] = Field(min_length=1)
    api_keys: Annotated[list[Annotated[ApiKey, _short_for("key")]], AfterValidator(_one_name_each)] = []
    no_auth: bool = False
    cors_origins: list[str] = []
    reasoning_field: Literal["reasoning_content", "reasoning", "both"] = "reasoning_content"
    responses_reasoning: Literal["both", "summary"] = "both"
    store: Annotated[StoreConfig, _short_for("url")] = StoreConfig()
    traces: Annotated[TraceConfig, _short_for("keep")] = TraceConfig(keep="none")
    limits: Limits = Limits()
    heartbeat: Seconds = 10
    shutdown_grace: Seconds = 30
    inspector: bool = True

    def with_keys_of(self, other: "Config") -> "Config":
        return self.model_copy(update={"api_keys": other.api_keys, "no_auth": other.no_auth})

    def with_models_of(self, other: "Config") -> "Config":
        return self.model_copy(update={"models": other.models})


EVERY_MODEL = "*"  # as a model's name: each model that the engine lists
MB = 2**20
