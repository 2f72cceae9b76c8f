#include "program/by_pixels.h"

#include "base/require.h"
#include "program/depthwise.h"
#include "program/endings.h"
#include "program/pooled.h"
#include "program/tile_sums.h"
#include "program/winograd.h"

namespace jaxint8 {
namespace {

void RunTiles(const TilePlan& plan, const Finisher& finisher, const Finisher* follower,
              const Frame& frame, Team& team) {
  const Endings endings(finisher, follower, frame, team.size());
  const TileSums heads(plan, team.size());
  const int64_t blocks = plan.Blocks(), strips = plan.Strips();
  const bool copies_much =
      plan.access == Access::kGathered ||
      (plan.access == Access::kBand && plan.tiling.engine->Supports(Source::kBandOfNarrowBlocks));
  // Threads divide whichever is larger, so that each reads only its own part of that.
  const bool by_strips = !copies_much && plan.weights.depth * plan.weights.columns >
                                             plan.window.Inputs() * plan.channels;
  team.Run(blocks * strips, [&](int64_t task, int member) {
    const PixelTile tile = by_strips ? plan.TileAt(task % blocks, task / blocks)
                                     : plan.TileAt(task / strips, task % strips);
    const Destination destination = finisher.DestinationOf(frame, tile.row, tile.column);
    endings.Finish(tile, heads.Of(tile, destination, member), member);
  });
  endings.WidenExtents();
}

}  // namespace

void RunByPixels(const Finisher& finisher, const Finisher* follower, const Frame& frame,
                 const HeadInput& input, Backend backend, Team& team) {
  const Stage& stage = finisher.stage();
  Require(input.codes || stage.out->type != Type::kSums, "exact sums need finite inputs");
  const std::optional<int64_t> block = ChooseWinogradBlock(backend, stage, input, team.size());
  if (follower && follower->stage().head != Head::kCopy) {
    const Stage& pool = follower->stage();
    if (!block && PoolsInBands(stage, pool, frame.items, team.size())) {
      return RunPooled(stage, *follower, frame, input, backend, team);
    }
    RunByPixels(finisher, nullptr, frame, input, backend, team);
    const HeadInput made{nullptr, {}, frame.At(*pool.input, stage.pixels, 0)};
    return RunByPixels(*follower, nullptr, frame, made, backend, team);
  }
  if (RunsByLines(stage, input)) return RunByLines(finisher, follower, frame, input, team);
  if (block) return RunByWinograd(finisher, follower, frame, input, *block, team);
  std::optional<InFloat> in_float;
  if (stage.head == Head::kDepthwise && stage.IsInt8() && !input.codes) in_float.emplace(stage);
  const Weights& weights = in_float ? in_float->weights : stage.product.weights;
  const TilePlan plan(finisher, weights, input, frame.items, backend, team.size());
  RunTiles(plan, finisher, follower, frame, team);
}

}  // namespace jaxint8
