// What both schedules do with a tile: the epilogue, the tail, and the codes of later stages.
#pragma once

#include <vector>

#include "program/frame.h"

namespace jaxint8 {

struct Area {
  int64_t row, rows, column, columns;
};

// What a head leaves in a tile.
struct Sums {
  const void* data;
  int64_t stride;
  bool are_integers = false;
  RowScale scale = {1, 0};           // Of the input, for integers.
  const RowScale* scales = nullptr;  // Or one for each row.
  ThinWeights thin = {};             // If the sums are still to be made.
};

// Channels [first, first + count) of a stage. The pointers of `output` are those of the first.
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

  // For the tile to fetch.
  Destination DestinationOf(const Frame& frame, int64_t row, int64_t column) const;
  // `extents` has one for each target, which the tile widens.
  void Finish(const Frame& frame, Area area, const Sums& sums, Extent* extents = nullptr) const;
  // How many pixels it takes as one row. Those of a few channels would not fill the vectors.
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
  // Factors and then shifts, for each item if they differ. Or a product's shifted bias.
  std::vector<float> affine_;
  int64_t affine_stride_ = 0;
  std::vector<bool> unfolded_;  // Beside those: an infinite factor does not distribute over a sum.
  std::vector<float> joined_smoothing_;
};

}  // namespace jaxint8
