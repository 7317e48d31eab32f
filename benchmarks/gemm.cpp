//===- gemm.cpp - Matrix product libraries, side by side ------------------===//
//
// Times the runtime's f32 products and each library that could provide them, on
// one thread, at the shapes of the benchmark models. docs/runtime.md has the
// method and the figures.
//
//===----------------------------------------------------------------------===//

#include "Gemm.h"
#include "Simd.h"

#include <cblas.h>
#include <dnnl.h>
#include <libxsmm.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string_view>
#include <vector>

namespace {

/// c[m,n] = a[m,k] * b, where b is stored as [n,k] if `transposed`.
struct Shape {
  const char *name;
  int m, n, k;
  bool transposed;
  /// How many bytes of different b's the calls cycle through.
  size_t footprint;
};

struct Library {
  const char *name;
  /// Returns false if the library has no such product.
  bool (*multiply)(const Shape &, const float *a, const float *b, float *c);
};

bool withOneDnn(const Shape &s, const float *a, const float *b, float *c) {
  return dnnl_sgemm('N', s.transposed ? 'T' : 'N', s.m, s.n, s.k, 1, a, s.k, b,
                    s.transposed ? s.k : s.n, 0, c, s.n) == dnnl_success;
}

bool withOpenBlas(const Shape &s, const float *a, const float *b, float *c) {
  int ldb = s.transposed ? s.k : s.n;
  if (s.m == 1)
    cblas_sgemv(CblasRowMajor, s.transposed ? CblasNoTrans : CblasTrans,
                s.transposed ? s.n : s.k, ldb, 1, b, ldb, a, 1, 0, c, 1);
  else
    cblas_sgemm(CblasRowMajor, CblasNoTrans,
                s.transposed ? CblasTrans : CblasNoTrans, s.m, s.n, s.k, 1, a,
                s.k, b, ldb, 0, c, s.n);
  return true;
}

/// LIBXSMM is column-major and cannot transpose its first operand, so for a
/// transposed b it is a and c that get transposed.
bool withLibxsmm(const Shape &s, const float *a, const float *b, float *c) {
  const float one = 1, zero = 0;
  libxsmm_smmfunction kernel = libxsmm_smmdispatch(
      s.transposed ? s.m : s.n, s.transposed ? s.n : s.m, s.k, nullptr, nullptr,
      nullptr, &one, &zero, nullptr, nullptr);
  if (!kernel)
    return false;
  if (!s.transposed) {
    kernel(b, a, c);
    return true;
  }
  static std::vector<float> at, ct;
  at.resize(size_t(s.m) * s.k);
  ct.resize(size_t(s.m) * s.n);
  libxsmm_otrans(at.data(), a, sizeof(float), s.k, s.m, s.k, s.m);
  kernel(at.data(), b, ct.data());
  libxsmm_otrans(c, ct.data(), sizeof(float), s.m, s.n, s.m, s.n);
  return true;
}

bool withRuntime(const Shape &s, const float *a, const float *b, float *c) {
  DTensorGemm product{DTENSOR_F32, 0, 1, s.m, s.n, s.k, {}, {}, {}};
  product.a = {const_cast<float *>(a), 0, s.k, 1};
  product.b = {const_cast<float *>(b), 0, s.transposed ? 1 : s.n,
               s.transposed ? s.k : 1};
  product.c = {c, 0, s.n, 1};
  dtensor::runtime::gemm(product);
  return true;
}

constexpr Library libraries[] = {
    {"oneDNN", withOneDnn},
    {"OpenBLAS", withOpenBlas},
    {"LIBXSMM", withLibxsmm},
    {"runtime", withRuntime},
};

constexpr size_t streamed = 128 << 20, cached = 256 << 10;
constexpr Shape shapes[] = {
    {"gate", 1, 704, 512, true, streamed},
    {"down", 1, 512, 704, true, streamed},
    {"query", 1, 256, 512, true, streamed},
    {"gate", 4, 704, 512, true, streamed},
    {"gate", 16, 704, 512, true, streamed},
    {"down", 16, 512, 704, true, streamed},
    {"gate", 64, 704, 512, true, streamed},
    {"gate", 256, 704, 512, true, streamed},
    {"down", 256, 512, 704, true, streamed},
    {"query", 256, 256, 512, true, streamed},
    {"scores", 256, 256, 64, true, cached},
    {"values", 256, 64, 256, false, cached},
    {"scores", 1, 256, 64, true, cached},
    {"values", 1, 64, 256, false, cached},
};

bool isRight(const Shape &s, const float *a, const float *b, const float *c) {
  for (int i = 0; i < s.m; ++i) {
    for (int j = 0; j < s.n; ++j) {
      double sum = 0;
      for (int p = 0; p < s.k; ++p)
        sum += a[i * s.k + p] * b[s.transposed ? j * s.k + p : p * s.n + j];
      if (!(std::abs(sum - c[i * s.n + j]) < 1e-3))
        return false;
    }
  }
  return true;
}

/// Seconds a call, over 20 ms. `next` keeps cycling through the b's.
double measure(const Library &library, const Shape &s, const float *a,
               const float *bs, float *c, size_t &next) {
  using Clock = std::chrono::steady_clock;
  size_t elements = size_t(s.n) * s.k;
  size_t count = s.footprint / sizeof(float) / elements;
  Clock::time_point start = Clock::now();
  for (int calls = 4;; calls += 4) {
    for (int i = 0; i < 4; ++i)
      library.multiply(s, a, bs + next++ % count * elements, c);
    std::chrono::duration<double> elapsed = Clock::now() - start;
    if (elapsed.count() > 0.02)
      return elapsed.count() / calls;
  }
}

/// Random numbers, aligned to a cache line as PyTorch's tensors are.
float *randomFloats(size_t bytes) {
  auto *data = static_cast<float *>(std::aligned_alloc(64, bytes));
  std::minstd_rand engine(bytes);
  std::generate_n(data, bytes / sizeof(float), [&] {
    return std::uniform_real_distribution<float>(-1, 1)(engine);
  });
  return data;
}

} // namespace

int main(int argc, char **argv) {
  if (argc > 1 && std::string_view(argv[1]) == "--avx2")
    dtensor::runtime::maxVectorBytes = 32;
  constexpr int rounds = 9;
  float *a = randomFloats(2 << 20), *c = randomFloats(1 << 20);
  float *bs = randomFloats(streamed);

  std::printf("%-24s", "GFLOP/s; m x n x k");
  for (const Library &library : libraries)
    std::printf("%10s", library.name);
  for (const Shape &s : shapes) {
    std::vector<double> seconds[std::size(libraries)];
    size_t next = 0;
    for (int round = 0; round < rounds; ++round) {
      for (size_t i = 0; i < std::size(libraries); ++i) {
        std::fill_n(c, s.m * s.n, NAN);
        if (!libraries[i].multiply(s, a, bs, c))
          continue;
        if (round == 0 && !isRight(s, a, bs, c)) {
          std::fprintf(stderr, "\n%s is wrong\n", libraries[i].name);
          return 1;
        }
        seconds[i].push_back(measure(libraries[i], s, a, bs, c, next));
      }
    }
    std::printf("\n%-7s%4d x%4d x%4d ", s.name, s.m, s.n, s.k);
    for (std::vector<double> &times : seconds) {
      std::ranges::sort(times);
      if (times.empty())
        std::printf("%10s", "-");
      else
        std::printf("%10.1f", 2e-9 * s.m * s.n * s.k / times[rounds / 2]);
    }
  }
  std::printf("\n");
}
