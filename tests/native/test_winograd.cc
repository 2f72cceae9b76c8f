// Winograd's method on fenced buffers, at sizes and in blocks that its cost would never choose.
#include "fixtures.h"
#include "program/winograd.h"

namespace jaxint8 {
namespace {

Window RandomWindow(int64_t most_width) {
  Window window;
  for (const auto& [axis, most] : {std::pair{1, int64_t{11}}, std::pair{2, most_width}}) {
    const int64_t size = Between(1, most);
    window.axes[axis] = {size, Between(1, size + 2), 3, 1, 1, 1, Between(-1, 3)};
  }
  return window;
}

// Its codes are in the channels' own order.
std::vector<uint8_t> WindowAt(const Window& window, const Array<uint8_t>& image, int64_t channels,
                              uint8_t padding, int64_t output) {
  const WindowAxis &height = window.axes[1], &width = window.axes[2];
  std::vector<uint8_t> codes(9 * channels, padding);
  for (int64_t tap = 0; tap < 9; ++tap) {
    const int64_t y = output / width.outputs + tap / 3 - height.before;
    const int64_t x = output % width.outputs + tap % 3 - width.before;
    if (y < 0 || y >= height.size || x < 0 || x >= width.size) continue;
    std::copy_n(&image[(y * width.size + x) * channels], channels, &codes[tap * channels]);
  }
  return codes;
}

void SumsAreExact(int round, Pool& pool) {
  std::snprintf(current_case, sizeof current_case, "round %d", round);
  const bool is_wide = round % 4 == 0;
  const int64_t channels = 8 * Between(1, is_wide ? 3 : 14), features = Between(1, 80);
  const Layer layer({9 * channels, features, 1}, Kind(round % 3));
  Stage stage;
  stage.head = Head::kConvolution, stage.product = layer.product;
  stage.window = RandomWindow(is_wide ? 150 : 14), stage.pixels = stage.window.Outputs();

  const int64_t inputs = stage.window.Inputs();
  const Array<uint8_t> image = Random<uint8_t>(inputs * channels + kRowSlack, 0, 255);
  Array<uint8_t> codes = image;
  for (int64_t k = 0; k < inputs * channels; k += 8) {
    std::swap_ranges(&codes[k + 2], &codes[k + 4], &codes[k + 4]);  // Into depth order.
  }
  Array<int32_t> sums(stage.pixels * features);
  const Buffer input{Home::kTile, Type::kFloat32, false, 0, inputs, channels, channels, 0};
  Buffer out{Home::kResult, Type::kSums, false, 0, stage.pixels, features, features, 0};
  out.data = reinterpret_cast<char*>(sums.data());
  stage.input = &input, stage.out = &out;

  const Program program{};
  const Frame frame{&program, nullptr, nullptr};
  const int32_t zero_point = Between(0, 255);
  Team team(pool, Between(1, 3));
  RunByWinograd({stage, frame}, nullptr, frame, {codes.data(), {1, zero_point}, {}}, Between(1, 64),
                team);
  for (int64_t output = 0; output < stage.pixels; ++output) {
    const std::vector<uint8_t> own = WindowAt(stage.window, image, channels, zero_point, output);
    for (int64_t n = features - 1; n >= 0; n -= Between(1, 9)) {
      CHECK(sums[output * features + n] == layer.Dot(own.data(), n, zero_point));
    }
  }
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  if (!ThisMachine().kernels || !ThisMachine().kernels->winograd) return 0;
  ThreadPool pool(3);
  for (int round = 0; round < 120; ++round) SumsAreExact(round, pool);
  std::printf("ok: Winograd on %s\n", ThisMachine().kernels->name);
}
