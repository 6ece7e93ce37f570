#include "text/modelfile.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"

namespace shardlm {
namespace {

// What the template writes before, between and after messages of these roles. Empty if it refuses
// them, or changes or drops one.
std::vector<std::string> markup_around(const ChatTemplate& chat_template,
                                       std::initializer_list<const char*> speakers) {
  std::vector<ChatMessage> messages;
  for (const char* role : speakers) {
    messages.push_back({role, fmt::format("{}{}", template_tracer, messages.size())});
  }
  std::string text;
  try {
    text = chat_template.render(std::span<const ChatMessage>(messages),
                                /*add_generation_prompt=*/true);
  } catch (const InputError&) {
    return {};
  }
  std::vector<std::string> markup;
  for (const ChatMessage& message : messages) {
    const size_t at = text.find(message.content);
    if (at == std::string::npos) return {};
    markup.push_back(text.substr(0, at));
    text.erase(0, at + message.content.size());
  }
  markup.push_back(text);
  return markup;
}

// An action of Go's templates that prints the text. Go reads JSON's escapes, which also keep three
// quotes in a row from ending the Modelfile's value.
std::string go_literal(std::string_view text) {
  return text.empty() ? "" : "{{ " + Json(text).dump() + " }}";
}

std::optional<std::string> make_go_template(const ChatTemplate& chat_template,
                                            std::string_view bos) {
  auto alone = markup_around(chat_template, {"user"});
  auto instructed = markup_around(chat_template, {"system", "user"});
  const auto longer =
      markup_around(chat_template, {"user", "assistant", "user", "assistant", "user"});
  if (alone.empty() || longer.empty() || longer[0] != alone[0] || longer[2] != longer[4] ||
      longer[1] != longer[3] || longer[5] != alone[1]) {
    return std::nullopt;
  }
  // Where the template has no place for a system message, it opens the user's.
  if (instructed.empty()) instructed = {alone[0], "\n\n"};
  // Ollama adds it.
  for (std::string* opening : {&alone.front(), &instructed.front()}) {
    if (opening->starts_with(bos)) opening->erase(0, bos.size());
  }
  return "{{ if .System }}" + go_literal(instructed[0]) + "{{ .System }}" +
         go_literal(instructed[1]) + "{{ else }}" + go_literal(alone[0]) +
         "{{ end }}\n"
         "{{- range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}\n"
         "{{- if eq .Role \"user\" }}{{ .Content }}{{ if $last }}" +
         go_literal(alone[1]) + "{{ else }}" + go_literal(longer[1]) +
         "{{ end }}\n"
         "{{- else if eq .Role \"assistant\" }}{{ .Content }}{{ if not $last }}" +
         go_literal(longer[2]) + "{{ end }}\n{{- end }}{{ end }}";
}

}  // namespace

std::optional<std::string> make_modelfile(std::string_view gguf_name, const TextFiles& files,
                                          const Tokenizer& tokenizer,
                                          const ReplyDefaults& defaults) {
  if (!files.find_template() || gguf_name.find_first_of("\"\r\n") != std::string::npos)
    return std::nullopt;
  const std::vector<int32_t> added = tokenizer.encode("", /*add_special_tokens=*/true);
  const auto turns = make_go_template(
      files.open_template(),
      tokenizer.decode_with_special_tokens(std::span(added).first(added.empty() ? 0 : 1)));
  if (!turns) return std::nullopt;
  std::string text = fmt::format("FROM \"./{}\"\nTEMPLATE \"\"\"{}\"\"\"\n", gguf_name, *turns);

  std::vector<std::string> stops = defaults.stop_strings;
  if (defaults.end_of_turn) stops.push_back(*defaults.end_of_turn);
  for (const int32_t id : defaults.eos_ids) {
    if (tokenizer.is_hidden(id))
      stops.push_back(tokenizer.decode_with_special_tokens(std::array{id}));
  }
  for (const std::string& stop : stops) {
    // A Modelfile has no way to escape a quote.
    if (stop.empty() || stop.find('"') != std::string::npos) continue;
    text += fmt::format("PARAMETER stop \"\"\"{}\"\"\"\n", stop);
  }
  text += fmt::format("PARAMETER temperature {}\nPARAMETER repeat_penalty {}\n",
                      defaults.do_sample ? defaults.temperature : 0, defaults.repetition_penalty);
  if (!defaults.do_sample) return text;
  return text + fmt::format("PARAMETER top_k {}\nPARAMETER top_p {}\nPARAMETER min_p {}\n",
                            defaults.top_k, defaults.top_p, defaults.min_p);
}

}  // namespace shardlm
