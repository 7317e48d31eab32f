//===- Runtime.h - Loading and running compiled programs ----------*- C -*-===//
//
// The C interface of libDTensorRuntime.so, which contains neither LLVM nor
// PyTorch. Each rank of a mesh is a process, and makes these calls:
//
//   dtensorWorldCreate      joins the other ranks
//   dtensorProgramLoad      opens a file that dtensor-compile wrote
//   dtensorInstanceCreate   prepares that program to run in that world
//   dtensorInstanceRun      runs it on this rank's shards, as often as needed
//
// A function that returns `int` returns 0 on success, unless it says otherwise.
// On failure it returns a DTensorStatus, and dtensorLastError says why. A null
// pointer is such a failure, except where a function allows one.
//
// Every rank of the world must call a collective function, and in the same
// order. Such a function waits for the other ranks, and fails if one of them
// dies, fails, leaves, or takes longer than the world's timeout. That aborts
// the world: every later collective call on it fails too.
//
// Names in double quotes, such as "sizes", are keys of the program's manifest,
// the JSON text that dtensorProgramManifest returns.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_RUNTIME_H
#define DTENSOR_RUNTIME_RUNTIME_H

#include "dtensor/Runtime/AttentionABI.h"
#include "dtensor/Runtime/ProgramABI.h"

