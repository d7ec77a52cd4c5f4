"""Keeps the text of a reply as it grows, for the prompts of its later phases."""

from ..core.prompt import Generated, Prefilled, Prompt


class Transcript:
    """A prompt, and all that has been written after it."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._generated: list[str] = []  # since the last prefill or engine request began

    @property
    def prompt(self) -> Prompt:
        """The prompt with the reply so far. Each engine request's text is a segment of its own."""
        return self._prompt.extended(Generated("".join(self._generated)))

    def begin_phase(self, prefill: str) -> None:
        self._prompt, self._generated = self.prompt.extended(Prefilled(prefill)), []

    def add(self, text: str) -> None:
        self._generated.append(text)

    def drop_tail(self, length: int) -> str:
        """Removes the last characters, and gives them."""
        prompt = self.prompt
        self._prompt, self._generated = prompt.without_tail(length), []
        return prompt.reply[-length:] if length else ""

    def rewind(self) -> None:
        """Removes what the last engine request wrote."""
        self._generated = []
