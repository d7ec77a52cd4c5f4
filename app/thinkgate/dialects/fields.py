"""The fields that engines' own routes take in every API, under each name that clients send them by."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from thinkgate_parsers.integration import choice_grammar

from ..core.errors import bad_request, unsupported
from ..core.json import Json
from ..core.limits import offload
from ..core.request import (
    AnswerGrammar,
    AnswerSchema,
    ClientGrammar,
    Effort,
    Regex,
    Request,
    SamplingFields,
    ThinkingOptions,
    Tool,
    ToolChoice,
    Turn,
)
from .base import Incoming
from .bodies import NO_MEMBERS, Entries, Options, read_counted, read_json, validated, without_nulls

# The many ways in which a body can constrain the answer. Each engine has its own spelling, and all are taken.

Binding = AnswerSchema | AnswerGrammar
Schema = Annotated[Json, BeforeValidator(lambda value: read_json(value.encode()) if isinstance(value, str) else value)]
Choices = Annotated[Entries[str], Field(min_length=1)]
_ANY_OBJECT = {"type": "object"}
_LONGEST_GRAMMAR = 1_000_000  # characters


class StructuredOutputs(Options):
    """A body's `structured_outputs`, as vLLM has it."""

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool | None = None
    grammar: str | None = None
    regex: str | None = None
    choice: Choices | None = None
    structural_tag: str | None = None


class ConstraintFields(BaseModel):
    """The engines' own fields that constrain an answer."""

    json_schema: Schema | None = None
    grammar: str = ""
    ebnf: str = ""
    regex: str = ""
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_grammar: str = ""
    guided_regex: str = ""
    guided_choice: Choices | None = None

    def answer_constraint(self, standard: Binding | None) -> tuple[AnswerSchema | None, AnswerGrammar | None]:
        """The one constraint among these fields and the dialect's `standard` one."""
        own = () if self.model_fields_set.isdisjoint(_CONSTRAINT_FIELDS) else self._bindings()
        given = [*filter(None, [standard]), *own]
        if len(given) > 1:
            raise bad_request(f"'{given[0].param}' and '{given[1].param}' cannot both bind the answer.", given[1].param)
        chosen = given[0] if given else None
        return (None, chosen) if isinstance(chosen, AnswerGrammar) else (chosen, None)

    def _bindings(self) -> Iterator[Binding]:
        nested, within = self.structured_outputs, "structured_outputs"
        if nested.structural_tag:
            raise unsupported(f"{within}.structural_tag", "use strict tools, or a grammar for the answer")
        own_schema = _ANY_OBJECT if nested.json_object else nested.json_schema
        for param, schema in ("json_schema", self.json_schema), ("guided_json", self.guided_json), (within, own_schema):
            if schema is not None:
                yield AnswerSchema(schema, param)
        grammars = {"grammar": self.grammar, "ebnf": self.ebnf, "guided_grammar": self.guided_grammar}
        for param, text in (grammars | {within: nested.grammar}).items():
            if text:
                yield AnswerGrammar(ClientGrammar(text), param)
        for param, text in ("regex", self.regex), ("guided_regex", self.guided_regex), (within, nested.regex):
            if text:
                yield AnswerGrammar(Regex(text), param)
        for param, choices in ("guided_choice", self.guided_choice), (within, nested.choice):
            if sum(map(len, choices or ())) > _LONGEST_GRAMMAR:
                raise bad_request(f"'{param}' may hold at most {_LONGEST_GRAMMAR:,} characters.", param)
            if choices:
                yield AnswerGrammar(ClientGrammar(choice_grammar(choices)), param)


_CONSTRAINT_FIELDS = frozenset(ConstraintFields.model_fields)


def format_binding(wanted: Json | None, param: str) -> Binding | None:
    """What a `response_format` or its like asks for. A schema may stand beside its type, or one level down."""
    fields = without_nulls(wanted or {})
    if isinstance(inner := fields.get("json_schema"), dict):
        fields = {"schema": _ANY_OBJECT} | without_nulls(inner) | {"type": fields.get("type")}
    match fields.get("type") or "text", fields:
        case "text", _:
            return None
        case "json_schema" | "json_object" | "json", {"schema": dict(schema)}:
            return AnswerSchema(schema, param, str(fields.get("description", "")))
        case "json_object", _:
            return AnswerSchema(_ANY_OBJECT, param)
        case "json_schema" | "json", _:
            raise bad_request(f"'{param}' of type json_schema needs a 'schema' object.", param)
        case "ebnf", {"ebnf": str(grammar)}:
            return AnswerGrammar(ClientGrammar(grammar), param)
        case ("regex", {"regex": str(pattern)}) | ("regex_schema", {"regex_schema": str(pattern)}):
            return AnswerGrammar(Regex(pattern), param)
    raise unsupported(param, "its type must be text, json_object or json_schema")


