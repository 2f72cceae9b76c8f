#include "program/line_weights.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "gemm/machine.h"

namespace jaxint8 {
namespace {

// Copying the weights takes about as long as gathering this many windows.
constexpr int64_t kFewestOutputs = 256;

Weights Padded(Weights weights, const Window& window, int64_t channels) {
  weights.depth = window.Lines() * RoundUp(window.axes[2].taps * channels, 8);
  weights.panel_bytes = weights.depth * weights.panel_width;
  return weights;
}

// Puts one step of a panel's depth into a byte of each quad.
void CopyStep(const int8_t* panel, int64_t width, int64_t step, int byte, uint32_t* quads) {
  constexpr int kPlaces[] = {0, 1, 4, 5, 2, 3, 6, 7};
  const int64_t place = step / 8 * 8 + kPlaces[step % 8];
  const int8_t* const from = panel + place / 4 * 4 * width;
  const int shift = place % 4 * 8;
  for (int64_t n = 0; n < width; ++n) {
    uint32_t quad;
    std::memcpy(&quad, from + 4 * n, sizeof quad);
    quads[n] |= (quad >> shift & 0xff) << 8 * byte;
  }
}

}  // namespace

bool LineWeights::Suit(const Window& window, int64_t channels) {
  const WindowAxis& width = window.axes[2];
  const int64_t line = width.taps * channels;
  return !ThisMachine().kernels->needs_headroom && channels % 8 != 0 && line > 8 &&
         width.taps > 1 && width.dilation * width.input_dilation == 1 && width.size >= 16 &&
         window.Outputs() >= kFewestOutputs;
}

LineWeights::LineWeights(const Weights& packed, const Window& window, int64_t channels)
    : weights_(Padded(packed, window, channels)),
      quads_(CeilDiv(packed.columns, packed.panel_width) * weights_.panel_bytes / 4) {
  const int64_t width = packed.panel_width, line = window.axes[2].taps * channels;
  uint32_t* to = quads_.data();
  for (int64_t panel = 0; panel * width < packed.columns; ++panel) {
    for (int64_t n = 0; n < window.Lines(); ++n) {
      std::fill_n(to, RoundUp(line, 8) / 4 * width, 0);
      for (int64_t k = 0; k < line; ++k) {
        CopyStep(packed.panels + panel * packed.panel_bytes, width, n * line + k, k % 4,
                 to + k / 4 * width);
      }
      to += RoundUp(line, 8) / 4 * width;
    }
  }
  weights_.panels = reinterpret_cast<const int8_t*>(quads_.data());
}

}  // namespace jaxint8
