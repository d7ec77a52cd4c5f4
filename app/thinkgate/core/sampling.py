"""Sampling settings, which a request, the configuration and a model's own files may each give."""

from typing import Any

from msgspec import Struct, structs
from pydantic import BaseModel, Field


class Sampling(Struct, frozen=True):
    """How to pick each token. A setting that is None is left to the engine."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None

    def given(self) -> dict[str, Any]:
        """The settings that are not None, by name."""
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def over(self, defaults: "Sampling") -> "Sampling":
        return self if defaults == _UNSET else structs.replace(defaults, **self.given())


_UNSET = Sampling()


class SamplingFields(BaseModel):
    """The settings as users write them, with their bounds. A request's body and config.yaml share these."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)

    def as_sampling(self) -> Sampling:
        """Also takes `seed` and `logit_bias` from a subclass that has them."""
        return Sampling(*map(vars(self).get, Sampling.__struct_fields__))
