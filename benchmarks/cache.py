"""How much of its prompts llama-server has to read, on its own chat route and behind the gateway.

    python -m benchmarks.cache GGUF                                  a real model that can call tools
    python -m benchmarks.cache GGUF --tiny hybrid --template FILE    a tiny one that thinks, with GGUF's vocabulary

llama-server must be on the PATH. Any further flags go to it, such as `--parallel 4`. Each route gets a new server for
each part, so that every cache starts empty. What was read is the server's own count, which takes in every request
that the gateway made. The run fails if a reply's `cached_tokens` claims more than that leaves.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from tests.support.prompts import profile_of
from tests.support.servers import free_port, running
from tests.support.tiny_models import KINDS, write_tiny_model
from thinkgate_parsers._format.writer import write_calls

_ROUTES = ("Its own route", "Gateway")
_TOKENS_READ = re.compile(r"^llamacpp:prompt_tokens_total (\S+)", re.MULTILINE)
_TASK = "Read the file part_0.txt, and then each file that it leads to."
_REPORT = "Here is a report. " + " ".join(f"On day {day} the build took {day * 7 % 50} minutes." for day in range(70))
_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
_CONTROLS = {
    '`tool_choice: "none"`': {"tool_choice": "none"},
    "an answer schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
}


class Route:
    """A client of one route, which counts the tokens of its prompts and those that the engine read."""

    def __init__(self, url, engine_url, rules):
        self._url, self._engine_url = url, engine_url
        text = " ".join(f"Rule {at}: keep the files of folder {at} as they are." for at in range(rules))
        self._system = {"role": "system", "content": f"You read files with your tools. {text}"}
        self.prompt_tokens = self.read_tokens = 0

    def ask(self, messages, **fields):
        """The reply's message. `last` then has its prompt's tokens, and how many of them were read."""
        body = {"model": "m", "messages": [self._system, *messages], "tools": _tools(), "temperature": 0}
        body |= {"max_tokens": 200, "chat_template_kwargs": {"enable_thinking": True}} | fields
        response = httpx.post(f"{self._url}/v1/chat/completions", json=body, timeout=900, trust_env=False)
        if response.status_code != 200:
            raise SystemExit(f"{self._url} answered {response.status_code}: {response.text}")
        reply = response.json()
        metrics = httpx.get(f"{self._engine_url}/metrics", timeout=60, trust_env=False).text
        read = round(float(_TOKENS_READ.search(metrics)[1])) - self.read_tokens
        prompt, cached = reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        may_take_phases = fields.keys() & {"tool_choice", "response_format"}  # A later one reads more than the prompt.
        if cached > max(prompt - read, 0) and not may_take_phases:
            raise SystemExit(f"{self._url} claims {cached} of {prompt} tokens as cached, but {read} were read")
        self.last = prompt, read
        self.prompt_tokens += prompt
        self.read_tokens += read
        return reply["choices"][0]["message"]

    def cost(self, messages, **fields):
        self.ask(messages, max_tokens=2, **fields)  # After a reply of one token, a repeat aborts build 9222.
        return self.last


def _tools():
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return [
        {"type": "function", "function": {"name": f"{verb}_file", "description": about, "parameters": parameters}}
        for verb, about in {"read": "Gives a file's text.", "delete": "Deletes a file for good."}.items()
    ]


def _user(text):
    return {"role": "user", "content": text}


def play_loop(route, steps, keeps_reasoning):
    """The model's own calls, each with a result. It gives the messages, and how many replies had calls or thoughts."""
    messages, calling, thinking = [_user(_TASK)], 0, 0
    for step in range(1, steps + 1):
        reply = route.ask(messages)
        calling += bool(reply.get("tool_calls"))
        thinking += bool(reply.get("reasoning_content"))
        kept = ("role", "content", "tool_calls", *["reasoning_content"] * keeps_reasoning)
        messages.append({key: reply[key] for key in kept if reply.get(key) is not None})
        onward = f"Now call read_file with the path part_{step}.txt."
        result = " ".join(f"Line {line} of part {step - 1} is in order." for line in range(8))
        for call in reply.get("tool_calls") or ():
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"{result} {onward}"})
        if not reply.get("tool_calls"):
            messages.append(_user(onward))
    return messages, calling, thinking


