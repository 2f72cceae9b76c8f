// The three steps of Winograd's F(4 x 4, 3 x 3). See program/winograd.h.
//
// A patch is 6 x 6 pixels, which give 4 x 4 outputs. Its transform has as many points.
#pragma once

#include <cstdint>

namespace jaxint8 {

constexpr int64_t kPatchSide = 6, kPatchOutputs = 4;
// Channels are taken so many at a time, so that their transformed weights stay in L1.
constexpr int64_t kPatchChannels = 64;
// The channel pairs that one point has room for. Without a gap, points would share the sets of L1.
constexpr int64_t kPointPairs = kPatchChannels / 2 + 4;

// Transformed patches, as pairs of int16:
// [line of points][channels / kPatchChannels][point][stride][kPatchChannels / 2].
struct Patches {
  int32_t* points;
  int64_t count, stride, channels;
};

// Sums that have been transformed back across, and not yet down. They are lines[line of
// points][output across][column], with the outputs of one patch after another.
struct PatchSums {
  int32_t* lines;
  int64_t line_stride, columns;  // Columns are a multiple of half a strip.
};

struct PatchProduct {
  Patches patches;
  const int8_t* panels;
  int64_t panel_width, panel_bytes, column;
  int32_t* spare;  // Room for kPatchSide * (kPointPairs + patches.stride) * strip / 2 values.
  PatchSums out;
};

struct WinogradKernels {
  int64_t strip;   // The most columns of a product.
  double density;  // Multiply-adds of int16 for each vector instruction. See TileTraits.
  // `pixels` is [pixel of a patch][patch]. Each may be read kRowSlack bytes past its end.
  void (*transform)(const char* const* pixels, const Patches&);
  void (*multiply)(const PatchProduct&);
  // sums[kPatchOutputs][count][columns] = the outputs from `first` on, which begins a patch.
  void (*restore)(const PatchSums&, int64_t first, int64_t count, int32_t* sums);
};

}  // namespace jaxint8
