// Follows a request of the Responses API to its prompt, and calls each of its tools in a reply.
#include <memory>

#include "fuzz/targets.h"
#include "serve/responses/output.h"
#include "serve/responses/request.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

namespace responses = serve::responses;

constexpr const char* stored_id = "resp_00000000000000000000000000000000";

std::vector<std::string> response_seeds() {
  return {
      R"({"model": "m", "instructions": "a", "input": "b", "stream": true, "store": false,
        "max_output_tokens": 9, "metadata": {"k": "v"}, "prompt_cache_key": "k", "temperature": 1,
        "reasoning": {"effort": "low", "summary": "auto"}, "chat_template_kwargs": {"x": 1},
        "include": ["reasoning.encrypted_content"],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": {"type": "object"}}}})",
      R"({"input": [{"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
        {"type": "reasoning", "encrypted_content": "plain:c"},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "d"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "e"}],
        "tools": [{"type": "namespace", "name": "n", "description": "f", "tools": [
          {"type": "function", "name": "f", "strict": true, "parameters": {"properties": {}}}]},
          {"type": "custom", "name": "c", "format":
            {"type": "grammar", "syntax": "regex", "definition": "a+"}}, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [
          {"type": "custom", "name": "c"}, {"type": "function", "namespace": "n", "name": "f"}]}})",
      R"({"previous_response_id": "resp_00000000000000000000000000000000", "input": [
        {"type": "item_reference", "id": "msg_000000000000000000000000000000000"},
        {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]},
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [{"type": "custom", "name": "c"}]},
        {"type": "shell_call", "call_id": "2", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "b"}]},
        {"type": "web_search_call"}, {"type": "agent_message", "content": "c"}],
        "tools": [{"type": "tool_search", "execution": "client"}], "tool_choice": "auto"})"};
}

std::shared_ptr<responses::Store> store_with_a_response() {
  auto store = std::make_shared<responses::Store>();
  store->add({.id = stored_id,
              .conversation = R"([{"role": "user", "content": "a"}])",
              .output = {{responses::item_id("msg", stored_id, 0),
                          R"({"role": "assistant", "content": "b"})"}}});
  return store;
}

ChatFormat format_that_shows_all() {
  const TempDir folder;
  folder.write("chat_template.jinja", "{{ tools | tojson }}{{ messages | tojson }}");
  return ChatFormat(ChatTemplate(folder.path()));
}

}  // namespace

FuzzTarget responses_target() {
  return {response_seeds(), [store = store_with_a_response(),
                             format = format_that_shows_all()](std::string_view input) {
            responses::ResponseRequest asked = responses::read_request(input, *store);
            const auto& conversation = std::get<chat::Conversation>(asked.request.input);
            const ReplyForm form = format.prompt(conversation.inputs).reply;
            responses::OutputBuilder output(stored_id, std::move(asked.form));
            const auto ignore = [](std::string_view /*type*/, const Json& /*fields*/) {};
            for (const Tool& tool : form.tools) {
              output.add({{ReplyPiece::Kind::call, tool.name}, "call"}, ignore);
              output.add({{ReplyPiece::Kind::arguments, std::string(input)}}, ignore);
            }
            output.finish("completed", ignore);
          }};
}

}  // namespace shardlm
