"""Claude Code as an Agent, and its requests as Chat Completions would have them."""

from agents import MODEL, Agent

BILLING = "x-anthropic-billing-header:"


class ClaudeCode(Agent):
    program = "claude"
    options = ("--allowedTools", "Read,Edit")

    def configure(self, url, context):
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "unused",
            "ANTHROPIC_MODEL": MODEL,
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("OPUS", "SONNET", "HAIKU")},
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(context // 8),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    def arguments(self, prompt):
        return ["--print", prompt, *["--continue"] * self.has_session, *self.options]


def blocks_of(content, kind):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [block for block in blocks if block["type"] == kind]


def text_of(content):
    texts = (block["text"] for block in blocks_of(content, "text"))
    return "\n".join(text for text in texts if not text.startswith(BILLING))


def as_chat(body):
    messages = [{"role": "system", "content": text_of(body["system"])}]
    for message in body["messages"]:
        content = message["content"]
        for result in blocks_of(content, "tool_result"):
            messages.append({"role": "tool", "content": text_of(result["content"])})
        calls = [
            {"function": {"name": use["name"], "arguments": use["input"]}}
            for use in blocks_of(content, "tool_use")
        ]
        thought = "".join(
            block["thinking"] or block["signature"].removeprefix("shardlm:")
            for block in blocks_of(content, "thinking")
        )
        if calls or text_of(content):
            more = {"reasoning_content": thought, "tool_calls": calls}
            messages.append({"role": message["role"], "content": text_of(content)} | more)
    functions = [
        {"name": tool["name"], "description": tool["description"], "parameters": schema}
        for tool in body.get("tools", [])
        if not tool.get("defer_loading")
        for schema in [tool["input_schema"]]
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": messages, "tools": tools}
