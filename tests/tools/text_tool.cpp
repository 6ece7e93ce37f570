// Lets the Python tests reach src/text. `text_tool FOLDER` reads a JSON list of requests from
// standard input, and prints a list of answers. A request that fails is answered with {"error"}.

#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "formats/json_file.h"
#include "text/chat_template.h"
#include "text/reply_text.h"
#include "text/tokenizer.h"

namespace shardlm {
namespace {

class Tool {
 public:
  explicit Tool(std::filesystem::path folder) : folder_(std::move(folder)) {}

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

    const ChatTemplate chat(folder_);
    if (action == "render") return chat.render(request.at("messages"), request.at("prompt"));
    invariant(action == "encode_chat", "the action is known");
    return encode_chat(tokenizer(), chat, request.at("messages"), request.at("prompt"));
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

  std::filesystem::path folder_;
  std::optional<Tokenizer> tokenizer_;
};

void run(const char* folder) {
  Tool tool(folder);
  Json answers = Json::array();
  for (const Json& request : read_json_file("/dev/stdin")) {
    try {
      answers.push_back(tool.answer(request));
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