#ifdef __cplusplus
extern "C" {
#endif

/// What a function returns when it fails.
typedef enum DTensorStatus {
  /// Any failure other than a disagreement.
  DTENSOR_FAILURE = 1,
  /// The ranks were about to do different things, such as run different
  /// programs. Every rank gets this status before any data is exchanged, so the
  /// world can still be used.
  DTENSOR_DISAGREEMENT = 2,
} DTensorStatus;

/// This process's connection to the other ranks of one mesh.
typedef struct DTensorWorld DTensorWorld;
/// A compiled program that has been loaded into this process.
typedef struct DTensorProgram DTensorProgram;
/// A program that is ready to run on one rank of a world. It holds the rank's
/// communicators, symbolic sizes and handlers.
typedef struct DTensorInstance DTensorInstance;

/// Returns the message of the last call that failed on this thread. The string
/// is valid until the thread's next call into the runtime.
const char *dtensorLastError(void);

/// Sets this thread's error message to a copy of `message`. A handler or a
/// callback calls it before returning nonzero, so that the runtime can report
/// why it failed.
void dtensorSetLastError(const char *message);

/// Sets the process's interrupt handler, or removes it if `handler` is null.
/// While the main thread waits for other ranks, it calls the handler after each
/// signal and ten times a second. If the handler returns nonzero, the wait
/// fails and the world is aborted. This is how Ctrl-C can end a wait.
typedef int32_t (*DTensorInterruptHandler)(void);
void dtensorSetInterruptHandler(DTensorInterruptHandler handler);

/// Joins a world of `size` ranks that are all on this host, and stores it in
/// `*world`. Collective.
///
/// All ranks pass the same `id`: 1 to 90 letters, digits and dashes, which no
/// other world on the host uses. `rank` is this process's row-major position in
/// the mesh. `timeoutSeconds` limits every wait for another rank, in this call
/// and in later ones.
///
/// Fails if `size` is not from 1 to 1024, if the ranks pass different sizes, or
/// if two processes pass the same `rank`.
int dtensorWorldCreate(const char *id, int64_t size, int64_t rank,
                       double timeoutSeconds, DTensorWorld **world);

/// Callbacks through which the runtime reaches ranks on other hosts, or any
/// that share no memory with this one. Each returns 0 on success. `peer` is a
/// row-major position in the mesh.
typedef struct DTensorNetwork {
  /// The number and the host name by which error messages refer to each
  /// position in the mesh. Either array may be null.
  const int64_t *rankNumbers;
  const char *const *hostNames;

  void *userData;
  /// `arrive` announces this rank, and is called once. `hasArrived` sets
  /// `*result` to 1 if `peer` has announced itself, and otherwise to 0. Neither
  /// may wait for another rank.
  int32_t (*arrive)(void *userData);
  int32_t (*hasArrived)(void *userData, int64_t peer, int32_t *result);

  /// Connects to the other hosts. All ranks call it together. It and the
  /// callbacks below are called only if the world spans hosts.
  int32_t (*open)(void *userData);
  /// Each transfers one message, and blocks for as long as that takes. Messages
  /// must arrive in the order in which they were sent, and may be shorter than
  /// `capacity`. The runtime has one thread that sends and one that receives
  /// for each peer.
  int32_t (*send)(void *userData, int64_t peer, const void *data,
                  int64_t bytes);
  int32_t (*receive)(void *userData, int64_t peer, void *data,
                     int64_t capacity);
  /// Makes `send` and `receive` fail for `peer`, including calls that are in
  /// progress. It is called if `peer` does not answer when this rank leaves.
  int32_t (*cancel)(void *userData, int64_t peer);
} DTensorNetwork;

/// Like dtensorWorldCreate, but the ranks may be on any hosts. Those on other
/// hosts are reached through `*network`, which is copied. Also fails if one of
/// its callbacks is null or fails. A null `network` means that all ranks are on
/// this host.
int dtensorWorldConnect(const char *id, int64_t size, int64_t rank,
                        double timeoutSeconds, const DTensorNetwork *network,
                        DTensorWorld **world);

/// A key-value store that all ranks of one world share, such as
/// torch.distributed's store under a prefix. It must start empty. The runtime
/// puts secrets in it, so whoever can read it can join the world. Each callback
/// returns 0 on success, and may not wait for another rank.
typedef struct DTensorStore {
  /// As in DTensorNetwork.
  const int64_t *rankNumbers;
  const char *const *hostNames;

  void *userData;
  int32_t (*set)(void *userData, const char *key, const char *value);
  /// Copies the value of `key`, with its NUL, to `value`. `capacity` is enough
  /// for any value that the runtime sets. If no rank has set the key yet, it
  /// leaves `value` unchanged and returns 0.
  int32_t (*get)(void *userData, const char *key, char *value,
                 int64_t capacity);
} DTensorStore;

/// Like dtensorWorldConnect, but the runtime connects the hosts itself, over
/// TCP. The ranks exchange their addresses through `*store`, which is used only
/// during this call. $GLOO_SOCKET_IFNAME or $NCCL_SOCKET_IFNAME chooses the
/// network interface.
int dtensorWorldConnectThroughStore(const char *id, int64_t size, int64_t rank,
                                    double timeoutSeconds,
                                    const DTensorStore *store,
                                    DTensorWorld **world);

/// Returns 1 if some rank shares no memory with this one, and otherwise 0.
int dtensorWorldSpansHosts(const DTensorWorld *world);

/// Releases `world`, which may be null. The rank leaves the world once the
/// world's instances have been destroyed too. A forked child cannot use a world
/// that it inherits, and destroying it there does nothing.
void dtensorWorldDestroy(DTensorWorld *world);

// Any thread may call the next four functions, even while another thread is
// waiting for other ranks.

/// Changes the limit on waits for other ranks, including a wait that has
/// already begun. Fails unless `seconds` is positive.
int dtensorWorldSetTimeout(DTensorWorld *world, double seconds);
/// Aborts the world. This rank's later collective calls fail with `reason`,
/// which may be null, and so does every rank that waits for this one.
void dtensorWorldAbort(DTensorWorld *world, const char *reason);
/// Leaves the world. This is like an abort, but the other ranks are told that
/// this one has left, not that it has failed. No callback of the DTensorNetwork
/// runs after this returns.
void dtensorWorldLeave(DTensorWorld *world);
/// Fails if any rank has died, failed or left. It does not wait.
int dtensorWorldCheck(DTensorWorld *world);

/// Gathers `bytes` bytes from every rank's `send` into `receive`, in rank
/// order. Both are in host memory, and `receive` has room for all ranks' data.
/// Collective. If the ranks pass different lengths, the world is aborted.
int dtensorWorldAllGather(DTensorWorld *world, const void *send, void *receive,
                          int64_t bytes);

/// A message of `size` bytes, which the runtime owns.
typedef struct DTensorBytes {
  const void *data;
  int64_t size;
} DTensorBytes;

/// A rendezvous: gathers one message from every rank. Collective. Unlike in
/// dtensorWorldAllGather, the lengths may differ, so ranks can use it to find
/// out that they disagree and still go on.
///
/// `all` must have an element for each rank. Element i is set to the message of
/// rank i, which stays valid until the next call on this world or on one of its
/// instances.
int dtensorWorldMeet(DTensorWorld *world, const void *data, int64_t bytes,
                     DTensorBytes *all);

/// Loads the compiled program at `path`, and stores it in `*program`. The file
/// is copied, so it may be removed afterwards. A GPU program needs the CUDA
/// libraries here, but no device.
///
/// Fails if the file is damaged, has a format that this runtime does not read,
/// needs a CPU feature that this host lacks, or calls a function that cannot be
/// found. A program is native code, so load only those that you trust.
int dtensorProgramLoad(const char *path, DTensorProgram **program);
/// Unloads `program`, which may be null. Destroy its instances first.
void dtensorProgramDestroy(DTensorProgram *program);
/// Returns the program's manifest, which is JSON that describes its mesh,
/// arguments and results. The string lives as long as the program.
const char *dtensorProgramManifest(const DTensorProgram *program);
/// Returns the path of the library that provides entry `index` of the
/// manifest's "imports", or null if there is no such entry.
const char *dtensorProgramImportLibrary(const DTensorProgram *program,
                                        int64_t index);

/// Works out the shapes of a program that has symbolic sizes. `sizes` has a
/// value for each of the manifest's "sizes". `extents` receives the global
/// extent for each null in the manifest's shapes: first those of the arguments,
/// then those of the results.
///
/// Fails if `numSizes` or `numExtents` is not the manifest's count, or if the
/// sizes are outside their ranges or fail one of the "size_checks".
int dtensorProgramMeasure(const DTensorProgram *program, const int64_t *sizes,
                          int64_t numSizes, int64_t *extents,
                          int64_t numExtents);

/// Prepares `program` to run on this rank of `world`, and stores the result in
/// `*instance`. Collective. `program` must outlive the instance. `world` may be
/// null if the program's mesh has one rank.
///
/// Fails if the world's size is not the mesh's, if the ranks' programs have
/// different collectives, or if the current GPU cannot run a GPU program.
int dtensorInstanceCreate(const DTensorProgram *program, DTensorWorld *world,
                          DTensorInstance **instance);
/// Destroys `instance`, which may be null. It does not wait for runs that are
/// still on a GPU; they finish as usual.
void dtensorInstanceDestroy(DTensorInstance *instance);

/// Sets the function that runs the ops that the compiler has no lowering for
/// (`compute.fallback`). The handler gets the op's id, and its operands
/// followed by its results, and returns 0 on success. A run that reaches such
/// an op fails if there is no handler.
typedef int32_t (*DTensorFallbackHandler)(void *userData, int64_t id,
                                          const DTensorBuffer *buffers,
                                          int64_t numBuffers);
void dtensorInstanceSetFallbackHandler(DTensorInstance *instance,
                                       DTensorFallbackHandler handler,
                                       void *userData);

/// Sets the function that a backward calls as it begins each stage, or removes
/// it if `handler` is null. Stages lower the peak memory: the handler may free
/// the arguments whose "stage" in the manifest is `stage`, and a result with
/// that "stage" needs no memory until then.
///
/// The handler stores the addresses of those results in the `buffers` array of
/// the run, and returns 0 on success. Without a handler, all results need their
/// addresses from the start. Runs that have a handler are never replayed as
/// CUDA graphs.
typedef int32_t (*DTensorStageHandler)(void *userData, int64_t stage);
void dtensorInstanceSetStageHandler(DTensorInstance *instance,
                                    DTensorStageHandler handler,
                                    void *userData);

/// Returns the bytes of entry `index` of the manifest's "regions" for the
/// current sizes. On failure, returns -1 and sets dtensorLastError.
int64_t dtensorInstanceRegionBytes(const DTensorInstance *instance,
                                   int64_t index);

/// Gives the next run the memory for entry `index` of "regions", which must
/// have a "stage". The stage handler may free it when that stage begins, as it
/// may an argument. It has `bytes` bytes, and is aligned like a workspace. The
/// run's workspace then needs no room for the region, so call this before
/// dtensorInstanceWorkspaceBytes, and after dtensorInstanceSetSizes.
int dtensorInstanceProvideRegion(DTensorInstance *instance, int64_t index,
                                 void *memory, int64_t bytes);

/// Sets the value of each of the manifest's "sizes" for the runs that follow. A
/// program that has symbolic sizes cannot run before this call. All ranks must
/// set the same values, or the next run gives DTENSOR_DISAGREEMENT.
///
/// Fails as dtensorProgramMeasure does, or if a CPU program's workspace cannot
/// be allocated. The instance then has no sizes.
int dtensorInstanceSetSizes(DTensorInstance *instance, const int64_t *sizes,
                            int64_t numSizes);

/// Lets the runs that follow use up to `count` threads, including the calling
/// one. The default is $OMP_NUM_THREADS, or 1 if that is not set. Results have
/// the same bits for any count. Fails unless `count` is from 1 to 4096. For a
/// GPU program it does nothing.
int dtensorInstanceSetThreads(DTensorInstance *instance, int64_t count);

/// Runs the program once, and returns when it has finished. Collective.
///
/// `buffers` has the address of this rank's shard of each argument, and then of
/// each result. Each shard is dense, row-major and aligned to its element type.
/// A result may not overlap another buffer, except that one marked "in_place"
/// may have the address of the argument that it writes or extends. A GPU
/// program takes device memory, runs on the legacy default stream, and
/// allocates its own workspace.
///
/// Fails before running if a buffer is null, misaligned or overlaps another;
/// the buffers' lengths cannot be checked. Also fails if a handler does, or if
/// a check on the data does on any rank, such as that an index is in range.
int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers);

