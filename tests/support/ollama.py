"""A stand-in for Ollama, with the habits that 0.24.0 was seen to have. A later release hides control tokens too."""

import json
import re

from .engine import StandIn
from .habits import BOS, CONTROL, tokens

RAW = {"stream": True, "raw": True, "think": False, "truncate": False, "shift": False}


class OllamaStandIn(StandIn):
    def __init__(self, file):
        super().__init__("generic", "{{ .Prompt }}", ("small:latest",))
        self.file, self.version, self.digest = file, "0.24.0", "1"
        self.shown = {}  # more of what /api/show says
        self.controls = [BOS, "<|im_end|>", "<|unprinted|>"]
        self.context = 2048  # what it loads a model with

    def describe(self, target, body):
        match target:
            case "/":
                return 200, b"Ollama is running"
            case "/api/version":
                return 200, {"version": self.version}
            case "/api/tags":
                return 200, {"models": [{"name": name, "digest": self.digest} for name in self.models]}
            case "/api/ps":
                return 200, {"models": [{"name": name, "context_length": self.context} for name in self.loaded]}
            case "/api/show" if body["model"] in self.models:
                return 200, self._show() | self.shown
            case "/v1/models":
                return 200, {"data": [{"id": name, "owned_by": "library"} for name in self.models] or None}
        return 404, {"error": "not found"}

    def _show(self):
        info = {"general.architecture": "llama", "llama.context_length": 32768, "llama.unread": None}
        vocabulary = {"tokens": self.controls, "token_type": [3] * len(self.controls), "bos_token_id": 0}
        info |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        return {"modelfile": f"# FROM small\n\nFROM {self.file}\n", "template": self.template, "model_info": info}

    async def _complete(self, path, body, reader, writer):
        assert path == "/api/generate" and body.items() >= RAW.items() and body["options"]["stop"] == []
        self.loaded.add(body["model"])
        prompt = tokens(BOS + body["prompt"])
        if len(prompt) > body["options"].get("num_ctx", self.context):
            return _send(writer, 400, [{"error": "the input length exceeds the context length"}])
        if '"items": true' in json.dumps(body.get("format")):
            return _send(writer, 500, [{"error": "invalid JSON schema in format"}])
        last = {"response": "", "done": True, "done_reason": "stop", "prompt_eval_count": len(prompt)}
        if body["options"].get("num_predict") == 1:  # the only way to count
            return _send(writer, 200, [last | {"done_reason": "length", "eval_count": 1}])

        self.requests.append(body)
        self.prompts.append(BOS + body["prompt"])
        script = self.choose(body)
        pieces = tokens(script.text) if isinstance(script.text, str) else script.text
        hides = self.version >= "0.30"
        frames = [{"response": piece, "done": False} for piece in pieces if not (hides and re.match(CONTROL, piece))]
        if script.then:
            frames.append(json.loads(script.then))
        elif script.finish:
            frames.append(last | {"done_reason": script.finish, "eval_count": len(pieces)})
        return _send(writer, 200, frames)


def _send(writer, status, frames):
    data = "".join(json.dumps(frame) + "\n" for frame in frames).encode()
    writer.write(b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(data), data))
    return True
