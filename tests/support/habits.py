"""How each kind of engine describes itself, reads a prompt and refuses a request, as the real ones were seen to.

It is stricter than they are in one way: any field that its kind lacks is refused.
"""

import json
import re
from urllib.parse import parse_qs

from .grammar import backend_takes, compiles, grammar_in, schema_in

CONTEXT = 8192
BOS, END = "<s>", "<|im_end|>"
CONTROL = r"<\|\w+\|>"
COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
NATIVE, MEDIA_MARKER, IMAGE_TOKENS = "/completion", "<__media_9f__>", 50

_COMMON = "model prompt stream stream_options max_tokens temperature top_p seed"
_PENALTIES = "presence_penalty frequency_penalty logit_bias"
_SPECIAL = "skip_special_tokens spaces_between_special_tokens"
_EXTRA = "top_k min_p repetition_penalty"
_LLAMACPP = "repeat_penalty preserved_tokens timings_per_token return_progress"
FIELDS = {
    kind: set(f"{_COMMON} {fields}".split())
    for kind, fields in {
        "vllm": f"{_PENALTIES} {_EXTRA} {_SPECIAL} add_special_tokens logprobs response_format structured_outputs stop",
        "trtllm": f"{_PENALTIES} {_EXTRA} {_SPECIAL} add_special_tokens logprobs response_format",
        "sglang": f"{_PENALTIES} {_EXTRA} skip_special_tokens logprobs json_schema ebnf response_format stop",
        "lmdeploy": f"{_EXTRA} {_SPECIAL}",
        "llamacpp": f"{_PENALTIES} {_LLAMACPP} top_k min_p logprobs json_schema grammar",
        "transformers": "generation_config",
        "generic": _PENALTIES,
    }.items()
}
for _kind, _own in {
    "vllm": "min_tokens priority cache_salt return_token_ids truncate_prompt_tokens",
    "trtllm": "min_tokens",
    "sglang": "min_tokens lora_path cache_salt regex return_token_ids",
    "lmdeploy": "ignore_eos",
    "llamacpp": "lora dry_multiplier cache_prompt n_cache_reuse return_tokens",
}.items():
    FIELDS[_kind] |= set(_own.split())
_LMDEPLOY_FIELDS = {
    CHAT: FIELDS["lmdeploy"] - {"prompt"}
    | {"messages", "input_ids", "tool_choice", "return_token_ids", "response_format", "include_stop_str_in_output"},
    GENERATE: FIELDS["lmdeploy"] - {"model", "seed", "stream_options"} | {"input_ids"},
}
_LISTINGS = {
    "vllm": {"owned_by": "vllm", "max_model_len": CONTEXT, "root": "/models/unseen"},
    "sglang": {"owned_by": "sglang", "max_model_len": CONTEXT},
    "lmdeploy": {"owned_by": "lmdeploy"},
    "trtllm": {"owned_by": "tensorrt_llm"},
    "llamacpp": {"owned_by": "llamacpp", "meta": {"n_ctx": CONTEXT}},
    "transformers": {"owned_by": "someone", "status": {"value": "loaded"}},
    "generic": {"owned_by": "someone"},
}
_IDS, _PIECES = {}, []  # the vocabulary, which gains each piece as it is met


def tokens(text):
    return re.findall(rf"{CONTROL}|</?\w+>|\s?\w+|.", text, re.DOTALL)


def id_of(piece):
    if piece not in _IDS:
        _IDS[piece] = len(_PIECES)
        _PIECES.append(piece)
    return _IDS[piece]


def ids_of(text):
    """A list gives the tokens, so one text may be spelt in several ways: [" sh", "ould"] is not " should"."""
    return [*map(id_of, tokens(text) if isinstance(text, str) else text)]


def pieces_of(ids):
    return [_PIECES[id] for id in ids]


def spell(ids):
    return "".join(pieces_of(ids))


def _vllms_scores(id, alternatives):
    own = {str(id): {"logprob": -0.5, "rank": 2, "decoded_token": spell([id])}}
    return own | ({str(id_of("?")): {"logprob": -0.1, "rank": 1, "decoded_token": "?"}} if alternatives else {})


