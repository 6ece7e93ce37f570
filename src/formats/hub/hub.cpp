#include "formats/hub/hub.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/embedding_recipe.h"
#include "formats/gguf/model_file.h"
#include "formats/hub/cache.h"
#include "formats/hub/client.h"
#include "formats/hub/fetch.h"
#include "formats/hub/gguf_download.h"
#include "formats/hub/snapshot.h"
#include "formats/hub/use_locks.h"
#include "formats/tiktoken_file.h"
#include "formats/weights/weight_files.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr const char* tokenizer_file = "tokenizer.json";
// A model may lack any of these.
constexpr std::array tokenizer_extras{"chat_template.jinja", "special_tokens_map.json"};
constexpr std::array main_side_files{"generation_config.json", "tokenizer_config.json",
                                     tokenizer_file};

bool is_settled(FileState state) {
  return state == FileState::cached || state == FileState::absent;
}

bool has_side_files(const HubCache& cache, const std::string& commit) {
  const auto state_of = [&](const char* file) { return cache.state(commit, file); };
  const bool may_lack_tiktoken =
      state_of(tokenizer_file) == FileState::absent &&
      std::ranges::count(tiktoken_file_names, FileState::cached, state_of) == 0 &&
      !std::ranges::all_of(tiktoken_file_names, is_settled, state_of);
  // transformers fetches the extras with the tokenizer, but does not always record their absence.
  return std::ranges::all_of(main_side_files, is_settled, state_of) &&
         std::ranges::count(tokenizer_extras, FileState::wanted, state_of) == 0 &&
         !may_lack_tiktoken && !cache.has_doubts(commit);
}

// Brings the missing files of one revision into the cache.
class Download {
 public:
  Download(const ModelRequest& request, const HubSettings& settings, const HubName& name)
      : request_(request),
        name_(name),
        cache_(settings.cache, name.id),
        hub_(settings, name.id, request.on_notice) {}

  fs::path run() {
    const std::optional<RemoteFile> config = hub_.look_up(name_.revision, config_file).file;
    if (!config) {
      refuse_untagged_gguf(hub_, name_);
      throw InputError(
          "{} is not a folder, and its config.json was not found on the hub. Check the spelling; "
          "a repository of an adapter is not a whole model",
          request_.model);
    }
    // All else comes from this commit, even if the branch moves meanwhile.
    commit_ = config->commit;
    hold_until_exit(cache_.use_lock_file(commit_));
    if (!is_cached(config_file)) fetch_all({&*config, 1});

    if (request_.files != ModelFiles::config) {
      if (request_.vet_config) request_.vet_config(cache_.snapshot(commit_));
      const std::vector<RemoteFile> weights = look_up_weights();
      fetch_side_files(look_up_side_files(Retries::usual));
      fetch_recipe();
      fetch_all(weights);
    }
    // Last, so that an older snapshot stays in use until this one is whole.
    cache_.record_commit(name_.revision, commit_);
    return cache_.snapshot(commit_);
  }

  // For a commit whose config and weights are cached. As in transformers, it runs without the hub,
  // unless it is known to lack a file.
  void complete(const std::string& commit) {
    commit_ = commit;
    std::vector<std::string> open = open_side_files();
    // Nothing else would have brought us here.
    if (open.empty()) open.assign(tiktoken_file_names.begin(), tiktoken_file_names.end());
    const bool lacks_file = std::ranges::any_of(open, [&](const std::string& file) {
      return cache_.state(commit_, file) == FileState::wanted;
    });
    const bool is_worth_a_wait = lacks_file || !is_settled(cache_.state(commit_, tokenizer_file));
    std::vector<RemoteFile> found;
    try {
      found = look_up_side_files(is_worth_a_wait ? Retries::usual : Retries::none);
    } catch (const InputError&) {
      if (lacks_file) throw;
      if (!request_.on_notice) return;
      request_.on_notice(
          fmt::format("using {} as it is cached; the hub did not say if it also has {}",
                      request_.model, fmt::join(open, " or ")));
      return;
    }
    fetch_side_files(found);
  }

  // Likewise. Nearly every model lacks modules.json, so the hub's silence on that is no news.
  void complete_recipe(const std::string& commit) {
    commit_ = commit;
    try {
      if (!is_cached(sentence_modules_name) && !look_up(sentence_modules_name, Retries::none))
        return;
    } catch (const InputError&) {
      if (cache_.state(commit_, sentence_modules_name) == FileState::wanted) throw;
      return;
    }
    fetch_recipe();
  }

 private:
  void fetch_recipe() {
    if (!fetch_if_any(sentence_modules_name)) return;
    for (const std::string& file : list_recipe_files(cache_.snapshot(commit_))) {
      fetch_if_any(file);
    }
  }

  bool is_cached(const std::string& file) const {
    return cache_.state(commit_, file) == FileState::cached;
  }

  std::optional<RemoteFile> look_up(const std::string& file, Retries retries = Retries::usual) {
    if (cache_.state(commit_, file) == FileState::absent) return std::nullopt;
    Lookup answer = hub_.look_up(commit_, file, retries);
    // The Python tools trust this mark too, and for ever.
    if (answer.is_surely_absent) cache_.record_absent(commit_, file);
    return std::move(answer.file);
  }

