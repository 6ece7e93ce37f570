// Follows the bodies of requests to Anthropic's two routes.
#include "fuzz/targets.h"
#include "serve/anthropic/requests.h"

namespace shardlm {
namespace {

std::vector<std::string> message_seeds() {
  return {
      R"(m{"model": "m", "max_tokens": 9, "stream": true, "stop_sequences": ["end"], "top_k": 2,
        "system": [{"type": "text", "text": "x-anthropic-billing-header: a\nb"}],
        "thinking": {"type": "enabled", "budget_tokens": 4, "display": "omitted"},
        "tools": [{"type": "web_search_20250305", "name": "web_search"},
          {"name": "f", "strict": true, "input_schema": {"properties": {"x": {"type": "integer"}}}},
          {"name": "g", "description": "c", "defer_loading": true, "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
        "messages": [{"role": "user", "content": "d"},
          {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "", "signature": "shardlm:e"},
            {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
          {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": true,
            "content": [{"type": "image"}, {"type": "tool_reference", "tool_name": "g"}]}]},
          {"role": "system", "clear_at": "never", "output_config": {"effort": "low"},
            "content": [{"type": "tool_removal", "tool": {"name": "g"}}]}]})",
      R"(m{"max_tokens": 0, "thinking": {"type": "disabled"},
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "array"}}},
        "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "[1, "}]})",
      R"(c{"system": "a", "thinking": {"type": "adaptive"}, "messages": [{"role": "user", "content": [
        {"type": "document", "title": "b", "source": {"type": "text", "data": "c"}},
        {"type": "search_result", "source": "d", "content": [{"type": "text", "text": "e"}]}]}]})"};
}

}  // namespace

// An input's first byte picks the route.
FuzzTarget messages_target() {
  return {message_seeds(), [follow = conversation_follower()](std::string_view input) {
            const std::string_view body = input.substr(input.empty() ? 0 : 1);
            follow(input.starts_with('c') ? serve::anthropic::read_count_request(body)
                                          : serve::anthropic::read_message_request(body).request);
          }};
}

}  // namespace shardlm