def breaks_of_loop(route, messages):
    answered = [*messages, {"role": "assistant", "content": "All is in order."}]
    yield "The user speaks after the loop", route.cost([*answered, _user("Thank you. Which part was the longest?")])
    yield "The user edits that message", route.cost([*answered, _user("How many parts did you read in all?")])
    yield "A new conversation after the loop", route.cost([_user("Is there a file named notes.txt?")])
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for name, fields in _CONTROLS.items():
        route.cost(messages[: replies[-2]])
        yield f"A step with {name}", route.cost(messages[: replies[-1]], **fields)
        yield f"The step after one with {name}", route.cost(messages)


def new_conversations(route):
    yield "The first conversation", route.cost([_user(_TASK)])
    yield "A new one, with a short question", route.cost([_user("Is there a file named notes.txt?")])
    yield "A new one, with a long question", route.cost([_user(f"{_REPORT} Which day was the slowest?")])
    yield "The same request again", route.cost([_user(f"{_REPORT} Which day was the slowest?")])
    yield "The long question with another ending", route.cost([_user(f"{_REPORT} Is the build getting slower?")])


@contextmanager
def fresh(name, gguf, rules, flags):
    """A route to a server that has just started."""
    with ExitStack() as stack:

        def start(*command):
            url = f"http://127.0.0.1:{(port := free_port())}"
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            child = subprocess.Popen([*map(str, command), "--host", "127.0.0.1", "--port", str(port)], **quiet)
            stack.enter_context(running(child, url, wait=300))
            return url

        own_flags = ["--alias", "m", "--jinja", "--metrics", "--ctx-size", 32768, "--parallel", 1]
        url = engine_url = start("llama-server", "--model", gguf, *own_flags, *flags)
        if name == "Gateway":
            store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "responses.db")
            url = start(sys.executable, "-m", "thinkgate", "serve", "--upstream", engine_url, "--store", store)
        yield Route(url, engine_url, rules)


def measure(name, gguf, options, flags):
    """The cells of one route's column, in each of the two tables."""
    shares, costs = {}, {}
    for client, keeps_reasoning in {"sends everything back": True, "drops reasoning": False}.items():
        with fresh(name, gguf, options.rules, flags) as route:
            messages, calling, thinking = play_loop(route, options.steps, keeps_reasoning)
            cached = route.prompt_tokens - route.read_tokens
            share = f"{cached / route.prompt_tokens:.2%} of {route.prompt_tokens:,}"
            shares[f"A client that {client}"] = f"{share}; {route.read_tokens:,} read; {calling} replies called"
            if keeps_reasoning:
                costs |= breaks_of_loop(route, messages)
        if not thinking:
            break
    with fresh(name, gguf, options.rules, flags) as route:
        costs |= new_conversations(route)
    return shares, {row: f"{read:,} of {prompt:,}" for row, (prompt, read) in costs.items()}


def tiny_model(folder, options):
    """A model that thinks in 40 tokens, and then calls a tool in the template's own format."""
    template = options.template.read_text()
    call = write_calls(profile_of(template).format, [("read_file", {"path": "part_0.txt"})])
    pieces = [f"Hm{at:02}." for at in range(40)] + ["\n</think>\n\n", call]
    write_tiny_model(path := Path(folder, "tiny.gguf"), options.tiny, options.gguf, template, pieces)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf")
    parser.add_argument("--tiny", choices=KINDS, help="the kind of attention")
    parser.add_argument("--template", type=Path, help="for --tiny; its prompt must end inside <think>")
    parser.add_argument("--steps", type=int, default=10, help="of the loop, at least 2")
    parser.add_argument("--rules", type=int, default=130, help="in the system text, of about 15 tokens each")
    options, flags = parser.parse_known_args()
    if bool(options.tiny) != bool(options.template):
        parser.error("--tiny and --template go together")
    with tempfile.TemporaryDirectory() as folder:
        gguf = tiny_model(folder, options) if options.tiny else options.gguf
        own, ours = (measure(name, gguf, options, flags) for name in _ROUTES)
    titles = (f"Cached, in a loop of {options.steps} steps", "Tokens read")
    for title, own_cells, our_cells in zip(titles, own, ours, strict=True):
        print(f"| {title} | {' | '.join(_ROUTES)} |\n|---|---|---|")
        for row, cell in own_cells.items():
            print(f"| {row} | {cell} | {our_cells.get(row, '')} |")
        print()


if __name__ == "__main__":
    main()
