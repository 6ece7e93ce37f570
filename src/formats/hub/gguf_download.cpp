#include "formats/hub/gguf_download.h"

#include <fmt/ranges.h>
#include <algorithm>

#include "formats/files/durable_file.h"
#include "formats/gguf/model_file.h"
#include "formats/hub/fetch.h"
#include "formats/hub/gguf_names.h"
#include "formats/hub/use_locks.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

class GgufDownload {
 public:
  GgufDownload(const ModelRequest& request, const HubSettings& settings, const HubName& name)
      : request_(request),
        settings_(settings),
        name_(name),
        cache_(settings.cache, name.id),
        hub_(settings, name.id, request.on_notice),
        commit_(cache_.commit_of(name.revision).value_or("")) {}

  fs::path run() {
    const std::string first = choose_gguf(name_, list_models());
    hold_until_exit(cache_.use_lock_file(commit_, first));
    const std::vector<std::string> parts = parts_of(first);
    const auto has_all = [&](const fs::path& folder) {
      return std::ranges::all_of(parts, [&](const auto& part) { return exists(folder / part); });
    };
    const fs::path snapshot = cache_.snapshot(commit_);
    if (has_all(snapshot)) return snapshot / first;
    const fs::path headers = cache_.gguf_folder() / commit_;
    const bool needs_weights = request_.files != ModelFiles::config;
    if (!needs_weights && has_all(headers)) return headers / first;
    if (settings_.offline) refuse_offline();

    std::vector<RemoteFile> files;
    for (const std::string& part : parts) {
      const std::optional<RemoteFile> file = hub_.look_up(commit_, part).file;
      if (!file) throw InputError("{} lacks {}", name_.id, part);
      fetch_header(files.emplace_back(*file), headers / part);
    }
    if (needs_weights) {
      if (request_.vet_config) request_.vet_config(headers / first);
      fetch_files(request_, cache_, hub_, commit_, files);
    }
    return (needs_weights ? snapshot : headers) / first;
  }

 private:
  fs::path list_file() const { return cache_.gguf_folder() / (commit_ + ".txt"); }

  std::vector<std::string> list_models() {
    if (!commit_.empty() && exists(list_file())) return read_listed_models(list_file());
    // Another program may have downloaded the file. The hub is then not worth a wait.
    std::vector<std::string> cached = list_cached_models();
    const auto is_wanted = [&](const std::string& file) { return is_named_by(file, name_.tag); };
    if (std::ranges::any_of(cached, is_wanted)) return cached;
    if (settings_.offline) {
      if (cached.empty()) refuse_offline();
      return cached;
    }

    const Listing listing = hub_.list_files(commit_.empty() ? name_.revision : commit_);
    commit_ = listing.commit;
    std::vector<std::string> models = models_among(listing.files);
    // So that a mistaken tag does not tie the repository to this commit.
    choose_gguf(name_, models);
    const OpenFile lock = lock_blob(cache_.lock_file(commit_), [] {});
    create_directories(cache_.gguf_folder());
    write_durably(list_file(), fmt::to_string(fmt::join(models, "\n")));
    // huggingface_hub takes a branch without a snapshot for damage.
    create_directories(cache_.snapshot(commit_));
    cache_.record_commit(name_.revision, commit_);
    return models;
  }

  std::vector<std::string> list_cached_models() const {
    if (commit_.empty()) return {};
    const fs::path snapshot = cache_.snapshot(commit_);
    std::vector<std::string> files;
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot, absent)) {
      files.push_back(entry.path().lexically_relative(snapshot));
    }
    return models_among(files);
  }

  // It takes ever more of the file's start, until the header is whole.
  void fetch_header(const RemoteFile& file, const fs::path& target) {
    const OpenFile lock = lock_blob(cache_.lock_file(file.etag + ".header"), [] {});
    if (exists(target)) return;
    create_directories(target.parent_path());
    const fs::path trial = target.string() + ".start";
    std::string start;
    for (int64_t wanted = mebibyte;; wanted *= 4) {
      struct Enough : std::exception {};
      try {
        hub_.download(file, std::ssize(start), [&](std::string_view bytes) {
          start += bytes;
          if (std::ssize(start) >= wanted) throw Enough();
        });
      } catch (const Enough&) {  // NOLINT(bugprone-empty-catch): it only ends the transfer.
      }
      write_durably(trial, start);
      try {
        const gguf::Header whole(trial);
        return rename_durably(trial, target);
      } catch (const gguf::TruncatedHeader&) {
        if (std::ssize(start) == file.bytes) throw;
      }
    }
  }

  [[noreturn]] void refuse_offline() const {
    throw InputError(
        "{} is not in the cache {}, and offline mode forbids a download. Unset HF_HUB_OFFLINE and "
        "TRANSFORMERS_OFFLINE",
        request_.model, settings_.cache.string());
  }

  const ModelRequest& request_;
  const HubSettings& settings_;
  const HubName& name_;
  HubCache cache_;
  HubClient hub_;
  std::string commit_;
};

}  // namespace

fs::path find_hub_gguf(const ModelRequest& request, const HubSettings& settings,
                       const HubName& name) {
  return GgufDownload(request, settings, name).run();
}

void refuse_untagged_gguf(HubClient& hub, const HubName& name) {
  std::vector<std::string> models;
  try {
    models = models_among(hub.list_files(name.revision, Retries::none).files);
  } catch (const InputError&) {
    // The caller has an error of its own to give.
    return;
  }
  if (models.empty()) return;
  throw InputError("{} has GGUF files: {}. Choose one, as in {}:{}", name.id, describe_tags(models),
                   name.id, printable(tag_of(models.front())));
}

}  // namespace shardlm
