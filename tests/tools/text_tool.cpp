// Lets the Python tests reach src/text. `text_tool FOLDER` reads a JSON list of requests from
// standard input, and prints a list of answers. A request that fails is answered with {"error"}.

#include <algorithm>
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "text/chat/chat_format.h"
#include "text/chat/chat_template.h"
#include "text/chat/chat_writer.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_parser.h"
#include "text/reply/reply_text.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {
namespace {

class Driver {
 public:
  explicit Driver(std::filesystem::path folder) : folder_(std::move(folder)) {}

  Json answer(const Json& request) {
    const std::string action = request.at("action");
    if (action == "encode") {
      return tokenizer().encode(request.at("text").get<std::string>(), request.at("special"));
    }
    if (action == "min_token_count") {
      return tokenizer().min_token_count(request.at("text").get<std::string>());
    }
    if (action == "decode") return tokenizer().decode(ids_at(request, "ids"));
    if (action == "stream") return stream(request);
    if (action == "sample") return sample(request);

    const ChatTemplate chat(folder_);
    if (action == "prompt") return prompt(request).text;
    if (action == "prompt_ids") {
      const ChatPrompt made = prompt(request, ControlTokens(tokenizer(), &chat));
      return tokenizer().encode(made.text, /*add_special_tokens=*/false, made.literal);
    }
    if (action == "parse") return parse(prompt(request).reply, request.at("reply"));
    if (action == "render") return chat.render(request.at("messages"), request.at("prompt"));
    invariant(action == "encode_chat", "the action is known");
    const GuardedText written =
        ChatWriter(tokenizer(), chat).write(request.at("messages"), request.at("prompt"));
    return tokenizer().encode(written.text, /*add_special_tokens=*/false, written.literal);
  }

 private:
  static std::vector<int32_t> ids_at(const Json& request, const char* key) {
    return request.at(key).get<std::vector<int32_t>>();
  }

  const Tokenizer& tokenizer() {
    if (!tokenizer_) tokenizer_.emplace(folder_);
    return *tokenizer_;
  }

  // The piece for each token, and then the rest. Printing fails on one that is not UTF-8.
  Json stream(const Json& request) {
    ReplyText reply(tokenizer(), ids_at(request, "prompt_ids"),
                    request.at("stops").get<std::vector<std::string>>());
    Json pieces = Json::array();
    for (const int32_t id : ids_at(request, "ids")) {
      pieces.push_back(reply.push(id));
    }
    pieces.push_back(reply.finish());
    return pieces;
  }

  // The request has the fields of a chat completion's.
  ChatPrompt prompt(const Json& request, const ControlTokens& controls = {}) const {
    const auto field = [&](const char* key) {
      return request.contains(key) ? &request[key] : nullptr;
    };
    ChatInputs inputs{.messages = field("messages"),
                      .tools = field("tools"),
                      .tool_choice = field("tool_choice"),
                      .chat_template_kwargs = field("chat_template_kwargs"),
                      .parallel_tool_calls = request.value("parallel_tool_calls", true)};
    if (request.contains("reasoning_effort")) inputs.reasoning_effort = request["reasoning_effort"];
    ChatPrompt made = ChatFormat(ChatTemplate(folder_), controls).prompt(inputs);
    if (request.contains("schema")) made.reply.content_schema = request["schema"].dump();
    return made;
  }

  static Json parse(const ReplyForm& form, const std::string& text) {
    ReplyParser parser(form);
    std::vector<ReplyPiece> pieces = parser.push(text);
    std::ranges::move(parser.finish(), std::back_inserter(pieces));
    Json reply = {{"reasoning", ""}, {"content", ""}, {"calls", Json::array()}};
    const auto append = [](Json& whole, const std::string& more) {
      whole.get_ref<std::string&>() += more;
    };
    for (const auto& [kind, piece] : pieces) {
      using enum ReplyPiece::Kind;
      if (kind == reasoning) append(reply["reasoning"], piece);
      if (kind == content) append(reply["content"], piece);
      if (kind == call) reply["calls"].push_back({{"name", piece}, {"arguments", ""}});
      if (kind == arguments) append(reply["calls"].back()["arguments"], piece);
    }
    return reply;
  }

  // Stands in for a model. Where the grammar allows it, it takes the next of the "wanted" ids, or
  // else a random one. Half of the time it picks among the "favoured" ones, which end things.
  Json sample(const Json& request) {
    const std::vector<int32_t> eos_ids = ids_at(request, "eos_ids");
    const int32_t vocab_size = request.at("vocab_size");
    if (!compiler_) compiler_.emplace(tokenizer(), vocab_size, eos_ids);
    const ReplyForm form = prompt(request).reply;
    GrammarMatcher matcher = compiler_->compile(form).value();
    ReplyText reply(tokenizer(), tokenizer().encode("a", false), {}, Markers::shown,
                    {.call_syntax = form.call_syntax});

    const std::vector<int32_t> wanted = ids_at(request, "wanted");
    const std::vector<int32_t> favoured = ids_at(request, "favoured");
    std::mt19937 random(request.value("seed", 0));
    std::vector<int32_t> ids;
    std::string text;
    while (ids.size() < request.value("max_tokens", 3000U) &&
           (ids.empty() || std::ranges::count(eos_ids, ids.back()) == 0)) {
      const std::span<const uint32_t> mask = matcher.allowed_tokens();
      const auto allowed = [&](int32_t id) { return ((mask[id / 32] >> (id % 32)) & 1U) != 0; };
      std::vector<int32_t> choices;
      const auto offer = [&](auto&& some) {
        if (choices.empty()) std::ranges::copy_if(some, std::back_inserter(choices), allowed);
      };
      if (ids.size() < wanted.size()) offer(std::array{wanted[ids.size()]});
      if (random() % 2 == 0) offer(favoured);
      offer(std::views::iota(0, static_cast<int32_t>(mask.size() * 32)));
      ids.push_back(choices.at(random() % choices.size()));
      matcher.accept(ids.back());
      text += reply.push(ids.back());
    }
    Json answer = parse(form, text + reply.finish());
    answer.update({{"ids", ids}, {"text", text}});
    return answer;
  }

  std::filesystem::path folder_;
  std::optional<GrammarCompiler> compiler_;
  std::optional<Tokenizer> tokenizer_;
};

void run(const char* folder) {
  Driver driver(folder);
  Json answers = Json::array();
  for (const Json& request : read_json_file("/dev/stdin")) {
    try {
      answers.push_back(driver.answer(request));
    } catch (const InputError& error) {
      answers.push_back({{"error", error.what()}});
    }
  }
  std::cout << answers.dump() << '\n';
}

}  // namespace
}  // namespace shardlm

int main(int argc, char** argv) {
  try {
    shardlm::invariant(argc == 2, "there is one argument, the folder");
    shardlm::run(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
