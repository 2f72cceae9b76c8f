// Runs each tile of a stage through its epilogue and tail, and then through those of a copy stage
// that follows it.
#pragma once

#include "base/scratch.h"
#include "program/stage.h"

namespace jaxint8 {

class Endings {
 public:
  // `follower` may be null.
  Endings(const Finisher& finisher, const Finisher* follower, const Frame& frame, int members);

  void Finish(Area area, const Sums& sums, int member) const;
  // Widens the targets' extents by what each thread has seen. Call it once, when all have finished.
  void WidenExtents() const;

 private:
  Extent* ExtentsOf(int member) const;

  const Finisher& finisher_;
  const Finisher* const follower_;
  const Frame& frame_;
  const int members_;
  const int64_t targets_, tile_bytes_, member_bytes_;
  const Scratch<char> memory_;
};

}  // namespace jaxint8
