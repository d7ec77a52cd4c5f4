"""Reads tekken.json, the file of Mistral's own tokenizer, but for its vocabulary."""

from msgspec import Struct

# Up to version 7, a file need not list its control tokens. Each then has its place in this list as its id.
_UNLISTED_UP_TO = 7
_UNLISTED = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


class _TekkenConfig(Struct):
    """The file's `config`."""

    version: str = ""


class _ControlToken(Struct):
    """A token that no text gives. Its rank is its id."""

    rank: int
    token_str: str


class _Efforts(Struct):
    """The values that the setting `reasoning_effort` may have."""

    values: list[str] = []
    default: str | None = None


class _ModelSettings(Struct):
    """The settings that a prompt may state, from version 15."""

    reasoning_effort: _Efforts | None = None


class Tekken(Struct):
    """All that is decoded of the file."""

    config: _TekkenConfig
    special_tokens: list[_ControlToken] | None = None
    model_settings_builder: _ModelSettings | None = None

    @property
    def version(self) -> int:
        """The number in "v13", or 0 if the version is spelt otherwise."""
        number = self.config.version.removeprefix("v")
        if not number.isdecimal():
            return 0
        return int(number)

    @property
    def control_ids(self) -> dict[str, int]:
        """The id of each control token, by its text."""
        if self.special_tokens is not None:
            return {token.token_str: token.rank for token in self.special_tokens if token.token_str}
        if 0 < self.version <= _UNLISTED_UP_TO:
            return {text: rank for rank, text in enumerate(_UNLISTED)}
        return {}

    @property
    def efforts(self) -> _Efforts:
        if self.model_settings_builder and self.model_settings_builder.reasoning_effort:
            return self.model_settings_builder.reasoning_effort
        return _Efforts()
