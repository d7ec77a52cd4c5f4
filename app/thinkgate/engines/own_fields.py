"""The fields that each engine's own chat route takes beyond those that the dialects read, and what becomes of them.

Such a field is passed on if it means the same on the engine's raw route, and is refused if it would change the reply in
a way that the gateway cannot keep. Any other is ignored, as the engine would ignore it, and the log names it.

A relayed route passes on every field but those that do harm. Most of what Chat refuses is only beyond the gateway's own
prompt or reply, and is the very thing that a raw route is for.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..core.completion import EngineRequest
from ..core.errors import unsupported
from ..core.json import Json

_LEAST_LENGTHS = ("min_tokens", "min_new_tokens")
_LENGTHENING = ("ignore_eos", *_LEAST_LENGTHS)

# A refused field is let by if its value changes nothing. For most fields that is false, 0 or anything empty.
_OTHER_VALUES_WITHOUT_EFFECT: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "n_cmpl": (1,),
    "reasoning_format": ("auto", "deepseek"),
    "session_id": (-1,),
}
_ON_BY_DEFAULT = ("separate_reasoning", "parse_tool_calls", "detokenize", "do_preprocess")

# The reasons to refuse a field, as the client reads them
_OUTPUT = "the gateway's reply has no place for what it adds; use /v1/completions, which is relayed as it is"
_ONLY_CHAT = "only Chat has a place for what it adds; use /v1/chat/completions"
_PROMPT = "the gateway renders the prompt itself"
_PARSING = "the gateway reads the reply itself"
_SEARCH = "the gateway asks the engine for one stream at a time"
_OPERATORS = "it steers the engine itself, so only the operator can set it, with extra_body"
_TEMPLATE = "a template is a program, and the engine would run it"
_SESSION = "it reaches a session in the engine, which may be another client's"
_LAZY = "a lazy grammar can abort llama-server"
_UNCHECKED = "give its settings as fields of their own"
_HARMFUL = (_OPERATORS, _TEMPLATE, _SESSION, _LAZY, _UNCHECKED)


@dataclass(frozen=True, slots=True)
class OwnFields:
    """One engine's fields: those that are passed on, and those that are refused, each with the reason."""

    passed: frozenset[str] = frozenset()
    refused: Mapping[str, str] = field(default_factory=dict)

    def partition(self, fields: Json, withheld: Collection[str] = ()) -> tuple[Json, list[str]]:
        """The fields to pass on, and the names of those that are ignored. It raises for one that is refused."""
        passed = {}
        ignored = []
        for name, value in fields.items():
            if name in self.refused:
                if _has_effect(name, value):
                    raise unsupported(name, self.refused[name])
            elif name in self.passed and name not in withheld:
                passed[name] = value
            else:
                ignored.append(name)
        return passed, ignored

    def harmful(self) -> dict[str, str]:
        """The refused fields that no route may pass on, each with the reason."""
        return {name: reason for name, reason in self.refused.items() if reason in _HARMFUL}


def refuse_harmful(fields: Json, own: OwnFields) -> None:
    """Raises for a relayed request's field that does harm. `own` is empty for a server of no known kind."""
    harmful = _HARMFUL_SOMEWHERE
    if own.refused:
        harmful = own.harmful() | {"chat_template": _TEMPLATE}
    for name, reason in harmful.items():
        if _has_effect(name, fields.get(name)):
            raise unsupported(name, reason)
    kwargs = fields.get("chat_template_kwargs")
    if isinstance(kwargs, dict) and kwargs.get("chat_template"):
        raise unsupported("chat_template_kwargs.chat_template", _TEMPLATE)


def for_phase(request: EngineRequest) -> Json:
    """The client's fields for one engine request of a reply."""
    if request.constraint:  # it decides by itself where the text ends
        return without_lengthening(request.own_fields)
    fields = dict(request.own_fields)
    for name in _LEAST_LENGTHS:  # these hold for the whole reply, so what earlier requests wrote counts
        if isinstance(fields.get(name), int):
            fields[name] = max(fields[name] - request.generated, 0)
    return fields


def without_lengthening(fields: Json) -> Json:
    """The client's fields, without those that keep the engine from ending a text."""
    return {name: value for name, value in fields.items() if name not in _LENGTHENING}


def _has_effect(name: str, value: object) -> bool:
    if name in _ON_BY_DEFAULT:
        return not value
    if name == "prompt_logprobs":  # 0 asks for those of the prompt's own tokens
        return value is not None
    return bool(value) and value not in _OTHER_VALUES_WITHOUT_EFFECT.get(name, ())


