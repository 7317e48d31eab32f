//===- CpuFeatures.cpp - What this processor can run ----------------------===//
//
// __builtin_cpu_supports knows only as much as the system's libgcc does.
//
//===----------------------------------------------------------------------===//

#include "CpuFeatures.h"

#include <cpuid.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace {
enum Register { Eax, Ebx, Ecx, Edx };

/// The bits of XCR0 for the registers that the kernel must save.
enum State : uint32_t { None = 0, Avx = 0x6, Avx512 = 0xe6, Apx = 1 << 19 };

struct Feature {
  std::string_view name;
  unsigned leaf, subleaf;
  Register where;
  int bit;
  State state = None;
};
} // namespace

static constexpr unsigned extended = 0x80000001;

static constexpr Feature features[] = {
    {"sse3", 1, 0, Ecx, 0},
    {"ssse3", 1, 0, Ecx, 9},
    {"fma", 1, 0, Ecx, 12, Avx},
    {"cx16", 1, 0, Ecx, 13},
    {"sse4.1", 1, 0, Ecx, 19},
    {"sse4.2", 1, 0, Ecx, 20},
    {"movbe", 1, 0, Ecx, 22},
    {"popcnt", 1, 0, Ecx, 23},
    {"avx", 1, 0, Ecx, 28, Avx},
    {"f16c", 1, 0, Ecx, 29, Avx},
    {"bmi", 7, 0, Ebx, 3},
    {"avx2", 7, 0, Ebx, 5, Avx},
    {"bmi2", 7, 0, Ebx, 8},
    {"avx512f", 7, 0, Ebx, 16, Avx512},
    {"avx512dq", 7, 0, Ebx, 17, Avx512},
    {"adx", 7, 0, Ebx, 19},
    {"avx512ifma", 7, 0, Ebx, 21, Avx512},
    {"avx512cd", 7, 0, Ebx, 28, Avx512},
    {"avx512bw", 7, 0, Ebx, 30, Avx512},
    {"avx512vl", 7, 0, Ebx, 31, Avx512},
    {"avx512vbmi", 7, 0, Ecx, 1, Avx512},
    {"avx512vbmi2", 7, 0, Ecx, 6, Avx512},
    {"gfni", 7, 0, Ecx, 8},
    {"avx512vnni", 7, 0, Ecx, 11, Avx512},
    {"avx512bitalg", 7, 0, Ecx, 12, Avx512},
    {"avx512vpopcntdq", 7, 0, Ecx, 14, Avx512},
    {"avx512fp16", 7, 0, Edx, 23, Avx512},
    {"avxvnni", 7, 1, Eax, 4, Avx},
    {"avx512bf16", 7, 1, Eax, 5, Avx512},
    {"avxifma", 7, 1, Eax, 23, Avx},
    {"avxvnniint8", 7, 1, Edx, 4, Avx},
    {"avxneconvert", 7, 1, Edx, 5, Avx},
    {"avxvnniint16", 7, 1, Edx, 10, Avx},
    {"avx10.1", 7, 1, Edx, 19, Avx512},
    {"egpr", 7, 1, Edx, 21, Apx},
    {"sahf", extended, 0, Ecx, 0},
    {"lzcnt", extended, 0, Ecx, 5},
    {"sse4a", extended, 0, Ecx, 6},
    {"prfchw", extended, 0, Ecx, 8},
    {"xop", extended, 0, Ecx, 11, Avx},
    {"fma4", extended, 0, Ecx, 16, Avx},
    {"tbm", extended, 0, Ecx, 21},
};

/// Zeros for a leaf that the processor lacks.
static std::array<unsigned, 4> identify(unsigned leaf, unsigned subleaf) {
  std::array<unsigned, 4> words = {};
  __get_cpuid_count(leaf, subleaf, &words[Eax], &words[Ebx], &words[Ecx],
                    &words[Edx]);
  return words;
}

static uint32_t getSavedState() {
  uint32_t low = 0, high = 0;
  if (identify(1, 0)[Ecx] & bit_OSXSAVE)
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool dtensor::runtime::hasCpuFeature(std::string_view name) {
  // AVX10 has a version in place of bits.
  if (name == "avx10.2")
    return hasCpuFeature("avx10.1") && (identify(0x24, 0)[Ebx] & 0xff) >= 2;
  static const uint32_t saved = getSavedState();
  const Feature *found = std::ranges::find(features, name, &Feature::name);
  return found != std::end(features) &&
         (saved & found->state) == found->state &&
         (identify(found->leaf, found->subleaf)[found->where] >> found->bit &
          1);
}
