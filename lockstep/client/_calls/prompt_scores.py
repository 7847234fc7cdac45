"""A prompt's scores, which its first sample fetches for all of its samples."""

import asyncio

from lockstep.client.results import Token


class PromptScores:
    def __init__(self, samples: int, places: asyncio.Semaphore) -> None:
        """`places` limits how many of a request's prompts are being turned into objects."""
        self.places = places
        self._takers = samples
        self._tokens: list[Token] = []
        self._ready = asyncio.Event()

    def give(self, tokens: list[Token]) -> None:
        self._tokens = tokens
        self._ready.set()

    async def wait(self) -> None:
        await self._ready.wait()

    def take(self) -> list[Token]:
        """A list of the sample's own, of tokens that all share. None are kept after the last."""
        self._takers -= 1
        tokens = self._tokens.copy()
        if not self._takers:
            self._tokens = []
        return tokens
