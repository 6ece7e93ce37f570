#include "unit/device/coded_matrices.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "device/cpu/cpu_device.h"

namespace shardlm::test {
namespace {

// Rows of the fewest columns, with any words that stand for values of a usual size.
CodedValues random_units(WeightFormat format) {
  constexpr int64_t tries = 1024;
  const FormatTraits& traits = traits_of(format);
  Random random(static_cast<uint32_t>(format));
  CodedValues all{{tries, traits.padding_columns, format}, {tries, traits.coded_words}, {}};
  for (uint32_t& word : all.words.cells) {
    word = (random.between(0, 0xFFFF) << 16) | random.between(0, 0xFFFF);
  }
  // A widened block starts with an f32 that was an f16.
  for (int64_t row = 0; format >= WeightFormat::iq3_s && row < tries; ++row) {
    all.words[row][0] &= ~0x1FFFU;
  }

  Rig cpu(open_cpu_device({.threads = 1}));
  std::vector<int64_t> ids(tries);
  std::iota(ids.begin(), ids.end(), 0);
  const Embed embed{.table = upload(cpu, all, random),
                    .ids = cpu.input(row_of(ids), DType::i32, Layout::dense),
                    .output = cpu.output(tries, all.shape.columns, DType::f32, Layout::dense)};
  cpu.queue().run(embed);
  all.values = cpu.read(embed.output);

  CodedValues usual;
  for (int64_t row = 0; row < tries; ++row) {
    const Values values = all.values.slice_rows({row, row + 1});
    const auto reaches = [&](double size) {
      return !std::ranges::all_of(values.cells, [&](double each) { return std::abs(each) < size; });
    };
    if (!reaches(1.0 / 64) || reaches(2)) continue;
    usual.words.append_rows(all.words.slice_rows({row, row + 1}));
    usual.values.append_rows(values);
  }
  return usual;
}

}  // namespace

std::vector<WeightFormat> coded_formats() {
  std::vector<WeightFormat> formats;
  for (size_t index = 0; index < weight_formats.size(); ++index) {
    const auto format = static_cast<WeightFormat>(index);
    if (is_coded(format)) formats.push_back(format);
  }
  return formats;
}

int64_t any_coded_columns(WeightFormat format, int64_t most, Random& random) {
  const int64_t step = traits_of(format).padding_columns == block_columns ? block_columns : 32;
  return step * random.between(1, most / step);
}

CodedValues random_coded(const MatrixShape& shape, Random& random) {
  static std::map<WeightFormat, CodedValues> units_by_format;
  CodedValues& units = units_by_format[shape.format];
  if (units.words.rows == 0) units = random_units(shape.format);

  Table<uint32_t> words(shape.rows(), shape.row_bytes() / 4);
  Values values(shape.rows(), shape.padded_columns());
  for (int64_t row = 0; row < shape.rows(); ++row) {
    for (int64_t unit = 0; unit < words.columns / units.words.columns; ++unit) {
      const int64_t chosen = random.between(0, units.words.rows - 1);
      words.paste(units.words.slice_rows({chosen, chosen + 1}), row, unit * units.words.columns);
      values.paste(units.values.slice_rows({chosen, chosen + 1}), row, unit * units.values.columns);
    }
  }
  return {shape, words, values.slice_columns({0, shape.columns})};
}

void upload(Rig& rig, const CodedValues& coded, const Matrix& target, Random& random) {
  // The rows have other numbers where they are read.
  const auto read = [&](Range rows, std::span<std::byte> words) {
    std::memcpy(words.data(), coded.words[rows.begin - 5], words.size());
  };
  const std::vector<Range> pieces = random.pieces(coded.words.rows, coded.words.rows);
  for (const int64_t index : random.permutation(std::ssize(pieces))) {
    const auto [begin, end] = pieces[index];
    rig.queue().upload_coded_rows(read, {begin + 5, end + 5}, target, begin);
  }
}

Matrix upload(Rig& rig, const CodedValues& coded, Random& random) {
  const Matrix target{coded.shape, rig.allocate(coded.shape.bytes(), MemoryUse::dense)};
  upload(rig, coded, target, random);
  return target;
}

}  // namespace shardlm::test