// The rest of this header is for GPU programs. An instance runs on the device
// that was current when it was created, and all instances of a world must be on
// the same device.

/// Sets the function that is called when `world` fails, or removes it if
/// `handler` is null.
///
/// A failure aborts the collectives in flight, and the work behind them on the
/// stream then runs on unreduced data. So by default, if a run from
/// dtensorInstanceEnqueue is unfinished, the runtime ends the process with
/// SIGABRT. With a handler, the process lives on. The handler is called once,
/// on another thread, before any stream is released. The caller must then
/// discard everything that depends on an unfinished run.
typedef void (*DTensorFailureHandler)(void *userData, const char *reason);
int dtensorWorldSetFailureHandler(DTensorWorld *world,
                                  DTensorFailureHandler handler,
                                  void *userData);

/// Where and how dtensorInstanceEnqueue runs a program.
typedef struct DTensorLaunch {
  /// The cudaStream_t to run on. The run is ordered like any other work on it,
  /// and handlers must put their work on it too. The caller may be capturing it
  /// into a CUDA graph, provided that all ranks do.
  void *stream;
  /// Scratch memory on the device, aligned to DTENSOR_WORKSPACE_ALIGNMENT, of
  /// at least dtensorInstanceWorkspaceBytes or its Next variant. Nothing else
  /// may use it until the stream has finished the run.
  void *workspace;
  int64_t workspaceBytes;
  /// Nonzero if f32 matmuls may round their operands to TF32.
  int64_t allowsTf32;
  /// Nonzero if the runtime may record repeated runs as CUDA graphs and replay
  /// them. That pays only if the workspace stays the same from run to run. Set
  /// NCCL_GRAPH_REGISTER=0 if an address may be mapped to other memory between
  /// two runs.
  int64_t allowsReplay;
} DTensorLaunch;

