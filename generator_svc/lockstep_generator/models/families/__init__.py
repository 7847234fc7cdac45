"""Each family, as its differences from Llama. docs/models.md says how to add one.

A description takes transformers' config object, which knows the defaults and the older spellings,
and raises ValueError for a value that the decoder does not implement.
"""

from collections.abc import Mapping

from lockstep_generator.models.families import dense, experts, hybrids
from lockstep_generator.models.families.base import Family

# By `model_type`.
FAMILIES: Mapping[str, Family] = {**dense.FAMILIES, **experts.FAMILIES, **hybrids.FAMILIES}
