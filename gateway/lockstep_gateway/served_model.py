"""The one model that the gateway serves, and the name that callers know it by."""

from lockstep.client import AsyncClient, Info
from lockstep.settings import Settings
from lockstep_gateway.errors import UnknownModelError


class ServedModel:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self._client, self._given_name = client, settings.served_model_name

    async def info(self, model: str | None = None) -> Info:
        """What the services run, which must be `model` if the request names one."""
        info = await self._client.info()
        if model and model != (served := self.name(info)):
            message = f"The model {model[:200]!r} does not exist here; this server runs {served!r}."
            raise UnknownModelError(message, "model")
        return info

    def name(self, info: Info) -> str:
        return self._given_name or info.model
