// The engines: which one a step gets, also on CPUs that are not at hand, and oneDNN's bands.
#include "fixtures.h"
#include "gemm/multiply.h"
#include "program/bands.h"
#include "program/by_pixels.h"

namespace jaxint8 {
namespace {

// Makes the choices those of another CPU while it lasts. Nothing may run meanwhile.
class OtherCpu {
 public:
  OtherCpu(TileTraits tile, Costs costs, const char* onednn, bool has_vnni, double lead = 1,
           const char* bands = "") {
    kernels_.tile = tile, kernels_.costs = costs, kernels_.needs_headroom = tile.density < 64;
    native_ = MakeNativeEngine(kernels_);
    onednn_ = MakeOneDnnEngine({onednn, 64, !has_vnni, false, bands}, kernels_, lead);
    machine_ = {&kernels_, native_.get(), onednn_.get(), 64, /*l2_bytes=*/1 << 20};
  }
  ~OtherCpu() { machine_ = own_; }

 private:
  Machine& machine_ = const_cast<Machine&>(ThisMachine());
  const Machine own_ = machine_;
  Kernels kernels_ = *own_.kernels;
  std::unique_ptr<Engine> native_, onednn_;
};

constexpr TileTraits kAvx2Tile{64.0 / 5, 6}, kVnniTile{64, 6};
constexpr Costs kAvx2Costs{110e3, 0.5, 24}, kVnniCosts{400e3, 2, 64};

bool GetsOneDnn(ProductShape shape) {
  return ChooseTiling(Backend::kAuto, shape, 64, 2).engine == ThisMachine().onednn;
}

Window Square(int64_t side, int64_t taps) {
  const WindowAxis axis{side, side, taps, 1, 1, 1, taps / 2};
  return {{WindowAxis{}, axis, axis}};
}

Tiling OfConvolution(int64_t side, int64_t taps, int64_t channels) {
  return ChooseConvolutionTiling(Backend::kAuto, Square(side, taps), channels, channels, 1, true,
                                 2);
}

void WithoutVnniOurTileWins() {
  const OtherCpu cpu(kAvx2Tile, kAvx2Costs, "jit_uni_int8_1x1:avx2", false);
  CHECK(!GetsOneDnn({1, 256, 256}) && !GetsOneDnn({1024, 1024, 1024}));
  CHECK(OfConvolution(28, 3, 128).engine == ThisMachine().native);
}

void AvxVnniPaysNoOverheadForOneRow() {
  const OtherCpu cpu(kAvx2Tile, kAvx2Costs, "brg:avx2_vnni", true);
  for (const int64_t side : {32, 256, 1024, 4096}) CHECK(!GetsOneDnn({1, side, side}));
  CHECK(!GetsOneDnn({4, 32, 32}) && GetsOneDnn({4, 1024, 1024}));
  CHECK(GetsOneDnn({48, 384, 384, /*is_int8=*/true, /*cold=*/true}));
  CHECK(OfConvolution(28, 3, 128).engine == ThisMachine().onednn);
}

void OneDnnGetsTies() {
  {
    const OtherCpu level(kVnniTile, kVnniCosts, "brg:avx512_core_vnni", true);
    CHECK(GetsOneDnn({1024, 1024, 1024}) && GetsOneDnn({256, 768, 768}));
    // Only our tile fetches weights ahead.
    CHECK(!GetsOneDnn({256, 768, 768, /*is_int8=*/true, /*cold=*/true}) &&
          !GetsOneDnn({1024, 4096, 1024}));
    CHECK(!GetsOneDnn({1, 1024, 1024}) && !GetsOneDnn({1024, 32, 32}));
    // It would have to copy the windows of the larger kernel.
    CHECK(OfConvolution(28, 1, 1024).engine == ThisMachine().onednn);
    CHECK(OfConvolution(28, 3, 128).engine == ThisMachine().native);
  }
  const OtherCpu behind(kVnniTile, kVnniCosts, "brg:avx512_core_vnni", true, 1.03);
  CHECK(!GetsOneDnn({1024, 1024, 1024}));
}

void OneDnnPaysForUnpackingFourBits() {
  const auto gets = [](int64_t rows, int64_t side) {
    return GetsOneDnn({rows, side, side, /*is_int8=*/true, /*cold=*/false, &kInt4Format});
  };
  {
    const OtherCpu level(kVnniTile, kVnniCosts, "brg:avx512_core_vnni", true);
    CHECK(!gets(1, 768) && !gets(256, 768) && !gets(1024, 1024));
  }
  {
    const OtherCpu wider(kAvx2Tile, kAvx2Costs, "brg:avx2_vnni", true);
    CHECK(!gets(1, 2048) && !gets(4, 2048) && gets(16, 2048));
  }
  const OtherCpu amx(kVnniTile, kVnniCosts, "brg:avx512_core_amx", true);
  CHECK(!gets(4, 2048) && gets(32, 2048));
}

void BandsOfPixelsSpareTheCopies() {
  const OtherCpu cpu(kVnniTile, kVnniCosts, "brg:avx512_core_vnni", true, 1, "brgconv");
  const auto tiling = [](int64_t side, int64_t channels) {
    const WindowShape shape{{side * side, 9 * channels, channels}, 9, false, true, side};
    return ChooseWindowTiling(Backend::kAuto, shape, 2);
  };
  const Tiling large = tiling(28, 128);
  CHECK(large.in_bands && large.rows % 28 == 0 && large.columns == 64);
  CHECK(tiling(7, 64).engine == ThisMachine().native);
}

void TilesAndThreadsSuitAmx() {
  const OtherCpu cpu(kVnniTile, kVnniCosts, "brg:avx512_core_amx", true);
  CHECK(!GetsOneDnn({2, 768, 768}) && GetsOneDnn({16, 768, 768}));
  CHECK(!GetsOneDnn({16, 768, 768, /*is_int8=*/false}));
  for (const int64_t rows : {200, 1000, 3136}) {
    const ProductShape shape{rows, 768, 768};
    const Tiling ours = ChooseTiling(Backend::kNative, shape, 64, 2);
    const Tiling amx = ChooseTiling(Backend::kAuto, shape, 64, 2);
    CHECK(amx.rows % 16 == 0 && amx.rows * amx.columns > 3 * ours.rows * ours.columns);
    CHECK(ChooseRowSplit(Backend::kAuto, {shape}, 2).block_rows % 16 == 0);
  }
  CHECK(OfConvolution(56, 1, 256).rows % 16 == 0 && OfConvolution(56, 1, 256).columns == 256);
  const ProductShape small{64, 768, 768};
  CHECK(2 * ChooseThreads(Backend::kAuto, small, 64) < ChooseThreads(Backend::kNative, small, 64));
}

Window RandomWindow() {
  Window window;
  for (const int i : {1, 2}) {
    WindowAxis& axis = window.axes[i];
    axis.size = Between(1, 12), axis.outputs = Between(1, 12), axis.taps = Between(1, 4);
    axis.stride = Between(1, 2), axis.before = Between(-1, 4);
    if (Between(0, 3) == 0) continue;
    // As a model would have it: the padding is within a window of the image.
    axis.before = Between(0, axis.taps - 1);
    const int64_t padded = axis.size + axis.before + Between(0, axis.taps - 1);
    axis.outputs = std::max<int64_t>(padded - axis.taps, 0) / axis.stride + 1;
  }
  return window;
}

// The codes under one output, in their natural order.
std::vector<uint8_t> WindowAt(const Window& window, const uint8_t* image, int64_t channels,
                              uint8_t zero_point, int64_t output) {
  const WindowAxis &height = window.axes[1], &width = window.axes[2];
  constexpr int64_t kOrder[] = {0, 1, 4, 5, 2, 3, 6, 7};
  std::vector<uint8_t> codes;
  for (int64_t tap = 0; tap < window.Taps(); ++tap) {
    const int64_t y = output / width.outputs * height.stride + tap / width.taps - height.before;
    const int64_t x = output % width.outputs * width.stride + tap % width.taps - width.before;
    const bool is_inside = y >= 0 && y < height.size && x >= 0 && x < width.size;
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t at = (y * width.size + x) * channels + c / 8 * 8 + kOrder[c % 8];
      codes.push_back(is_inside ? image[at] : zero_point);
    }
  }
  return codes;
}

void BandsAreExact(const Engine& engine) {
  const bool of_pixels = engine.Supports(Source::kBandOfPixels);
  int skipped = 0, in_place = 0, in_pieces = 0, in_rows = 0;
  for (int round = 0; round < 150; ++round) {
    std::snprintf(current_case, sizeof current_case, "band %d", round);
    const Window window = RandomWindow();
    const int64_t channels = 8 * (round % 2 ? Between(1, 8) : Between(9, 40));
    const int64_t features = of_pixels ? 64 : 16 * Between(1, 3), depth = window.Taps() * channels;
    if (!Bands::Suit(window, channels, features)) continue;
    const Layer layer({depth, features, 1}, Kind(Between(0, 2)));
    const uint8_t zero_point = Between(0, 1) * Between(1, 255);
    const auto image = Random<uint8_t>(window.Inputs() * channels + kRowSlack, 0, 255);
    const Array<char> padding(channels + kRowSlack, zero_point);

    const int64_t height = window.axes[1].outputs, width = window.axes[2].outputs;
    const int64_t top = Between(0, height - 1), count = Between(1, height - top) * width;
    const Bands bands(window, channels, zero_point == 0);
    const Band band = bands.Of(top * width, count);
    CHECK(band.Bytes() <= bands.Bytes(count));
    Array<int32_t> sums(count * features);
    if (!engine.Takes(TileOf(nullptr, count, layer.product.weights, 0, features, nullptr, {}),
                      band)) {
      CHECK(of_pixels);
      continue;
    }
    const Pixels pixels{reinterpret_cast<const char*>(image.data()), padding.data(), channels};
    const char* const own_codes = bands.InPlace(band, top * width, pixels);
    Array<char> written(band.Bytes() + kRowSlack);
    if (!own_codes) bands.Write(band, top * width, pixels, written.data());
    MultiplyTile(engine, reinterpret_cast<const uint8_t*>(own_codes ? own_codes : written.data()),
                 count, layer.product.weights, 0, features, sums.data(), {}, &band);
    for (int64_t row = 0; row < count; ++row) {
      const auto own = WindowAt(window, image.data(), channels, zero_point, top * width + row);
      for (int64_t n = row % 7; n < features; n += 7) {
        CHECK(sums[row * features + n] == layer.Dot<int32_t>(own.data(), n));
      }
    }
    skipped += band.lines.before + band.lines.after > 0;
    ++(own_codes ? in_place : band.lines.taps > window.axes[1].taps ? in_pieces : in_rows);
  }
  CHECK(std::min({skipped, of_pixels ? in_place : in_pieces, in_rows}) > 5);
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  WithoutVnniOurTileWins();
  AvxVnniPaysNoOverheadForOneRow();
  OneDnnGetsTies();
  OneDnnPaysForUnpackingFourBits();
  BandsOfPixelsSpareTheCopies();
  TilesAndThreadsSuitAmx();
  const Engine* const onednn = ThisMachine().onednn;
  const bool has_bands = onednn && (onednn->Supports(Source::kBandOfPixels) ||
                                    onednn->Supports(Source::kBandOfNarrowBlocks));
  // AVX-VNNI's convolution takes no panel of 64, and AMX's is untried.
  const std::string kernel = onednn ? onednn->traits.kernel : "amx";
  CHECK(has_bands ==
        (kernel.find("avx2_vnni") == kernel.npos && kernel.find("amx") == kernel.npos));
  if (has_bands) BandsAreExact(*onednn);
  std::printf("ok: the choice of engine%s\n", has_bands ? ", and bands" : "");
}
