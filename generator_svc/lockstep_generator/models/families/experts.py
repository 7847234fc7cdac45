"""The families whose feed-forward blocks are mixtures of experts."""

from collections.abc import Mapping

from lockstep_generator.models.families.base import Family

FAMILIES: Mapping[str, Family] = {}
