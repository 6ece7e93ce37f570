#include "formats/hub/gguf_download.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cctype>
#include <set>
#include <sstream>

#include "formats/files/durable_file.h"
#include "formats/gguf/model_file.h"
#include "formats/hub/fetch.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view gguf_suffix = ".gguf";

std::string in_capitals(std::string text) {
  for (char& letter : text) {
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  return text;
}

// Only the first of several parts, and no projector, draft head or importance matrix.
std::vector<std::string> models_among(std::vector<std::string> files) {
  std::erase_if(files, [](const std::string& file) {
    if (!file.ends_with(gguf_suffix) || !is_inner_path(file)) return true;
    const std::string name = in_capitals(fs::path(file).filename());
    const auto part = gguf::PartName::parse(file);
    return (part && part->number != 1) || name.find("MMPROJ") != std::string::npos ||
           name.starts_with("MTP-") || name.starts_with("IMATRIX") ||
           name.ends_with("IMATRIX.GGUF");
  });
  std::ranges::sort(files);
  return files;
}

std::string stem_of(const std::string& file) {
  const auto part = gguf::PartName::parse(file);
  return in_capitals(part ? part->stem : file.substr(0, file.size() - gguf_suffix.size()));
}

// "Q4_K_M" of model-Q4_K_M.gguf. Unsloth's dynamic files have "UD-" as a part of theirs.
std::string tag_of(const std::string& file) {
  const std::string stem = stem_of(file);
  const size_t start = stem.find_last_of("-./") + 1;
  return stem.substr(stem.substr(0, start).ends_with("-UD-") ? start - 3 : start);
}

std::string describe_tags(const std::vector<std::string>& models) {
  std::set<std::string> tags;
  for (const std::string& file : models) {
    tags.insert(printable(tag_of(file)));
  }
  return fmt::to_string(fmt::join(tags, ", "));
}

std::string choose_gguf(const HubName& name, const std::vector<std::string>& models) {
  if (models.empty())
    throw InputError("{} has no GGUF file of a model; leave out :{}", name.id, name.tag);
  if (std::ranges::count(models, name.tag) > 0) return name.tag;
  const std::string tag = in_capitals(name.tag);
  std::vector<std::string> same;
  std::vector<std::string> similar;
  for (const std::string& file : models) {
    if (tag_of(file) == tag) same.push_back(file);
    const std::string stem = stem_of(file);
    const auto ends_after = [&](char mark) { return stem.ends_with(mark + tag); };
    if (std::ranges::any_of(std::string_view("-._/"), ends_after)) similar.push_back(file);
  }
  const std::vector<std::string>& found = same.empty() ? similar : same;
  if (found.size() == 1) return found.front();
  if (found.empty()) {
    throw InputError("{} has no GGUF file for {}. It has {}", name.id, name.tag,
                     describe_tags(models));
  }
  throw InputError("{} has several GGUF files for {}. Name one, as in {}:{} or {}:{}", name.id,
                   name.tag, name.id, found[0], name.id, found[1]);
}

std::vector<std::string> parts_of(const std::string& first) {
  const auto name = gguf::PartName::parse(first);
  if (!name) return {first};
  std::vector<std::string> parts;
  for (int number = 1; number <= name->count; ++number) {
    parts.push_back(name->with_number(number));
  }
  return parts;
}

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
    if (!commit_.empty() && exists(list_file())) {
      std::vector<std::string> files;
      std::istringstream lines(read_text_file(list_file()));
      for (std::string line; std::getline(lines, line);) {
        files.push_back(line);
      }
      return models_among(files);
    }
    // Another program may have downloaded the file. The hub is then not worth a wait.
    std::vector<std::string> cached = list_cached_models();
    const auto is_wanted = [&](const std::string& file) {
      return file == name_.tag || tag_of(file) == in_capitals(name_.tag);
    };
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
