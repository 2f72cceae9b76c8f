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

void StoreSums(const Stage& stage, const Frame& frame, Area area, const Sums& sums) {
  const uint32_t zero_point = sums.scale.zero_point;
  const int32_t* const column_sums = stage.product.weights.sums + area.column;
  for (int64_t row = 0; row < area.rows; ++row) {
    const int32_t* const from = static_cast<const int32_t*>(sums.data) + row * sums.stride;
    const float* const pixel = frame.At(*stage.out, stage.pixels, area.row + row).data;
    int32_t* const to = reinterpret_cast<int32_t*>(const_cast<float*>(pixel)) + area.column;
    for (int64_t n = 0; n < area.columns; ++n) to[n] = from[n] - zero_point * column_sums[n];
  }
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
  const Stage& stage = finisher_.stage();
  if (stage.out->type == Type::kSums) return StoreSums(stage, frame_, area, sums);
  Frame frame = frame_;
  frame.tiles = reinterpret_cast<float*>(&memory_[member * member_bytes_]);
  frame.tile_floats = kTileSlot;
  finisher_.Finish(frame, area, sums, ExtentsOf(member));
  if (!follower_) return;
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
