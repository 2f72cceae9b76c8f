// The Python extension. jaxint8/_runtime/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <utility>

#include "base/arithmetic.h"
#include "base/own_threads.h"
#include "base/profile.h"
#include "base/require.h"
#include "base/team.h"
#include "gemm/machine.h"
#include "handlers/handlers.h"
#include "operators/error_feedback.h"
#include "program/kernel_names.h"

namespace jaxint8 {
namespace {

namespace nb = nanobind;

nb::dict Handlers() {
  const std::pair<const char*, XLA_FFI_Handler*> handlers[] = {
      {"matmul", JaxInt8Matmul},
      {"dense", JaxInt8Dense},
      {"log_prob", JaxInt8LogProb},
      {"top_k", JaxInt8TopK},
      {"lstm", JaxInt8Lstm},
      {"gru", JaxInt8Gru},
      {"program", JaxInt8Program},
      {"retired", JaxInt8Retired},
      {"attention", JaxInt8Attention},
      {"look_up", JaxInt8LookUp},
      {"hold", JaxInt8Hold},
      {"threads", JaxInt8Threads},
      {"experts", JaxInt8Experts},
      {"adjusted_log_prob", JaxInt8AdjustedLogProb},
      {"adjusted_top_k", JaxInt8AdjustedTopK}};
  nb::dict capsules;
  for (const auto& [name, handler] : handlers) {
    capsules[name] = nb::capsule(reinterpret_cast<void*>(handler));
  }
  return capsules;
}

// Maps each operation's name to its code, operand count and number as an epilogue's activation.
nb::dict Operations() {
  nb::dict table;
  if (const Kernels* const kernels = ThisMachine().kernels) {
    for (const Operation* own = kernels->operations; own < kernels->operations_end; ++own) {
      table[own->name] = nb::make_tuple(own->code, own->operands, int32_t(own->activation));
    }
  }
  return table;
}

std::string NativeIsa() { return ThisMachine().kernels ? ThisMachine().kernels->name : ""; }

std::string OneDnnKernel() {
  return ThisMachine().onednn ? ThisMachine().onednn->traits.kernel : "";
}

// Names the kernel that would run a product. `call_bytes` is the size of all the weights in its
// call, or 0 for a product that is alone.
std::string ProductKernel(int32_t backend, int64_t rows, int64_t depth, int64_t columns,
                          int64_t call_bytes, int threads, const std::string& weights) {
  const bool cold = !StaysInL2({1, 1, call_bytes});
  const WeightFormat& format = weights == kInt4Format.name ? kInt4Format : kInt8Format;
  return KernelOfProduct(Backend{backend}, {rows, depth, columns, /*is_int8=*/true, cold, &format},
                         call_bytes > 0, threads);
}

double ProductCost(int32_t backend, int64_t rows, int64_t depth, int64_t columns) {
  Require(ThisMachine().kernels, "this CPU has no tuned kernels");
  return Microseconds(Backend{backend}, {rows, depth, columns});
}

std::string ConvolutionKernel(int32_t backend, const std::vector<int32_t>& window, int64_t channels,
                              int64_t features, int64_t groups, bool has_codes, int threads) {
  Numbers numbers(window.data(), window.data() + window.size());
  return KernelOfConvolution(Backend{backend}, ReadWindow(numbers), channels, features, groups,
                             has_codes, threads);
}

std::pair<int64_t, int64_t> PrimitiveCounts() {
  const onednn::CacheCounts counts = onednn::CountPrimitives();
  return {counts.held, counts.built};
}

nb::dict FinishedProfile() {
  nb::dict seconds;
  for (const auto& [key, took] : StopProfile()) seconds[nb::bytes(key.data(), key.size())] = took;
  return seconds;
}

template <typename T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void Round(Matrix<const float> exact, const std::vector<Matrix<const float>>& sweeps,
           Matrix<int8_t> out, int threads) {
  const size_t depth = exact.shape(0), columns = exact.shape(1);
  Require(out.shape(0) == depth && out.shape(1) == columns, "the result has another shape");
  FeedbackJob job{exact.data(), int64_t(depth), int64_t(columns), {}, out.data()};
  for (const auto& feedback : sweeps) {
    Require(feedback.shape(0) == depth && feedback.shape(1) == depth, "a sweep has another shape");
    job.sweeps.push_back(feedback.data());
  }
  const nb::gil_scoped_release unlocked;
  OwnThreads pool(threads);
  RoundWithFeedback(job, pool);
}

void RoundInt4(Matrix<const float> exact, std::optional<Matrix<const float>> feedback,
               const std::vector<float>& importance, Matrix<uint8_t> codes, Matrix<uint8_t> groups,
               int threads) {
  const int64_t depth = exact.shape(0), columns = exact.shape(1);
  const auto has_shape = [](const auto& matrix, int64_t height, int64_t width) {
    return int64_t(matrix.shape(0)) == height && int64_t(matrix.shape(1)) == width;
  };
  Require(has_shape(codes, depth, columns) &&
              has_shape(groups, CeilDiv(depth, kInt4RoundingGroup), columns),
          "a result has another shape");
  Require(int64_t(importance.size()) == depth && (!feedback || has_shape(*feedback, depth, depth)),
          "the importance or the feedback has another shape");
  const nb::gil_scoped_release unlocked;
  OwnThreads pool(threads);
  RoundToInt4({exact.data(), depth, columns, feedback ? feedback->data() : nullptr,
               importance.data(), codes.data(), groups.data()},
              pool);
}

}  // namespace
}  // namespace jaxint8

NB_MODULE(_native, module) {
  using namespace jaxint8;
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", Handlers);
  module.def("operations", Operations);
  module.def("native_isa", NativeIsa);
  module.def("onednn_kernel", OneDnnKernel);
  module.def("onednn_version", onednn::Version);
  module.def("panel_width", [] { return ThisMachine().panel_width; });
  module.def("fast_bfloat16", [] { return ThisMachine().fast_bfloat16; });
  module.def("product_kernel", ProductKernel);
  module.def("product_cost", ProductCost);
  module.def("convolution_kernel", ConvolutionKernel);
  module.def("primitive_counts", PrimitiveCounts);
  module.def("limit_threads", LimitThreads);
  module.def("helped_loops", HelpedLoops);
  module.def("start_profile", StartProfile);
  module.def("stop_profile", FinishedProfile);
  module.def("round_with_feedback", Round);
  module.def("round_to_int4", RoundInt4, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg());
  module.def("peak_multiply_adds", MeasurePeak);
}
