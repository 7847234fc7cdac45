"""The model that the gateway serves, its adapters, and the names that callers know them by."""

from lockstep.client import AsyncClient, Info
from lockstep.settings import Settings
from lockstep_gateway.errors import UnknownModelError


class ServedModel:
    def __init__(self, client: AsyncClient, settings: Settings) -> None:
        self._client, self._given_name = client, settings.served_model_name

    async def info(self, model: str | None = None) -> Info:
        """What the services run, which must include `model` if the request names one."""
        info = await self._client.info()
        if model and model not in (names := self.names(info)):
            served = ", ".join(map(repr, names))
            message = f"The model {model[:200]!r} does not exist here; this server runs {served}."
            raise UnknownModelError(message, "model")
        return info

    def name(self, info: Info) -> str:
        """The base model's."""
        return self._given_name or info.model

    def names(self, info: Info) -> list[str]:
        """The base model's, then the adapters'."""
        return list(dict.fromkeys([self.name(info), *info.adapters]))

    def adapter(self, info: Info, model: str | None) -> str | None:
        """The adapter that a request's `model` names, if any."""
        return model if model in info.adapters and model != self.name(info) else None
