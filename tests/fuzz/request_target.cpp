// Follows a request's body as far as the prompt's text and the grammar of its reply.
#include "fuzz/targets.h"
#include "serve/openai/embeddings.h"
#include "serve/openai/requests.h"
#include "support/temp_dir.h"
#include "text/grammar/grammar.h"
#include "unit/text/small_tokenizers.h"

namespace shardlm {
namespace {

namespace openai = serve::openai;

ChatFormat format_with_calls() {
  const TempDir folder;
  folder.write("chat_template.jinja", R"({% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}|{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %})");
  return ChatFormat(ChatTemplate(folder.path()));
}

std::vector<std::string> seeds() {
  return {
      R"(c{"messages": [{"role": "developer", "content": [{"type": "text", "text": "a"}]},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": null, "reasoning_content": "c", "tool_calls": [
          {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"x\": 1}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "d"}],
        "tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": {
          "type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}}}],
        "tool_choice": "required", "parallel_tool_calls": false, "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": false}, "max_completion_tokens": 9})",
      R"(c{"messages": [{"role": "user", "content": "a"}], "logprobs": true, "top_logprobs": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {
          "$defs": {"n": {"type": "number", "minimum": 1, "maximum": 9, "multipleOf": 2}},
          "anyOf": [{"$ref": "#/$defs/n"}, {"enum": ["a", 1]},
            {"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 3},
            {"allOf": [{"type": "string", "pattern": "^a+$"}, {"maxLength": 4}]}]}}}})",
      R"(c{"messages": [{"role": "assistant", "content": "{\"a\": ", "reasoning": "b"}],
        "continue_final_message": true, "thinking_token_budget": 2,
        "response_format": {"type": "json_object"}})",
      R"(p{"model": "m", "prompt": [[1, 2], "text"], "n": 2, "max_tokens": 5, "temperature": 0.5,
        "top_k": 3, "top_p": 1, "min_p": 0.25, "repetition_penalty": 2, "presence_penalty": -2,
        "seed": 1, "logit_bias": {"7": -100}, "stop": ["end"], "stream": true, "echo": true,
        "stream_options": {"include_usage": true}, "logprobs": 1})",
      R"(t{"prompt": "a", "add_special_tokens": false})",
      R"(d{"tokens": [1, 2]})",
      R"(e{"model": "m", "input": ["a", [1, 2]], "dimensions": 8, "encoding_format": "base64"})"};
}

}  // namespace

std::function<void(const chat::Request&)> conversation_follower() {
  constexpr int32_t eos_id = bos_id + 1;
  const GrammarCompiler grammars(load_tokenizer(byte_level_json()), eos_id + 1,
                                 std::vector{eos_id});
  return [grammars, format = format_with_calls()](const chat::Request& request) {
    ReplyForm form = format.prompt(std::get<chat::Conversation>(request.input).inputs).reply;
    form.content_schema = request.options.schema;
    if (auto matcher = grammars.compile(form)) matcher->allowed_tokens();
  };
}

// An input's first byte picks the route.
FuzzTarget requests_target() {
  return {seeds(), [follow = conversation_follower()](std::string_view input) {
            const std::string_view body = input.substr(input.empty() ? 0 : 1);
            if (input.starts_with('p')) {
              openai::read_completion_request(body);
            } else if (input.starts_with('t')) {
              openai::read_tokenize_request(body);
            } else if (input.starts_with('e')) {
              openai::read_embedding_request(body);
            } else if (input.starts_with('d')) {
              openai::read_detokenize_request(body);
            } else {
              follow(openai::read_chat_request(body).request);
            }
          }};
}

}  // namespace shardlm
