"""What the pipeline gives a dialect to encode: the parser's events, and a few of its own.

A dialect gets one Preparation, then batches of events, and then the Usage. Each choice's last event is its Finish.
A reply that is not streamed is these same events, folded.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from thinkgate_parsers import Event as ParserEvent
from thinkgate_parsers import Message, fold

from .completion import TokenLogprob
from .json import Json
from .prompt import Prompt
from .request import Sampling
from .trace import Problem


class Logprobs(Struct, frozen=True):
    """The log probabilities of the tokens in the next Text event."""

    entries: list[TokenLogprob]


class Tokens(Struct, frozen=True):
    """The next token ids of a choice, for a client that has asked for them. They are not in step with its text."""

    ids: list[int]
    mask: list[int]  # 1 for a token that the model sampled, and 0 for one that the gateway wrote
    logprobs: list[TokenLogprob]  # one for each id, if they were asked for


class Raw(Struct, frozen=True):
    """Text as the parser was given it. Only an inspected request has these."""

    text: str
    by_model: bool  # or else the gateway wrote it


class Finish(Struct, frozen=True):
    """The end of a choice."""

    reason: Literal["stop", "length", "tool_calls", "abort"]  # only a client that trains or evaluates gets the last
    stop_string: str = ""  # the client's, if one ended the answer
    problems: list[Problem] | None = None  # only under `invalid_output: return`


Event = ParserEvent | Logprobs | Tokens | Raw | Finish
_NOT_THE_PARSERS = (Logprobs, Tokens, Raw, Finish)
Batch = tuple[int, list[Event]]  # a choice's index, and what one read from the engine gave


def message_of(events: list[Event]) -> Message:
    """One choice's events, folded into a whole message."""
    return fold(event for event in events if not isinstance(event, _NOT_THE_PARSERS))


class Preparation(Struct, frozen=True):
    """What a request became once its model was known. It comes before the first event."""

    prompt: Prompt
    sampling: Sampling  # the client's settings over the model's defaults
    engine: str
    format: str
    thinking: str  # the mode in which the reply begins, in words
    streamed_tools: frozenset[str] | None  # those whose arguments go out in fragments; None is all
    token_limit: int | None  # the client's, or else the model's
    context_size: int | None  # in tokens, if the engine says
    # These two are there only if the client has asked for them.
    prompt_ids: list[int] | None = None
    prompt_logprobs: list[Json | None] | None = None

    def facts(self) -> Json:
        """What a trace and the inspector show of it."""
        return {"engine": self.engine, "format": self.format, "thinking": self.thinking}


@dataclass(slots=True)
class Usage:
    """A reply's tokens. `cached` is a part of `prompt`, and `reasoning` a part of `completion`."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
