// The HTTP APIs and the chat page, in front of an Engine. It lives on rank 0, or under
// --min-ranks in the supervisor.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/embedding_recipe.h"
#include "text/text_files.h"

namespace shardlm {

class Engine;

struct ServerSettings {
  std::string host = "127.0.0.1";
  // 0 takes any free port.
  int port = 8000;
  // If it is empty, none is asked for.
  std::string api_key;
  // The web pages, other than the server's own, that may call it: "https://example.com", or "*".
  std::vector<std::string> allowed_origins;
  // Gets whole lines, one for each request, on a thread that nothing waits for.
  std::function<void(std::string_view)> log;
};

struct ServedModel {
  // What clients call it.
  std::string name;
  TextFiles text;
  Tokenizer tokenizer;
  // Set if it embeds, and then it gives no replies.
  std::optional<EmbeddingRecipe> embedding;
};

class Server {
 public:
  // Listens at once, on threads of its own, so that a port in use shows before a model is loaded.
  // It answers 503 until serve(). Throws InputError, which names --host, --port or --allow-origin.
  explicit Server(ServerSettings settings);
  ~Server();

  // "http://127.0.0.1:8000"
  std::string url() const;

  // Whether other machines may be able to connect.
  bool is_exposed() const;

  // Adds a line to the log, from any thread, and never waits.
  void log(std::string_view line);

  // Takes requests, calls `on_ready`, and runs the engine on this thread until it has drained.
  // Then it sends what is left of the replies, and closes. Call it once. The models are in the
  // order of their AdapterIds.
  void serve(Engine& engine, std::span<const ServedModel> models,
             const std::function<void()>& on_ready);

 private:
  class State;
  std::unique_ptr<State> state_;
};

// For a process that is about to end while its engine may be stuck, and from any thread: each of
// its servers answers every open request with an error, and takes no more. Waits a second at most.
void fail_open_requests(const std::string& reason);

}  // namespace shardlm
