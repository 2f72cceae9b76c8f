#include "program/window.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/require.h"
#include "base/scratch.h"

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

// Calls body(done, x, count, lines) for each run of outputs along the last axis. `lines` has the
// start of the line under each tap of the other axes, or null in the padding.
template <typename Body>
void ForEachRun(const Window& window, const Pixels& image, int64_t first, int64_t count,
                const Body& body) {
  const auto& [depth, height, width] = window.axes;
  int64_t x = first % width.outputs, y = first / width.outputs % height.outputs;
  int64_t z = first / width.outputs / height.outputs;
  const Scratch<const char*> lines(window.Lines());
  for (int64_t done = 0; done < count; x = 0) {
    const int64_t run = std::min(width.outputs - x, count - done);
    for (int64_t i = 0; i < depth.taps; ++i) {
      const int64_t plane = InputAt(depth, window.edge, z, i);
      for (int64_t j = 0; j < height.taps; ++j) {
        const int64_t line = InputAt(height, window.edge, y, j);
        const int64_t pixel = (plane * height.size + line) * width.size;
        lines[i * height.taps + j] =
            plane < 0 || line < 0 ? nullptr : image.data + pixel * image.stride;
      }
    }
    body(done, x, run, lines.data());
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
  int64_t at = 0;
  do {
    std::memcpy(to + at, from + at, 32);
  } while ((at += 32) < bytes);
}

inline const char* PixelAt(const Window& window, const Pixels& image, const char* line,
                           int64_t output, int64_t tap) {
  const int64_t input = line ? InputAt(window.axes[2], window.edge, output, tap) : kPadding;
  return input < 0 ? image.padding : line + input * image.stride;
}

// Copies a line of a window that crosses an edge, and whose pixels are contiguous. It may read and
// write kRowSlack bytes too many.
inline void CopyAcrossEdge(const Window& window, const Pixels& image, const char* line,
                           int64_t output, char* to) {
  const WindowAxis& axis = window.axes[2];
  if (!line || window.edge != Edge::kZeros || axis.input_dilation > 1) {
    for (int64_t tap = 0; tap < axis.taps; ++tap, to += image.stride) {
      Copy(to, PixelAt(window, image, line, output, tap), image.stride, true);
    }
    return;
  }
  const int64_t left = Place(axis, output, 0), begin = std::clamp<int64_t>(-left, 0, axis.taps);
  const int64_t end = std::clamp(axis.size - left, begin, axis.taps);
  const auto copy = [&](int64_t first, int64_t last, const char* from) {
    if (first < last) Copy(to + first * image.stride, from, (last - first) * image.stride, true);
  };
  copy(0, begin, image.padding);
  if (begin < end) copy(begin, end, line + (left + begin) * image.stride);
  copy(end, axis.taps, image.padding);
}

// own[i] = first + i * step. Compilers do not vectorize that by themselves.
inline void Count(const char** own, int64_t count, const char* first, int64_t step) {
  using Two = uintptr_t __attribute__((vector_size(2 * sizeof(uintptr_t))));
  const uintptr_t start = reinterpret_cast<uintptr_t>(first), apart = step;
  Two two{start, start + apart};
  int64_t i = 0;
  for (; i + 8 <= count; i += 8, two += 8 * apart) {
    for (int pair = 0; pair < 8; pair += 2) {
      const Two next = two + pair * apart;
      std::memcpy(own + i + pair, &next, sizeof next);
    }
  }
  for (; i < count; ++i) own[i] = first + i * step;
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

Window ReadWindow(Numbers& numbers) {
  Window window;
  window.edge = Edge{numbers.Int()};
  for (WindowAxis& a : window.axes) {
    for (int64_t* field : {&a.size, &a.outputs, &a.taps, &a.stride, &a.dilation, &a.input_dilation,
                           &a.before, &a.margin_before, &a.margin_after}) {
      *field = numbers.Int();
    }
  }
  return window;
}

void FindPixels(const Window& window, const Pixels& image, int64_t first, int64_t count,
                const char** table) {
  const WindowAxis width = window.axes[2];
  const auto find = [&](int64_t done, int64_t x, int64_t run, const char* const* lines) {
    for (int64_t tap = 0; tap < width.taps; ++tap) {
      const auto [begin, end] = Interior(width, x, run, tap, tap);
      for (int64_t n = 0; n < window.Lines(); ++n) {
        const char** const own = table + (n * width.taps + tap) * count + done;
        if (!lines[n]) {
          std::fill_n(own, run, image.padding);
          continue;
        }
        for (int64_t i = 0; i < begin; ++i) own[i] = PixelAt(window, image, lines[n], x + i, tap);
        for (int64_t i = end; i < run; ++i) own[i] = PixelAt(window, image, lines[n], x + i, tap);
        if (begin == end) continue;
        Count(own + begin, end - begin, lines[n] + Place(width, x + begin, tap) * image.stride,
              width.stride * image.stride);
      }
    }
  };
  ForEachRun(window, image, first, count, find);
}

void FindLines(const Window& window, const Pixels& image, int64_t first, int64_t count,
               const char** table, char* copies) {
  const WindowAxis width = window.axes[2];
  const auto find = [&](int64_t done, int64_t x, int64_t run, const char* const* lines) {
    const auto [begin, end] = Interior(width, x, run, 0, width.taps - 1);
    for (int64_t n = 0; n < window.Lines(); ++n) {
      const char** const own = table + n * count + done;
      if (!lines[n]) {
        std::fill_n(own, run, image.padding);
        continue;
      }
      const auto copy = [&](int64_t i) {
        own[i] = copies;
        CopyAcrossEdge(window, image, lines[n], x + i, copies);
        copies += width.taps * image.stride;
      };
      for (int64_t i = 0; i < begin; ++i) copy(i);
      for (int64_t i = end; i < run; ++i) copy(i);
      if (begin == end) continue;
      Count(own + begin, end - begin, lines[n] + Place(width, x + begin, 0) * image.stride,
            width.stride * image.stride);
    }
  };
  ForEachRun(window, image, first, count, find);
}

// Bytes are written in order, so what spills over is soon overwritten.
void GatherWindows(const Window& window, const Pixels& image, int64_t first, int64_t count,
                   const Gather& shared) {
  const WindowAxis width = window.axes[2];
  const bool taps_touch = shared.bytes == image.stride && (width.dilation == 1 || width.taps == 1);
  const auto copy = [&](int64_t done, int64_t x, int64_t run, const char* const* lines) {
    // So that the copies cannot alias them.
    const Gather gather = shared;
    const char* const padding = image.padding;
    const int64_t line_count = window.Lines(), line_bytes = width.taps * gather.bytes;
    const int64_t step = width.stride * image.stride;
    char* const rows = gather.rows + done * gather.stride;
    const auto by_tap = [&](int64_t i) {
      char* to = rows + i * gather.stride;
      for (int64_t n = 0; n < line_count; ++n) {
        if (taps_touch && gather.has_slack) {
          CopyAcrossEdge(window, image, lines[n], x + i, std::exchange(to, to + line_bytes));
          continue;
        }
        for (int64_t tap = 0; tap < width.taps; ++tap, to += gather.bytes) {
          const char* const pixel = PixelAt(window, image, lines[n], x + i, tap);
          Copy(to, pixel + gather.offset, gather.bytes, gather.has_slack);
        }
      }
    };
    const auto [begin, end] = Interior(width, x, taps_touch ? run : 0, 0, width.taps - 1);
    for (int64_t i = 0; i < begin; ++i) by_tap(i);
    const auto by_line = [&, begin = begin, end = end](const auto& copy_line) {
      int64_t offset = Place(width, x + begin, 0) * image.stride;
      for (int64_t i = begin; i < end; ++i, offset += step) {
        char* to = rows + i * gather.stride;
        for (int64_t n = 0; n < line_count; ++n, to += line_bytes) {
          copy_line(to, lines[n] ? lines[n] + offset : padding);
        }
      }
    };
    if (gather.has_slack && line_bytes <= 16) {
      by_line([](char* to, const char* from) { std::memcpy(to, from, 16); });
    } else {
      by_line([&](char* to, const char* from) { Copy(to, from, line_bytes, gather.has_slack); });
    }
    for (int64_t i = end; i < run; ++i) by_tap(i);
  };
  ForEachRun(window, image, first, count, copy);
}

}  // namespace jaxint8
