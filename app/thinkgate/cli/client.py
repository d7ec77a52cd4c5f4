"""`thinkgate client`: asks a running gateway about one model, and prints a coding agent's settings for it.

Standard output gets the settings alone, and only once they are whole, so it can go to a file or to `eval`.
Advice goes to standard error. client_settings.py has what each agent needs.
"""

import os
import sys
from argparse import Namespace
from typing import TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, PositiveInt, ValidationError

from ..core.errors import SetupError
from .client_settings import AGENTS, KEY_VARIABLE, Abilities, ServedModel

_WAIT = 30.0  # seconds; longer than the gateway waits for an engine
_ASSUMED = Abilities(images=False, thinking=True, efforts=[])  # With these, an agent sends nothing that is refused.

_Answer = TypeVar("_Answer", bound=BaseModel)


class _Card(BaseModel):
    """What the gateway says of one model. No other server gives these fields, so they also identify it."""

    id: str
    alias_of: str | None
    max_model_len: PositiveInt | None
    abilities: Abilities | None


class _CardList(BaseModel):
    """The answer of /v1/models."""

    data: list[_Card]


def run(arguments: Namespace) -> int:
    if arguments.context_size is not None and arguments.context_size < 1:
        raise SetupError("--context-size must be at least 1")
    root = _root_of(arguments.url)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with _connect(root, key) as gateway:
        name = arguments.model or _only_model(_ask(gateway, "/v1/models", _CardList))
        card = _ask(gateway, f"/v1/models/{quote(name, safe='')}", _Card)

    model = ServedModel(
        root=root,
        name=card.id,
        context_size=_context_size(card, arguments.context_size),
        abilities=card.abilities or _ASSUMED,
        needs_key=bool(key),
    )
    agent = AGENTS[arguments.name]
    settings = agent.settings(model)
    print(settings, end="")

    _advise(agent.where)
    if key:
        _advise(f"The settings read the key from {KEY_VARIABLE}, so keep that set.")
    if card.abilities is None:
        _advise(
            f"warning: the gateway does not know what '{card.id}' can do, so these settings allow no images. The model "
            "is not loaded, does not answer or cannot chat. Run this again once it has answered a request."
        )
    if model.context_size < agent.least_context:
        _advise(
            f"warning: a context of {model.context_size:,} tokens is too small for {agent.title}. Its own prompt takes "
            f"about {agent.first_prompt:,}, so a session may end after a few large tool results. Start the engine "
            f"with a context of {agent.least_context:,} or more."
        )
    return 0


def _advise(text: str) -> None:
    print(text, file=sys.stderr)


def _root_of(typed: str) -> str:
    """The gateway's URL with no /v1 and no slash at its end. An error never repeats it, since it may hold a secret."""
    try:
        url = httpx.URL(typed.strip())
    except httpx.InvalidURL as error:
        raise SetupError(f"--url is no URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError("--url must begin with http:// or https:// and a host, as in http://127.0.0.1:8080")
    if url.userinfo or url.query or url.fragment:
        raise SetupError(f"--url takes no user, password, query or fragment; give a key in {KEY_VARIABLE}")
    return str(url).rstrip("/").removesuffix("/v1")


def _connect(root: str, key: str) -> httpx.Client:
    headers = {}
    if key:
        if not (key.isascii() and key.isprintable()):
            raise SetupError(f"{KEY_VARIABLE} has a character that cannot be sent in a header")
        headers["authorization"] = f"Bearer {key}"
    # The environment may name certificates and a proxy. Without TLS, that proxy would see the key.
    return httpx.Client(base_url=root, headers=headers, timeout=_WAIT, trust_env=root.startswith("https:"))


def _ask(gateway: httpx.Client, path: str, shape: type[_Answer]) -> _Answer:
    root = str(gateway.base_url).rstrip("/")
    try:
        response = gateway.get(path)
    except httpx.HTTPError as error:
        cause = str(error) or type(error).__name__
        raise SetupError(f"no gateway answers at {root} ({cause}); start it, or name it with --url") from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        if "authorization" in gateway.headers:
            raise SetupError(f"the gateway at {root} refuses the key in {KEY_VARIABLE}")
        raise SetupError(f"the gateway at {root} needs a key; put yours in {KEY_VARIABLE}")
    if not response.is_success:
        raise SetupError(f"{root} answered {response.status_code}: {_reason(response)}")
    try:
        return shape.model_validate_json(response.content)
    except ValidationError:
        raise SetupError(
            f"the server at {root} does not describe its models as this version of thinkgate does; "
            "--url must name the gateway, and not its engine"
        ) from None


def _reason(response: httpx.Response) -> str:
    """The gateway's own message. A proxy's page is left out."""
    if response.has_redirect_location:
        return f"it redirects to {response.headers['location']}"
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.reason_phrase


def _only_model(cards: _CardList) -> str:
    """The model to use if none is named. An alias does not count as another model."""
    names = [card.id for card in cards.data if card.alias_of is None]
    if not names:
        raise SetupError("the gateway lists no model that this key may use")
    if len(names) > 1:
        raise SetupError(f"the gateway serves several models; choose one with --model: {', '.join(names)}")
    return names[0]


def _context_size(card: _Card, given: int | None) -> int:
    """The size for the settings. It is never guessed, since an agent with a wrong one loses its session."""
    real = card.max_model_len
    if given and real and given > real:
        raise SetupError(f"--context-size is larger than the context of '{card.id}', which is {real}")
    size = given or real
    if size:
        return size
    cure = "give it with --context-size, or with `context_size:` in the gateway's config"
    if card.abilities is None:
        cure += ". The model is not loaded, does not answer or cannot chat; its size may be known once it has answered"
    raise SetupError(f"the gateway does not know the context size of '{card.id}'; {cure}")