  std::vector<RemoteFile> look_up_side_files(Retries retries) {
    std::vector<RemoteFile> found;
    bool has_tokenizer = is_cached(tokenizer_file);
    for (const std::string& file : open_side_files()) {
      const std::optional<RemoteFile> remote = look_up(file, retries);
      if (remote) found.push_back(*remote);
      if (remote && file == tokenizer_file) has_tokenizer = true;
    }
    for (const std::string file : tiktoken_file_names) {
      if (has_tokenizer || is_cached(file)) break;
      const std::optional<RemoteFile> remote = look_up(file, retries);
      if (remote) found.push_back(*remote);
      has_tokenizer = remote.has_value();
    }
    return found;
  }

  bool fetch_if_any(const std::string& file) {
    if (is_cached(file)) return true;
    const std::optional<RemoteFile> remote = look_up(file);
    if (remote) fetch_all({&*remote, 1});
    return remote.has_value();
  }

  // Those that are neither cached nor known to be absent.
  std::vector<std::string> open_side_files() const {
    std::vector<std::string> files(tokenizer_extras.begin(), tokenizer_extras.end());
    files.insert(files.end(), main_side_files.begin(), main_side_files.end());
    std::erase_if(files,
                  [&](const std::string& file) { return is_settled(cache_.state(commit_, file)); });
    return files;
  }

  void fetch_side_files(std::span<const RemoteFile> files) {
    // In case we are stopped half-way.
    cache_.record_doubts(commit_, true);
    fetch_all(files);
    cache_.record_doubts(commit_, !open_side_files().empty());
  }

  // Those that are not cached yet.
  std::vector<RemoteFile> look_up_weights() {
    if (has_weights(cache_.snapshot(commit_))) return {};
    if (const std::optional<RemoteFile> whole = look_up(weights_file)) return {*whole};
    if (!fetch_if_any(index_file)) {
      refuse_untagged_gguf(hub_, name_);
      throw InputError(
          "{} has neither {} nor {}. Only safetensors and GGUF weights can be read, not PyTorch or "
          "ONNX files: choose a repository that has them",
          request_.model, weights_file, index_file);
    }
    std::vector<RemoteFile> shards;
    const fs::path index = cache_.snapshot(commit_) / index_file;
    const std::set<std::string> needed = shards_named_by(index);
    for (const std::string& file : needed) {
      if (is_cached(file)) continue;
      const std::optional<RemoteFile> shard = look_up(file);
      if (!shard) throw InputError("{} lacks {}, which its index names", request_.model, file);
      shards.push_back(*shard);
    }
    // The model runs without these, only slower.
    for (const std::string& file : list_prediction_head_shards(index)) {
      if (needed.contains(file) || !is_inner_path(file) || is_cached(file)) continue;
      if (const std::optional<RemoteFile> shard = look_up(file)) shards.push_back(*shard);
    }
    return shards;
  }

  void fetch_all(std::span<const RemoteFile> files) {
    fetch_files(request_, cache_, hub_, commit_, files);
  }

  const ModelRequest& request_;
  HubName name_;
  HubCache cache_;
  HubClient hub_;
  std::string commit_;
};

fs::path find_hub_model(const ModelRequest& request, const HubSettings& settings,
                        const HubName& name) {
  const HubCache cache(settings.cache, name.id);
  const std::optional<std::string> commit = cache.commit_of(name.revision);
  if (commit && fs::exists(cache.snapshot(*commit))) hold_until_exit(cache.use_lock_file(*commit));
  const bool has_config = commit && cache.state(*commit, config_file) == FileState::cached;
  if (has_config) {
    fs::path snapshot = cache.snapshot(*commit);
    if (request.files == ModelFiles::config) return snapshot;
    if (has_weights(snapshot)) {
      // Offline, like transformers, we make do with the side files that are there.
      if (!settings.offline && !has_side_files(cache, *commit)) {
        Download(request, settings, name).complete(*commit);
      }
      if (!settings.offline && request.files == ModelFiles::all_and_pooling) {
        Download(request, settings, name).complete_recipe(*commit);
      }
      return snapshot;
    }
  }
  if (settings.offline) {
    throw InputError(
        "{} is not a folder, {} in the cache {}, and offline mode forbids a download. Unset "
        "HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE",
        request.model, has_config ? "its safetensors weights are not all" : "it is not",
        settings.cache.string());
  }
  return Download(request, settings, name).run();
}

}  // namespace

fs::path find_model(const ModelRequest& request, const HubSettings& settings) {
  const std::string& model = request.model;
  if (model.empty()) throw InputError("the model's name is empty. Give a folder or a hub id");
  std::error_code why_no_folder;
  const fs::file_status status = fs::status(model, why_no_folder);
  if (fs::is_directory(status)) return model;
  if (fs::is_regular_file(status)) return gguf::ModelFile(model).path();
  if (fs::exists(status)) throw InputError("{} is neither a folder nor a regular file", model);
  const std::optional<HubName> name = HubName::parse(model);
  if (model.ends_with(".gguf") && (!name || name->tag.empty())) {
    throw InputError("{}: {}. For a file on the hub, give owner/repo:FILE.gguf", model,
                     why_no_folder.message());
  }
  if (!name) {
    throw InputError("{} is not a folder ({}), nor a hub id such as owner/name", model,
                     why_no_folder.message());
  }

  try {
    if (!name->tag.empty()) return find_hub_gguf(request, settings, *name);
    return find_hub_model(request, settings, *name);
  } catch (const fs::filesystem_error& error) {
    throw InputError(
        "{}: cannot use the cache at {} ({}). Put that right, or set HF_HOME to another folder",
        model, error.path1().string(), error.code().message());
  }
}

}  // namespace shardlm
