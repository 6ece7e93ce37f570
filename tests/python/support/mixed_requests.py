"""Seeded requests of every kind that a server takes, and their replies in a form to compare."""

import contextlib
import json
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field

WORDS = ["tide", "ferry", "harbour", "six", "north", "rope", "Köln", "🙂", "the", "waits", "at"]
SYSTEM = "You keep the harbour's log. Answer briefly, and name the ferry and the hour each time."
SCHEMA = {
    "type": "object",
    "properties": {
        "harbour": {"type": "string", "maxLength": 12},
        "is_open": {"type": "boolean"},
        "ferries": {"type": "array", "items": {"enum": ["north", "south"]}, "maxItems": 3},
    },
    "required": ["harbour", "is_open", "ferries"],
    "additionalProperties": False,
}
TOOL = {"name": "log", "description": "Notes a ferry"}

# These follow the clock, chance or what the cache happens to hold.
UNSTEADY = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "cached_tokens"}
UNSTEADY |= {"sequence_number", "cache_read_input_tokens"}
KEEP_ALIVES = ("ping", "keepalive")


def some_text(draw):
    """A phrase that repeats, so that lookup has something to draft."""
    return " ".join(draw.choices(WORDS, k=draw.randint(2, 6)) * draw.randint(1, 4))


def some_messages(draw):
    roles = ["user", "assistant", "user"][: draw.choice([1, 1, 3])]
    return [{"role": role, "content": some_text(draw)} for role in roles]


def some_of(draw, **fields):
    return {name: value for name, value in fields.items() if draw.random() < 0.3}


def some_stops(draw):
    return [draw.choice("aeiouxyz"), "".join(draw.choices("etn ", k=2))]


def openai_fields(draw):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    return some_of(draw, n=draw.randint(2, 3), stop=some_stops(draw), **penalties)


def chat(draw, length):
    body = {"messages": [{"role": "system", "content": SYSTEM}, *some_messages(draw)]}
    body |= {"max_tokens": length} | openai_fields(draw)
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    schema = {"type": "json_schema", "json_schema": {"name": "log", "schema": SCHEMA}}
    forms = [{}, {"response_format": schema}, {"tools": tools, "tool_choice": "required"}]
    forms += [{"tools": tools}, {"response_format": {"type": "json_object"}}]
    scores = draw.choice([{}, {"logprobs": True, "top_logprobs": 2}])
    return "/v1/chat/completions", body | draw.choice(forms) | scores


def completion(draw, length):
    prompt = draw.choice([some_text(draw), [some_text(draw), some_text(draw)]])
    body = {"prompt": prompt, "max_tokens": length} | openai_fields(draw)
    scores = draw.choice([{}, {"logprobs": 2}])
    return "/v1/completions", body | scores | some_of(draw, echo=True, ignore_eos=True)


def message(draw, length):
    body = {"system": SYSTEM, "messages": some_messages(draw), "max_tokens": length}
    forms = [{}, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}]
    forms += [{"tools": [TOOL | {"input_schema": SCHEMA}], "tool_choice": {"type": "any"}}]
    return "/v1/messages", body | draw.choice(forms) | some_of(
        draw, stop_sequences=some_stops(draw)
    )


def response(draw, length):
    # Stored responses would pass for a leak.
    body = {"input": some_messages(draw), "max_output_tokens": length, "store": False}
    tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
    forms = [{}, {"text": {"format": {"type": "json_schema", "name": "log", "schema": SCHEMA}}}]
    forms += [{"tools": tools, "tool_choice": "required"}]
    return "/v1/responses", body | draw.choice(forms)


def make_request(seed, number):
    """Its path and its body."""
    draw = random.Random(f"{seed} {number}")
    path, body = draw.choice([chat, chat, completion, message, response])(
        draw, draw.randint(16, 96)
    )
    sampled = {"temperature": draw.choice([0.7, 1]), "seed": draw.randrange(2**31)}
    sampled |= some_of(draw, top_k=20, top_p=0.9, min_p=0.05)
    body |= draw.choice([{"temperature": 0}, sampled, sampled])
    if draw.random() < 0.6:
        body["stream"] = True
        if path.endswith("completions"):
            body["stream_options"] = {"include_usage": True}
    return path, body


def steady(value):
    """The JSON without what may differ between two right replies."""
    if isinstance(value, list):
        return [steady(each) for each in value]
    if not isinstance(value, dict):
        return value
    if cached := value.get("cache_read_input_tokens"):
        value = value | {"input_tokens": value["input_tokens"] + cached}
    return {key: steady(each) for key, each in value.items() if key not in UNSTEADY}


def has_tokens(event):
    choice = (event.get("choices") or [{}])[0]
    pieces = (choice.get("delta", {}).get(name) for name in ("content", "tool_calls"))
    return bool(choice.get("text") or any(pieces) or event.get("type", "").endswith("delta"))


def now_s():
    """On the clock of a process's start in /proc."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass
class Exchange:
    """One request and its reply."""

    path: str
    body: dict
    status: int | None = None
    # A whole reply is one event.
    events: list = field(default_factory=list)
    sent_s: float | None = None
    first_token_s: float | None = None
    ended_s: float | None = None

    def run(self, server):
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", self.path, json.dumps(self.body))
            self.sent_s = now_s()
            reply = connection.getresponse()
            self.status = reply.status
            if self.body.get("stream") and self.status == 200:
                self._read_stream(reply)
            else:
                self.events.append(json.load(reply))
        self.ended_s = now_s()
        return self

    def _read_stream(self, reply):
        for line in reply:
            if line.startswith(b"data: "):
                data = line.removeprefix(b"data: ").strip()
                self.events.append({"done": True} if data == b"[DONE]" else json.loads(data))
                if self.first_token_s is None and has_tokens(self.events[-1]):
                    self.first_token_s = now_s()

    def has_error(self):
        failed = (each.get("error") or each.get("type") == "error" for each in self.events)
        return self.status != 200 or any(failed)

    def comparable(self):
        """Each choice's events in order, as only the turns of choices may vary."""
        numbers = [each["sequence_number"] for each in self.events if "sequence_number" in each]
        by_choice = defaultdict(list)
        for event in self.events:
            if event.get("type") not in KEEP_ALIVES:
                by_choice[(event.get("choices") or [{}])[0].get("index")].append(steady(event))
        ids = {each["id"] for each in self.events if "id" in each}
        return {"ids": len(ids), "in order": numbers == list(range(len(numbers)))} | by_choice