class Habits:
    """One engine's settings, which a test may change at any time, and all that follows from them."""

    def __init__(self, kind, template, models):
        self.kind, self.template, self.models = kind, template, models
        self.adapters = ()
        self.scored = []  # the requests for a prompt's log probabilities
        self.is_old = False  # vLLM 0.15, SGLang 0.5, llama.cpp 9222, or an LMDeploy with only /v1/completions
        self.reserve = 0  # tokens of the context that SGLang keeps for speculative decoding
        self.adds_bos = True  # Qwen's tokenizer adds none
        self.insists_on_bos = False  # as TRT-LLM does for Gemma 3
        self.hands_out_template = False  # vLLM's --enable-tokenizer-info-endpoint
        self.has_reasoning_parser = False  # LMDeploy's --reasoning-parser
        self.router = {}  # for llama.cpp's router mode, each model's template
        self.loaded = set()  # the models that the router has been made to load
        self.tokenizes = True  # some routers have neither /tokenize nor /detokenize
        self.tokenizer = tokens  # gives the tokens of a prompt's text
        self.tokenized = []  # the texts that it was asked to tokenize
        self.takes_ids = True  # some routers take only text
        self.sees = True
        self.trusts_templates = True  # vLLM's --trust-request-chat-template
        self.lacks_keyword = None  # a schema keyword that only this engine's grammar refuses
        self.grammar_backend = "xgrammar"  # or "early xgrammar", or "llguidance"
        self.refuses_grammars_with = "\0"  # a text that makes it refuse a grammar

    def describe(self, target, body):
        """The status and the body for a route that does not stream."""
        path, _, query = target.partition("?")
        match path, self.kind:
            case "/health", _:
                return 200, {}
            case "/v1/models", _:
                return 200, {"data": self._listing()}
            case "/props", "llamacpp":
                return 200, self._props(parse_qs(query).get("model", [None])[0])
            case "/tokenizer_info", "vllm" if self.hands_out_template:
                return 200, {"chat_template": self.template, "bos_token": BOS}
            case "/model_info", "sglang":
                return 200, {"has_image_understanding": self.sees}
            case "/server_info", "sglang":
                return 200, {"max_req_input_len": CONTEXT - 6}
            case "/tokenize" | "/detokenize", _ if not self.tokenizes:
                pass
            case "/detokenize", "vllm" | "sglang" | "llamacpp":
                key = {"vllm": "prompt", "sglang": "text", "llamacpp": "content"}[self.kind]
                return 200, {key: spell(body["tokens"]).removeprefix(" ")}  # as SentencePiece drops it
            case "/v1/completions", "vllm" if "prompt_logprobs" in body:
                self.scored.append(body)
                places = [_vllms_scores(id, body["prompt_logprobs"]) for id in body["prompt"][1:]]
                return 200, {"choices": [{"prompt_logprobs": [None, *places]}]}
            case "/generate", "sglang" if body.get("logprob_start_len") == 0:
                self.scored.append(body)
                first, *own = ([-0.5, id, spell([id])] for id in body["input_ids"])
                tops = [None, *([[-0.1, id_of("?"), "?"], score][: body["top_logprobs_num"]] for score in own)]
                scores = {"input_token_logprobs": [[None, *first[1:]], *own], "input_top_logprobs": tops}
                return 200, {"meta_info": scores}
            case "/tokenize", "llamacpp" if not self.router or "model" in body:
                return 200, {"tokens": self._tokenize(BOS * (body["add_special"] and self.adds_bos) + body["content"])}
            case ("/tokenize", "vllm" | "sglang") | ("/_internal/tokenize", "trtllm"):
                ids = self._tokenize(self.prompt(body))
                return 200, {"tokens": ids, "count": len(ids)}
            case "/v1/encode", "lmdeploy":
                return 200, {"input_ids": self._tokenize(self.prompt({"prompt": body["input"]}))}
            case "/v1/chat/completions", "lmdeploy" if not self.is_old:
                details = {"reasoning_tokens": 0} if self.has_reasoning_parser else None
                return 200, {"usage": {"prompt_tokens": len(body["input_ids"]), "completion_tokens_details": details}}
            case "/generate", "lmdeploy" if not self.is_old:
                return 200, {"text": "x", "meta_info": {}}
        return 404, {"detail": "Not Found"}

    def prompt(self, body):
        """A request's prompt as the model sees it, once the engine has added its own BOS."""
        prompt = body.get("input_ids") or body["prompt"]
        if isinstance(prompt, list):
            return spell(prompt)
        if self.kind == "lmdeploy":
            return BOS + prompt.removeprefix(BOS)
        return BOS * (self.adds_bos and (self.insists_on_bos or body.get("add_special_tokens", True))) + prompt

    def read_ids(self, body):
        """The ids that the model reads: those that it was sent, or else its own for the text."""
        prompt = body.get("input_ids") or body["prompt"]
        return prompt if isinstance(prompt, list) else ids_of(self.tokenizer(self.prompt(body)))

    def _tokenize(self, text):
        self.tokenized.append(text)
        return ids_of(self.tokenizer(text))

    def gives_ids(self, body):
        """Whether a request gets every id, with the end token's. SGLang 0.5 ignores the field."""
        if self.kind == "lmdeploy":
            return "include_stop_str_in_output" in body
        is_ignored = self.kind == "sglang" and self.is_old
        return bool(body.get("return_token_ids") or body.get("return_tokens")) and not is_ignored

    def weights(self, body):
        """The model or adapter that answers a request. SGLang takes any name for its base model."""
        name = body.get("model", self.models[0])
        if self.kind == "sglang":
            return name.partition(":")[2] or self.models[0]
        return name

    def objection(self, path, body):
        """Why the engine refuses a request, if it does. The words are on purpose unlike any real engine's."""
        kind, schema = self.kind, schema_in(body)
        limit, room = body.get("max_tokens", 16), CONTEXT - len(self.read_ids(body))
        if (
            unknown := body.keys()
            - ({"images", "structural_tag"} if (kind, path) == ("sglang", GENERATE) else {"images"})
            - (_LMDEPLOY_FIELDS if kind == "lmdeploy" else {}).get(path, FIELDS[kind])
        ):
            return f"unknown fields {unknown}"
        needs_text = not self.takes_ids or (kind == "llamacpp" and self.sees and path == COMPLETIONS)
        if needs_text and isinstance(body.get("prompt"), list):
            return "a prompt that is no text"
        if path == CHAT and not self.trusts_templates:
            return "an untrusted template"
        if body["images"] and not self.sees and kind not in ("sglang", "transformers"):  # these two ignore them
            return "not a model that sees"
        if body["images"] and len(body["images"]) != self.prompt(body).count("<|image|>"):
            return "the wrong number of images"
        if None in body.values() and (kind != "lmdeploy" or path == GENERATE):
            return "a null field"
        if body.get("top_k") == {"sglang": 0, "lmdeploy": -1}.get(kind, "any"):
            return "bad top_k"
        if body.get("top_p") == 0 and kind != "llamacpp":
            return "bad top_p"
        if len(body.get("stop", ())) > 4:
            return "too many stops"
        if room < (7 if kind == "sglang" else 1):
            return "too much input"
        if kind == "vllm" and limit > (room if self.is_old else CONTEXT):
            return "too much output"
        if kind == "sglang" and limit > room - self.is_old - self.reserve:
            return "too much output"
        if schema and not (compiles(schema, kind) and f'"{self.lacks_keyword}"' not in json.dumps(schema)):
            return "no grammar for that"
        grammar = grammar_in(body)
        if grammar and (self.refuses_grammars_with in grammar or not backend_takes(self.grammar_backend, grammar)):
            return "not a grammar for this engine"
        return self.weights(body) not in (*self.models, *self.adapters, *self.router) and "unknown model"

    def _listing(self):
        own = _LISTINGS[self.kind]
        if self.router:
            states = {name: "loaded" if name in self.loaded else "unloaded" for name in self.router}
            return [{"id": name, "owned_by": "llamacpp", "status": {"value": state}} for name, state in states.items()]
        parent = {} if self.kind == "lmdeploy" else {"parent": self.models[0], "root": "/adapters/unseen"}
        adapters = [{"id": name, "owned_by": own["owned_by"]} | parent for name in self.adapters]
        return [{"id": name} | own for name in self.models] + adapters

    def _props(self, name):
        if self.router and name is None:
            return {"role": "router", "default_generation_settings": {"n_ctx": 0}}
        self.loaded.add(name)
        vision = {"modalities": {"vision": self.sees}, "media_marker": MEDIA_MARKER}
        return {
            "chat_template": self.router.get(name, self.template),
            "bos_token": BOS,
            "eos_token": "<|im_end|>",
        } | vision
