"""Each engine's route for images. A request to one is turned into a request to /v1/completions, with `images`."""

import jinja2

from .habits import BOS, CHAT, GENERATE, MEDIA_MARKER

_SGLANG_NAMES = {"sampling_seed": "seed", "max_new_tokens": "max_tokens"}


def as_completion(kind, path, body):
    """The plain request and its images."""
    body = dict(body)
    match kind, path:
        case "llamacpp", "/completion":
            prompt, names = body.pop("prompt"), {"n_predict": "max_tokens", "n_probs": "logprobs"}
            del body["response_fields"]
            body = {names.get(name, name): value for name, value in body.items()}
            if isinstance(prompt, list):
                return body | {"prompt": prompt}, []
            images = [f"data:image/png;base64,{data}" for data in prompt["multimodal_data"]]
            return body | {"prompt": prompt["prompt_string"].replace(MEDIA_MARKER, "<|image|>")}, images
        case "sglang", "/generate":
            sampling = {_SGLANG_NAMES.get(name, name): value for name, value in body["sampling_params"].items()}
            limit = {"max_tokens": sampling["max_tokens"] or 4000}
            sampling |= {"cache_salt": body["extra_key"]} if "extra_key" in body else {}
            return sampling | limit | {"prompt": body["text"].removeprefix(BOS)}, body["image_data"]
        case "lmdeploy", _ if path in (CHAT, GENERATE):
            return body, body.pop("image_data", [])
        case "vllm" | "trtllm" | "transformers", "/v1/chat/completions":
            template = body.pop("chat_template_kwargs", body).pop("chat_template")
            messages = body.pop("messages")
            if body.pop("logprobs", False):
                body["logprobs"] = body.pop("top_logprobs")
            images = [part["image_url"]["url"] for message in messages[1:] for part in message["content"]]
            return body | {"prompt": jinja2.Template(template).render(messages=messages)}, images
    return body, []
