//===- Convolution.cpp - Convolutions through cuDNN -----------------------===//
//
// A plan for less aligned tensors would add its terms in another order. So a
// misaligned tensor goes through scratch memory, and replicas get the same bits
// wherever their buffers lie.
//
//===----------------------------------------------------------------------===//

#include "CUDA/Libraries/Convolution.h"

using namespace dtensor::runtime;

static constexpr uintptr_t alignment = 16;

static int64_t getVolume(const int64_t (&sizes)[3]) {
  return sizes[0] * sizes[1] * sizes[2];
}

void dtensor::runtime::convolve(Queue &queue, const DTensorConvolution &call) {
  // These are indexed by DTensorConvolutionResult.
  const std::array given = {call.image, call.weight, call.output};
  const std::array counts = {
      call.batch * call.groups * call.inputChannels * getVolume(call.sizes),
      call.groups * call.outputChannels * call.inputChannels *
          getVolume(call.window),
      call.batch * call.groups * call.outputChannels * getVolume(call.stops)};
  auto result = static_cast<size_t>(call.computes);
  // A null source stands for zeros.
  auto copy = [&](void *source, void *target, int64_t count) {
    queue.launch(Kernel::CopyHeads, countBlocks(ceilDiv(count, 8)),
                 kernels::CopyHeads{{source, {}},
                                    {target, {}},
                                    call.elementType,
                                    call.elementType,
                                    {1, 1, 1, count},
                                    source ? 1 : 0});
  };
  if (std::ranges::min(counts) == 0)
    return copy(nullptr, given[result], counts[result]);

  cudnn::Convolution problem{call, queue.getFrame().allowsTf32 != 0};
  problem.call.image = problem.call.weight = problem.call.output = nullptr;
  CudnnCall cudnn{queue.getLibraries().getPlan(problem), {}, nullptr};
  DeviceScratch scratch(queue);
  cudnn.workspace =
      scratch.take(Libraries::getCudnn().getWorkspaceBytes(cudnn.plan));
  for (size_t index = 0; index < given.size(); ++index) {
    // Reserve room in any case, since the run that measures has aligned
    // addresses.
    void *room = scratch.take(counts[index] * getFloatBytes(call.elementType));
    bool isAligned = reinterpret_cast<uintptr_t>(given[index]) % alignment == 0;
    cudnn.addresses[index] = isAligned ? given[index] : room;
  }
  if (!scratch.fits())
    fail("there is no scratch memory for a convolution");

  for (size_t index = 0; index < given.size(); ++index)
    if (index != result && cudnn.addresses[index] != given[index])
      copy(given[index], cudnn.addresses[index], counts[index]);
  queue.push(cudnn);
  if (cudnn.addresses[result] != given[result])
    copy(cudnn.addresses[result], given[result], counts[result]);
}
