"""Where to get a template for a model that ships none. docs/templates.md lists the same places."""

from ..core.errors import SetupError

SUPPLY_ONE = "Supply one with `template:` in the config, or with --template"
COLLECTION = "https://github.com/ggml-org/llama.cpp/tree/master/models/templates"
_LLAMA_CPP = "https://github.com/ggml-org/llama.cpp/raw/master/models/templates"
_TRL = "https://github.com/huggingface/trl/raw/v1.20.0/trl/chat_templates"

# By the name under `architectures` in config.json. One architecture may cover releases whose templates differ.
PUBLIC_TEMPLATES = {
    "DeepseekV32ForCausalLM": [f"{_LLAMA_CPP}/deepseek-ai-DeepSeek-V3.2.jinja"],
    "DeepseekV4ForCausalLM": [
        f"{_LLAMA_CPP}/deepseek-ai-DeepSeek-V4.jinja",
        f"{_LLAMA_CPP}/deepseek-ai-DeepSeek-V4-Flash-0731.jinja",
    ],
    "DeepseekV41ForCausalLM": [f"{_TRL}/deepseekv4_1_flash.jinja"],
    "KimiK3ForConditionalGeneration": [f"{_LLAMA_CPP}/Kimi-K3.jinja"],
    "InklingForConditionalGeneration": [f"{_LLAMA_CPP}/thinkingmachines-Inkling.jinja"],
    "Inkling2ForConditionalGeneration": [f"{_LLAMA_CPP}/thinkingmachines-Inkling-2-Small.jinja"],
}


def no_template(origin: str, architectures: object = None) -> SetupError:
    names = architectures if isinstance(architectures, list) else [architectures]
    urls = [url for name in names for url in PUBLIC_TEMPLATES.get(str(name), ())]
    where = f"Public ones, for DeepSeek, Kimi, Mistral and others, are in {COLLECTION}"
    if urls:
        where = f"A public one for its architecture is at {' or '.join(urls)}"
    return SetupError(f"{origin} has no Jinja chat template. {where} (download the file). {SUPPLY_ONE}")
