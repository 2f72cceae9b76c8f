#include "program/resampling.h"

#include <algorithm>

#include "base/require.h"

namespace jaxint8 {

void Resampling::Check(int64_t inputs) const {
  int64_t furthest = 0;
  for (const ResampledAxis& axis : axes) {
    Require(axis.outputs > 0 && axis.taps > 0 && axis.taps <= 1024 &&
                static_cast<int64_t>(axis.offsets.size()) == axis.outputs * axis.taps &&
                axis.weights.size() == axis.offsets.size(),
            "a resampling is malformed");
    furthest += std::max(*std::max_element(axis.offsets.begin(), axis.offsets.end()), 0);
  }
  Require(furthest < inputs, "a resampling reads past its image");
}

void FindSamples(const Resampling& resampling, const Pixels& images, int64_t inputs, int64_t first,
                 int64_t count, const char** table, float* weights) {
  const auto& [lines, columns] = resampling.axes;
  int64_t x = first % columns.outputs, y = first / columns.outputs % lines.outputs;
  int64_t image = first / resampling.Outputs();
  for (int64_t done = 0; done < count; x = 0) {
    const int64_t run = std::min(columns.outputs - x, count - done);
    for (int64_t i = 0; i < lines.taps; ++i) {
      const int64_t line = lines.offsets[y * lines.taps + i];
      const float line_weight = lines.weights[y * lines.taps + i];
      for (int64_t j = 0; j < columns.taps; ++j) {
        const int64_t at = (i * columns.taps + j) * count + done;
        for (int64_t k = 0; k < run; ++k) {
          const int64_t own = (x + k) * columns.taps + j, column = columns.offsets[own];
          table[at + k] = line < 0 || column < 0
                              ? images.padding
                              : images.data + (image * inputs + line + column) * images.stride;
          weights[at + k] = line_weight * columns.weights[own];
        }
      }
    }
    done += run;
    if (++y == lines.outputs) y = 0, ++image;
  }
}

}  // namespace jaxint8
