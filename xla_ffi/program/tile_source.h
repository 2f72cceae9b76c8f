// Gives each thread the windows of its tile: as dense rows, a table of pointers, or a band.
#pragma once

#include <optional>
#include <utility>

#include "base/scratch.h"
#include "program/bands.h"
#include "program/line_weights.h"
#include "program/tile_plan.h"
#include "program/window_codes.h"

namespace jaxint8 {

// What it returns lasts until the thread's next tile, and is reused if that has the same block.
class TileSource {
 public:
  TileSource(const TilePlan& plan, int members);

  const char* RowsOf(const PixelTile& tile, int64_t group, int member) const;
  Windows TableOf(const PixelTile& tile, int64_t channel, int64_t channels, int member) const;
  std::pair<Band, const char*> BandOf(const PixelTile& tile, int member) const;
  // The weights that go with a convolution's table.
  const Weights& TableWeights() const {
    return line_weights_ ? line_weights_->weights() : plan_.weights;
  }
  // The weights that go with a resampling's table.
  float* SampleWeights(int member) const;
  // The scales of the rows, if each window has its own range.
  const RowScale* Scales(int member) const { return window_codes_->Scales(member); }

 private:
  // The block and the group whose table or rows a member holds.
  struct alignas(64) Loaded {
    int64_t block, group;
  };

  Loaded& LoadedBy(int member) const {
    return *reinterpret_cast<Loaded*>(&memory_[member * member_bytes_]);
  }
  char* Own(int member) const { return &memory_[member * member_bytes_ + sizeof(Loaded)]; }
  int64_t PaddingValues() const;
  int64_t BytesOfARow() const;
  int64_t Bytes() const;
  void FillPadding() const;

  const TilePlan& plan_;
  const std::optional<Bands> bands_;
  const int64_t member_bytes_;
  const Scratch<char> memory_;
  const Pixels image_;
  std::optional<WindowCodes> window_codes_;
  std::optional<LineWeights> line_weights_;
};

}  // namespace jaxint8
