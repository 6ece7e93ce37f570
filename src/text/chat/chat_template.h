// A model's chat template: messages to the prompt that transformers would make of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

struct BridgeTemplate;

namespace shardlm {

struct ChatMessage {
  std::string role;
  std::string content;
};

struct RenderOptions {
  bool add_generation_prompt = false;
  // A list of the tools' schemas.
  const nlohmann::ordered_json* tools = nullptr;
  // An object of more variables. They may replace special tokens, but no other of the usual ones.
  const nlohmann::ordered_json* variables = nullptr;
  // Written before and after each {% generation %} block.
  std::string generation_begin;
  std::string generation_end;
};

// What a template's strftime_now() tells. A stopped clock stands at 1 January 2025, UTC, so that
// the same messages give the same text on any day.
enum class TemplateClock : uint8_t { running, stopped };

// Cheap to copy, and safe to use from several threads.
class ChatTemplate {
 public:
  // Throws InputError if the model has no template, or one that does not compile. A Jinja `file`
  // takes the place of the model's own.
  explicit ChatTemplate(const std::filesystem::path& folder,
                        const std::optional<std::filesystem::path>& file = std::nullopt,
                        TemplateClock clock = TemplateClock::running);

  // `messages` is a list of objects with a "role" and a "content": a string, or a list of text
  // parts, which are joined by line ends. Other fields reach the template as they are. Throws
  // InputError for messages of another shape, and for those that the template refuses.
  std::string render(const nlohmann::ordered_json& messages, const RenderOptions& options) const;
  std::string render(const nlohmann::ordered_json& messages, bool add_generation_prompt) const;
  std::string render(std::span<const ChatMessage> messages, bool add_generation_prompt) const;

  // For finding out what a template does: nothing if it refuses the messages.
  std::string sample(const nlohmann::ordered_json& messages,
                     const RenderOptions& options = {}) const;

  // A copy that has enable_thinking set.
  ChatTemplate with_thinking() const;
  // A copy whose clock stands at so many seconds after the start of 1970, in any time zone.
  ChatTemplate with_time(int64_t seconds) const;

  // Whether the template's source has this text anywhere.
  bool mentions(std::string_view text) const { return source_->find(text) != std::string::npos; }

 private:
  ChatTemplate with_constant(const char* name, nlohmann::ordered_json value) const;
  std::string run(const nlohmann::ordered_json& variables) const;
  void reopen_gemma_turn(nlohmann::ordered_json variables, std::string& prompt) const;

  std::shared_ptr<BridgeTemplate> handle_;
  std::shared_ptr<const std::string> source_;
  std::shared_ptr<const nlohmann::ordered_json> constants_;
  std::string origin_;
};

// The messages as a template gets them: checked, and each with one string as its content.
nlohmann::ordered_json prepare_messages(nlohmann::ordered_json messages);

nlohmann::ordered_json messages_json(std::span<const ChatMessage> messages);
nlohmann::ordered_json first_messages(const nlohmann::ordered_json& messages, size_t count);

// Put into a message to see whether a template writes it. Neither quoting nor case changes it.
constexpr std::string_view template_tracer = "816493052718";

}  // namespace shardlm
