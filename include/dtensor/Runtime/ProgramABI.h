//===- ProgramABI.h - Between a compiled program and the runtime --*- C -*-===//
//
// What a compiled program exports, and what it may call. The compiler generates
// code against this header, and the runtime implements it. Names in double
// quotes are keys of the program's manifest.
//
// A program is a shared object that exports:
//
//   const char dtensor_manifest[];    JSON, ending in a NUL
//   void *dtensor_imports[];          filled by the runtime, one slot for each
//                                     name in the manifest's "imports"
//   const char dtensor_constants[];   "constant_bytes" bytes; absent if 0
//   const char dtensor_device_code[]; only in GPU programs that have kernels
//   int32_t dtensor_main(DTensorFrame *);  returns 0, or 1 if a call failed
//   int64_t dtensor_measure(const int64_t *sizes, int64_t *extents);
//
// Only a program that has symbolic "sizes" exports `dtensor_measure`. Given
// their values, it writes to `extents` the global extent for each null in the
// shapes of the arguments and then of the results, and after those the bytes of
// each of the "regions". It returns the bytes of workspace that are enough for
// every rank. It returns -1 if that memory is too large to address, and -2 - i
// if the sizes fail entry i of "size_checks".
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_PROGRAMABI_H
#define DTENSOR_RUNTIME_PROGRAMABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// The format that the compiler writes, and the alignment of every workspace.
enum { DTENSOR_PROGRAM_FORMAT = 2, DTENSOR_WORKSPACE_ALIGNMENT = 256 };
/// Every GPU program has at least this much `blasWorkspace`, aligned like the
/// workspace. Kernels may use it between library calls.
enum { DTENSOR_MIN_BLAS_WORKSPACE = 4 << 20 };
/// Smaller collectives, and smaller regions, get no registered memory.
enum { DTENSOR_MIN_REGISTERED_BYTES = 256 << 10 };

/// The type of a tensor's elements. A boolean takes one byte, which is 0 or 1.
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

/// The argument of `dtensor_main`: all that one run of a program works with.
/// Every field takes 8 bytes.
typedef struct DTensorFrame {
  /// This rank's shard of each argument, and then of each result. Each is
  /// dense, row-major and aligned to its element type. The program only reads
  /// the arguments, but a result that is "in_place" may have the address of the
  /// argument that it writes or extends.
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
  /// An opaque handle, which the program passes to each dtensor* import.
  void *runtime;

  /// The cudaStream_t for kernels, and the one for collectives. Both are null
  /// in a CPU program, where a collective is complete when its call, or the
  /// ncclGroupEnd around it, returns.
  void *computeStream;
  void *collectiveStream;
  /// As many cudaEvent_t as the manifest's "events" says.
  void *const *events;
  /// A cudaKernel_t for each of the manifest's "kernels".
  void *const *kernels;
  /// A cublasLtHandle_t. Only programs of format 1 use it, since they call
  /// cuBLASLt themselves.
  void *blas;
  /// Scratch memory for one kernel or library call at a time.
  void *blasWorkspace;
  uint64_t blasWorkspaceBytes;
  /// 1 if f32 matmuls may round their operands to TF32, and otherwise 0.
  int64_t allowsTf32;
  /// Where a GPU kernel reports a failed check, since it cannot reach
  /// `failedSite`. The word is -1 until a kernel stores the check's index in
  /// "sites". It is in mapped host memory, so reading it is slow, and atomic
  /// operations on it are not allowed.
  int64_t *failedCheck;

  /// Starts as -1. When a call or a check on the data fails, the program stores
  /// its index in the manifest's "sites" here. A failed call ends the program.
  /// After a failed check the program goes on, so that the other ranks are not
  /// left waiting in a collective.
  int64_t failedSite;
  /// What the failed call returned.
  int64_t status;
  /// The index in "sites" of the call that the program is making. Programs of
  /// format 1 do not set it.
  int64_t currentSite;

  /// For each of the manifest's "groups", the device address of its
  /// DTensorPeers. It is null, on all ranks of the group alike, unless the
  /// group is in "peer_groups" and the world has proved its peer memory.
  void *const *peers;
  /// What tells this program's sites from others' in DTensorPeers::waiting.
  int64_t firstSite;
  /// The address of each of the manifest's "regions": scratch memory that lies
  /// apart from the workspace, and is aligned like it.
  void *const *regions;
} DTensorFrame;

/// A batch of strided matrices. Strides count elements. Either `rowStride` or
/// `columnStride` is 1, and the other is large enough that rows or columns do
/// not overlap. `batchStride` may be 0, to use one matrix for the whole batch.
typedef struct DTensorMatrices {
  void *data;
  int64_t batchStride;
  int64_t rowStride;
  int64_t columnStride;
} DTensorMatrices;

/// A batch of matmuls: c = a * b, or c += a * b if `accumulate` is nonzero.
/// Each a is m x k, and each b is k x n. Any size may be 0. The `columnStride`
/// of c is 1.
typedef struct DTensorGemm {
  /// The DTensorElementType of a and b, which is a floating-point type. For f16
  /// and bf16, c is f32. Otherwise c has the same type as a and b.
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

/// A generated CPU kernel. It runs the iterations [begin, end) of its outermost
/// loop.
typedef void (*DTensorKernel)(const void *arguments, int64_t begin,
                              int64_t end);

// The functions below are imports: a program calls them through
// `dtensor_imports`, and the runtime does not export them. Each returns 0 on
// success, and otherwise sets dtensorLastError. A program may also import the
// functions of AttentionABI.h and GpuABI.h, and NCCL's by their own names.

/// Runs a batch of matmuls on the CPU. Fails if a size is negative, or if the
/// elements are not floating-point.
int32_t dtensorGemm(void *runtime, const DTensorGemm *gemm);

/// Like dtensorGemm, for `count` batches, none of which may write memory that
/// another reads or writes. Consecutive matmuls that share an operand, such as
/// the query, key and value projections, pack it only once.
int32_t dtensorGemmGroup(void *runtime, const DTensorGemm *gemms,
                         int64_t count);

/// Splits the iterations [0, count) of `kernel` among the rank's threads, and
/// waits for them. `work` estimates how many elements they read and write in
/// all, which decides how many threads are worth starting.
int32_t dtensorParallelFor(void *runtime, DTensorKernel kernel,
                           const void *arguments, int64_t count, int64_t work);

/// Begins a stage of a backward by calling the stage handler, if there is one.
/// From here on the program does not read the arguments whose "stage" is
/// `stage`, and it loads the addresses of the results with that "stage" only
/// after this call. Stages count from 1.
int32_t dtensorBeginStage(void *runtime, int64_t stage);

/// Has the fallback handler run the `compute.fallback` op whose id is `id`.
/// `buffers` holds its operands, and then its results. Fails if there is no
/// handler, or if the handler fails.
int32_t dtensorFallback(void *runtime, int64_t id, const DTensorBuffer *buffers,
                        int64_t numBuffers);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_PROGRAMABI_H
