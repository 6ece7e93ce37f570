#include "formats/weights/safetensors_writer.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/integers.h"

namespace shardlm {
namespace {

std::string format_name(DType dtype) {
  std::string name(name_of(dtype));
  const auto upper = [](unsigned char letter) { return static_cast<char>(std::toupper(letter)); };
  std::ranges::transform(name, name.begin(), upper);
  return name;
}

}  // namespace

int64_t TensorHeader::size_bytes() const {
  int64_t bytes = size_of(dtype);
  for (const int64_t extent : shape) {
    bytes *= extent;
  }
  return bytes;
}

SafetensorsWriter::SafetensorsWriter(DurableFile& file, std::span<const TensorHeader> tensors)
    : file_(file) {
  nlohmann::json header;
  // Older versions of transformers refuse a file that does not say so.
  header["__metadata__"]["format"] = "pt";
  for (const TensorHeader& tensor : tensors) {
    invariant(!header.contains(tensor.name), "each tensor has a name of its own");
    const int64_t start = std::exchange(missing_bytes_, missing_bytes_ + tensor.size_bytes());
    header[tensor.name] = {{"dtype", format_name(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {start, missing_bytes_}}};
  }

  // The padding aligns the data for readers that map the file.
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), 8);
  text.resize(length, ' ');
  file_.write(std::as_bytes(std::span(&length, 1)));
  file_.write(std::as_bytes(std::span(text)));
}

void SafetensorsWriter::write(std::span<const std::byte> bytes) {
  invariant(std::ssize(bytes) <= missing_bytes_, "no more is written than the header describes");
  file_.write(bytes);
  missing_bytes_ -= std::ssize(bytes);
}

void SafetensorsWriter::finish() {
  invariant(missing_bytes_ == 0, "all that the header describes is written");
  file_.finish();
}

}  // namespace shardlm