# Refuses a field that belongs to another of the three APIs, and says what this one has in its place.
#
# A body's unknown fields are ignored, since clients add new ones all the time. These are known, and to ignore one would
# lose text, a limit or a format that the client asked for. Those that change no reply, such as `store`, are not listed.

Api = Literal["chat", "responses", "messages"]

_NO_TOOLS = "the gateway runs no tools itself; offer a function, and run it on the client"
_CHAT_ONLY = "only Chat Completions has it"
_NO_STATE = "this API keeps no conversations; send all of one in 'messages'"
_NO_LOGPROBS = "only Chat Completions and Responses give log probabilities"

# The fields of each meaning, and the advice for an API that does not read them: one for all, or one for each.
_MEANINGS: dict[str, str | dict[Api, str]] = {
    "messages input prompt": {"chat": "use 'messages'", "responses": "use 'input'", "messages": "use 'messages'"},
    "system instructions": {
        "chat": "use a message with the role 'system'",
        "responses": "use 'instructions'",
        "messages": "use 'system'",
    },
    "max_tokens max_completion_tokens max_output_tokens": {
        "chat": "use 'max_completion_tokens'",
        "responses": "use 'max_output_tokens'",
        "messages": "use 'max_tokens'",
    },
    "stop stop_sequences": {"chat": "use 'stop'", "responses": "use 'stop'", "messages": "use 'stop_sequences'"},
    "response_format output_format text": {
        "chat": "use 'response_format'",
        "responses": "use 'text.format'",
        "messages": "use 'output_config.format'",
    },
    "output_config": {
        "chat": "use 'response_format' and 'reasoning_effort'",
        "responses": "use 'text.format' and 'reasoning.effort'",
    },
    "reasoning_effort": {"responses": "use 'reasoning.effort'", "messages": "use 'output_config.effort'"},
    "functions function_call": "use 'tools' and 'tool_choice'",
    "parallel_tool_calls": "use 'tool_choice.disable_parallel_tool_use'",
    "logprobs top_logprobs": {"responses": "use 'top_logprobs'", "messages": _NO_LOGPROBS},
    "previous_response_id conversation thread": {
        "chat": _NO_STATE,
        "responses": "use 'previous_response_id'",
        "messages": _NO_STATE,
    },
    "continue_final_message": {"responses": _CHAT_ONLY, "messages": "a final assistant message is always continued"},
    "n add_generation_prompt": _CHAT_ONLY,
    "modalities": "replies are text only",
    "moderation": "the gateway has no moderation model, and so could block nothing",
    "background": "use 'stream' for a long reply",
    "compaction": "only /v1/responses/compact writes a summary; elsewhere, ask the model for one",
    "web_search_options mcp_servers": _NO_TOOLS,
}
_ADVICE = {name: advice for names, advice in _MEANINGS.items() for name in names.split()}


def refuse_foreign_fields(unread: Json, api: Api) -> None:
    """`unread` holds the fields of a body that its API does not declare."""
    for name, advice in _ADVICE.items():
        if name not in unread or _asks_nothing(name, unread[name]):
            continue
        if isinstance(advice, str):
            raise unsupported(name, advice)
        raise unsupported(name, advice[api])


def _asks_nothing(name: str, value: object) -> bool:
    """Whether the value only states what happens anyway."""
    match name, value:
        case "web_search_options" | "compaction" | "thread", _:  # even an empty object turns these on
            return False
        case "parallel_tool_calls" | "add_generation_prompt", _:
            return value is True
        case ("n", 1) | ("modalities", ["text"]) | ("function_call", "auto") | ("response_format", {"type": "text"}):
            return True
        case "text", dict(options):
            return _asks_nothing("response_format", options.get("format"))
    return not value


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
