"""A stand-in for vLLM that also has the habits of its parsers, its own chat template and Mistral's tokenizer."""

import jinja2

from .engine import StandIn
from .habits import BOS, CHAT, tokens


class VllmStandIn(StandIn):
    def __init__(self, template):
        super().__init__("vllm", template)
        self.folder = None  # the model's, if the gateway can see it
        self.has_tool_parser = False  # of the kind that cuts calls out even if no tools are offered
        self.reads_control_tokens = True
        self.tidies_spaces = False
        self._pieces = []  # bytes, by id. A character beyond ASCII takes an id for each byte.

    def describe(self, target, body):
        if target == "/tokenize" and "messages" in body:
            variables = body["chat_template_kwargs"] | {"messages": body["messages"], "add_generation_prompt": True}
            return 200, {"tokens": self._ids(tokens(jinja2.Template(self.template).render(variables)))}
        if target == "/tokenize":
            pieces = tokens(body["prompt"]) if self.reads_control_tokens else [*body["prompt"]]
            ids = self._ids([BOS] * body["add_special_tokens"] + pieces)
            return 200, {"tokens": ids, "count": len(ids)}
        if target == "/detokenize":
            text = b"".join(self._pieces[id] for id in body["tokens"]).decode(errors="replace").removeprefix(" ")
            return 200, {"prompt": text.replace(" .", ".") if self.tidies_spaces else text}
        if target == CHAT:
            if "tools" in body and not self.has_tool_parser:
                return 400, {"error": "no parser"}
            details = {"reasoning_tokens": 1} if self.has_reasoning_parser else None
            return 200, {"prompt_token_ids": [0], "usage": {"completion_tokens_details": details}}
        return super().describe(target, body)

    def gives_ids(self, body):
        return False  # `_frame` adds them, from this class's own vocabulary

    def _listing(self):
        return [entry | {"root": str(self.folder or entry["root"])} for entry in super()._listing()]

    def _frame(self, path, body, pieces, ending, prompt_size, count):
        frame = super()._frame(path, body, pieces, ending, prompt_size, count)
        (choice,) = frame["choices"]
        body["in_call"] = body.get("in_call") or "<tool_call>" in pieces
        if path == CHAT and self.has_tool_parser and body["in_call"]:
            choice["delta"] = {}
        if body.get("return_token_ids"):
            ids = body.pop("held", []) + self._ids(pieces + ["<|im_end|>"] * (ending.get("finish_reason") == "stop"))
            if not "".join(pieces).isascii():  # so that a frame ends inside a character
                body["held"] = [ids.pop()]
            choice["token_ids"] = ids
        return frame

    def _ids(self, pieces):
        start = len(self._pieces)
        for data in map(str.encode, pieces):
            self._pieces += [data] if data.isascii() else [bytes([byte]) for byte in data]
        return list(range(start, len(self._pieces)))
