#include "serve/batch/task.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "base/checksum.h"
#include "formats/data/prompt_file.h"
#include "formats/json/json_member.h"
#include "text/chat/template_dialect.h"

namespace shardlm::batch {
namespace {

constexpr size_t most_kept_grammars = 32;

}  // namespace

uint64_t checksum_of_line(const TextLine& line) {
  return checksum_of(std::as_bytes(std::span(line.text)), line.number);
}

TaskMaker::TaskMaker(const OpenedModel& model, std::optional<Tokenizer> tokenizer,
                     TaskSettings settings)
    : model_(model),
      tokenizer_(std::move(tokenizer)),
      settings_(std::move(settings)),
      config_(read_reply_defaults(model.text, tokenizer_)) {
  // Or else every line would fail alike.
  if (settings_.is_job && settings_.defaults.is_chat) templates();
}

Task TaskMaker::task_for(chat::Prompt prompt) {
  Task task;
  prepare(request_for_prompt(std::move(prompt), settings_.defaults), task);
  return task;
}

Task TaskMaker::task_for(const TextLine& line) {
  Task task{.line = line.number, .checksum = checksum_of_line(line)};
  try {
    Json row = parse_prompt_line(line);
    task.id = spelled_id(line.text, row);
    prepare(read_line_request(std::move(row), settings_.defaults), task);
  } catch (const InputError& error) {
    task.error = error.what();
    task.request = {};
  }
  return task;
}

void TaskMaker::add_grammar(Task& task) {
  if (!task.error.empty() || !task.reading.form->needs_grammar()) return;
  const ReplyForm& form = *task.reading.form;
  // The rest of a form follows from the model, and from whether it is that of a message.
  const std::string key = fmt::format("{} {} {}", task.reading.is_message,
                                      static_cast<int>(form.reasoning), *form.content_schema);
  if (!grammars_.contains(key)) {
    // Not the oldest, which in a cycle of schemas is the next to be needed.
    if (grammars_.size() == most_kept_grammars) grammars_.erase(grammars_.begin());
    if (!compiler_) compiler_.emplace(tokenizer(), model_.spec.vocabulary, config_.eos_ids);
    try {
      grammars_[key] = std::make_shared<const GrammarMatcher>(*compiler_->compile(form));
    } catch (const InputError& error) {
      grammars_[key] = std::string(error.what());
    }
  }
  const auto& compiled = grammars_.at(key);
  if (const auto* error = std::get_if<std::string>(&compiled)) {
    task.error = *error;
  } else {
    task.request.grammar = std::get<0>(compiled);
  }
}

void TaskMaker::prepare(const chat::Request& asked, Task& task) {
  const chat::ReplyOptions& options = asked.options;
  if (options.ignore_eos && options.schema) {
    throw InputError("ignore_eos cannot go with a response_format");
  }
  Request& request = task.request = options.request_for(config_);
  // For a model that has none, this throws the error that says so.
  if (options.schema || !request.stop_strings.empty()) tokenizer();
  request.sampling.logit_bias = options.logit_bias;
  request.sampling.seed = settings_.is_job && !options.seed ? task.checksum : options.next_seed();
  if (request.max_tokens) request.max_tokens = std::min(*request.max_tokens, model_.spec.context);
  ReplyForm form =
      std::visit([&](const auto& input) { return encode(input, request); }, asked.input);
  check_request(request, model_.spec.vocabulary, model_.spec.context);
  form.content_schema = options.schema;
  form.thought_budget = options.thought_budget;

  task.wants_logprobs = options.top_logprobs.has_value();
  task.keeps_thought_apart = settings_.is_job || options.schema;
  const bool is_message = std::holds_alternative<chat::Conversation>(asked.input);
  const bool is_split = is_message && templates().may_think &&
                        (task.keeps_thought_apart || form.hides_thought_markers());
  task.reading = {.form = std::make_shared<const ReplyForm>(form), .is_message = is_split};
  if (is_split || (is_message && options.schema)) request.markers = Markers::shown;
  // Without one, a stop string may be meant to end the thought.
  if (form.hides_thought_markers() || form.needs_grammar() || form.thought_budget) {
    request.form = task.reading.form;
  }
}

ReplyForm TaskMaker::encode(const chat::Conversation& conversation, Request& request) {
  auto& [writer, usual_form, may_think, format] = templates();
  ChatInputs inputs = conversation.inputs;
  GuardedText prompt;
  // A template with no place for calls would drop them.
  const bool has_calls = std::ranges::any_of(*inputs.messages, [](const Json& message) {
    return find_member(message, "tool_calls") != nullptr;
  });
  if (has_calls || inputs.reasoning_effort || inputs.chat_template_kwargs != nullptr) {
    if (!format) format.emplace(writer.chat_template(), writer.controls());
    const Json messages = writer.fit(*inputs.messages);
    inputs.messages = &messages;
    ChatPrompt written = format->prompt(inputs);
    prompt = {std::move(written.text), std::move(written.literal)};
  } else {
    prompt = writer.write(*inputs.messages);
  }
  request.prompt = encode_prompt(tokenizer(), prompt, false, model_.spec.context);
  ReplyForm form = usual_form;
  if (form.is_harmony()) {
    form.reasoning = Reasoning::possible;
  } else if (may_think) {
    form.reasoning = reasoning_after(tokenizer(), request.prompt, form.thought);
  }
  return form;
}

ReplyForm TaskMaker::encode(const chat::RawPrompts& raw, Request& request) const {
  const chat::Prompt& prompt = raw.prompts.front();
  const auto* text = std::get_if<std::string>(&prompt);
  request.prompt = text != nullptr
                       ? encode_prompt(tokenizer(), {.text = *text}, true, model_.spec.context)
                       : std::get<std::vector<int32_t>>(prompt);
  return {};
}

Tokenizer TaskMaker::tokenizer() const {
  return tokenizer_ ? *tokenizer_ : model_.text.open_tokenizer();
}

TaskMaker::Templates& TaskMaker::templates() {
  if (templates_) return *templates_;
  ChatTemplate chat = model_.text.open_template();
  if (settings_.time_s) chat = chat.with_time(*settings_.time_s);
  const std::optional<ThoughtMarkers> markers = find_thought_markers(chat);
  ReplyForm form{.thought = markers.value_or(ThoughtMarkers{}),
                 .wraps_content = markers && chat.mentions(response_end)};
  if (writes_harmony(chat)) form.call_syntax = CallSyntax::harmony;
  return templates_.emplace(ChatWriter(tokenizer(), chat), form, markers || form.is_harmony());
}

}  // namespace shardlm::batch
