"""What one server process owns, and all of its requests share.

A reload replaces the keys and the models while requests run. A request keeps the owner and model that it began with.
"""

import asyncio

from ..config.schema import Config
from ..core.limits import MemoryBudget
from ..dialects import dialects_by_path
from ..models.registry import ModelRegistry, Templates
from ..store.responses import Store
from .keys import Keys
from .metrics import Metrics
from .places import Places
from .tracing import Tracer


class Gateway:
    """The models, keys, store and metrics of one process."""

    def __init__(self, config: Config, templates: Templates | None = None) -> None:
        self.config = config
        self.models = ModelRegistry(config, templates)
        self.keys = Keys(config)
        self.store = Store(config.store, config.traces)
        self.store.owners.set_named(self.keys.named)
        self.dialects = dialects_by_path(
            reasoning_field=config.reasoning_field,
            reasoning_as_text=config.responses_reasoning == "both",
            can_store=self.store.enabled,
        )
        self.tracer = Tracer(self.store)
        self.metrics = Metrics()
        self.memory = MemoryBudget(config.limits.in_flight_bytes)
        self.places = Places(config.limits.concurrent_requests)
        self.requests: set[asyncio.Task[None]] = set()  # those that are being served
        self._retiring: set[asyncio.Task[None]] = set()  # each closes the models that a reload has replaced

    async def verify(self) -> None:
        """Raises a SetupError if the store or a model cannot work. This comes before the first request."""
        await self.store.verify()
        await self.store.owners.adopt()
        await self.models.verify()

    def take_keys(self, config: Config) -> None:
        """Takes the keys of another configuration. A request that has begun goes on."""
        self.config = self.config.with_keys_of(config)
        self.keys = Keys(config)
        self.store.owners.set_named(self.keys.named)

    async def take_models(self, config: Config, *, verified_with: Templates | None = None) -> None:
        """Takes the models of another configuration, or raises and keeps its own.

        If another process has verified them, `verified_with` has the templates that it read.
        The old models' connections are closed only after the last request that may be using them.
        """
        await self.store.owners.adopt()
        models = await asyncio.to_thread(ModelRegistry, self.config.with_models_of(config), verified_with)
        try:
            if verified_with is None:
                await models.verify()
        except BaseException:
            await models.close()
            raise
        retiring = asyncio.create_task(_close_after({*self.requests}, self.models))
        self._retiring.add(retiring)
        retiring.add_done_callback(self._retiring.discard)
        self.config = self.config.with_models_of(config)
        self.models = models

    async def close(self) -> None:
        if self.requests:  # these outlasted the grace period, and are now sending their error
            await asyncio.wait(self.requests, timeout=1)
        await self.tracer.flush()
        await self.models.close()
        await self.store.close()


async def _close_after(requests: set[asyncio.Task[None]], models: ModelRegistry) -> None:
    try:
        if requests:
            await asyncio.wait(requests)
    finally:
        await models.close()
