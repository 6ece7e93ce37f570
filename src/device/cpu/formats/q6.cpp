// The format q6. A part has three lines, whose top two bits are the fourth quad's, lowest first.
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/q6.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/formats/block_format-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

template <bool Dots>
struct Q6 : BlockFormat<Q6<Dots>, WeightFormat::q6, Dots> {
  static uint32_t line_of(const uint32_t* quads, int line) {
    return quads[line] | ((quads[3] << (6 - (2 * line))) & 0xC0C0C0C0);
  }

  static int code_of(const auto& byte, int64_t quad) {
    return quad < 3 ? byte(quad) & 63 : (byte(0) >> 6) | (byte(1) >> 6 << 2) | (byte(2) >> 6 << 4);
  }

  static HWY_INLINE Integers load_codes(const std::byte* part, int quad) {
    if (quad < 3) return hn::And(load_line(part, quad), each_byte(0x3F));
    const Integers low = hn::And(hn::ShiftRight<6>(load_line(part, 0)), each_byte(0x03));
    return hn::OrAnd(hn::OrAnd(low, hn::ShiftRight<4>(load_line(part, 1)), each_byte(0x0C)),
                     hn::ShiftRight<2>(load_line(part, 2)), each_byte(0x30));
  }
};

}  // namespace

FormatKernels format_kernels(FormatTag<WeightFormat::q6> /*format*/, bool has_dots) {
  return kernels_with<Q6>(has_dots);
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
