"""How a JSON value under a schema may be laid out, as llguidance's options.

They override a schema's own, so that no request can leave white space unbounded.
"""

from types import MappingProxyType

# An answer's layout is the model's choice, so that a schema masks as few tokens as it can.
ANSWER_LAYOUT = MappingProxyType(
    {"item_separator": ",", "key_separator": ":", "whitespace_pattern": r" |\n[ \t]{0,32}"}
)
# A call's arguments are on one line, as chat templates write them.
ARGUMENTS_LAYOUT = MappingProxyType(
    {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
)
