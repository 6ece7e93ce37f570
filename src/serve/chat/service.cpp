#include "serve/chat/service.h"

#include <algorithm>
#include <utility>

#include "base/integers.h"
#include "text/grammar/unique_items.h"

namespace shardlm::chat {
namespace {

// Tokenizing takes some hundred times the text's memory, so a longer one must fit the context.
constexpr size_t max_tokenized_bytes = mebibyte;

std::optional<ChatFormat> read_chat_format(const TextFiles& files, const Tokenizer& tokenizer) {
  if (!files.find_template()) return std::nullopt;
  const ChatTemplate chat_template = files.open_template();
  return ChatFormat(chat_template, ControlTokens(tokenizer, &chat_template));
}

// Clients look for the words "maximum context length".
PromptTooLong too_long(const char* field, int64_t context, size_t count, bool is_exact) {
  const std::string message = fmt::format(
      "this model's maximum context length is {} tokens, which is too short for a prompt of {}{} "
      "and a reply; shorten the {}",
      context, is_exact ? "" : "at least ", count, field);
  return {Error(message, ErrorKind::context_too_short, field), static_cast<int64_t>(count),
          context - 1};
}

// ChatFormat's messages start with the input at fault.
std::string chat_field_in(std::string_view message) {
  for (const char* field : {"tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"}) {
    if (message.starts_with(field)) return field;
  }
  return "messages";
}

void add_choices(Job& job, shardlm::Request request, int64_t count,
                 const ChoiceSettings& settings) {
  for (; request.sampling.choice < count; ++request.sampling.choice) {
    job.reply->add_choice(request, settings);
    job.requests.push_back(request);
  }
}

}  // namespace

Service::Service(const TextFiles& files, Tokenizer tokenizer, int64_t vocabulary, int64_t context)
    : tokenizer_(std::move(tokenizer)),
      vocabulary_(vocabulary),
      context_(context),
      config_(read_reply_defaults(files, tokenizer_)),
      chat_format_(read_chat_format(files, tokenizer_)),
      grammars_(tokenizer_, vocabulary, config_.eos_ids) {}

Job Service::prepare(const Request& request) const {
  return std::visit([&](const auto& input) { return prepare(input, request.options); },
                    request.input);
}

Job Service::prepare(const Conversation& conversation, const ReplyOptions& options) const {
  ChatPrompt prompt = render(conversation);
  std::vector<int32_t> ids = encode(prompt.text, /*add_special_tokens=*/false, "messages",
                                    /*needs_reply=*/true, prompt.literal);
  prompt.reply.content_schema = options.schema;
  prompt.reply.thought_budget = options.thought_budget;
  // Repeats are taken out of whole JSON, and a prefill cannot be changed.
  if (options.schema && may_ask_for_sets(*options.schema) &&
      !prompt.reply.prefill.value_or("").empty()) {
    throw Error("a message cannot be continued under a schema with uniqueItems",
                ErrorKind::unsupported, "messages");
  }
  shardlm::Request request = request_for(options, std::move(prompt.reply));
  request.prompt = std::move(ids);
  Job job{.form = request.form, .reply = std::make_shared<Reply>(tokenizer_)};
  const bool splits_reply = conversation.splits_reply || job.form->hides_thought_markers();
  if (splits_reply) {
    request.markers = Markers::shown;
  } else if (!job.form->needs_grammar() && !options.thought_budget) {
    // Its thought is still in the text, where a stop string may be meant to end it.
    request.form = nullptr;
  }
  add_choices(job, std::move(request), options.choices,
              {.form = job.form,
               .is_message = splits_reply,
               .has_logprobs = options.top_logprobs.has_value()});
  return job;
}

Job Service::prepare(const RawPrompts& raw, const ReplyOptions& options) const {
  const bool has_logprobs = options.top_logprobs.has_value();
  shardlm::Request request = request_for(options, {.content_schema = options.schema});
  request.scores_prompt = raw.echo && has_logprobs;
  const bool needs_reply = request.max_tokens != 0;
  Job job{.form = request.form, .reply = std::make_shared<Reply>(tokenizer_)};
  for (const Prompt& prompt : raw.prompts) {
    const auto text = std::make_shared<std::string>();
    if (const auto* given = std::get_if<std::string>(&prompt)) {
      request.prompt = encode(*given, raw.add_special_tokens, "prompt", needs_reply);
      *text = *given;
    } else {
      request.prompt = std::get<std::vector<int32_t>>(prompt);
      check_fits(request.prompt, "prompt", needs_reply);
      if (raw.echo || has_logprobs) *text = tokenizer_.decode_with_special_tokens(request.prompt);
    }
    add_choices(
        job, request, options.choices,
        {.form = job.form, .has_logprobs = has_logprobs, .prompt_text = text, .echo = raw.echo});
  }
  return job;
}

void Service::compile_grammar(Job& job) const {
  const auto grammar = std::make_shared<const GrammarMatcher>(*grammars_.compile(*job.form));
  for (shardlm::Request& request : job.requests)
    request.grammar = grammar;
}

ChatPrompt Service::render(const Conversation& conversation) const {
  if (!chat_format_) {
    throw Error("this model has no chat template", ErrorKind::no_chat_template, "messages");
  }
  try {
    return chat_format_->prompt(conversation.inputs);
  } catch (const InputError& error) {
    throw Error(error.what(), ErrorKind::other, chat_field_in(error.what()));
  }
}

std::vector<int32_t> Service::tokenize(const std::variant<std::string, Conversation>& input,
                                       bool add_special_tokens) const {
  const auto* given = std::get_if<std::string>(&input);
  const ChatPrompt prompt =
      given != nullptr ? ChatPrompt{.text = *given} : render(std::get<Conversation>(input));
  if (prompt.text.size() > max_tokenized_bytes) {
    const char* field = given != nullptr ? "prompt" : "messages";
    throw Error(fmt::format("the {} must be at most {} bytes of text; send it in parts", field,
                            max_tokenized_bytes),
                ErrorKind::invalid_value, field);
  }
  return tokenizer_.encode(prompt.text, add_special_tokens, prompt.literal);
}

std::string Service::detokenize(std::span<const int32_t> ids) const {
  check_ids(ids, "tokens");
  return tokenizer_.decode_with_special_tokens(ids);
}

shardlm::Request Service::request_for(const ReplyOptions& options, ReplyForm form) const {
  shardlm::Request request = options.request_for(config_, options.default_temperature);
  request.sampling.logit_bias = options.logit_bias;
  request.sampling.seed = options.next_seed();
  for (const LogitBias& bias : options.logit_bias)
    check_ids({&bias.id, 1}, "logit_bias");
  if (request.max_tokens) request.max_tokens = std::min(*request.max_tokens, context_);
  request.owner.cache_salt = options.cache_salt;
  request.top_logprobs = options.top_logprobs.value_or(0);

  if (options.ignore_eos && !form.is_free_text()) {
    throw Error("ignore_eos cannot go with a response_format or a required tool call",
                ErrorKind::other, "ignore_eos");
  }
  request.form = std::make_shared<const ReplyForm>(std::move(form));
  return request;
}

std::vector<int32_t> Service::encode(std::string_view text, bool add_special_tokens,
                                     const char* field, bool needs_reply,
                                     std::span<const uint32_t> literal) const {
  const int64_t too_many = needs_reply ? context_ : context_ + 1;
  size_t least = tokenizer_.min_token_count(text);
  if (std::cmp_less(least, too_many) && text.size() > max_tokenized_bytes) {
    least = tokenizer_.locate(text, add_special_tokens, too_many, literal).size();
  }
  if (std::cmp_greater_equal(least, too_many)) {
    throw too_long(field, context_, least, /*is_exact=*/false);
  }
  std::vector<int32_t> ids = tokenizer_.encode(text, add_special_tokens, literal);
  check_fits(ids, field, needs_reply);
  return ids;
}

void Service::check_fits(std::span<const int32_t> prompt, const char* field,
                         bool needs_reply) const {
  if (prompt.empty()) {
    throw Error("the prompt is empty; give it at least one token", ErrorKind::other, field);
  }
  if (std::ssize(prompt) + (needs_reply ? 1 : 0) > context_) {
    throw too_long(field, context_, prompt.size(), /*is_exact=*/true);
  }
  check_ids(prompt, field);
}

void Service::check_ids(std::span<const int32_t> ids, const char* field) const {
  for (const int32_t id : ids) {
    if (id < vocabulary_) continue;
    throw Error(fmt::format("{} has the token id {}, but the model's go from 0 to {}", field, id,
                            vocabulary_ - 1),
                ErrorKind::invalid_value, field);
  }
}

}  // namespace shardlm::chat
