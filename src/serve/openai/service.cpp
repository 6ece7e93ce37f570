#include "serve/openai/service.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/integers.h"
#include "formats/chat_template_file.h"
#include "formats/json/json_object.h"
#include "serve/openai/error.h"
#include "text/tokenizer/end_tokens.h"
#include "text/tokenizer/settings.h"

namespace shardlm::openai {
namespace {

// OpenAI's, for a model that asks for none.
constexpr float default_temperature = 1;
// Tokenizing takes some hundred times the text's memory, so a longer one must fit the context.
constexpr size_t max_tokenized_bytes = mebibyte;
constexpr size_t small_schema_bytes = 4096;

std::optional<ChatFormat> read_chat_format(const ServedModel& model) {
  if (!model.text.find_template()) return std::nullopt;
  const ChatTemplate chat_template = model.text.open_template();
  return ChatFormat(chat_template, ControlTokens(model.tokenizer, &chat_template));
}

Json read_tokenizer_info(const ServedModel& model) {
  const TokenizerSettings settings(model.text.settings_folder);
  Json info{{"bos_token", nullptr}, {"eos_token", nullptr}, {"pad_token", nullptr}};
  for (const auto& [name, token] : settings.named_tokens.items())
    info[name] = token.at("content");
  const auto file = model.text.find_template();
  info["chat_template"] = file ? Json(read_chat_template(*file)) : Json();
  return info;
}

uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

// Clients look for the code, or for the words "maximum context length".
RequestError too_long(const char* field, int64_t context, const std::string& count) {
  return {fmt::format("this model's maximum context length is {} tokens, which is too short for a "
                      "prompt of {} and a reply; shorten the {}",
                      context, count, field),
          {.param = field, .code = "context_length_exceeded"}};
}

void check_ids(std::span<const int32_t> ids, int64_t vocabulary, const char* field) {
  for (const int32_t id : ids) {
    if (id < vocabulary) continue;
    throw RequestError(fmt::format("{} has the token id {}, but the model's go from 0 to {}", field,
                                   id, vocabulary - 1),
                       {.param = field, .code = "invalid_value"});
  }
}

// ChatFormat's messages start with the input at fault.
std::string chat_field_in(std::string_view message) {
  for (const char* field : {"tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"}) {
    if (message.starts_with(field)) return field;
  }
  return "messages";
}

Json pair_of(Range range) {
  return Json::array({range.begin, range.end});
}

}  // namespace

Service::Service(Engine& engine, ServedModel model)
    : engine_(engine),
      model_(std::move(model)),
      config_(read_reply_defaults(model_.text, model_.tokenizer)),
      chat_format_(read_chat_format(model_)),
      grammars_(model_.tokenizer, engine.facts().vocabulary, config_.eos_ids),
      tokenizer_info_(json_response(read_tokenizer_info(model_))),
      created_s_(std::time(nullptr)),
      compilers_(small_schema_bytes) {}

void Service::chat(std::string_view body, const std::shared_ptr<http::Exchange>& exchange) const {
  const ChatRequest asked = read_chat_request(body);
  check_name(asked.model);
  ChatPrompt prompt = render(asked.conversation);
  std::vector<int32_t> ids = encode(prompt.text, /*add_special_tokens=*/false, "messages",
                                    /*needs_reply=*/true, prompt.literal);
  prompt.reply.content_schema = asked.reply.schema;
  Request request = request_for(asked.reply, std::move(prompt.reply));
  request.prompt = std::move(ids);
  request.markers = Markers::shown;

  AnswerPlan plan = plan_for(Route::chat, asked.reply);
  plan.prompt_tokens = std::ssize(request.prompt);
  std::vector<Request> requests;
  for (; request.sampling.choice < asked.reply.n; ++request.sampling.choice) {
    plan.choices.push_back(make_chat_choice(
        {requests.size(), model_.tokenizer, request.eos_ids, plan.has_logprobs, request.form}));
    requests.push_back(request);
  }
  start(std::move(requests), std::move(plan), exchange);
}

void Service::complete(std::string_view body,
                       const std::shared_ptr<http::Exchange>& exchange) const {
  const CompletionRequest asked = read_completion_request(body);
  check_name(asked.model);
  const bool logprobs = asked.reply.top_logprobs.has_value();
  Request request = request_for(asked.reply, {.content_schema = asked.reply.schema});
  request.scores_prompt = asked.echo && logprobs;
  const bool needs_reply = request.max_tokens != 0;

  AnswerPlan plan = plan_for(Route::completions, asked.reply);
  std::vector<Request> requests;
  for (const Prompt& prompt : asked.prompts) {
    const auto text = std::make_shared<PromptText>(PromptText{.echo = asked.echo});
    if (const auto* given = std::get_if<std::string>(&prompt)) {
      request.prompt = encode(*given, asked.add_special_tokens, "prompt", needs_reply);
      text->text = *given;
    } else {
      request.prompt = std::get<std::vector<int32_t>>(prompt);
      check_fits(request.prompt, "prompt", needs_reply);
      if (asked.echo || logprobs) {
        text->text = model_.tokenizer.decode_with_special_tokens(request.prompt);
      }
    }
    text->first_id = request.prompt.front();
    plan.prompt_tokens += std::ssize(request.prompt);
    for (int64_t choice = 0; choice < asked.reply.n; ++choice) {
      plan.choices.push_back(make_completion_choice(
          {requests.size(), model_.tokenizer, request.eos_ids, logprobs, request.form}, text));
      requests.push_back(request);
      requests.back().sampling.choice = choice;
    }
  }
  start(std::move(requests), std::move(plan), exchange);
}

void Service::tokenize(std::string_view body,
                       const std::shared_ptr<http::Exchange>& exchange) const {
  const TokenizeRequest asked = read_tokenize_request(body);
  check_name(asked.model);
  const auto* given = std::get_if<std::string>(&asked.input);
  const ChatPrompt prompt =
      given != nullptr ? ChatPrompt{.text = *given} : render(std::get<Conversation>(asked.input));
  if (prompt.text.size() > max_tokenized_bytes) {
    const char* field = given != nullptr ? "prompt" : "messages";
    throw RequestError(fmt::format("the {} must be at most {} bytes of text; send it in parts",
                                   field, max_tokenized_bytes),
                       {.param = field, .code = "invalid_value"});
  }
  const std::vector<int32_t> ids =
      model_.tokenizer.encode(prompt.text, asked.add_special_tokens, prompt.literal);
  exchange->respond(json_response(
      {{"count", ids.size()}, {"max_model_len", engine_.facts().context}, {"tokens", ids}}));
}

void Service::detokenize(std::string_view body,
                         const std::shared_ptr<http::Exchange>& exchange) const {
  const DetokenizeRequest asked = read_detokenize_request(body);
  check_name(asked.model);
  check_ids(asked.tokens, engine_.facts().vocabulary, "tokens");
  exchange->respond(
      json_response({{"prompt", model_.tokenizer.decode_with_special_tokens(asked.tokens)}}));
}

http::Response Service::model(std::string_view name) const {
  check_name(name);
  return json_response(describe_model());
}

http::Response Service::models() const {
  return json_response({{"object", "list"}, {"data", Json::array({describe_model()})}});
}

http::Response Service::ranks() const {
  const EngineFacts& facts = engine_.facts();
  Json ranks = Json::array();
  for (const RankHolding& rank : facts.ranks) {
    ranks.push_back({{"layers", pair_of(rank.layers)},
                     {"query_heads", pair_of(rank.query_heads)},
                     {"kv_heads", pair_of(rank.kv_heads)},
                     {"mlp_rows", pair_of(rank.mlp_rows)},
                     {"vocabulary_rows", pair_of(rank.vocabulary_rows)},
                     {"weights_bytes", rank.weights_bytes},
                     {"kv_cache_bytes", rank.kv_cache_bytes}});
  }
  return json_response({{"model", model_.name},
                        {"layers", facts.layers},
                        {"context", facts.context},
                        {"weights", facts.weights},
                        {"device", facts.device},
                        {"ranks", ranks}});
}

http::Response Service::health() const {
  if (engine_.is_draining()) throw Unavailable("the server is shutting down");
  return json_response({{"status", "ok"}});
}

http::Response Service::metrics() const {
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8", .body = engine_.metrics()};
}

void Service::check_name(std::string_view name) const {
  if (name.empty() || name == model_.name) return;
  throw RequestError(fmt::format(R"(the model "{}" does not exist; this server has "{}")",
                                 printable(name), model_.name),
                     {.status = 404, .param = "model", .code = "model_not_found"});
}

Json Service::describe_model() const {
  return {{"id", model_.name},
          {"object", "model"},
          {"created", created_s_},
          {"owned_by", "shardlm"},
          {"max_model_len", engine_.facts().context}};
}

ChatPrompt Service::render(const Conversation& conversation) const {
  if (!chat_format_) {
    throw RequestError(
        "this model has no chat template; send a prompt to /v1/completions, or serve a model that "
        "was tuned for chat",
        {.param = "messages"});
  }
  try {
    return chat_format_->prompt(conversation.inputs);
  } catch (const InputError& error) {
    throw RequestError(error.what(), {.param = chat_field_in(error.what())});
  }
}

std::vector<int32_t> Service::encode(std::string_view text, bool add_special_tokens,
                                     const char* field, bool needs_reply,
                                     std::span<const uint32_t> literal) const {
  const int64_t context = engine_.facts().context;
  const int64_t too_many = needs_reply ? context : context + 1;
  size_t least = model_.tokenizer.min_token_count(text);
  if (std::cmp_less(least, too_many) && text.size() > max_tokenized_bytes) {
    least = model_.tokenizer.locate(text, add_special_tokens, too_many, literal).size();
  }
  if (std::cmp_greater_equal(least, too_many)) {
    throw too_long(field, context, fmt::format("at least {}", least));
  }
  std::vector<int32_t> ids = model_.tokenizer.encode(text, add_special_tokens, literal);
  check_fits(ids, field, needs_reply);
  return ids;
}

void Service::check_fits(std::span<const int32_t> prompt, const char* field,
                         bool needs_reply) const {
  const EngineFacts& facts = engine_.facts();
  if (prompt.empty()) {
    throw RequestError("the prompt is empty; give it at least one token", {.param = field});
  }
  if (std::ssize(prompt) + (needs_reply ? 1 : 0) > facts.context) {
    throw too_long(field, facts.context, std::to_string(prompt.size()));
  }
  check_ids(prompt, facts.vocabulary, field);
}

Request Service::request_for(const ReplyOptions& options, ReplyForm form) const {
  Request request;
  request.sampling = {
      .temperature = options.temperature.value_or(config_.do_sample ? config_.temperature
                                                                    : default_temperature),
      .top_k = options.top_k.value_or(config_.top_k),
      .top_p = options.top_p.value_or(config_.top_p),
      .min_p = options.min_p.value_or(config_.min_p),
      .repetition_penalty = options.repetition_penalty.value_or(config_.repetition_penalty),
      .presence_penalty = options.presence_penalty,
      .frequency_penalty = options.frequency_penalty,
      .logit_bias = options.logit_bias,
      .seed = options.seed ? *options.seed : fresh_seed()};
  for (const LogitBias& bias : options.logit_bias) {
    check_ids({&bias.id, 1}, engine_.facts().vocabulary, "logit_bias");
  }
  request.max_tokens = options.max_tokens ? options.max_tokens : config_.max_new_tokens;
  if (request.max_tokens)
    request.max_tokens = std::min(*request.max_tokens, engine_.facts().context);
  if (!options.ignore_eos) request.eos_ids = config_.eos_ids;
  request.stop_strings = options.stop_strings.empty() ? config_.stop_strings : options.stop_strings;
  if (config_.end_of_turn && !options.ignore_eos) {
    request.stop_strings.push_back(*config_.end_of_turn);
  }
  request.owner.cache_salt = options.cache_salt;
  request.top_logprobs = options.top_logprobs.value_or(0);

  if (options.ignore_eos && !form.is_free_text()) {
    throw RequestError("ignore_eos cannot go with a response_format or a required tool call",
                       {.param = "ignore_eos"});
  }
  request.form = std::make_shared<const ReplyForm>(std::move(form));
  return request;
}

AnswerPlan Service::plan_for(Route route, const ReplyOptions& options) const {
  return {.route = route,
          .model = model_.name,
          .choices_per_prompt = static_cast<size_t>(options.n),
          .has_logprobs = options.top_logprobs.has_value(),
          .stream = options.stream,
          .stream_usage = options.stream_usage};
}

void Service::start(std::vector<Request> requests, AnswerPlan plan,
                    const std::shared_ptr<http::Exchange>& exchange) const {
  const ReplyForm& form = *requests.front().form;
  if (!form.needs_grammar()) {
    submit(std::move(requests), std::move(plan), exchange);
    return;
  }
  size_t bytes = form.content_schema ? form.content_schema->size() : 0;
  for (const Tool& tool : form.tools)
    bytes += tool.parameters.size();
  // A task has to be copyable, and a plan is not.
  const auto shared_plan = std::make_shared<AnswerPlan>(std::move(plan));
  compilers_.post(bytes, [this, requests = std::move(requests), shared_plan, exchange]() mutable {
    if (exchange->closed()) return;
    try {
      const auto grammar =
          std::make_shared<const GrammarMatcher>(*grammars_.compile(*requests.front().form));
      for (Request& request : requests)
        request.grammar = grammar;
      submit(std::move(requests), std::move(*shared_plan), exchange);
    } catch (const std::exception& error) {
      exchange->respond(error_response(error));
    }
  });
}

void Service::submit(std::vector<Request> requests, AnswerPlan plan,
                     const std::shared_ptr<http::Exchange>& exchange) const {
  const bool stream = plan.stream;
  const http::Tally tally{.prompt_tokens = plan.prompt_tokens};
  WorkQueue& writer = plan.has_logprobs ? logprob_writer_ : writer_;
  exchange->hold(std::make_shared<Ticket>(
      engine_.submit(std::move(requests), answer_with(std::move(plan), exchange, writer))));
  exchange->set_tally(tally);
  if (stream) exchange->start_events();
}

}  // namespace shardlm::openai
