"""The fields that engines' own routes take in every API, under each name that clients send them by."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from ..core.errors import bad_request
from ..core.json import Json
from ..core.limits import offload
from ..core.request import Effort, Request, SamplingFields, ThinkingOptions, Tool, ToolChoice, Turn
from .base import Incoming
from .bodies import NO_MEMBERS, Entries, Options, read_counted, validated
from .constraints import Binding, ConstraintFields
from .foreign_fields import Api, refuse_foreign_fields

_UNSET = BeforeValidator(lambda value: None if value == -1 else value)  # llama.cpp's way to leave a number open
TokenLimit = Annotated[Annotated[int, Field(gt=0, lt=2**31)] | None, _UNSET]
Budget = Annotated[Annotated[int, Field(ge=0)] | None, _UNSET]
Seed = Annotated[Annotated[int, Field(ge=-(2**63), lt=2**63)] | None, _UNSET]
Stops = Annotated[
    Entries[Annotated[str, Field(max_length=1024)]],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    Field(max_length=64),
]

_OWN_KWARGS = ("messages", "tools", "add_generation_prompt")
_BANNED = -100  # OpenAI's bias for a token that must not appear


def _as_biases(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and `false` as a ban."""
    if isinstance(value, list) and not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise ValueError("expected an object, or a list of [token, bias] pairs")
    pairs = value.items() if isinstance(value, dict) else value if isinstance(value, list) else None
    if pairs is None:
        return value
    try:  # stops at the first bad one, where pydantic would make an error for each
        return {str(token): _BANNED if bias is False else float(bias) for token, bias in pairs}
    except (TypeError, ValueError, OverflowError):
        raise ValueError("each bias must be a number") from None


LogitBias = Annotated[dict[str, float] | None, BeforeValidator(_as_biases), AfterValidator(lambda bias: bias or None)]


class ReasoningOptions(Options):
    """A body's `reasoning`. All but the first two fields are OpenRouter's."""

    effort: Effort | None = None
    summary: str | None = None
    enabled: bool | None = None
    max_tokens: Budget = None
    exclude: bool | None = None


class ThinkingSwitch(Options):
    """A body's `thinking`, as Anthropic, DeepSeek and Z.ai have it."""

    type: str | None = None
    budget_tokens: Budget = None
    display: str | None = None


class ExtensionFields(SamplingFields, ConstraintFields):
    """The base of every dialect's body. A field that no subclass declares is kept, for the engine to judge."""

    model_config = ConfigDict(extra="allow")
    api: ClassVar[Api]

    model: str = ""
    stream: bool = False
    seed: Seed = None
    logit_bias: LogitBias = None
    n_predict: TokenLimit = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingSwitch | bool = ThinkingSwitch()
    think: bool | Literal["low", "medium", "high"] | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    thinking_budget: Budget = None
    thinking_token_budget: Budget = None
    thinking_budget_tokens: Budget = None
    reasoning_budget_tokens: Budget = None
    chat_template_kwargs: Json = NO_MEMBERS
    documents: Entries[Json] | None = None

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    def as_request(
        self, turns: list[Turn], offer: tuple[tuple[Tool, ...], ToolChoice], answer_format: Binding | None, size: int
    ) -> Request:
        """A request with all that every dialect reads alike. The dialect then sets what it spells in its own way."""
        if self.model_extra:
            refuse_foreign_fields(self.model_extra, self.api)
        answer_schema, answer_grammar = self.answer_constraint(answer_format)
        return Request(
            model=self.model,
            turns=turns,
            tools=offer[0],
            tool_choice=offer[1],
            answer_schema=answer_schema,
            answer_grammar=answer_grammar,
            sampling=self.as_sampling(),
            template_kwargs=self.template_kwargs(),
            other_fields=self.model_extra or {},
            stream=self.stream,
            size=size,
        )

    def thinking_options(self, effort: Effort | None = None) -> ThinkingOptions:
        """Where several spellings are given, the first of those listed here counts."""
        switch = ThinkingSwitch() if isinstance(self.thinking, bool) else self.thinking
        by_type = None if switch.type is None else switch.type != "disabled"
        switches = (self.enable_thinking, self.reasoning.enabled, self.thinking, by_type, self.think)
        budgets = (self.thinking_budget, self.thinking_token_budget, self.thinking_budget_tokens)
        others = (self.reasoning_budget_tokens, switch.budget_tokens, self.reasoning.max_tokens)
        return ThinkingOptions(
            next((on for on in switches if isinstance(on, bool)), None),
            effort or self.reasoning.effort or (None if isinstance(self.think, bool) else self.think),
            next((budget for budget in budgets + others if budget is not None), None),
        )

    def template_kwargs(self) -> Json:
        for name in _OWN_KWARGS:
            if name in self.chat_template_kwargs:
                raise bad_request(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
        return ({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs


Body = TypeVar("Body", bound=ExtensionFields)


async def read_body(schema: type[Body], incoming: Incoming) -> Body:
    """A request's body, with its model filled in if it names none."""

    def read() -> tuple[Body, int]:
        document, values = read_counted(incoming.body)
        return validated(schema, document), values

    body, values = await offload(len(incoming.body), read, is_light=True)
    incoming.claim.add(0, values)
    body.model = body.model or await incoming.only_model()
    return body
