"""The methods of `AsyncClient` and `Client` that need generators started with --allow-updates."""

from lockstep.client._loop_thread import LoopThread
from lockstep.client._replicas.services import Services
from lockstep.client._weights.control import Control, PauseMode, Weights


class AsyncWeightMethods:
    _services: Services

    async def update_weights(self, weights: Weights, *, weight_version: str = "") -> str:
        """Serve other weights for the same model. Returns the new `system_fingerprint`.

        `weights` is a folder of safetensors, or all of the model's named tensors. It returns when
        every replica serves them. If one refuses them, none changes.
        """
        return await Control(self._services).update_weights(weights, weight_version)

    async def load_adapter(
        self, name: str, weights: Weights, *, config: object = None, in_place: bool = False
    ) -> str:
        """Serve a LoRA adapter under this name. Returns the adapter's `system_fingerprint`.

        `weights` is a folder that PEFT saved, or the tensors of one together with its `config`: a
        `LoraConfig` or a mapping. With `in_place` it replaces an adapter of the same name.
        """
        return await Control(self._services).load_adapter(name, weights, config, in_place)

    async def unload_adapter(self, name: str) -> None:
        """Stop serving an adapter. The requests in flight finish with it."""
        await Control(self._services).unload_adapter(name)

    async def pause(self, mode: PauseMode = "wait") -> None:
        """Hold new requests until `resume`. Returns when nothing is being computed.

        Requests in flight finish first ("wait"), end at once ("abort"), or stand still and later go
        on, under new weights if there are any ("keep").
        """
        await Control(self._services).pause(mode)

    async def resume(self) -> None:
        """End a pause, if there is one."""
        await Control(self._services).resume()

    async def is_paused(self) -> bool:
        """Whether new requests are held until `resume`."""
        return await Control(self._services).is_paused()

    async def reset_prefix_cache(self) -> None:
        """Forget the cached prompts. It changes no bit, and an update does not need it."""
        await Control(self._services).reset_prefix_cache()


class WeightMethods:
    _client: AsyncWeightMethods
    _loop: LoopThread

    def update_weights(self, weights: Weights, *, weight_version: str = "") -> str:
        """Serve other weights for the same model. Returns the new `system_fingerprint`.

        `weights` is a folder of safetensors, or all of the model's named tensors. It returns when
        every replica serves them. If one refuses them, none changes.
        """
        return self._loop.run(self._client.update_weights(weights, weight_version=weight_version))

    def load_adapter(
        self, name: str, weights: Weights, *, config: object = None, in_place: bool = False
    ) -> str:
        """Serve a LoRA adapter under this name. Returns the adapter's `system_fingerprint`.

        `weights` is a folder that PEFT saved, or the tensors of one together with its `config`: a
        `LoraConfig` or a mapping. With `in_place` it replaces an adapter of the same name.
        """
        return self._loop.run(
            self._client.load_adapter(name, weights, config=config, in_place=in_place)
        )

    def unload_adapter(self, name: str) -> None:
        """Stop serving an adapter. The requests in flight finish with it."""
        self._loop.run(self._client.unload_adapter(name))

    def pause(self, mode: PauseMode = "wait") -> None:
        """Hold new requests until `resume`. Returns when nothing is being computed.

        Requests in flight finish first ("wait"), end at once ("abort"), or stand still and later go
        on, under new weights if there are any ("keep").
        """
        self._loop.run(self._client.pause(mode))

    def resume(self) -> None:
        """End a pause, if there is one."""
        self._loop.run(self._client.resume())

    def is_paused(self) -> bool:
        """Whether new requests are held until `resume`."""
        return self._loop.run(self._client.is_paused())

    def reset_prefix_cache(self) -> None:
        """Forget the cached prompts. It changes no bit, and an update does not need it."""
        self._loop.run(self._client.reset_prefix_cache())
