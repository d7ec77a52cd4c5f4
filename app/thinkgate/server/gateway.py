"""What one server process owns."""

import asyncio

from ..config.schema import Config
from ..core.memory import MemoryBudget
from ..models.registry import ModelRegistry
from ..store.responses import Store
from .metrics import Metrics


class Gateway:
    """The configuration, models, store and metrics that all requests of a process share."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = ModelRegistry(config)
        self.store = Store(config.store)
        self.metrics = Metrics()
        self.memory = MemoryBudget(config.limits.in_flight_bytes)
        self.replies: set[asyncio.Task[None]] = set()  # those that are being generated

    async def verify(self) -> None:
        await self.store.verify()
        await self.models.verify()

    async def close(self) -> None:
        await self.models.close()
        await self.store.close()
