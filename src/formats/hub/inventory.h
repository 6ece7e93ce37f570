// The models that the Hugging Face cache holds, whichever program downloaded them. A link that
// leads out of the cache counts as an empty file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/hub/shared_blobs.h"

namespace shardlm {

enum class ModelState {
  // It has its config and all of its weights.
  whole,
  partial,
  // Or only the header of a GGUF file.
  config_only,
  // Such as a tokenizer alone, or PyTorch's weights.
  other_files,
  // The repository's folder is a link.
  elsewhere,
};

std::string_view name_of(ModelState state);

struct CachedFile {
  // Of a regular file.
  int64_t bytes = 0;
  bool is_link = false;
  // A snapshot has it, or leads to it.
  bool is_finished = false;
};

struct CachedSize {
  // As huggingface_hub counts them.
  int64_t bytes = 0;
  // Of what no snapshot has: unfinished downloads, and our copies of GGUF headers.
  int64_t partial_bytes = 0;

  int64_t total() const { return bytes + partial_bytes; }
  void add(const CachedFile& file) { (file.is_finished ? bytes : partial_bytes) += file.bytes; }
};

// One GGUF model of a commit, or all of the commit's other files.
struct CachedModel {
  // As --model takes it.
  std::string name;
  std::string commit;
  // The first of its parts.
  std::string gguf_file;
  ModelState state = ModelState::partial;
  // Its links, and what they lead to, which other models may share.
  PathSet files;
};

struct CachedRepository {
  std::string id;
  std::filesystem::path folder;
  // All that is in it and no folder, and the shared blobs that it links to.
  std::map<std::filesystem::path, CachedFile> files;
  PathSet folders;
  // The commit of each branch and tag.
  std::map<std::string, std::string> refs;
  std::vector<CachedModel> models;
  // Blobs of none of the models.
  PathSet leftovers;

  CachedSize size() const;
  CachedSize size_of(const PathSet& paths) const;
  // For one with no models.
  ModelState state() const { return folders.empty() ? ModelState::elsewhere : ModelState::partial; }
};

struct Inventory {
  // Canonical, like every path here.
  std::filesystem::path root;
  // By their ids. Data sets and spaces are left out.
  std::vector<CachedRepository> repositories;

  // With each shared blob once.
  CachedSize size() const;
};

// A cache that does not exist is empty. Throws InputError if it cannot be read.
Inventory take_inventory(const std::filesystem::path& cache);

// Anything can have named a folder, so this spells out whatever is not plain text.
std::string escaped_name(std::string_view name);

}  // namespace shardlm
