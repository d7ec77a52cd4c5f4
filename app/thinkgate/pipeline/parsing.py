"""Sets a parser up for a reply. A trace keeps the same settings, so that the reply can be parsed again."""

from collections.abc import Iterator

from msgspec import Struct

from thinkgate_parsers import Format
from thinkgate_parsers.integration import MarkingParser, SteerableParser

from ..core.deadline import check_time
from ..core.json import Json
from ..core.prompt import Prompt

_PREFILL_PIECE = 512  # characters


class ParserSettings(Struct, frozen=True):
    """All that decides how a reply's text is read, but for its prompt."""

    format: Format
    tools: list[Json]
    whole_calls: bool
    recover: bool
    only_offered: bool = False
    first_call_index: int = 0
    marks_spans: bool = False

    def parser(self, prompt: Prompt) -> SteerableParser:
        """A parser that has read what the prompt has of the reply."""
        parser = (MarkingParser if self.marks_spans else SteerableParser)(
            self.format,
            prompt=prompt.conversation,
            tools=self.tools,
            whole_calls=self.whole_calls,
            recover=self.recover,
        )
        parser.mark_messages()
        parser.number_calls_from(self.first_call_index)
        if self.only_offered:
            parser.accept_only_offered()
        if reply := prompt.reply:
            parser.prefill_in_pieces(_timed_pieces(reply))
        return parser


def _timed_pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PREFILL_PIECE):
        check_time()
        yield text[start : start + _PREFILL_PIECE]
