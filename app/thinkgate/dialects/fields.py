"""The fields that a body may have in every API, under each name that clients send them by.

Clients that were written for an engine's own routes send that engine's spellings, for sampling, for thinking and for
constraints on the answer. All of them are taken, so that such a client works here unchanged.

A field that no API has is kept for the engine to judge, since clients add new ones all the time. A field of another of
the three APIs is refused, since to ignore it would lose text, a limit or a format that the client asked for.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from thinkgate_parsers.integration import choice_grammar

from ..core.errors import bad_request, unsupported
from ..core.json import Json
from ..core.request import (
    AnswerGrammar,
    AnswerSchema,
    Effort,
    Grammar,
    Regex,
    Request,
    SamplingFields,
    ThinkingOptions,
    Turn,
)
from .bodies import NO_MEMBERS, Options, without_nulls
from .notes import with_notes_marked
from .tools import Offer
from .values import (
    MAY_BE_A_SWITCH,
    MAY_BE_A_THINKING_WORD,
    Budget,
    Choices,
    Documents,
    LogitBias,
    Pattern,
    PredictLimit,
    Schema,
    Seed,
    Switch,
    SwitchOrEffort,
)

Api = Literal["chat", "responses", "messages"]
AnswerConstraint = AnswerSchema | AnswerGrammar
T = TypeVar("T")

_ANY_OBJECT = {"type": "object"}
_LONGEST_GRAMMAR = 1_000_000  # characters
_GATEWAYS_KWARGS = ("messages", "tools", "add_generation_prompt")  # a template gets these from the gateway alone


# Constraints on the answer


class StructuredOutputs(Options):
    """A body's `structured_outputs`, as vLLM has it."""

    json_schema: Schema = Field(default=None, alias="json")
    json_object: bool | None = None
    grammar: Pattern = None
    regex: Pattern = None
    choice: Choices = None
    structural_tag: str | None = None

    @property
    def answer_schema(self) -> Json | None:
        if self.json_object:
            return _ANY_OBJECT
        return self.json_schema


class ConstraintFields(BaseModel):
    """The engines' own fields that constrain an answer."""

    json_schema: Schema = None
    grammar: Pattern = None
    ebnf: Pattern = None
    regex: Pattern = None
    structured_outputs: Annotated[StructuredOutputs, MAY_BE_A_SWITCH] = StructuredOutputs()
    guided_json: Schema = None
    guided_grammar: Pattern = None
    guided_regex: Pattern = None
    guided_choice: Choices = None

    def only_constraint(self, standard: AnswerConstraint | None) -> AnswerConstraint | None:
        """The one constraint among these fields and the API's `standard` one, if there is any."""
        if self.model_fields_set.isdisjoint(_CONSTRAINT_FIELDS):
            return standard
        given = [*self._constraints()]
        if standard:
            given.insert(0, standard)
        if len(given) > 1:
            raise bad_request(f"'{given[0].param}' and '{given[1].param}' cannot both bind the answer.", given[1].param)
        return _first_given(*given)

    def _constraints(self) -> Iterator[AnswerConstraint]:
        nested = self.structured_outputs
        if nested.structural_tag:
            raise unsupported("structured_outputs.structural_tag", "use strict tools, or a grammar for the answer")

        schemas = {
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "structured_outputs": nested.answer_schema,
        }
        for param, schema in schemas.items():
            if schema is not None:
                yield AnswerSchema(schema, param)

        grammars = {
            "grammar": self.grammar,
            "ebnf": self.ebnf,
            "guided_grammar": self.guided_grammar,
            "structured_outputs": nested.grammar,
        }
        for param, grammar in grammars.items():
            if grammar:
                yield AnswerGrammar(Grammar(grammar), param)

        patterns = {"regex": self.regex, "guided_regex": self.guided_regex, "structured_outputs": nested.regex}
        for param, pattern in patterns.items():
            if pattern:
                yield AnswerGrammar(Regex(pattern), param)

        choice_lists = {"guided_choice": self.guided_choice, "structured_outputs": nested.choice}
        for param, choices in choice_lists.items():
            if not choices:
                continue
            if sum(map(len, choices)) > _LONGEST_GRAMMAR:
                raise bad_request(f"'{param}' may hold at most {_LONGEST_GRAMMAR:,} characters.", param)
            yield AnswerGrammar(Grammar(choice_grammar(choices)), param)


_CONSTRAINT_FIELDS = frozenset(ConstraintFields.model_fields)


def constraint_of(answer_format: Json | None, param: str) -> AnswerConstraint | None:
    """What a `response_format` or its like asks for. A schema may stand beside its type, or one level down."""
    if not answer_format:
        return None
    fields = without_nulls(answer_format)
    kind = fields.get("type") or "text"
    if isinstance(fields.get("json_schema"), dict):
        fields = {"schema": _ANY_OBJECT} | without_nulls(fields["json_schema"])
    match kind, fields:
        case "text", _:
            return None
        case "json_schema" | "json_object" | "json", {"schema": dict(schema)}:
            return AnswerSchema(schema, param, str(fields.get("description", "")))
        case "json_object", _:
            return AnswerSchema(_ANY_OBJECT, param)
        case "json_schema" | "json", _:
            raise bad_request(f"'{param}' of type json_schema needs a 'schema' object.", param)
        case "ebnf", {"ebnf": str(grammar)}:
            return AnswerGrammar(Grammar(grammar), param)
        case ("regex", {"regex": str(pattern)}) | ("regex_schema", {"regex_schema": str(pattern)}):
            return AnswerGrammar(Regex(pattern), param)
    raise unsupported(param, "its type must be text, json_object or json_schema")


