#include "formats/hub/selection.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/hub/cache.h"
#include "formats/hub/gguf_names.h"

namespace shardlm {
namespace {

constexpr size_t most_names_shown = 8;
constexpr size_t most_typing_errors = 2;
// A letter left out costs 1: Q4_K_XL is nearer to UD-Q4_K_XL than to Q4_K_M.
constexpr size_t typing_error_cost = 3;

bool is_spelling_of(const std::string& typed, const std::string& name) {
  return typed == name || typed == escaped_name(name);
}

// By another of its names: a tag in small letters, its file, its commit or a second branch.
bool is_alias_of(const HubName& name, const CachedRepository& repository,
                 const CachedModel& model) {
  const auto ref = repository.refs.find(name.revision);
  if (name.id != repository.id ||
      model.commit != (ref == repository.refs.end() ? name.revision : ref->second)) {
    return false;
  }
  return model.gguf_file.empty() ? name.tag.empty()
                                 : !name.tag.empty() && is_named_by(model.gguf_file, name.tag);
}

// The edit distance from `part` to the stretch of `text` that is most like it.
size_t edits_to_find(std::string_view part, std::string_view text) {
  std::vector<size_t> edits(text.size() + 1);
  for (const char letter : part) {
    size_t diagonal = std::exchange(edits[0], edits[0] + typing_error_cost);
    for (size_t end = 1; end <= text.size(); ++end) {
      const size_t replaced = diagonal + (letter == text[end - 1] ? 0 : typing_error_cost);
      diagonal = edits[end];
      edits[end] = std::min({replaced, edits[end] + typing_error_cost, edits[end - 1] + 1});
    }
  }
  return std::ranges::min(edits);
}

[[noreturn]] void refuse_unknown(const Inventory& inventory, const std::string& typed) {
  std::vector<std::pair<size_t, std::string>> nearest_first;
  const auto add = [&](const std::string& name) {
    nearest_first.emplace_back(edits_to_find(lower_case(typed), lower_case(name)), name);
  };
  for (const CachedRepository& repository : inventory.repositories) {
    if (repository.models.empty()) add(repository.id);
    for (const CachedModel& model : repository.models) {
      add(model.name);
    }
  }
  std::ranges::sort(nearest_first);
  std::vector<std::string> names;
  for (const auto& [edits, name] : nearest_first) {
    if (names.size() < most_names_shown) names.push_back(escaped_name(name));
  }
  std::string advice = names.empty() ? "no models" : fmt::to_string(fmt::join(names, ", "));
  if (nearest_first.size() > names.size()) {
    advice += fmt::format(" and {} more", nearest_first.size() - names.size());
  }
  std::error_code missing;
  if (std::filesystem::exists(typed, missing)) {
    advice += ". A local folder or file is never removed";
  } else if (!names.empty() && !typed.empty() &&
             nearest_first.front().first <=
                 typing_error_cost * std::min(most_typing_errors, typed.size() / 4)) {
    advice += fmt::format(". Did you mean {}?", names.front());
  }
  throw InputError("'{:.300}' is not in the cache {}, which has {}", escaped_name(typed),
                   escaped_name(inventory.root.native()), advice);
}

}  // namespace

CacheSelection select_cached(const Inventory& inventory, const std::string& name) {
  const std::optional<HubName> parsed = HubName::parse(name);
  std::vector<CacheSelection> aliases;
  for (const CachedRepository& repository : inventory.repositories) {
    if (is_spelling_of(name, repository.id)) return {&repository};
    for (const CachedModel& model : repository.models) {
      if (is_spelling_of(name, model.name)) return {&repository, &model};
      if (parsed && is_alias_of(*parsed, repository, model))
        aliases.push_back({&repository, &model});
    }
  }
  if (aliases.empty()) refuse_unknown(inventory, name);
  if (aliases.size() == 1) return aliases.front();
  throw InputError("'{}' fits several files. Name one, as in {} or {}", escaped_name(name),
                   escaped_name(aliases[0].model->name), escaped_name(aliases[1].model->name));
}

}  // namespace shardlm
