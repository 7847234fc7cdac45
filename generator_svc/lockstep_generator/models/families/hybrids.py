"""The families that mix recurrent layers with attention."""

from collections.abc import Mapping

from lockstep_generator.models.families.base import Family

FAMILIES: Mapping[str, Family] = {}
