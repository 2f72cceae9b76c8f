#include "program/taps.h"

#include <cstring>

#include "gemm/machine.h"
#include "gemm/multiply.h"

namespace jaxint8 {
namespace {

constexpr int64_t kStrip = 64;

int64_t Depth(const Stage& stage) {
  return stage.taps.size() * (stage.input->width / stage.groups);
}

int64_t ColumnBytes(const Stage& stage) {
  const Weights& all = stage.product.weights;
  return all.floats ? 4 * Depth(stage)
                    : RoundUp(Depth(stage), std::max<int64_t>(all.panel_width, 8));
}

int64_t Columns(const Stage& stage) { return RoundUp(stage.product.weights.columns, kStrip); }

// The bytes of a stage's copy: the panels, and then each column's sum. Tiles prefetch beyond it,
// but only as a hint.
int64_t Bytes(const Stage& stage) {
  return stage.taps.empty() ? 0 : Columns(stage) * (ColumnBytes(stage) + 4);
}

int64_t Bytes(const Program& program) {
  int64_t bytes = 0;
  for (const Stage& stage : program.stages) bytes += Bytes(stage);
  return bytes;
}

// Copies the stage's taps for one strip of columns. With a multiple of eight channels, a tap is one
// run of bytes in each panel.
void CopyStrip(const Stage& stage, int64_t first, char* memory) {
  const Weights& all = stage.product.weights;
  const int64_t width = all.floats ? kFloatPanel : all.panel_width, size = all.floats ? 4 : 1;
  const int64_t tap_bytes = stage.input->width / stage.groups * width * size;
  for (int64_t column = first; column < first + kStrip; column += width) {
    const char* const from =
        all.floats ? reinterpret_cast<const char*>(all.floats + column * all.depth)
                   : reinterpret_cast<const char*>(all.panels) + column / width * all.panel_bytes;
    char* to = memory + column * ColumnBytes(stage);
    char* const end = to + width * ColumnBytes(stage);
    for (const int64_t tap : stage.taps) {
      std::memcpy(to, from + tap * tap_bytes, tap_bytes);
      to += tap_bytes;
    }
    std::fill(to, end, 0);
  }
}

}  // namespace

TapWeights::TapWeights(Program& program, Team& team) : memory_(Bytes(program)) {
  char* memory = memory_.data();
  for (Stage& stage : program.stages) {
    if (stage.taps.empty()) continue;
    Weights own = stage.product.weights;
    own.depth = Depth(stage);
    int32_t* const sums = reinterpret_cast<int32_t*>(memory + Columns(stage) * ColumnBytes(stage));
    if (own.floats) {
      own.floats = reinterpret_cast<const float*>(memory);
    } else {
      own.panels = reinterpret_cast<const int8_t*>(memory);
      own.panel_bytes = ColumnBytes(stage) * own.panel_width;
    }
    // A row of ones less a row of zeros gives the sums, whatever a tile starts from.
    const Scratch<uint8_t> rows(2 * own.depth + kRowSlack);
    std::fill_n(std::fill_n(rows.data(), own.depth, 1), own.depth + kRowSlack, 0);
    team.Run(Columns(stage) / kStrip, [&](int64_t strip, int) {
      CopyStrip(stage, strip * kStrip, memory);
      if (own.floats) return;
      alignas(64) int32_t both[2][kStrip];
      MultiplyTile(*ThisMachine().native, rows.data(), 2, own, strip * kStrip, kStrip, both[0]);
      for (int64_t n = 0; n < kStrip; ++n) sums[strip * kStrip + n] = both[0][n] - both[1][n];
    });
    if (!own.floats) own.sums = sums;
    memory += Bytes(stage);
    stage.product.weights = own;
  }
}

}  // namespace jaxint8
