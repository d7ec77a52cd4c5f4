"""What the real llama-server reads again, for each kind of attention. The models have LIVE_GGUF's vocabulary."""

import os

import pytest

from tests.support.client import ask
from tests.support.samples import CHATML
from tests.support.servers import free_port, gateway, llama_server
from tests.support.tiny_models import KINDS, write_tiny_model

pytestmark = [pytest.mark.live, pytest.mark.timeout(300)]

SYSTEM = {"role": "system", "content": "Keep to the rules. " * 150}
REPORT = "Here is a long report. " * 120


@pytest.mark.parametrize("attention", KINDS)
async def test_a_new_conversation_keeps_the_system_text_and_a_retry_the_question(tmp_path, attention):
    async def usage(question):
        answer = await ask(client, "chat-stream", [SYSTEM, {"role": "user", "content": question}])
        assert answer.content == "Aye, aye."
        return answer.usage[0], answer.usage[3]

    gguf = tmp_path / "tiny.gguf"
    write_tiny_model(gguf, attention, os.environ["LIVE_GGUF"], CHATML.read_text(), ["Aye,", " aye."])
    with llama_server(port := free_port(), "--threads", "1", gguf=gguf):
        async with gateway({"models": {"m": {"upstream": f"http://127.0.0.1:{port}"}}, "store": "none"}) as client:
            first, cached = await usage(REPORT)
            assert cached == 0
            _, cached = await usage("Who are you?")
            assert cached > 740
            _, cached = await usage(f"Look. {REPORT}")
            assert cached > 740
            _, cached = await usage(f"Look. {REPORT}")
            assert cached > first - 10
