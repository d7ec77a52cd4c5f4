"""Finds out whether a model can be shown images, the first time that a request has one."""

import logging
import time

from ..core.request import Image, Request, TextPart, Turn
from ..engines.base import Engine
from ..templates.profile import TemplateProfile
from ..templates.rendering import render
from .single_flight import SingleFlight

log = logging.getLogger("thinkgate")
_ASK_AGAIN_AFTER = 30.0  # seconds; the engine may have been restarted with the flag that it lacked
_NO_PLACEHOLDER = "its chat template prints no placeholder for one. If it does see, set `image_placeholder:`"
# A white strip of 256 by 32 pixels. Some processors refuse a thinner one, and some cut a square into many tiles.
SAMPLE_IMAGE = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAQAAAAAgAQAAAADV0ptJAAAAFklEQVR42mP4TwAwjCoYVTCqYKQqAAA/aPwuqUTQyAAAAABJRU5ErkJggg==",
)


class Vision:
    """One model's ability to see, on one engine."""

    def __init__(self, engine: Engine, profile: TemplateProfile) -> None:
        self._engine, self._profile = engine, profile
        self._fault, self._expires = "", 0.0
        self._asking = SingleFlight[str]()

    async def fault(self) -> str:
        """Why the model cannot be shown an image, or nothing if it can."""
        if not self._profile.images.placeholder:
            return _NO_PLACEHOLDER
        if time.monotonic() > self._expires:
            self._fault = await self._asking.run(self._ask)
            self._expires = time.monotonic() + _ASK_AGAIN_AFTER if self._fault else float("inf")
        return self._fault

    async def _ask(self) -> str:
        question = Request("", [Turn("user", (SAMPLE_IMAGE, TextPart("What is this?")))])
        fault = await self._engine.image_fault(render(self._profile, question))
        if fault and fault != self._fault:  # an image in a tool's result becomes a note, and no client hears the cure
            log.warning("warning: %s cannot be shown images: %s.", self._engine.model, fault)
        return fault
