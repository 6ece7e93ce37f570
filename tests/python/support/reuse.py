"""Measures how much of what an agent's requests share is read only once."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

import agent_models
from agents import MODEL
from server import serve

GENERATING_PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


@dataclass(frozen=True)
class Turn:
    tokens: int
    # The longest start that an earlier prompt has too.
    shared: int
    reused: int


def replay(session, kind, folder, as_chat=dict):
    """A Turn for each request, sent in order to a model of that kind which replies as before.

    `as_chat(body)` gives a request's `messages` and `tools` as Chat Completions has them. Their
    tokens tell what is shared, with no help from the cache.
    """
    turns, prompts = [], []
    with serve(agent_models.save(folder, session.replies, kind), served_model_name=MODEL) as server:

        def counts():
            metrics = server.metrics()
            return [int(metrics[f"shardlm_{name}prompt_tokens_total"]) for name in ("", "cached_")]

        for request in session.exchanges:
            if urlsplit(request.path).path not in GENERATING_PATHS:
                continue
            before = counts()
            response = request.repeat(server)
            assert response.status == 200, response.body
            tokens, reused = (now - then for now, then in zip(counts(), before, strict=True))
            prompt = server.json("/tokenize", as_chat(request.json))["tokens"]
            assert len(prompt) == tokens
            starts = (os.path.commonprefix([prompt, earlier]) for earlier in prompts)
            turns.append(Turn(tokens, max(map(len, starts), default=0), reused))
            prompts.append(prompt)
    return turns


def assert_read_once(turns):
    table = "\n".join(map(str, turns))
    shared = sum(turn.shared for turn in turns)
    # A line that changed with each request would leave little to reuse.
    assert shared >= 0.75 * sum(turn.tokens for turn in turns), table
    # The reply to an earlier prompt may be reused too, which makes up for nothing.
    reused = sum(min(turn.reused, turn.shared) for turn in turns)
    print(f"{table}\n{reused} of {shared} shared tokens were reused: {reused / shared:.2%}")
    assert reused >= 0.98 * shared, table
