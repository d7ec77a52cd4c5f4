"""Keeps a note inside the tool loop in which it comes.

A note is text that no user wrote: a client's reminder, a late system message, or a direction of the gateway's. Many
templates take any message after a result for a new question, and then drop the reasoning of the whole loop. So a note
is added to the end of the result before it. Nothing earlier in the conversation changes.
"""

from . import instructions
from .adapting import TemplateCapabilities, TextTurn


def with_notes_in_results(turns: list[TextTurn], capabilities: TemplateCapabilities) -> list[TextTurn]:
    """The turns, with each note of a loop in a result. One that comes before its call's result waits for that.

    A system message stays as it is if the template keeps the loop around it.
    """
    kept: list[TextTurn] = []
    notes: dict[int, list[str]] = {}  # by the index of their result among the kept turns
    last_result: int | None = None  # while nothing but notes and system messages has followed it
    early: list[str] = []  # the notes that wait for a result
    for at, turn in enumerate(turns):
        text = _text_of_note(turn, capabilities)
        if text is not None and last_result is not None:
            notes.setdefault(last_result, []).append(text)
            continue
        if text is not None and kept and kept[-1].calls and (early or _result_follows(turns, at)):
            early.append(text)
            continue
        if turn.role == "tool":
            last_result = len(kept)
            if early:
                notes[last_result] = early
                early = []
        elif turn.role != "system":
            last_result = None
        kept.append(turn)
    for at, texts in notes.items():
        kept[at] = kept[at].followed_by(*texts)
    return kept


def _text_of_note(turn: TextTurn, capabilities: TemplateCapabilities) -> str | None:
    if turn.is_note:
        return turn.content
    if turn.role == "system" and capabilities.system_in_loop == "result":
        return instructions.late_system(turn.content)
    return None


def _result_follows(turns: list[TextTurn], start: int) -> bool:
    """Whether only notes and system messages stand between the turn at `start` and a result."""
    for at in range(start, len(turns)):
        if turns[at].role != "system" and not turns[at].is_note:
            return turns[at].role == "tool"
    return False
