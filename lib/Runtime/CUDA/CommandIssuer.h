//===- CommandIssuer.h - Issuing commands so that they overlap --*- C++ -*-===//
//
// From sm_90 on, kernels overlap by programmatic dependent launch. A kernel
// lets the next one start at once, and then waits until the one before it has
// ended. Every kernel waits, so when one ends, all earlier ones have ended too.
//
// Until its wait, any number of earlier kernels may still be running. So a
// kernel may only read what the program never writes, such as weights, and may
// write nothing. The caller may have just written those weights, and CUDA
// defines the overlap only between two kernels. So a kernel starts early only
// if it comes straight after another that the same issuer has launched:
//
//   matmul of cuBLASLt | kernel, kernel, kernel | event | kernel, kernel
//
// Nothing that we launch overlaps across a bar.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_COMMANDISSUER_H
#define DTENSOR_LIB_RUNTIME_CUDA_COMMANDISSUER_H

#include "CUDA/Commands.h"

namespace dtensor::runtime {

class CommandIssuer {
public:
  explicit CommandIssuer(const StreamPair &streams) : streams(streams) {}

  cudaStream_t getComputeStream() const { return streams.compute; }

  void issue(const CommandList &commands, size_t index) {
    const Command &command = commands[index];
    if (command.kind == Command::Kind::Kernel) {
      auto [launch, arguments] = commands.getKernelLaunch(index);
      launch.issue(arguments, streams.compute, followsKernel);
      followsKernel |= launch.blocks > 0;
      return;
    }
    stopOverlap();
    command.issue(commands.getWords(index), command.isOnCollectiveStream
                                                ? streams.collective
                                                : streams.compute);
  }

  /// Makes the next kernel start only after all earlier work has ended. Call it
  /// whenever something else may have used the compute stream.
  void stopOverlap() { followsKernel = false; }

private:
  StreamPair streams;
  bool followsKernel = false;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_COMMANDISSUER_H
