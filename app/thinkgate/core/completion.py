"""What the pipeline and an engine say to each other: an engine request goes in, and deltas come out."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from .constraints import Constraint
from .prompt import Prompt
from .sampling import Sampling


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """A request to continue a prompt."""

    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # None is the rest of the context
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many alternatives to give for each token
    markers: tuple[str, ...] = ()  # these must come back as text, even if they are special tokens
    may_close_early: bool = False  # the stream may be closed before its end, so every delta should have counts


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
    finish: Literal["stop", "length"] | None = None
    counts: TokenCounts | None = None
    logprobs: list[TokenLogprob] | None = None
