//===- ProgramABI.h - Between a compiled program and the runtime --*- C -*-===//
//
// What a compiled program exports and what it may call. The compiler generates
// code against this header and the runtime implements it; docs/programs.md
// describes the manifest.
//
// A program is a shared object that exports:
//
//   const char dtensor_manifest[];    JSON, ending in a NUL
//   void *dtensor_imports[];          filled by the runtime, one slot for each
//                                     name in the manifest's "imports"
//   const char dtensor_constants[];   "constant_bytes" bytes; absent if 0
//   const char dtensor_device_code[]; GPU programs that have kernels
//   int32_t dtensor_main(DTensorFrame *);  0, or 1 after a failed call
//   int64_t dtensor_measure(const int64_t *sizes, int64_t *extents);
//
// Only a program that has "sizes" exports `dtensor_measure`. It returns the
// bytes of workspace that any rank needs for them, and writes the global extent
// for each null in the shapes of the arguments and then of the results. It
// returns -1 if that workspace is too large to address, and -2 - i if the sizes
// fail the ith of the manifest's "size_checks".
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_PROGRAMABI_H
#define DTENSOR_RUNTIME_PROGRAMABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { DTENSOR_PROGRAM_FORMAT = 2, DTENSOR_WORKSPACE_ALIGNMENT = 256 };
/// Every GPU program has at least this much `blasWorkspace`, aligned like the
/// workspace. Kernels may use it between library calls.
enum { DTENSOR_MIN_BLAS_WORKSPACE = 4 << 20 };

/// Booleans take one byte, 0 or 1.
typedef enum DTensorElementType {
  DTENSOR_BOOL,
  DTENSOR_I8,
  DTENSOR_I16,
  DTENSOR_I32,
  DTENSOR_I64,
  DTENSOR_F16,
  DTENSOR_BF16,
  DTENSOR_F32,
  DTENSOR_F64,
} DTensorElementType;

/// Everything that one call of a program works with. Every field takes 8 bytes.
typedef struct DTensorFrame {
  /// This rank's piece of each argument, then of each result: dense, row-major
  /// and aligned to its element. Arguments are only read, but a result that is
  /// "in_place" may have the address of the argument that it writes or extends.
  void *const *buffers;
  /// The value of each of the manifest's "sizes".
  const int64_t *sizes;
  /// Scratch memory: "workspace_bytes", or what `dtensor_measure` returns.
  void *workspace;
  /// `dtensor_constants`, or its copy on the device.
  const void *constants;
  /// This rank's position along each mesh axis.
  const int64_t *coordinates;
  /// An ncclComm_t for each of the manifest's "groups".
  void *const *communicators;
  /// The first argument of the dtensor* calls below.
  void *runtime;

  /// cudaStream_t. Null in a CPU program, whose collectives are complete when
  /// their call (or the ncclGroupEnd around it) returns.
  void *computeStream;
  void *collectiveStream;
  /// "events" cudaEvent_t.
  void *const *events;
  /// A cudaKernel_t for each of the manifest's "kernels".
  void *const *kernels;
  /// A cublasLtHandle_t, for programs of format 1, which call it themselves.
  void *blas;
  /// Scratch memory for one kernel or library call at a time.
  void *blasWorkspace;
  uint64_t blasWorkspaceBytes;
  /// 1 if products of f32 may round their operands to TF32, and otherwise 0.
  int64_t allowsTf32;
  /// What kernels have in place of `failedSite`: a word that is -1 until one
  /// stores the site of a check that failed. It is in mapped host memory, so it
  /// is slow to read and takes no atomics.
  int64_t *failedCheck;

  /// Starts as -1. Set to the index in the manifest's "sites" of a call that
  /// failed, which ends the program, or of a check on the data that failed,
  /// which does not, so that the other ranks are not left waiting.
  int64_t failedSite;
  /// What the failed call returned.
  int64_t status;
  /// From format 2 on, the site of the call that the program is making.
  int64_t currentSite;
} DTensorFrame;

/// A batch of strided matrices. Strides count elements; either `rowStride` or
/// `columnStride` is 1, and the other is at least the extent that it steps
/// over. `batchStride` may be 0.
typedef struct DTensorMatrices {
  void *data;
  int64_t batchStride;
  int64_t rowStride;
  int64_t columnStride;
} DTensorMatrices;

/// c = a * b, or c += a * b, for each of `batch` products of an m x k by a
/// k x n matrix. Any size may be 0, and c's `columnStride` is 1.
typedef struct DTensorGemm {
  /// The DTensorElementType of a and b, a floating-point one. c is f32 if that
  /// is f16 or bf16, and otherwise of the same type.
  int64_t elementType;
  int64_t accumulate;
  int64_t batch, m, n, k;
  DTensorMatrices a, b, c;
} DTensorGemm;

/// A dense row-major operand or result of a fallback.
typedef struct DTensorBuffer {
  void *data;
  int64_t elementType;
  int64_t rank;
  const int64_t *shape;
} DTensorBuffer;

/// Runs the iterations [begin, end) of a kernel's outermost loop.
typedef void (*DTensorKernel)(const void *arguments, int64_t begin,
                              int64_t end);

// Besides these, which return 0 on success, a program imports functions of
// NCCL by their own names, and those of AttentionABI.h and GpuABI.h.

int32_t dtensorGemm(void *runtime, const DTensorGemm *gemm);

/// Runs `count` products, none of which writes what another touches. An operand
/// that neighbours have in common is prepared once.
int32_t dtensorGemmGroup(void *runtime, const DTensorGemm *gemms,
                         int64_t count);

/// Deals `count` iterations out to the rank's threads. `work` is about how many
/// elements all of them read and write.
int32_t dtensorParallelFor(void *runtime, DTensorKernel kernel,
                           const void *arguments, int64_t count, int64_t work);

/// Says that the program is done with the arguments whose "stage" in the
/// manifest is `stage`, and is about to load the addresses of such results.
/// Stages count from 1.
int32_t dtensorBeginStage(void *runtime, int64_t stage);

/// Runs the `compute.fallback` op whose id is `id`. `buffers` holds its
/// operands, then its results.
int32_t dtensorFallback(void *runtime, int64_t id, const DTensorBuffer *buffers,
                        int64_t numBuffers);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_PROGRAMABI_H
