// shardlm models: lists the models in the Hugging Face cache, or removes one.
#include <fmt/ranges.h>
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "formats/hub/inventory.h"
#include "formats/hub/removal.h"
#include "formats/hub/settings.h"
#include "formats/json/json_file.h"
#include "launch/output.h"
#include "measure/table.h"

namespace shardlm {
namespace {

std::string mebibytes_on_disk(int64_t bytes) {
  return fmt::format("{:.1f}", in_mebibytes(bytes));
}

struct CacheRow {
  std::string name;
  std::string size;
  std::string_view state;
};

// A repository of several models has a row for them all, since they may share files.
void add_cache_rows(const CachedRepository& repository, std::vector<CacheRow>& rows) {
  const auto add = [&](const std::string& name, CachedSize size, std::string_view state) {
    rows.push_back({escaped_name(name), mebibytes_on_disk(size.total()), state});
  };
  if (repository.models.empty()) {
    add(repository.id, repository.size(), name_of(repository.state()));
    return;
  }
  const bool has_several = repository.models.size() > 1 || !repository.leftovers.empty();
  if (has_several) add(repository.id, repository.size(), "");
  for (const CachedModel& model : repository.models) {
    add((has_several ? "  " : "") + model.name, repository.size_of(model.files),
        name_of(model.state));
  }
  if (repository.leftovers.empty()) return;
  add("  (of no model)", repository.size_of(repository.leftovers), name_of(ModelState::partial));
}

std::string cache_table(const Inventory& inventory) {
  const std::string root = escaped_name(inventory.root.native());
  if (inventory.repositories.empty()) {
    return fmt::format("No models in {}. `shardlm download M` fetches one.\n", root);
  }
  std::vector<CacheRow> rows{{"model", "MiB", "state"}};
  for (const CachedRepository& repository : inventory.repositories) {
    add_cache_rows(repository, rows);
  }
  size_t width = 0;
  for (const CacheRow& row : rows) {
    width = std::max(width, row.name.size());
  }
  std::string text;
  for (const CacheRow& row : rows) {
    text += fmt::format("{:<{}}  {:>9}{}{}\n", row.name, width, row.size,
                        row.state.empty() ? "" : "  ", row.state);
  }
  return text + fmt::format("\n{} MiB in {}\n", mebibytes_on_disk(inventory.size().total()), root);
}

Json with_cached_size(Json object, CachedSize size) {
  object.update({{"bytes", size.bytes}, {"partial_bytes", size.partial_bytes}});
  return object;
}

Json cache_json(const Inventory& inventory) {
  Json all = with_cached_size({{"cache", inventory.root.string()}}, inventory.size());
  all["repositories"] = Json::array();
  for (const CachedRepository& repository : inventory.repositories) {
    Json entry = with_cached_size({{"id", repository.id}, {"folder", repository.folder.string()}},
                                  repository.size());
    entry["models"] = Json::array();
    for (const CachedModel& model : repository.models) {
      entry["models"].push_back(with_cached_size(
          {{"name", model.name}, {"commit", model.commit}, {"state", name_of(model.state)}},
          repository.size_of(model.files)));
    }
    all["repositories"].push_back(entry);
  }
  return all;
}

std::string describe_removal(const CacheRemoval& removal) {
  const std::string names = escaped_name(fmt::to_string(fmt::join(removal.names, ", ")));
  std::string text = fmt::format("Removed {}, which freed {} MiB.\n", names,
                                 mebibytes_on_disk(removal.freed_bytes));
  if (removal.shared_bytes >= mebibyte) {
    text += fmt::format("{} MiB stay, as something else has the same files.\n",
                        mebibytes_on_disk(removal.shared_bytes));
  }
  if (removal.had_outside_links) text += "What it linked to outside the cache stays.\n";
  return text;
}

class ModelsCommand final : public Command {
 public:
  Usage usage() const override {
    return {"models", "List the models in the Hugging Face cache with their sizes, or remove one",
            "shardlm models remove OWNER/REPO:Q8_0"};
  }

  void add_flags(Flags& flags) override {
    flags.add({"ACTION", "list|remove", "What to do (default: list)"},
              [this](const std::string& text) {
                removes_ = parse_choice(text, std::vector<std::string>{"list", "remove"}) == 1;
              });
    flags.add_text({"MODEL", "M", "What to remove, as the list names it"}, model_);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    if (!launcher.is_first_process()) return;
    if (removes_ && !model_) throw InputError("name the model to remove, as `shardlm models` does");
    if (!removes_ && model_) throw InputError("`shardlm models list` takes no model's name");
    const std::filesystem::path cache = HubSettings::from_environment().cache;
    if (!model_) {
      const Inventory inventory = take_inventory(cache);
      print_output(json_ ? as_line(cache_json(inventory)) : cache_table(inventory));
      return;
    }
    const CacheRemoval removal = remove_from_cache(cache, *model_);
    const Json result{{"removed", removal.names},
                      {"freed_bytes", removal.freed_bytes},
                      {"shared_bytes", removal.shared_bytes}};
    print_output(json_ ? as_line(result) : describe_removal(removal));
  }

 private:
  // In ASCII, as a folder's name may hold anything.
  static std::string as_line(const Json& value) {
    return value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
  }

  bool removes_ = false;
  std::optional<std::string> model_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> models_command() {
  return std::make_unique<ModelsCommand>();
}

}  // namespace shardlm
