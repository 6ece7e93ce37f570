// What a chat template's source tells of the way in which its model writes.
#pragma once

#include <optional>
#include <string_view>

#include "text/chat/chat_template.h"
#include "text/reply/reply_form.h"

namespace shardlm {

constexpr std::string_view gemma_reply_begin = "<|turn>model\n";
constexpr std::string_view gemma_turn_end = "<turn|>\n";

inline bool writes_harmony(const ChatTemplate& chat) {
  return chat.mentions(harmony_channel) && chat.mentions(harmony_message);
}

inline bool writes_gemma4(const ChatTemplate& chat) {
  return chat.mentions("<|turn>") && chat.mentions(gemma_channel);
}

// None if the model does not think, or does so in Harmony.
inline std::optional<ThoughtMarkers> find_thought_markers(const ChatTemplate& chat) {
  if (writes_gemma4(chat)) return gemmas_thought;
  for (const ThoughtMarkers& markers : {ThoughtMarkers{}, mistrals_thought}) {
    if (chat.mentions(markers.begin) || chat.mentions(markers.end)) return markers;
  }
  return std::nullopt;
}

}  // namespace shardlm
