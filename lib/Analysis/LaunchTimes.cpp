//===- LaunchTimes.cpp - How long a GPU's launches take -------------------===//

#include "dtensor/Analysis/LaunchTimes.h"

using namespace mlir::dtensor;

/// The fixed seconds of a kernel launch in a CUDA graph.
static constexpr double kernelLaunch = 1.1e-6;

namespace {

class Estimator {
public:
  Estimator(const CountedLaunch &launch, const CostModel &model)
      : launch(launch), model(model) {}

  double getMatmulSeconds() const;
  double getSkinnySeconds() const;
  double getAttentionSeconds() const;
  double getKernelSeconds() const;

private:
  bool has(llvm::StringRef key) const { return launch.counts.contains(key); }
  double get(llvm::StringRef key, double otherwise = 0) const {
    return has(key) ? static_cast<double>(launch.counts.lookup(key))
                    : otherwise;
  }
  /// The time of the launch's work at that `share` of a large matmul's speed.
  double getWorkSeconds(double share) const {
    return model.getMatmulSeconds(get("Flops") / share, get("Bytes"),
                                  launch.elementBytes);
  }
  double getMatmulCallSeconds() const;

  const CountedLaunch &launch;
  const CostModel &model;
};

} // namespace

static bool decodes(const CountedLaunch &launch) {
  return launch.name == "attention" && launch.counts.lookup("Queries") == 1;
}

static bool isOurKernel(const CountedLaunch &launch) {
  return launch.counts.contains("Threads") || decodes(launch);
}

double Estimator::getMatmulCallSeconds() const {
  constexpr double call = 4.5e-6, splitCall = 7e-6, sideBySideCalls = 9e-6;
  if (has("Together"))
    return sideBySideCalls / get("Together");
  // cuBLASLt splits a long sum that has a small result.
  bool splits =
      get("K") >= 2048 && get("M") <= 128 && get("Batch") * get("N") <= 1024;
  // A kernel writes the addresses of a batch first.
  double addresses = launch.name == "matmul_batch" ? kernelLaunch : 0;
  return addresses + (splits ? splitCall : call);
}

double Estimator::getMatmulSeconds() const {
  // CUTLASS's grouped GEMM is slower if the groups divide the contracted
  // dimension, as for a weight's gradient, than if they divide the rows.
  constexpr double groupedRowsShare = 0.62, groupedTermsShare = 0.41;
  // This is a guess, since cuDNN's were timed only with transposes.
  constexpr double convolutionShare = 0.5;
  double share = launch.name == "convolution" ? convolutionShare : 1;
  if (has("Groups"))
    share = get("GroupsRows") != 0 ? groupedRowsShare : groupedTermsShare;
  return getMatmulCallSeconds() + getWorkSeconds(share);
}

/// The constants are fitted to a hand-written decoding step, whose methods our
/// kernels follow.
double Estimator::getSkinnySeconds() const {
  constexpr double fixed = 3.9e-6, bestShare = 0.935, lossPerToken = 0.011;
  // A grouped matmul has no "M". Most of its groups that have rows have one.
  double share = bestShare - lossPerToken * (get("M", 1) - 1);
  return fixed + model.getMemorySeconds(get("Bytes") / share);
}

double Estimator::getAttentionSeconds() const {
  constexpr double call = 7e-6, decodingLaunch = 5.6e-6;
  struct Shares {
    double forward, backward;
  };
  // These are cuDNN's.
  constexpr Shares unmasked = {0.589, 0.394}, masked = {0.451, 0.339},
                   causalAndMasked = {0.304, 0.215};
  Shares shares = get("Causal") != 0 ? causalAndMasked : masked;
  if (get("Masked") == 0)
    shares = unmasked;
  return (decodes(launch) ? decodingLaunch : call) +
         getWorkSeconds(launch.name == "attention_backward" ? shares.backward
                                                            : shares.forward);
}

double Estimator::getKernelSeconds() const {
  constexpr double usualShare = 0.8, untiledTransposeShare = 0.25;
  // The scalar ops a second of the device, and of one thread, whose ops depend
  // on each other.
  constexpr double deviceRate = 15e12, threadRate = 0.25e9;
  constexpr double residentThreads = 132 * 2048, widestLoad = 16,
                   loadLatency = 0.5e-6;

  bool isStrided = launch.name.starts_with("transpose") && !has("Tile");
  double memory = model.getMemorySeconds(
      get("Bytes") / (isStrided ? untiledTransposeShare : usualShare));
  double rate = deviceRate;
  if (double threads = get("Threads"); threads > 0) {
    // Few threads, or narrow loads, keep too little in flight to hide the
    // memory's latency.
    double load = get("Lanes", 1) * get("Loads", 1) *
                  static_cast<double>(launch.elementBytes);
    double inFlight =
        std::min(threads * std::max(load, widestLoad), residentThreads * load);
    rate = std::min(rate, threads * threadRate);
    memory = std::max(memory, get("Bytes") / inFlight * loadLatency);
  }
  // CUB clears its counters and launches a kernel for each pass, after three
  // launches to count.
  double launches = has("Passes") ? 3 + 2 * get("Passes") : 1;
  return launches * kernelLaunch + std::max(get("Ops") / rate, memory);
}

double mlir::dtensor::estimateSeconds(const CountedLaunch &launch,
                                      const CountedLaunch *previous,
                                      const CostModel &model) {
  Estimator estimator(launch, model);
  // Other kernels start early too, but what that saves them has not been timed.
  constexpr double earlyStart = 1e-6;
  double saved = previous && isOurKernel(*previous) && isOurKernel(launch)
                     ? earlyStart
                     : 0;
  if (launch.kind == "attention")
    return estimator.getAttentionSeconds() - saved;
  if (launch.kind != "matmul")
    return estimator.getKernelSeconds();
  return isOurKernel(launch) ? estimator.getSkinnySeconds() - saved
                             : estimator.getMatmulSeconds();
}