/// Returns the bytes of workspace that a launch needs for the current sizes. On
/// failure, as for a CPU program, returns -1 and sets dtensorLastError. New
/// sizes may need new cuDNN plans, which take up to a second each.
int64_t dtensorInstanceWorkspaceBytes(const DTensorInstance *instance);
/// Like dtensorInstanceWorkspaceBytes, but only for the next launch, which is
/// on the cudaStream_t `stream`. It leaves out the room for a "registered"
/// region if the world's own memory will hold that.
int64_t dtensorInstanceNextWorkspaceBytes(const DTensorInstance *instance,
                                          void *stream);

/// Enqueues a run on `launch->stream`, and returns without waiting for the
/// device. Collective. `buffers` is as for dtensorInstanceRun.
///
/// Fails for a CPU program, for wrong buffers, and for a workspace that is too
/// small or misaligned. A failure on the device is reported later, on every
/// rank, by a later enqueue in this world or by dtensorInstanceSynchronize.
int dtensorInstanceEnqueue(DTensorInstance *instance, void *const *buffers,
                           int64_t numBuffers, const DTensorLaunch *launch);

/// Waits until the cudaStream_t `stream` has finished its work. Collective.
/// Fails if a run in this world has failed on any rank.
int dtensorInstanceSynchronize(DTensorInstance *instance, void *stream);

/// Returns how many of the instance's runs were replayed, wholly or in part, as
/// CUDA graphs. Returns 0 for a CPU program.
int64_t dtensorInstanceNumReplays(const DTensorInstance *instance);

/// Between these two calls, no thread of this process records a CUDA graph for
/// `allowsReplay`. The first waits for a recording that is in progress. Put
/// them around a cudaDeviceSynchronize that may overlap another thread's run,
/// because CUDA refuses that call while any stream is being captured.
void dtensorPauseRecording(void);
void dtensorResumeRecording(void);

/// Stores in `*function` the address of the function `name` of the CUDA
/// runtime, cuBLASLt, cuDNN or NCCL, in the copy of the library that GPU
/// programs use. It is for callers that do not link those libraries. Fails if
/// the library cannot be loaded, is too old, or has no such function.
int dtensorFindCudaFunction(const char *name, void **function);

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_RUNTIME_H
