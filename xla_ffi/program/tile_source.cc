#include "program/tile_source.h"

#include <cstring>
#include <utility>

#include "gemm/machine.h"

namespace jaxint8 {

TileSource::TileSource(const TilePlan& plan, int members)
    : plan_(plan),
      bands_(plan.tiling.in_bands ? std::optional(Bands(plan.window, plan.channels,
                                                        plan.input.scale.zero_point == 0))
                                  : std::nullopt),
      member_bytes_(sizeof(Loaded) + RoundUp(kRowSlack + Bytes(), 64)),
      memory_(members * member_bytes_ + PaddingValues() * plan.element_bytes + kRowSlack),
      image_{plan.input.codes ? reinterpret_cast<const char*>(plan.input.codes)
                              : reinterpret_cast<const char*>(plan.input.floats.data),
             &memory_[members * member_bytes_],
             plan.input.codes ? plan.channels : plan.input.floats.stride * plan.element_bytes} {
  if (plan.RangesEachWindow()) {
    window_codes_.emplace(plan.stage, plan.window, image_, plan.tiling.rows, members);
  }
  if (plan.access == Access::kTableOfLines && !ReadsInDepthOrder(plan.stage)) {
    line_weights_.emplace(plan.weights, plan.window, plan.channels);
  }
  if (plan.access != Access::kDirect) FillPadding();
  for (int member = 0; member < members; ++member) LoadedBy(member) = {-1, -1};
}

// Returns how many values the padding has. A table points at one pixel of it. The other kinds of
// access copy or read a line of it.
int64_t TileSource::PaddingValues() const {
  return plan_.channels * (plan_.access == Access::kTable ? 1 : plan_.window.axes[2].taps);
}

int64_t TileSource::BytesOfARow() const {
  if (plan_.access == Access::kTableOfLines)
    return plan_.window.Lines() * sizeof(char*) + plan_.row_bytes;
  if (plan_.access != Access::kTable)
    return plan_.access == Access::kGathered ? plan_.row_bytes : 0;
  return plan_.taps * (sizeof(char*) + (plan_.stage.head == Head::kResampling ? sizeof(float) : 0));
}

int64_t TileSource::Bytes() const {
  return bands_ ? bands_->Bytes(plan_.tiling.rows) : plan_.tiling.rows * BytesOfARow();
}

void TileSource::FillPadding() const {
  char* const padding = const_cast<char*>(image_.padding);
  if (plan_.input.codes) {
    std::memset(padding, plan_.input.scale.zero_point, PaddingValues());
  } else {
    std::fill_n(reinterpret_cast<float*>(padding), PaddingValues(), plan_.stage.fill);
  }
}

float* TileSource::SampleWeights(int member) const {
  return reinterpret_cast<float*>(Own(member) + plan_.tiling.rows * plan_.taps * sizeof(char*));
}

Windows TileSource::TableOf(const PixelTile& tile, int64_t channel, int64_t channels,
                            int member) const {
  const char** const table = reinterpret_cast<const char**>(Own(member));
  const bool is_loaded = std::exchange(LoadedBy(member).block, tile.block) == tile.block;
  const char* const zeros = plan_.input.scale.zero_point == 0 ? image_.padding : nullptr;
  if (plan_.access == Access::kTableOfLines) {
    char* const copies = Own(member) + plan_.tiling.rows * plan_.window.Lines() * sizeof(char*);
    if (!is_loaded) FindLines(plan_.window, image_, tile.row, tile.rows, table, copies);
    return {table, plan_.window.Lines(), tile.rows, 0, RoundUp(PaddingValues(), 8), zeros};
  }
  if (!is_loaded && plan_.stage.head == Head::kResampling) {
    FindSamples(plan_.stage.resampling, image_, plan_.stage.input->pixels, tile.row, tile.rows,
                table, SampleWeights(member));
  } else if (!is_loaded) {
    FindPixels(plan_.window, image_, tile.row, tile.rows, table);
  }
  return {table, plan_.taps, tile.rows, channel * plan_.element_bytes, channels, zeros};
}

const char* TileSource::RowsOf(const PixelTile& tile, int64_t group, int member) const {
  if (plan_.access == Access::kDirect) return image_.data + tile.row * image_.stride;
  if (LoadedBy(member).block == tile.block && LoadedBy(member).group == group) return Own(member);
  LoadedBy(member) = {tile.block, group};
  uint8_t* const codes = reinterpret_cast<uint8_t*>(Own(member));
  if (window_codes_) {
    window_codes_->Write(tile.row, tile.rows, group, member, codes);
    return Own(member);
  }
  const int64_t bytes = plan_.channels / plan_.stage.groups * plan_.element_bytes;
  GatherWindows(plan_.window, image_, tile.row, tile.rows,
                {group * bytes, bytes, Own(member), plan_.row_bytes, plan_.input.codes != nullptr});
  if (plan_.input.codes && !ReadsInDepthOrder(plan_.stage)) {
    ThisMachine().kernels->order_depth(codes, tile.rows * plan_.row_bytes);
  }
  return Own(member);
}

std::pair<Band, const char*> TileSource::BandOf(const PixelTile& tile, int member) const {
  const Band band = bands_->Of(tile.row, tile.rows);
  if (const char* codes = bands_->InPlace(band, tile.row, image_)) return {band, codes};
  if (std::exchange(LoadedBy(member).block, tile.block) != tile.block) {
    bands_->Write(band, tile.row, image_, Own(member));
  }
  return {band, Own(member)};
}

}  // namespace jaxint8
