"""`thinkgate render`."""

import sys
from argparse import Namespace

from .offline import load_profile, read_request, render_offline
from .settings import configure


def run(arguments: Namespace) -> int:
    request = read_request(arguments.request)
    profile = load_profile(configure(arguments, needs_engine=False), arguments.model or request.model)
    sys.stdout.buffer.write(
        render_offline(profile, request).text.encode()
    )  # exactly, since a prompt's last bytes matter
    return 0
