"""What one server process owns."""

from ..config.schema import Config
from ..models.registry import Models
from ..store.responses import Store
from .metrics import Metrics


class Gateway:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = Models(config)
        self.store = Store(config.store)
        self.metrics = Metrics()

    async def verify(self) -> None:
        await self.store.verify()
        await self.models.verify()

    async def close(self) -> None:
        await self.models.close()
        await self.store.close()
