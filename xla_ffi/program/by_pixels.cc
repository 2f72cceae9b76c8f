#include "program/by_pixels.h"

#include "base/require.h"
#include "program/convolve.h"
#include "program/depthwise.h"
#include "program/endings.h"
#include "program/reduce.h"
#include "program/winograd.h"

namespace jaxint8 {
namespace {

class StageRun {
 public:
  StageRun(const TilePlan& plan, const Finisher& finisher, const Finisher* follower,
           const Frame& frame, Team& team)
      : plan_(plan),
        stage_(plan.stage),
        frame_(frame),
        team_(team),
        finisher_(finisher),
        endings_(finisher, follower, frame, team.size()),
        source_(plan, team.size()),
        tile_sums_(stage_.head == Head::kCopy || plan.is_thin
                       ? 0
                       : plan.tiling.rows * plan.tiling.columns),
        sums_(team.size() * 2 * tile_sums_) {}

  void Run() const {
    const int64_t blocks = CeilDiv(plan_.pixels, plan_.tiling.rows);
    const int64_t strips = CeilDiv(plan_.features, plan_.tiling.columns);
    // Threads divide whichever is larger, so that each reads only its own part of that.
    const bool by_strips =
        plan_.access != Access::kGathered &&
        !plan_.tiling.engine->Supports(Source::kBandOfNarrowBlocks) &&
        plan_.weights.depth * plan_.weights.columns > plan_.window.Inputs() * plan_.channels;
    team_.Run(blocks * strips, [&](int64_t task, int member) {
      RunTile(
          by_strips ? TileAt(task % blocks, task / blocks) : TileAt(task / strips, task % strips),
          member);
    });
    endings_.WidenExtents();
  }

 private:
  PixelTile TileAt(int64_t block, int64_t strip) const {
    const Tiling& tiling = plan_.tiling;
    const int64_t row = block * tiling.rows, column = strip * tiling.columns;
    const int64_t columns = std::min(tiling.columns, plan_.features - column);
    return {{row, std::min(tiling.rows, plan_.pixels - row), column, columns},
            block,
            RoundUp(columns, 16)};
  }

  void RunTile(const PixelTile& tile, int member) const {
    const Weights& weights = plan_.weights;
    const HeadInput& input = plan_.input;
    int32_t* const own = sums_.data() + member * 2 * tile_sums_;
    Sums sums{own, tile.stride, weights.panels && !plan_.ScalesEachGroup()};
    if (stage_.head == Head::kCopy) {
      sums = {input.floats.data + tile.row * input.floats.stride + tile.column,
              input.floats.stride};
    } else if (plan_.is_thin) {
      sums.data = source_.RowsOf(tile, 0, member), sums.stride = plan_.row_bytes / sizeof(int32_t);
      sums.thin = {weights.panels, weights.panel_width, weights.panel_bytes, tile.column};
    } else if (stage_.head == Head::kConvolution) {
      ConvolveTile(plan_, source_, tile, member,
                   finisher_.DestinationOf(frame_, tile.row, tile.column), own, own + tile_sums_);
    } else {
      ReduceTile(plan_, source_, tile, member, own);
    }
    if (input.codes) sums.scale = input.scale;
    if (plan_.RangesEachWindow() && sums.are_integers) sums.scales = source_.Scales(member);
    endings_.Finish(tile, sums, member);
  }

  const TilePlan& plan_;
  const Stage& stage_;
  const Frame& frame_;
  Team& team_;
  const Finisher& finisher_;
  const Endings endings_;
  const TileSource source_;
  const int64_t tile_sums_;
  const Scratch<int32_t> sums_;  // Two tiles for each member.
};

}  // namespace

void RunByPixels(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                 const HeadInput& input, Backend backend, Team& team) {
  const Stage& stage = finisher.stage();
  Require(input.codes || stage.out->type != Type::kSums, "exact sums need finite inputs");
  if (RunsByLines(stage, input)) return RunByLines(finisher, follower, frame, input, team);
  if (const auto block = ChooseWinogradBlock(backend, stage, input, team.size())) {
    return RunByWinograd(finisher, follower, frame, input, *block, team);
  }
  std::optional<InFloat> in_float;
  if (stage.head == Head::kDepthwise && stage.IsInt8() && !input.codes) in_float.emplace(stage);
  const Weights& weights = in_float ? in_float->weights : stage.product.weights;
  const TilePlan plan(finisher, weights, input, frame.items, backend, team.size());
  StageRun(plan, finisher, follower, frame, team).Run();
}

}  // namespace jaxint8
