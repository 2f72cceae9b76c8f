#include "program/endings.h"

namespace jaxint8 {
namespace {

constexpr int64_t kTileSlot = kTileFloats + 16;

const Extent* Widen(const Finisher& finisher, const Extent* own) {
  for (const CodeTarget& target : finisher.targets()) {
    Extent& whole = *target.output.extent;
    whole = {std::min(whole.low, own->low), std::max(whole.high, own->high),
             whole.fault + own->fault};
    ++own;
  }
  return own;
}

}  // namespace

Endings::Endings(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                 int members)
    : finisher_(finisher),
      follower_(follower),
      frame_(frame),
      members_(members),
      targets_(finisher.targets().size() + (follower ? follower->targets().size() : 0)),
      tile_bytes_(finisher.stage().tail.empty() && !follower
                      ? 0
                      : frame.program->tiles * kTileSlot * sizeof(float)),
      member_bytes_(tile_bytes_ + RoundUp((targets_ + 1) * sizeof(Extent), kLineBytes)),
      memory_(members * member_bytes_) {
  for (int member = 0; member < members; ++member) {
    std::fill_n(ExtentsOf(member), targets_, Extent{});
  }
}

Extent* Endings::ExtentsOf(int member) const {
  return reinterpret_cast<Extent*>(&memory_[member * member_bytes_ + tile_bytes_]);
}

void Endings::Finish(Area area, const Sums& sums, int member) const {
  Frame frame = frame_;
  frame.tiles = reinterpret_cast<float*>(&memory_[member * member_bytes_]);
  frame.tile_floats = kTileSlot;
  finisher_.Finish(frame, area, sums, ExtentsOf(member));
  if (!follower_) return;
  const Stage& stage = finisher_.stage();
  const RowOperand made = frame.At(stage.Final(), stage.pixels, area.row);
  follower_->Finish(frame, area, {made.data + area.column, made.stride},
                    ExtentsOf(member) + finisher_.targets().size());
}

void Endings::WidenExtents() const {
  for (int member = 0; member < members_; ++member) {
    const Extent* const rest = Widen(finisher_, ExtentsOf(member));
    if (follower_) Widen(*follower_, rest);
  }
}

}  // namespace jaxint8
