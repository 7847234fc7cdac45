"""Parses a large body a little at a time, and stops at the first list that is too long.

The standard library's C parser holds the GIL to the end, so a thread would not spare the event
loop. It also builds every value, at up to thirty times the body's size, before any can be counted.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from json.decoder import JSONArray, JSONObject  # type: ignore[attr-defined]
from typing import Any

from lockstep._service.limits import check_prompt_length, over_limit
from lockstep.errors import InvalidRequestError
from lockstep.settings import Settings

_NUMBERS = re.compile(r"[-+.0-9eE, \t\r\n]*+\]")
_SLICE_LENGTH = 2**16


@dataclass(frozen=True)
class ListLimits:
    """What a route allows in its body's top-level lists."""

    settings: Mapping[str, str] = field(default_factory=dict)
    """For a field, the setting that limits its items."""
    ids: str = ""
    """The field that may hold token ids, which do not count as values."""
    max_model_len: int | None = None
    """The most ids in one list of that field."""


def parse_large(data: str | bytes, settings: Settings, limits: ListLimits) -> object:
    """Gives what `json.loads` gives. A body that may have too many values is counted first.

    Python does not give back all the memory of many small objects, once others lie among them.
    """
    marks: Any = b",[{" if isinstance(data, bytes) else ",[{"
    if sum(map(data.count, marks)) >= settings.max_json_values:  # One precedes each inner value.
        json.loads(data, cls=_Counter, settings=settings, limits=limits)
    return json.loads(data, cls=_Decoder, settings=settings, limits=limits)


class _Decoder(json.JSONDecoder):
    """Python walks objects and arrays; C reads all else."""

    def __init__(self, *, settings: Settings, limits: ListLimits) -> None:
        super().__init__()
        self._scalar = self.scan_once  # type: ignore[has-type]
        self.scan_once = self._value
        self._settings, self._limits = settings, limits
        self._depth = self._values = 0
        self._field: str | None = None  # The top-level field that is being read.
        # `JSONObject` puts each key in such a dict, to reuse its string, before reading the value.
        self._top_keys: dict[str, str] = {}
        self._keys: dict[str, str] = {}

    def _value(self, text: str, start: int) -> tuple[Any, int]:
        if self._top_keys:
            self._field, _ = self._top_keys.popitem()
        self._values += 1
        if self._values > self._settings.max_json_values:
            raise self._refusal(f"The body has at least {self._values} values", "max_json_values")
        opener = text[start : start + 1]
        if opener not in ("{", "["):
            return self._scalar(text, start)  # type: ignore[no-any-return]
        self._depth += 1
        if self._depth > self._settings.max_json_depth:
            raise RecursionError
        if opener == "{":
            keys = self._top_keys if self._depth == 1 else self._keys
            found = JSONObject((text, start + 1), True, self._value, None, None, keys)
        else:
            found = self._ids(text, start + 1) or self._array(text, start + 1)
        self._depth -= 1
        return found  # type: ignore[no-any-return]

    def _array(self, text: str, start: int) -> Any:
        setting = self._limits.settings.get(self._field or "") if self._depth == 2 else None
        if setting is None:
            return JSONArray((text, start), self._value)
        count, limit = 0, getattr(self._settings, setting)

        def item(text: str, start: int) -> tuple[Any, int]:
            nonlocal count
            if (count := count + 1) > limit:
                raise self._refusal(f"{self._field} has at least {count} items", setting)
            return self._value(text, start)

        return JSONArray((text, start), item)

    def _ids(self, text: str, start: int) -> tuple[list[Any], int] | None:
        """None unless this is a list of numbers where ids may be."""
        if self._field != self._limits.ids or not (numbers := _NUMBERS.match(text, start)):
            return None
        end = numbers.end() - 1
        if self._limits.max_model_len is not None:
            length = text.count(",", start, end) + 1
            check_prompt_length(length, self._limits.max_model_len, self._field)
        return self._numbers(text, start, end), end + 1

    def _numbers(self, text: str, start: int, end: int) -> list[Any]:
        ids: list[Any] = []
        while start <= end:
            cut = text.find(",", start + _SLICE_LENGTH, end)
            cut = end if cut < 0 else cut
            try:
                some = json.loads(f"[{text[start:cut]}]")
            except json.JSONDecodeError as error:
                raise json.JSONDecodeError(error.msg, text, start + error.pos - 1) from None
            if not some and (ids or cut < end):
                raise json.JSONDecodeError("Expecting value", text, cut)
            ids += some
            start = cut + 1
        return ids

    def _refusal(self, found: str, setting: str) -> InvalidRequestError:
        words = over_limit(found, setting, getattr(self._settings, setting))
        return InvalidRequestError(words, self._field and self._field[:100])


class _Counter(_Decoder):
    """Meets the same limits, and keeps no value."""

    def _value(self, text: str, start: int) -> tuple[None, int]:
        return None, super()._value(text, start)[1]

    def _numbers(self, text: str, start: int, end: int) -> list[Any]:
        return []
