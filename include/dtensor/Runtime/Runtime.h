//===- Runtime.h - Loading and running compiled programs ----------*- C -*-===//
//
// The C interface of libDTensorRuntime.so, which contains neither LLVM nor
// PyTorch. A function that can fail returns 0 on success; otherwise
// dtensorLastError() says why.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_RUNTIME_H
#define DTENSOR_RUNTIME_RUNTIME_H

#include "dtensor/Runtime/ProgramABI.h"

#ifdef __cplusplus
extern "C" {
#endif

/// The processes of one mesh, on one host.
typedef struct DTensorWorld DTensorWorld;
/// A compiled program whose imports are resolved.
typedef struct DTensorProgram DTensorProgram;
/// A program on one rank, with its workspace and communicators.
typedef struct DTensorInstance DTensorInstance;

/// The message of this thread's last failure.
const char *dtensorLastError(void);

/// Joins the other ranks, which all call this with the same `id` (letters,
/// digits and dashes, unique on the host). `rank` is the row-major position in
/// the mesh. No wait for another rank lasts more than `timeoutSeconds`.
/// The shared memory is named "/dtensor-<id>" until all ranks have joined.
int dtensorWorldCreate(const char *id, int64_t size, int64_t rank,
                       double timeoutSeconds, DTensorWorld **world);
void dtensorWorldDestroy(DTensorWorld *world);

/// Gives every rank all ranks' `bytes` bytes, in rank order.
int dtensorWorldAllGather(DTensorWorld *world, const void *send, void *receive,
                          int64_t bytes);

/// Opens the program and resolves every call that it makes. The file may be
/// removed afterwards. A GPU program needs the CUDA libraries, not a device.
int dtensorProgramLoad(const char *path, DTensorProgram **program);
void dtensorProgramDestroy(DTensorProgram *program);
const char *dtensorProgramManifest(const DTensorProgram *program);
/// The path of the library that provides the `index`th of the manifest's
/// "imports", or null if there are fewer.
const char *dtensorProgramImportLibrary(const DTensorProgram *program,
                                        int64_t index);

/// Writes the global extent for each null in the shapes of the manifest's
/// arguments and then results, given a value for each of its "sizes".
int dtensorProgramMeasure(const DTensorProgram *program, const int64_t *sizes,
                          int64_t numSizes, int64_t *extents,
                          int64_t numExtents);

/// All ranks of `world` call this together. `world` and `program` must outlive
/// the instance. `world` may be null if the program's mesh has one rank.
int dtensorInstanceCreate(const DTensorProgram *program, DTensorWorld *world,
                          DTensorInstance **instance);
void dtensorInstanceDestroy(DTensorInstance *instance);

/// Runs an op that the compiler has no lowering for; see dtensorFallback.
typedef int32_t (*DTensorFallbackHandler)(void *userData, int64_t id,
                                          const DTensorBuffer *buffers,
                                          int64_t numBuffers);
void dtensorInstanceSetFallbackHandler(DTensorInstance *instance,
                                       DTensorFallbackHandler handler,
                                       void *userData);

/// Gives the manifest's "sizes" their values for the runs that follow. All
/// ranks must give the same. The workspace grows if it has to.
int dtensorInstanceSetSizes(DTensorInstance *instance, const int64_t *sizes,
                            int64_t numSizes);

/// Runs the program once on `buffers`: the arguments, then the results.
int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_RUNTIME_H
