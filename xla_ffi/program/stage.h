// Finishes a tile, for both schedules. It runs the epilogue and the tail, and writes the codes
// (uint8 activations) that later stages read.
#pragma once

#include <vector>

#include "program/frame.h"

namespace jaxint8 {

struct Area {
  int64_t row, rows, column, columns;
};

// The sums that a stage's head leaves in a tile.
struct Sums {
  const void* data;
  int64_t stride;
  bool are_integers = false;
  RowScale scale = {1, 0};           // The input's scale, for integer sums.
  const RowScale* scales = nullptr;  // A scale for each row instead, or null.
  ThinWeights thin = {};             // Set if the epilogue must still multiply.
};

// Where channels [first, first + count) of a stage go as codes. The pointers of `output` are those
// of the first channel.
struct CodeTarget {
  int64_t first, count;
  CodeOutput output;
};

// Takes some rows through a step. The result of one that reduces over pixels goes to `total`,
// which it adds to unless it `begins`.
void RunStep(const Stage& stage, const Step& step, const Frame& frame, Area area,
             float* total = nullptr, bool begins = false);

// A stage's epilogue and tail, for the items of one frame.
class Finisher {
 public:
  // `kept` gets the floats of a stage that does not store them, unless it is null.
  Finisher(const Stage& stage, const Frame& frame, std::vector<CodeTarget> targets = {},
           float* kept = nullptr);

  // Returns the floats that a tile at this place will touch, for prefetching.
  Destination DestinationOf(const Frame& frame, int64_t row, int64_t column) const;
  // Finishes one tile. `extents` has an entry for each target, which the tile widens.
  void Finish(const Frame& frame, Area area, const Sums& sums, Extent* extents = nullptr) const;
  // How many pixels are taken as one row, since pixels of few channels would not fill the vectors.
  int64_t joined() const { return joined_; }
  const Stage& stage() const { return stage_; }
  const std::vector<CodeTarget>& targets() const { return targets_; }

 private:
  void FoldAffine(const Frame& frame);
  PixelJob Unfolded(const Frame& frame, Area area, PixelJob job, float* values) const;
  RowOperand Floats(const Frame& frame, const Buffer& buffer, Area area) const;
  void RunEpilogue(const Frame& frame, Area area, const Sums& sums, RowOperand out,
                   Extent* extents) const;
  void RunKernel(const PixelJob& job) const;
  void Emit(PixelJob& job, Area area, Extent* extents) const;

  const Stage& stage_;
  const Kernels& kernels_;
  const int64_t width_;
  std::vector<CodeTarget> targets_;
  float* const kept_;
  const int64_t joined_;
  const float* bias_;
  // The folded factors and then shifts, for each item if they differ. For a product, it is the bias
  // plus the shift.
  std::vector<float> affine_;
  int64_t affine_stride_ = 0;
  // For each set in `affine_`, whether the steps must run one by one. An infinite factor does not
  // distribute over a sum.
  std::vector<bool> unfolded_;
  std::vector<float> joined_smoothing_;
};

}  // namespace jaxint8
