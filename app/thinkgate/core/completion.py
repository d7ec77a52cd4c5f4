"""What the pipeline and an engine say to each other: an engine request goes in, and deltas come out.

These types are the same for every kind of engine. An engine's own routes, fields and frames stay in `engines/`.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from .json import Json
from .prompt import Prompt
from .request import Constraint, Sampling


class SentRequest(Struct):
    """What was sent to an engine and what came back, for a trace."""

    path: str
    fields: Json  # without the prompt, the images and the operator's own fields
    continues: str  # what the prompt has of the reply
    texts: list[str] = []
    finish: str | None = None  # None if the gateway closed the stream, or it failed
    error: str | None = None


class PromptProgress(Struct, frozen=True):
    """How far an engine has got in reading a prompt, in tokens."""

    total: int
    cache: int  # those that it did not have to read
    processed: int  # with the cached ones


class EngineRequest(Struct, frozen=True):
    """A request to continue a prompt."""

    prompt: Prompt
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None is the rest of the context
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many alternatives to give for each token
    own_fields: Json = {}  # fields of the client's request that belong to this kind of engine
    generated: int = 0  # tokens of the reply that earlier engine requests wrote
    markers: tuple[str, ...] = ()  # these must come back as text, even if they are special tokens
    running_counts: bool = False  # every delta should have counts, and not only the last
    may_continue: bool = False  # the stream may be closed early, for another request that goes on from its text
    # Strings at which the gateway expects to end the stream. An engine may end it there itself, with the finish
    # "break", since some say how much of the prompt was cached only at a proper end.
    breaks: tuple[str, ...] = ()
    sent: list[SentRequest] | None = None  # where each attempt is noted, if it is recorded
    on_progress: Callable[[PromptProgress], None] | None = None  # for an engine that can report it
    # The prompt as the engine is to read it, in place of its text. Each delta then has the ids of its tokens.
    ids: list[int] | None = None


class TokenLogprob(Struct, frozen=True):
    """One token, its log probability, and the likeliest tokens for its place."""

    token: str
    logprob: float
    utf8: bytes  # differs from `token` where a character takes several tokens
    alternatives: tuple["TokenLogprob", ...] = ()


class TokenCounts(Struct, gc=False):
    """An engine's counts for one engine request so far. Zero stands for a count that it did not give."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


class Delta(Struct, gc=False):
    """What one frame of an engine's stream says, whatever the route's own shape."""

    text: str | None = None  # None where the frame holds no token, as opposed to a token with no text yet
    finish: Literal["stop", "length", "break"] | None = None
    counts: TokenCounts | None = None
    logprobs: list[TokenLogprob] | None = None
    ids: list[int] | None = None  # of its tokens. With the finish "stop", the last is the one that ended the turn.
