//===- Runtime.h - Loading and running compiled programs ----------*- C -*-===//
//
// The C interface of libDTensorRuntime.so, which contains neither LLVM nor
// PyTorch. A function that can fail returns 0 on success; otherwise
// dtensorLastError() says why.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_RUNTIME_H
#define DTENSOR_RUNTIME_RUNTIME_H

#include "dtensor/Runtime/AttentionABI.h"
#include "dtensor/Runtime/ProgramABI.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum DTensorStatus {
  DTENSOR_FAILURE = 1,
  /// The ranks were about to do different things. They have exchanged no data,
  /// and can go on.
  DTENSOR_DISAGREEMENT = 2,
} DTensorStatus;

/// The processes of one mesh.
typedef struct DTensorWorld DTensorWorld;
/// A compiled program whose imports are resolved.
typedef struct DTensorProgram DTensorProgram;
/// A program on one rank, with its communicators.
typedef struct DTensorInstance DTensorInstance;

/// The message of this thread's last failure.
const char *dtensorLastError(void);

/// For a handler or a DTensorNetwork's callback, to say why it fails.
void dtensorSetLastError(const char *message);

/// While the process's main thread waits for other ranks, it calls `handler`
/// after a signal and ten times a second. Unless that returns 0, the wait fails
/// and the world is aborted.
typedef int32_t (*DTensorInterruptHandler)(void);
void dtensorSetInterruptHandler(DTensorInterruptHandler handler);

/// Joins the other ranks, which are on this host and all call this with the
/// same `id` (up to 90 letters, digits and dashes, unique on the host). `rank`
/// is the row-major position in the mesh. No wait for another rank lasts more
/// than `timeoutSeconds`.
int dtensorWorldCreate(const char *id, int64_t size, int64_t rank,
                       double timeoutSeconds, DTensorWorld **world);

/// The caller's way to reach ranks that share no memory with this one. The
/// callbacks return 0 on success, and `peer` is a position in the mesh.
typedef struct DTensorNetwork {
  /// What messages call each rank and its host. Either may be null.
  const int64_t *rankNumbers;
  const char *const *hostNames;

  void *userData;
  /// Called once. From then on, `hasArrived` sets `*result` to 1 on any rank
  /// that asks about this one. Neither waits for another rank.
  int32_t (*arrive)(void *userData);
  int32_t (*hasArrived)(void *userData, int64_t peer, int32_t *result);

  /// The rest is used only if the world spans hosts. All ranks then call `open`
  /// together.
  int32_t (*open)(void *userData);
  /// Move one message, in order, and wait for as long as that takes. Each has a
  /// thread of its own for each peer. A message may be less than `capacity`.
  int32_t (*send)(void *userData, int64_t peer, const void *data,
                  int64_t bytes);
  int32_t (*receive)(void *userData, int64_t peer, void *data,
                     int64_t capacity);
  /// Makes those two fail, now and later. Called if `peer` does not answer when
  /// this rank leaves.
  int32_t (*cancel)(void *userData, int64_t peer);
} DTensorNetwork;

/// As dtensorWorldCreate, for ranks on any hosts. `*network` is copied.
int dtensorWorldConnect(const char *id, int64_t size, int64_t rank,
                        double timeoutSeconds, const DTensorNetwork *network,
                        DTensorWorld **world);

/// Strings that all ranks of one world share, such as torch.distributed's store
/// under a prefix. It must start empty, and holds secrets. The callbacks return
/// 0 on success, and do not wait for another rank.
typedef struct DTensorStore {
  /// As in DTensorNetwork.
  const int64_t *rankNumbers;
  const char *const *hostNames;

  void *userData;
  int32_t (*set)(void *userData, const char *key, const char *value);
  /// Copies the value of `key` to `value`, which has room for any that was set.
  /// Leaves it alone if no rank has set the key yet.
  int32_t (*get)(void *userData, const char *key, char *value,
                 int64_t capacity);
} DTensorStore;

/// As dtensorWorldConnect, but the runtime makes TCP connections of its own, on
/// the interface that $GLOO_SOCKET_IFNAME or $NCCL_SOCKET_IFNAME names. `store`
/// is used only during this call.
int dtensorWorldConnectThroughStore(const char *id, int64_t size, int64_t rank,
                                    double timeoutSeconds,
                                    const DTensorStore *store,
                                    DTensorWorld **world);

/// 1 if some rank shares no memory with this one, and otherwise 0.
int dtensorWorldSpansHosts(const DTensorWorld *world);

/// The world ends with the last of its instances. A forked child may destroy
/// what it inherits, which does nothing, but may not use it.
void dtensorWorldDestroy(DTensorWorld *world);

// Any thread may call the next four, even while another is in the world.