# The body


class ReasoningOptions(Options):
    """A body's `reasoning`. All but the first two fields are OpenRouter's."""

    effort: Effort | None = None
    summary: str | None = None
    enabled: Switch = None
    max_tokens: Budget = None
    exclude: bool | None = None


class ThinkingSwitch(Options):
    """A body's `thinking`, as Anthropic, DeepSeek and Z.ai have it."""

    type: str | None = None
    budget_tokens: Budget = None
    display: str | None = None


class BodyFields(SamplingFields, ConstraintFields):
    """The base of every API's body."""

    model_config = ConfigDict(extra="allow")
    api: ClassVar[Api]

    model: str = ""
    stream: bool = False
    seed: Seed = None
    logit_bias: LogitBias = None
    n_predict: PredictLimit = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Annotated[ThinkingSwitch | bool | Effort, MAY_BE_A_THINKING_WORD] = ThinkingSwitch()
    think: SwitchOrEffort = None
    enable_thinking: Switch = None
    include_reasoning: Switch = None
    thinking_budget: Budget = None
    thinking_token_budget: Budget = None
    thinking_budget_tokens: Budget = None
    reasoning_budget_tokens: Budget = None
    chat_template_kwargs: Json = NO_MEMBERS
    documents: Documents = None
    prompt_cache_key: Any = None  # It names the conversation, for a router.

    @property
    def shows_reasoning(self) -> bool:
        """Whether the client wants the reasoning in its reply."""
        return self.include_reasoning is not False and not self.reasoning.exclude

    def as_request(self, turns: list[Turn], offer: Offer, standard: AnswerConstraint | None, size: int) -> Request:
        """A request with all that every API reads alike. The dialect then sets what it spells in its own way.

        `standard` is the constraint in the API's own field, and `size` is that of the conversation's JSON, in bytes.
        """
        other_fields = self.model_extra or {}
        if other_fields:
            _refuse_foreign_fields(other_fields, self.api)
        offer = offer.for_conversation(turns)
        answer_schema = None
        answer_grammar = None
        constraint = self.only_constraint(standard)
        if isinstance(constraint, AnswerGrammar):
            answer_grammar = constraint
        else:
            answer_schema = constraint
        return Request(
            model=self.model,
            turns=with_notes_marked(turns),
            tools=offer.tools,
            tool_choice=offer.choice,
            answer_schema=answer_schema,
            answer_grammar=answer_grammar,
            sampling=self.as_sampling(),
            template_kwargs=self._template_kwargs(),
            other_fields=other_fields,
            stream=self.stream,
            size=size,
        )

    def thinking_options(self, effort: Effort | None) -> ThinkingOptions:
        """What the body asks of the reasoning. `effort` is the one in the API's own field.

        Where a setting is given in several spellings, the first of those listed here counts.
        """
        switches = [self.enable_thinking, self.reasoning.enabled]
        efforts = [effort, self.reasoning.effort]
        budgets = [
            self.thinking_budget,
            self.thinking_token_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget_tokens,
        ]
        if isinstance(self.thinking, bool):
            switches.append(self.thinking)
        elif isinstance(self.thinking, str):
            efforts.append(self.thinking)
        else:
            budgets.append(self.thinking.budget_tokens)
            if self.thinking.type is not None:
                switches.append(self.thinking.type != "disabled")
        if isinstance(self.think, bool):
            switches.append(self.think)
        else:
            efforts.append(self.think)
        budgets.append(self.reasoning.max_tokens)
        return ThinkingOptions(_first_given(*switches), _first_given(*efforts), _first_given(*budgets))

    def _template_kwargs(self) -> Json:
        for name in _GATEWAYS_KWARGS:
            if name in self.chat_template_kwargs:
                raise bad_request(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
        if self.documents:
            return {"documents": self.documents} | self.chat_template_kwargs
        return self.chat_template_kwargs


def _first_given(*values: T | None) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None


# The fields of the other APIs

_NO_TOOLS = "the gateway runs no tools itself; offer a function, and run it on the client"
_CHAT_ONLY = "only Chat Completions has it"
_NO_STATE = "this API keeps no conversations; send all of one in 'messages'"
_NO_LOGPROBS = "only Chat Completions and Responses give log probabilities"

# The fields of each meaning, and the advice for an API that does not read them: one for all, or one for each.
# A field that changes no reply, such as `store`, is not listed.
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
    "n add_generation_prompt return_token_ids return_prompt_text prompt_logprobs invalid_output": _CHAT_ONLY,
    "modalities": "replies are text only",
    "moderation": "the gateway has no moderation model, and so could block nothing",
    "background": "use 'stream' for a long reply",
    "compaction": "only /v1/responses/compact writes a summary; elsewhere, ask the model for one",
    "web_search_options mcp_servers": _NO_TOOLS,
}
_ADVICE = {name: advice for names, advice in _MEANINGS.items() for name in names.split()}


def _refuse_foreign_fields(unread: Json, api: Api) -> None:
    """Refuses a field of another API, and says what to use in its place. `unread` are those that `api` lacks."""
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
        case "prompt_logprobs", _:  # even 0 asks for each token's own
            return False
        case "invalid_output", "error":
            return True
        case ("n", 1) | ("modalities", ["text"]) | ("function_call", "auto") | ("response_format", {"type": "text"}):
            return True
        case "text", dict(options):
            return _asks_nothing("response_format", options.get("format"))
    return not value
