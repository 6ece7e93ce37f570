#include "device/cuda/transfers.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace shardlm::gpu {
namespace {

// The host fills one piece while the GPU drains those before it.
constexpr int64_t pieces_in_pinned_memory = 16;

void copy_on_host(const Tensor& source, const Tensor& target) {
  for (int64_t row = 0; row < source.rows; ++row) {
    std::memcpy(target.row(row), source.row(row), source.row_bytes());
  }
}

}  // namespace

Transfers::Transfers(Stream& stream, int64_t pinned_bytes)
    : stream_(stream), pinned_bytes_(pinned_bytes), pinned_(stream.allocate_pinned(pinned_bytes)) {}

void Transfers::upload(const Tensor& host, const Tensor& target) {
  for_each_piece(host, target, [this](const Tensor& from, const Tensor& pinned, const Tensor& to) {
    copy_on_host(from, pinned);
    stream_.copy(pinned, to);
  });
}

void Transfers::download(const Tensor& source, const Tensor& host) {
  for_each_piece(host, source, [this](const Tensor& to, const Tensor& pinned, const Tensor& from) {
    stream_.copy(from, pinned);
    downloads_.push_back({pinned, to});
  });
}

void Transfers::sync() {
  try {
    stream_.sync();
  } catch (...) {
    // Their targets may not outlive the error.
    downloads_.clear();
    throw;
  }
  for (const Download& download : downloads_) {
    copy_on_host(download.pinned, download.host);
  }
  downloads_.clear();
  used_bytes_ = 0;
}

void Transfers::for_each_piece(
    const Tensor& host, const Tensor& device,
    const std::function<void(const Tensor&, const Tensor&, const Tensor&)>& visit) {
  invariant(host.rows == device.rows && host.columns == device.columns &&
                (host.empty() || host.dtype == device.dtype),
            "both sides of a copy have one shape and dtype");
  if (host.empty()) return;
  const int64_t piece_elements = pinned_bytes_ / pieces_in_pinned_memory / size_of(host.dtype);
  const int64_t piece_columns = std::min(host.columns, piece_elements);
  const int64_t piece_rows = piece_elements / piece_columns;
  for (int64_t row = 0; row < host.rows; row += piece_rows) {
    const Range rows{row, std::min(row + piece_rows, host.rows)};
    for (int64_t column = 0; column < host.columns; column += piece_columns) {
      const Range columns{column, std::min(column + piece_columns, host.columns)};
      const int64_t bytes = round_up(rows.size() * columns.size() * size_of(host.dtype), 256);
      if (used_bytes_ + bytes > pinned_bytes_) sync();
      const Tensor pinned =
          Tensor::dense(pinned_.get() + used_bytes_, host.dtype, rows.size(), columns.size());
      used_bytes_ += bytes;
      visit(host.slice_rows(rows).slice_columns(columns), pinned,
            device.slice_rows(rows).slice_columns(columns));
    }
  }
}

}  // namespace shardlm::gpu