/// Also applies to a wait that has begun.
int dtensorWorldSetTimeout(DTensorWorld *world, double seconds);
/// Every later exchange fails, and so does each rank that waits for this one.
void dtensorWorldAbort(DTensorWorld *world, const char *reason);
/// The same, without a failure to report. No callback of the network runs after
/// this has returned.
void dtensorWorldLeave(DTensorWorld *world);
/// Fails if a rank has died, failed or left. Does not wait.
int dtensorWorldCheck(DTensorWorld *world);

/// Gives every rank all ranks' `bytes` bytes, in rank order.
int dtensorWorldAllGather(DTensorWorld *world, const void *send, void *receive,
                          int64_t bytes);

typedef struct DTensorBytes {
  const void *data;
  int64_t size;
} DTensorBytes;

/// The same for messages whose lengths may differ, so that any two of these
/// calls match. `all` has an element for each rank, which holds until the next
/// call on this world.
int dtensorWorldMeet(DTensorWorld *world, const void *data, int64_t bytes,
                     DTensorBytes *all);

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

/// All ranks of `world` call this together. `program` must outlive the
/// instance. `world` may be null if the program's mesh has one rank.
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

/// Lets the caller free a backward's saved values and allocate its gradients
/// as it goes; see dtensorBeginStage. A result that has a "stage" needs no
/// address until the handler for that stage returns, which stores it in the
/// `buffers` of the run. Such runs are never replayed. `handler` may be null.
typedef int32_t (*DTensorStageHandler)(void *userData, int64_t stage);
void dtensorInstanceSetStageHandler(DTensorInstance *instance,
                                    DTensorStageHandler handler,
                                    void *userData);

/// Gives the manifest's "sizes" their values for the runs that follow. All
/// ranks must give the same. The workspace grows if it has to.
int dtensorInstanceSetSizes(DTensorInstance *instance, const int64_t *sizes,
                            int64_t numSizes);

/// Lets the CPU runs that follow use up to `count` threads, the caller's among
/// them. An instance starts with $OMP_NUM_THREADS, or else 1. Results have the
/// same bits for any count. A GPU program ignores it.
int dtensorInstanceSetThreads(DTensorInstance *instance, int64_t count);

/// Runs the program once on `buffers`: the arguments, then the results. Those
/// of a GPU program are in device memory; it runs on the legacy default stream,
/// with a workspace of its own, and has finished when this returns.
int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers);

// The rest is for GPU programs. An instance runs on the device that was current
// when it was created, and all instances of a world share one device.

/// When a world fails, aborting its collectives lets the work behind them run
/// on unreduced data. So by default the process ends, with SIGABRT, if a run
/// that dtensorInstanceEnqueue has accepted is still unfinished. With a handler
/// it lives on: `handler` is called once, on another thread, before any stream
/// is released, and the caller must discard all that depends on unfinished
/// runs.
typedef void (*DTensorFailureHandler)(void *userData, const char *reason);
int dtensorWorldSetFailureHandler(DTensorWorld *world,
                                  DTensorFailureHandler handler,
                                  void *userData);

typedef struct DTensorLaunch {
  /// A cudaStream_t, which may be capturing. The run is ordered like any other
  /// work on it. Handlers must put their work on it too.
  void *stream;
  /// Device memory that is the run's until the stream has passed it, aligned to
  /// DTENSOR_WORKSPACE_ALIGNMENT.
  void *workspace;
  int64_t workspaceBytes;
  /// Whether products of f32 may round their operands to TF32.
  int64_t allowsTf32;
  /// Whether the calls that stay the same from run to run may be replayed as
  /// CUDA graphs, which takes the same workspace each time. Set
  /// NCCL_GRAPH_REGISTER=0 if addresses may be mapped to other memory in
  /// between.
  int64_t allowsReplay;
} DTensorLaunch;

/// The workspace that a launch needs for the current sizes, or -1. For new
/// sizes it may have cuDNN make plans, which takes up to a second each.
int64_t dtensorInstanceWorkspaceBytes(const DTensorInstance *instance);

/// Puts a run on a stream, and does not wait for the device. All ranks call
/// this together. It also fails if an earlier run in the world has.
int dtensorInstanceEnqueue(DTensorInstance *instance, void *const *buffers,
                           int64_t numBuffers, const DTensorLaunch *launch);

/// Waits for `stream`, and fails if a run in the world has. All ranks call this
/// together.
int dtensorInstanceSynchronize(DTensorInstance *instance, void *stream);

/// How many of the instance's runs were replayed as CUDA graphs, wholly or in
/// part.
int64_t dtensorInstanceNumReplays(const DTensorInstance *instance);

/// CUDA refuses cudaDeviceSynchronize in any thread while another records a
/// graph. A thread that may call it beside a run with `allowsReplay` does so
/// between these two, which hold off recording in the whole process.
void dtensorPauseRecording(void);
void dtensorResumeRecording(void);

/// A function of the CUDA runtime, cuBLASLt or NCCL, from the library that GPU
/// programs get. For a caller that does not link them.
int dtensorFindCudaFunction(const char *name, void **function);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_RUNTIME_H
