#include "program/window.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/require.h"

namespace jaxint8 {
namespace {

constexpr int64_t kPadding = -1;

int64_t Place(const WindowAxis& axis, int64_t output, int64_t tap) {
  return output * axis.stride + tap * axis.dilation - axis.before;
}

// The input under a tap, or kPadding.
inline int64_t InputAt(const WindowAxis& axis, Edge edge, int64_t output, int64_t tap) {
  int64_t at = Place(axis, output, tap);
  if (axis.input_dilation > 1) at = at % axis.input_dilation ? -1 : at / axis.input_dilation;
  if (at >= 0 && at < axis.size) return at;
  if (edge == Edge::kZeros) return kPadding;
  if (edge == Edge::kWrap || axis.size == 1) return Modulo(at, axis.size);
  at = Modulo(at, 2 * axis.size - 2);
  return at < axis.size ? at : 2 * axis.size - 2 - at;
}

// Calls body(done, x, count, tap, line) for each run of outputs along the last axis and each tap of
// the other axes. `tap` is the first of the last axis, and `line` is null in the padding.
template <typename Body>
void ForEachLine(const Window& window, const Pixels& image, int64_t first, int64_t count,
                 const Body& body) {
  const auto& [depth, height, width] = window.axes;
  int64_t x = first % width.outputs, y = first / width.outputs % height.outputs;
  int64_t z = first / width.outputs / height.outputs;
  for (int64_t done = 0; done < count; x = 0) {
    const int64_t run = std::min(width.outputs - x, count - done);
    for (int64_t i = 0, tap = 0; i < depth.taps; ++i) {
      const int64_t plane = InputAt(depth, window.edge, z, i);
      for (int64_t j = 0; j < height.taps; ++j, tap += width.taps) {
        const int64_t line = InputAt(height, window.edge, y, j);
        const int64_t pixel = (plane * height.size + line) * width.size;
        body(done, x, run, tap,
             plane < 0 || line < 0 ? nullptr : image.data + pixel * image.stride);
      }
    }
    done += run;
    if (++y == height.outputs) y = 0, ++z;
  }
}

// The outputs of a run whose taps [tap, last_tap] are all within the line.
std::pair<int64_t, int64_t> Interior(const WindowAxis& axis, int64_t x, int64_t run, int64_t tap,
                                     int64_t last_tap) {
  int64_t begin = 0, end = axis.input_dilation == 1 ? run : 0;
  while (begin < end && Place(axis, x + begin, tap) < 0) ++begin;
  while (begin < end && Place(axis, x + end - 1, last_tap) >= axis.size) --end;
  return {begin, end};
}

inline void Copy(char* to, const char* from, int64_t bytes, bool has_slack) {
  if (!has_slack) return static_cast<void>(std::memcpy(to, from, bytes));
  for (int64_t at = 0; at < bytes; at += 32) std::memcpy(to + at, from + at, 32);
}

}  // namespace

bool Window::IsPointwise() const {
  return std::all_of(axes.begin(), axes.end(), [](const WindowAxis& a) {
    return a.taps == 1 && a.stride == 1 && a.input_dilation == 1 && a.before == 0 &&
           a.outputs == a.size;
  });
}

void Window::Check() const {
  double inputs = 1, outputs = 1, taps = 1;
  for (const WindowAxis& a : axes) {
    Require(std::min({a.size, a.outputs, a.taps, a.stride, a.dilation, a.input_dilation}) > 0,
            "a window needs positive sizes, strides and dilations");
    Require(a.margin_before >= 0 && a.margin_after >= 0, "a window has a negative margin");
    inputs *= a.margin_before + a.size + a.margin_after, outputs *= a.outputs, taps *= a.taps;
  }
  Require(std::max({inputs, outputs, taps}) < INT32_MAX && edge >= Edge::kZeros &&
              edge <= Edge::kReflect,
          "an image or a window has too many pixels, or an unknown edge");
}

void FindPixels(const Window& window, const Pixels& image, int64_t first, int64_t count,
                const char** table) {
  const WindowAxis width = window.axes[2];
  const int64_t step = width.stride * image.stride;
  ForEachLine(window, image, first, count,
              [&](int64_t done, int64_t x, int64_t run, int64_t first_tap, const char* line) {
                for (int64_t tap = 0; tap < width.taps; ++tap) {
                  const char** const own = table + (first_tap + tap) * count + done;
                  if (!line) {
                    std::fill_n(own, run, image.padding);
                    continue;
                  }
                  const auto at_an_edge = [&](int64_t i) {
                    const int64_t input = InputAt(width, window.edge, x + i, tap);
                    own[i] = input < 0 ? image.padding : line + input * image.stride;
                  };
                  const auto [begin, end] = Interior(width, x, run, tap, tap);
                  for (int64_t i = 0; i < begin; ++i) at_an_edge(i);
                  int64_t offset = Place(width, x + begin, tap) * image.stride;
                  for (int64_t i = begin; i < end; ++i, offset += step) own[i] = line + offset;
                  for (int64_t i = end; i < run; ++i) at_an_edge(i);
                }
              });
}

void GatherWindows(const Window& window, const Pixels& image, int64_t first, int64_t count,
                   const Gather& shared) {
  const WindowAxis width = window.axes[2];
  const Gather gather = shared;  // So that the copies cannot alias its fields.
  const bool taps_touch = gather.bytes == image.stride && (width.dilation == 1 || width.taps == 1);
  const int64_t step = width.stride * image.stride, whole_line = width.taps * gather.bytes;
  ForEachLine(window, image, first, count,
              [&](int64_t done, int64_t x, int64_t run, int64_t first_tap, const char* line) {
                char* const rows = gather.rows + done * gather.stride + first_tap * gather.bytes;
                // Spilling over is harmless only where later taps of the same row are still to
                // come.
                const bool spills =
                    gather.has_slack && first_tap * gather.bytes + whole_line + 32 <= gather.stride;
                const auto by_tap = [&](int64_t i) {
                  for (int64_t tap = 0; tap < width.taps; ++tap) {
                    const int64_t input = line ? InputAt(width, window.edge, x + i, tap) : kPadding;
                    const char* const pixel =
                        input < 0 ? image.padding : line + input * image.stride;
                    Copy(rows + i * gather.stride + tap * gather.bytes, pixel + gather.offset,
                         gather.bytes, spills);
                  }
                };
                const auto [begin, end] =
                    Interior(width, x, line && taps_touch ? run : 0, 0, width.taps - 1);
                for (int64_t i = 0; i < begin; ++i) by_tap(i);
                int64_t offset = Place(width, x + begin, 0) * image.stride;
                for (int64_t i = begin; i < end; ++i, offset += step) {
                  Copy(rows + i * gather.stride, line + offset, whole_line, spills);
                }
                for (int64_t i = end; i < run; ++i) by_tap(i);
              });
}

}  // namespace jaxint8
