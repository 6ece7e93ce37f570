"""Ordinary requests to a chat model, for timing speculation. All were written for this project."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Task:
    name: str
    kind: str
    # Whether most of a good reply is in the prompt already.
    reuses: bool
    request: str
    system: str = "You are a helpful assistant."
    schema: dict[str, Any] | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        return [
            {"role": "system", "content": self.system},
            {"role": "user", "content": self.request},
        ]


NOTICE = (
    "The libary will be closed on Monday while the heating is repared. Books that are due that day "
    "can be returned on Tuesday without a fine. The reading group, wich usually meets upstairs, "
    "will use the church hall across the road insted. We are sorry for any inconvenience, and we "
    "hope to see you later in the week. If you have questions, please ask at the front desk."
)
LETTER = (
    "Dear tenant, the water in your building will be turned off on Thursday between nine and "
    "noon, so that a pipe in the basement can be replaced. Please fill a few bottles on Thursday "
    "morning, and do not run the washing machine until the work is finished. If the water is brown "
    "afterwards, let the cold tap run for five minutes. Thank you for your patience."
)
MINUTES = (
    "The committee meets in the town hall and discusses the new playground. The treasurer reports "
    "that the fund holds enough for the swings but not for the slide. Two members suggest a summer "
    "fair, and the others agree. The secretary promises to ask the school about a date, and the "
    "meeting ends at nine."
)
FUNCTION = """def total_price(items, tax):
    t = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("quantity must be positive")
        t += item["price"] * item["quantity"]
    if t > 100:
        t = t * 0.95
    return round(t * (1 + tax), 2)"""
SETTINGS = {
    "name": "inventory",
    "port": 8080,
    "debug": True,
    "database": {"host": "localhost", "user": "stock", "pool_size": 5},
    "features": ["search", "export", "alerts"],
}
LISTING = (
    "For sale: a blue touring bicycle with a steel frame and 21 gears. It is four years old, in "
    "good condition, and comes with a rack, two lamps and a pump. The price is 180 euros."
)
ITEM_FIELDS = {
    "item_description": {"type": "string"},
    "frame_material": {"type": "string"},
    "number_of_gears": {"type": "integer"},
    "age_in_years": {"type": "integer"},
    "included_accessories": {"type": "array", "items": {"type": "string"}},
    "price_in_euros": {"type": "integer"},
}
AGENT = (
    "You are a coding agent. To change a file, reply with its whole new text between "
    '<write path="PATH"> and </write>.'
)
SCRIPT = """import sys

def count_words(path):
    with open(path) as file:
        lines = file.readlines()
    total = 0
    for line in lines:
        total += len(line.split())
    return totl

if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(path, count_words(path))"""
FAILURE = """$ make test
cc -o parser_test parser_test.c parser.c -lz
parser.c:3:10: fatal error: zlib.h: No such file or directory
make: *** [Makefile:8: parser_test] Error 1"""

TASKS = [
    Task("Spelling", "Editing", True, f"Correct the spelling. Give only the text.\n\n{NOTICE}"),
    Task("A date", "Editing", True, f"Copy this letter, with Friday for Thursday.\n\n{LETTER}"),
    Task("Tense", "Editing", True, f"Put this text in the past tense.\n\n{MINUTES}"),
    Task(
        "Renaming",
        "Code",
        True,
        f"Rename the variable t to subtotal.\n\n```python\n{FUNCTION}\n```",
    ),
    Task("A function", "Code", False, "Write a Python function that merges two sorted lists."),
    Task("Science", "Questions", False, "Why does the sea have tides?"),
    Task("Advice", "Questions", False, "How should I prepare for my first long hike?"),
    Task("History", "Questions", False, "How did the printing press change Europe?"),
    Task(
        "Settings",
        "JSON",
        True,
        f"Set the port to 9090, and give the whole file.\n\n{json.dumps(SETTINGS, indent=2)}",
    ),
    Task(
        "A schema",
        "JSON",
        False,
        f"Describe this listing in JSON.\n\n{LISTING}",
        schema={
            "type": "object",
            "properties": ITEM_FIELDS,
            "required": list(ITEM_FIELDS),
            "additionalProperties": False,
        },
    ),
    Task(
        "A fix",
        "Agent",
        True,
        f"words.py:\n{SCRIPT}\n\nIt fails with NameError: name 'totl' is not defined. Fix it.",
        AGENT,
    ),
    Task("A failure", "Agent", False, f"{FAILURE}\n\nWhat went wrong, and what next?", AGENT),
]