def _table(passed: str, refused: dict[str, str]) -> OwnFields:
    """One engine's fields, from strings of names with whitespace between them. `refused` has one for each reason."""
    reasons: dict[str, str] = {}
    for reason, names in refused.items():
        reasons |= dict.fromkeys(names.split(), reason)
    return OwnFields(frozenset(passed.split()), reasons)


VLLM = _table(
    """min_tokens ignore_eos stop_token_ids allowed_token_ids bad_words length_penalty repetition_detection watermarking
    truncate_prompt_tokens truncation_side priority cache_salt session_id vllm_xargs mm_processor_kwargs
    media_io_kwargs""",
    {
        _OUTPUT: """echo logprob_token_ids return_tokens_as_token_ids return_token_offsets return_weight_versions
            return_mm_kwargs""",
        _ONLY_CHAT: "return_token_ids return_prompt_text prompt_logprobs",
        _PROMPT: "add_special_tokens",
        _TEMPLATE: "chat_template",
        _PARSING: "include_stop_str_in_output structural_tag",
        _SEARCH: "use_beam_search best_of",
        _OPERATORS: "kv_transfer_params ec_transfer_params logits_processors",
    },
)
SGLANG = _table(
    """min_tokens ignore_eos stop_token_ids lora_path priority cache_salt extra_key session_id custom_params watermark
    images_config mm_processor_kwargs max_dynamic_patch min_dynamic_patch""",
    {
        _OUTPUT: """return_hidden_states return_routed_experts return_prompt_token_ids return_meta_info
            return_sampling_mask return_cached_tokens_details return_spec_tokens_details""",
        _ONLY_CHAT: "return_token_ids",
        _PROMPT: "input_ids task",
        _SESSION: "session_params",
        _PARSING: "no_stop_trim stop_regex separate_reasoning",
        _OPERATORS: """custom_logit_processor bootstrap_host bootstrap_port bootstrap_room routed_dp_rank
            disagg_prefill_dp_rank""",
    },
)
LMDEPLOY = _table(
    "min_new_tokens ignore_eos repetition_ngram_size repetition_ngram_threshold mm_processor_kwargs media_io_kwargs",
    {
        _OUTPUT: "return_logprob return_routed_experts",
        _ONLY_CHAT: "return_token_ids",
        _PROMPT: "input_ids image_data do_preprocess",
        _PARSING: "include_stop_str_in_output",
        _OPERATORS: "session_id migration_request with_cache preserve_cache",
    },
)
TRTLLM = _table(
    """min_tokens ignore_eos stop_token_ids top_p_min length_penalty early_stopping prompt_ignore_length
    truncate_prompt_tokens priority""",
    {
        _OUTPUT: "echo",
        _PROMPT: "add_special_tokens prompt_token_ids",
        _TEMPLATE: "chat_template",
        _PARSING: "include_stop_str_in_output",
        _SEARCH: "use_beam_search best_of",
        _OPERATORS: "lora_request disaggregated_params",
        "this engine's raw route has no such field, so the caches would not be kept apart": "cache_salt",
    },
)
LLAMACPP = _table(
    """repeat_penalty repeat_last_n typical_p top_n_sigma xtc_probability xtc_threshold dynatemp_range dynatemp_exponent
    dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau
    mirostat_eta adaptive_target adaptive_decay samplers min_keep backend_sampling ignore_eos lora cache_prompt id_slot
    n_keep n_discard n_cache_reuse n_indent t_max_predict_ms""",
    {
        _OUTPUT: "echo n_probs post_sampling_probs return_tokens response_fields",
        _PARSING: "reasoning_format parse_tool_calls reasoning_budget_message reasoning_control",
        _SEARCH: "n_cmpl",
        _LAZY: "grammar_lazy grammar_triggers",
    },
)
TRANSFORMERS = _table("", {_UNCHECKED: "generation_config"})


def _harmful_on_any(*engines: OwnFields) -> dict[str, str]:
    """The fields that do harm on one of these engines, and are of use on none."""
    harmful: dict[str, str] = {}
    useful: set[str] = set()
    for own in engines:
        harmful |= own.harmful()
        useful |= own.passed
    return {name: reason for name, reason in harmful.items() if name not in useful}


# A server of no known kind may be any of these behind a proxy.
_HARMFUL_SOMEWHERE = _harmful_on_any(VLLM, SGLANG, LMDEPLOY, TRTLLM, LLAMACPP, TRANSFORMERS)
