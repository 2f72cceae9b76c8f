#include "gemm/isa.h"

#include <strings.h>

#include <cstdlib>
#include <string>

#include "base/require.h"
#include "gemm/onednn.h"

#if defined(JAXINT8_X86)
#include <cpuid.h>
#elif defined(JAXINT8_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(JAXINT8_ARM)
#include <sys/auxv.h>
#endif

namespace jaxint8 {

extern const Kernels kAvx2Kernels, kAvx512BwKernels, kAvx512VnniKernels, kNeonKernels;

namespace {

#if defined(JAXINT8_X86)
// Reads CPUID directly, since older compilers have no builtin for the features below.
unsigned CpuidEax(unsigned leaf, unsigned subleaf) {
  unsigned eax = 0, unused;
  __get_cpuid_count(leaf, subleaf, &eax, &unused, &unused, &unused);
  return eax;
}
bool HasAvx512Bf16() { return __builtin_cpu_supports("avx512f") && (CpuidEax(7, 1) >> 5 & 1); }
bool HasF16c() {
  unsigned ecx = 0, unused;
  __get_cpuid(1, &unused, &unused, &ecx, &unused);
  return ecx & bit_F16C;
}
unsigned Family() { return (CpuidEax(1, 0) >> 8 & 0xf) + (CpuidEax(1, 0) >> 20 & 0xff); }

std::vector<Isa> Built() {
  const onednn::IsaLimit limit = onednn::AllowedIsa();
  const bool avx2 = limit != onednn::IsaLimit::kBelowAvx2 && __builtin_cpu_supports("avx2") &&
                    __builtin_cpu_supports("fma") && HasF16c();
  const bool avx512 = avx2 && limit >= onednn::IsaLimit::kAvx512 &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni =
      avx512 && limit == onednn::IsaLimit::kNone && __builtin_cpu_supports("avx512vnni");
  // Only AMD's rate has been measured.
  const bool fast_bfloat16 = __builtin_cpu_is("amd") && HasAvx512Bf16();
  // On Zen 4 benchmarks.sweep found 3 to 8% on large products. On Zen 5 the two are level.
  const double lead = __builtin_cpu_is("amd") && Family() == 0x19 ? 1.03 : 1;
  return {{&kAvx512VnniKernels, vnni, fast_bfloat16, lead},
          {&kAvx512BwKernels, avx512},
          {&kAvx2Kernels, avx2}};
}
#elif defined(JAXINT8_ARM) && defined(__APPLE__)
std::vector<Isa> Built() {  // Untested.
  int has = 0;
  size_t size = sizeof has;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0);
  return {{&kNeonKernels, has != 0}};
}
#elif defined(JAXINT8_ARM)
std::vector<Isa> Built() { return {{&kNeonKernels, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0}}; }
#else
std::vector<Isa> Built() { return {}; }
#endif

// Whether the setting `cap` names an ISA. "avx512" will do for "avx512_vnni".
bool Names(const char* cap, const std::string& name) {
  return !strcasecmp(cap, name.c_str()) || !strcasecmp(cap, name.substr(0, name.find('_')).c_str());
}

}  // namespace

std::vector<Isa> AllowedIsas() {
  const char* const cap = std::getenv("JAXINT8_ISA");
  bool reached = !cap || !*cap;
  std::vector<Isa> allowed;
  std::string names;
  for (const Isa& isa : Built()) {
    reached = reached || Names(cap, isa.kernels->name);
    if (reached && isa.runs) allowed.push_back(isa);
    names += std::string(isa.kernels->name) + ", ";
  }
  if (!reached && !Names(cap, "none")) {
    Reject("JAXINT8_ISA='", cap, "' is unknown here. Use one of: ", names, "none.");
  }
  return allowed;
}

}  // namespace jaxint8
