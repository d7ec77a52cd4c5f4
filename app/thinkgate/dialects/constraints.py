"""The many ways in which a body can constrain the answer. Each engine has its own spelling, and all are taken."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from thinkgate_parsers.integration import choice_grammar

from ..core.errors import bad_request, unsupported
from ..core.json import Json
from ..core.request import AnswerGrammar, AnswerSchema, ClientGrammar, Regex
from .bodies import Entries, Options, read_json, without_nulls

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
