"""A small multiple-choice task of shopping sums, generated from a seed."""

import random

SHOTS, QUESTIONS = 5, 24
_GOODS = ["apples", "pencils", "stamps", "candles", "marbles", "tickets", "eggs", "buttons"]


def _question(rng):
    goods, first, second = rng.choice(_GOODS), rng.randint(11, 60), rng.randint(2, 10)
    change, answer = rng.choice([("buys", first + second), ("sells", first - second)])
    numbers = [
        answer,
        *rng.sample([n for n in range(answer - 6, answer + 7) if 0 < n != answer], 3),
    ]
    rng.shuffle(numbers)
    return {
        "question": f"A shop has {first} {goods} and {change} {second}. How many has it now?",
        "choices": [f"It has {number} {goods}." for number in numbers],
        "answer": numbers.index(answer),
    }


def task_config():
    """The same five examples come before every question, as in MMLU."""
    from datasets import Dataset, DatasetDict

    rng = random.Random(0)
    splits = {
        name: Dataset.from_list([_question(rng) for _ in range(count)])
        for name, count in (("dev", SHOTS), ("test", QUESTIONS))
    }
    return {
        "task": "shopping",
        "custom_dataset": lambda **_: DatasetDict(splits),
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "dev",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": SHOTS,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
