"""What the contenders are asked. Each answer runs to about 96 tokens or more."""

from pydoc_data.topics import topics

OPEN_ENDED = [
    "I have a free weekend and a small budget. How could I make it memorable?",
    "Why do some materials conduct electricity while others do not?",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Write a JavaScript class for a queue with a fixed capacity.",
    "A train covers 150 km in 2 hours and then 90 km in 1.5 hours. Work out its average speed, "
    "step by step.",
    "A baker sells 14 loaves at $3 each and 9 cakes at $12 each, and spends $47 on flour. "
    "What is the profit? Show your working.",
]

EDITS = [
    '''Rename the variable `t` to `total` in this code. Reply with the code only.

```python
def summarize(orders):
    """Return the number of paid orders and what they came to."""
    count = 0
    t = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        t += order["price"] * order["quantity"]
    return {"count": count, "amount": round(t, 2)}
```''',
    """Repeat this paragraph with its spelling mistakes corrected, and change nothing else.

The harbour was quiet when we arived, and the fishing boats had already gone out for the day. We \
walked along the old sea wall as far as the lighthouse, where a man was selling coffee from the \
back of a van. He told us that the wether would turn by the afternoon, so we decided to leave the \
cliff path for another time and visit the museum insted. It turned out to be closed on Mondays.""",
    """In this JSON, set "retries" to 5. Reply with the whole JSON.

```json
{
  "service": "billing",
  "region": "north",
  "retries": 2,
  "timeout_seconds": 30,
  "endpoints": ["/invoices", "/refunds", "/customers"],
  "logging": {"level": "warning", "format": "json", "keep_days": 14},
  "features": {"partial_refunds": true, "currency_conversion": false}
}
```""",
    """Rewrite this message with Tuesday changed to Thursday, and everything else the same.

Hello all, the planning meeting is on Tuesday at ten in the small room on the second floor. Please \
read the budget summary beforehand and bring your estimates for the next quarter. If you cannot \
come on Tuesday, send your figures to the office by the end of the week, so that they can be \
included in the report. Lunch will be provided afterwards, and the minutes will be shared with \
everyone on the following day.""",
]

RECORDS = [
    f"Describe {it} as JSON with the keys name, summary, three facts and difficulty."
    for it in ("a board game", "a mountain", "a programming language", "a soup", "a dance")
]
RECORD_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "summary": {"type": "string"},
        "facts": {"type": "array", "items": {"type": "string"}, "minItems": 3, "maxItems": 3},
        "difficulty": {"enum": ["low", "medium", "high"]},
    },
    "required": ["name", "summary", "facts", "difficulty"],
    "additionalProperties": False,
}

_TOPICS = (
    "tides, bread, chess, volcanoes, compound interest, honey bees, recursion, the violin, "
    "vaccines, glaciers, the printing press, prime numbers, sleep, bridges, inflation, rainbows"
)
CROWD = [f"Tell me something interesting about {it}, in detail." for it in _TOPICS.split(", ")]


def long_prompt(tokenizer, length):
    """Exactly `length` ids: a chapter of Python's reference, then a question that ignores it."""
    chapter = " ".join(topics["specialnames"].split())
    ids = chat_ids(
        tokenizer, f"{chapter[:30_000]}\n\nSet that aside, and tell a story about a kite."
    )
    assert len(ids) > length
    return ids[: length - 64] + ids[-64:]


def chat_ids(tokenizer, text):
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
