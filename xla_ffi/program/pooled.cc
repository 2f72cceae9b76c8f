#include "program/pooled.h"

#include <cstring>

#include "gemm/machine.h"
#include "program/endings.h"
#include "program/tile_sums.h"

namespace jaxint8 {
namespace {

int64_t Span(const WindowAxis& axis) { return (axis.taps - 1) * axis.dilation + 1; }

// Some consecutive pixels of a convolution's result, which move down the image.
class RollingBand {
 public:
  // The finisher's stage writes to the start of a block. At most `pixels` are needed at once.
  RollingBand(const TilePlan& plan, const Finisher& finisher, const Frame& frame, int64_t pixels)
      : plan_(plan),
        finisher_(finisher),
        frame_(frame),
        floats_((pixels + 2 * plan.tiling.rows) * plan.features),
        sums_(plan, 1),
        endings_(finisher, nullptr, frame_, 1) {
    frame_.block = reinterpret_cast<char*>(floats_.data());
  }

  // Makes pixels [first, end) ready, and returns where the image would begin if it were all there.
  RowOperand Reach(int64_t first, int64_t end) {
    const int64_t rows = plan_.tiling.rows, width = plan_.features;
    int64_t& begin = frame_.first_block_row;
    if (first >= made_) {
      begin = made_ = first / rows * rows;
    } else {
      std::memmove(floats_.data(), &floats_[(first - begin) * width],
                   (made_ - first) * width * sizeof(float));
      begin = first;
    }
    for (; made_ < end; made_ += rows) {
      for (int64_t strip = 0; strip < plan_.Strips(); ++strip) {
        const PixelTile tile = plan_.TileAt(made_ / rows, strip);
        Destination destination = finisher_.DestinationOf(frame_, tile.row, tile.column);
        destination.out = nullptr;  // It is in cache.
        endings_.Finish(tile, sums_.Of(tile, destination, 0), 0);
      }
    }
    const uintptr_t origin =
        reinterpret_cast<uintptr_t>(floats_.data()) - begin * width * sizeof(float);
    return {reinterpret_cast<const float*>(origin), width, false};
  }

 private:
  const TilePlan& plan_;
  const Finisher& finisher_;
  Frame frame_;
  const Scratch<float> floats_;
  const TileSums sums_;
  const Endings endings_;
  int64_t made_ = 0;
};

// Computes outputs [first, end) of a pool, on one thread.
void Reduce(const TilePlan& plan, int64_t first, int64_t end, const Endings& endings, int member) {
  const TileSums sums(plan, 1);
  for (int64_t row = first, block = 0; row < end; row += plan.tiling.rows, ++block) {
    for (int64_t strip = 0; strip < plan.Strips(); ++strip) {
      PixelTile tile = plan.TileAt(block, strip);
      tile.row = row, tile.rows = std::min(plan.tiling.rows, end - row);
      endings.Finish(tile, sums.Of(tile, {}, 0), member);
    }
  }
}

// The number of tasks. Each recomputes the lines that it shares with the next, so they are few.
int64_t Tasks(int threads) { return threads > 1 ? 2 * threads : 1; }

}  // namespace

bool PoolsInBands(const Stage& convolution, const Stage& pool, int64_t items, int threads) {
  const Buffer& made = convolution.Final();
  const auto& [depth, height, width] = pool.window.axes;
  const bool is_private = made.home == Home::kItem && made.stride == made.width &&
                          convolution.writes.empty() && convolution.StoresOnlyFinal();
  const bool moves_down = depth.size * depth.outputs == 1 && pool.window.edge == Edge::kZeros &&
                          height.input_dilation == 1 && Span(height) <= 2 * height.stride;
  return items == 1 && is_private && moves_down && height.outputs >= Tasks(threads) &&
         !pool.window.IsPointwise();
}

void RunPooled(const Stage& convolution, const Finisher& pool, const Frame& frame,
               const HeadInput& input, Backend backend, Team& team) {
  Stage banded = convolution;
  Buffer band = convolution.Final();
  band.home = Home::kBlock, band.place = 0;
  (banded.tail.empty() ? banded.out : banded.tail.back().out) = &band;
  const Finisher finisher(banded, frame);
  const TilePlan plan(finisher, banded.product.weights, input, 1, backend, 1);

  const WindowAxis height = pool.stage().window.axes[1], width = pool.stage().window.axes[2];
  const int64_t line_bytes = width.size * band.width * sizeof(float);
  const int64_t step =
      std::max<int64_t>(ThisMachine().l2_bytes / 4 / line_bytes / height.stride, 1);
  const int64_t most_lines = std::min((step - 1) * height.stride + Span(height), height.size);
  const auto pixel_under = [&](int64_t line, int64_t below) {
    return std::clamp<int64_t>(line * height.stride - height.before + below, 0, height.size) *
           width.size;
  };
  const Endings endings(pool, nullptr, frame, team.size());
  const int64_t tasks = Tasks(team.size());
  team.Run(tasks, [&](int64_t task, int member) {
    RollingBand rolling(plan, finisher, frame, most_lines * width.size);
    const int64_t last = height.outputs * (task + 1) / tasks;
    for (int64_t line = height.outputs * task / tasks; line < last; line += step) {
      const int64_t end = std::min(line + step, last);
      const RowOperand image =
          rolling.Reach(pixel_under(line, 0), pixel_under(end - 1, Span(height)));
      const TilePlan own(pool, pool.stage().product.weights, {nullptr, {}, image}, 1, backend, 1);
      Reduce(own, line * width.outputs, end * width.outputs, endings, member);
    }
  });
  endings.WidenExtents();
}

}  // namespace jaxint8
