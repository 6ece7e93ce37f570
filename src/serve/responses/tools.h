// Turns a request's tools into the plain functions that chat templates know, and keeps the way
// back.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "serve/field.h"

namespace shardlm::serve::responses {

// A custom tool takes free text, which the model writes as the one argument of this name.
constexpr const char* custom_input = "input";
constexpr const char* search_tool = "tool_search";

enum class ToolKind : uint8_t { function, custom, search };

// As the client knows it.
struct ClientTool {
  ToolKind kind = ToolKind::function;
  // Empty if it is in none.
  std::string name_space;
  std::string name;

  bool operator==(const ClientTool&) const = default;
};

// What the model calls the tool that `item` names with `name` and perhaps `namespace`.
std::string function_name(const Field& item);

// Each method that takes a Field throws chat::Error.
class ToolTable {
 public:
  // The request's own.
  void add(const Field& tools) { add_list(tools, /*may_repeat=*/false); }
  // Those that an item of the input brings, which may be known already.
  void load(const Field& tools) { add_list(tools, /*may_repeat=*/true); }

  // Sets `tools` and `tool_choice` in `chat`, as Chat Completions has them.
  void write(const Field& tool_choice, Json& chat) const;

  // For a name that write() gave.
  const ClientTool& at(const std::string& function) const { return entries_.at(function).tool; }

 private:
  struct Entry {
    ClientTool tool;
    size_t index = 0;
  };

  void add_list(const Field& tools, bool may_repeat);
  void add_tool(const Field& tool, const ClientTool& known_as, std::string description,
                bool may_repeat);
  std::string chosen_function(const Field& choice) const;

  std::map<std::string, Entry> entries_;
  Json functions_ = Json::array();
};

}  // namespace shardlm::serve::responses
