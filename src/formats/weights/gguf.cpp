#include "formats/weights/gguf.h"

#include <fstream>
#include <string>
#include <system_error>

#include "base/error.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

// Ollama's files have no suffix.
bool starts_like_gguf(const fs::path& path) {
  std::error_code ignored;
  if (!is_regular_file(path, ignored)) return false;
  std::string start(4, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == "GGUF";
}

}  // namespace

void refuse_gguf_name(const fs::path& name) {
  const std::string last = name.filename();
  if (last.find("gguf") != std::string::npos || last.find("GGUF") != std::string::npos ||
      starts_like_gguf(name)) {
    throw InputError("{}: {}", name.string(), gguf_advice);
  }
}

void refuse_gguf_folder(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() != ".gguf") continue;
    throw InputError("{}: holds {}, but {}", folder.string(),
                     printable(entry.path().filename().native()), gguf_advice);
  }
}

}  // namespace shardlm
