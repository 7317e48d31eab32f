//===- Grid.cpp - A kernel's threads, as fibers ---------------------------===//

#include "Grid.h"

#include "Support/Numbers.h"

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <optional>

using namespace cuda_double;

static constexpr size_t warpSize = 32, sharedBytes = 64 << 10;

/// Saves this fiber at `from` and resumes the one at `to`. swapcontext would
/// make a system call each time.
[[gnu::naked]] static void switchFiber(void **from, void *to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

namespace {

struct alignas(16) Stack {
  /// A fiber that calls `entry`, laid out as `switchFiber` leaves one.
  void *prepare(void (*entry)()) {
    words.end()[-2] = reinterpret_cast<void *>(entry);
    return static_cast<void *>(&words.end()[-8]);
  }
  std::array<void *, 16 << 10> words;
};

struct Thread {
  enum class State { Runnable, AtBarrier, AtShuffle, Exited };
  State state = State::Runnable;
  std::unique_ptr<Stack> stack;
  void *fiber = nullptr;
  uint32_t barrierSite = 0;
  /// Whether earlier kernels may still be running, for all that it knows.
  bool isEarly = false;
  /// The operands and the result of the shuffle that this thread is waiting in.
  uint32_t mask = 0, sourceLane = 0, sent = 0, received = 0;
};
using State = Thread::State;

/// Which threads have used a byte of shared memory since the last barrier.
struct SharedUse {
  static constexpr int nobody = -1, several = -2;
  int64_t phase = -1;
  int writer = nobody, reader = nobody;
};

/// The range that one load or store in the code has touched, within one
/// allocation.
struct SiteReach {
  Range allocation, touched;
};

class Launch {
public:
  Launch(const HostKernel &kernel, dim3 grid, dim3 block,
         const uint64_t *arguments, Footprint &footprint)
      : kernel(kernel), grid(grid), block(block), arguments(arguments),
        footprint(footprint), reaches(2 * kernel.sites.size()),
        threads(block.x * block.y * block.z) {}

  void run();

  // These run on a thread's fiber.
  [[noreturn]] static void enter();
  uint32_t readRegister(hooks::Register which, uint32_t dimension) const;
  void access(uint32_t index, const void *address);
  Thread &getThread() { return threads[current]; }
  uint32_t getLane() const { return current % warpSize; }
  void suspend(State state);
  void waitForInputs() {
    getThread().isEarly = false;
    hasWaited = true;
  }
  /// Ends the launch with `refusal`. It switches fibers, since an exception
  /// cannot pass through a kernel's frames.
  [[noreturn]] void abandon(const Refusal &refusal);

private:
  void runBlock();
  void runWarp(size_t first);
  void resume(size_t index);
  bool completeShuffles(std::span<Thread> warp);
  void accessElsewhere(uint32_t index, Range range);
  void accessShared(Range range, bool isWrite);
  SiteReach &getReach(uint32_t index, bool isEarly) {
    return reaches[2 * index + isEarly];
  }
  void flush(uint32_t index, bool isEarly);
  std::string describeThread() const {
    return concat("thread ", current, " of block ", blockIndex, " of ",
                  kernel.name);
  }

  const HostKernel &kernel;
  dim3 grid, block;
  const uint64_t *arguments;
  Footprint &footprint;
  /// Two for each site, since accesses before a thread's wait are kept apart.
  std::vector<SiteReach> reaches;
  bool hasWaited = false;
  std::vector<Thread> threads;
  uint64_t blockIndex = 0;
  size_t current = 0;
  void *scheduler = nullptr;
  std::optional<Refusal> fault;
};

} // namespace

// The double's lock lets one kernel run at a time.
static Launch *launch = nullptr;
/// Counts blocks and barriers, so that older uses of shared memory can be told
/// from those that may race.
static int64_t phase = 0;

static std::vector<std::unique_ptr<Stack>> &getSpareStacks() {
  return getGlobal<std::vector<std::unique_ptr<Stack>>>();
}

std::span<std::byte> cuda_double::getSharedMemory() {
  alignas(256) static std::array<std::byte, sharedBytes> memory;
  return memory;
}

/// Visits [0, count) from a random start, in a random direction.
template <typename Body>
static void inSeededOrder(uint64_t count, Body body) {
  uint64_t draw = getRandom()(), start = draw / 2 % count;
  for (uint64_t i = 0; i < count; ++i)
    body((start + (draw % 2 ? i : count - i)) % count);
}

void Launch::run() {
  inSeededOrder(uint64_t{grid.x} * grid.y * grid.z, [&](uint64_t index) {
    blockIndex = index;
    runBlock();
  });
  for (uint32_t index = 0; index < kernel.sites.size(); ++index)
    for (bool isEarly : {false, true})
      flush(index, isEarly);
  // The next kernel waits only for this one, which must pass the wait on.
  require(hasWaited || !footprint.beforeWait, cudaErrorLaunchFailure,
          kernel.name, " starts early, but never waits for its inputs");
}

void Launch::runBlock() {
  for (Range variable : kernel.sharedVariables)
    std::fill_n(variable.as<uint8_t>(), variable.end - variable.begin, 0xff);
  for (Thread &thread : threads)
    thread.isEarly = footprint.beforeWait != nullptr;
  while (true) {
    ++phase;
    for (Thread &thread : threads)
      thread.state = State::Runnable;
    inSeededOrder((threads.size() + warpSize - 1) / warpSize,
                  [&](uint64_t warp) { runWarp(warp * warpSize); });
    auto waiting = std::ranges::find(threads, State::AtBarrier, &Thread::state);
    if (waiting == threads.end())
      return;
    for (current = 0; current < threads.size(); ++current)
      if (getThread().state != State::AtBarrier ||
          getThread().barrierSite != waiting->barrierSite)
        refuse(cudaErrorLaunchFailure, describeThread(),
               " diverges: it does not reach the barrier that thread ",
               waiting - threads.begin(), " waits at");
  }
}

void Launch::runWarp(size_t first) {
  std::span<Thread> warp(&threads[first],
                         std::min(warpSize, threads.size() - first));
  do
    inSeededOrder(warp.size(), [&](uint64_t lane) {
      if (warp[lane].state == State::Runnable)
        resume(first + lane);
    });
  while (completeShuffles(warp));
  auto stuck = std::ranges::find(warp, State::AtShuffle, &Thread::state);
  if (stuck == warp.end())
    return;
  current = first + (stuck - warp.begin());
  refuse(cudaErrorLaunchFailure, describeThread(),
         " diverges: a lane that its shuffle names does not take part");
}

bool Launch::completeShuffles(std::span<Thread> warp) {
  auto waiting = std::ranges::find(warp, State::AtShuffle, &Thread::state);
  for (; waiting != warp.end(); ++waiting) {
    uint32_t mask = waiting->mask, present = 0;
    for (size_t lane = 0; lane < warp.size(); ++lane)
      if (warp[lane].state == State::AtShuffle && warp[lane].mask == mask)
        present |= 1U << lane;
    if (!present || present != mask)
      continue;
    for (size_t lane = 0; lane < warp.size(); ++lane) {
      if (!(mask >> lane & 1))
        continue;
      uint32_t source = warp[lane].sourceLane;
      // PTX leaves the value from a lane outside the mask undefined.
      warp[lane].received = mask >> source & 1 ? warp[source].sent : ~0U;
      warp[lane].state = State::Runnable;
    }
    return true;
  }
  return false;
}

void Launch::resume(size_t index) {
  current = index;
  Thread &thread = getThread();
  auto &spare = getSpareStacks();
  if (!thread.stack) {
    if (spare.empty())
      spare.push_back(std::make_unique_for_overwrite<Stack>());
    thread.stack = std::move(spare.back());
    spare.pop_back();
    thread.fiber = thread.stack->prepare(enter);
  }
  switchFiber(&scheduler, thread.fiber);
  if (fault)
    throw Refusal(fault->status, concat(describeThread(), fault->what()));
  if (thread.state == State::Exited)
    spare.push_back(std::move(thread.stack));
}

void Launch::enter() {
  launch->kernel.entry(launch->arguments);
  launch->suspend(State::Exited);
  std::abort();
}

void Launch::suspend(State state) {
  getThread().state = state;
  switchFiber(&getThread().fiber, scheduler);
}

void Launch::abandon(const Refusal &refusal) {
  fault = refusal;
  suspend(State::Exited);
  std::abort();
}

uint32_t Launch::readRegister(hooks::Register which, uint32_t dimension) const {
  using enum hooks::Register;
  dim3 shape = which == ThreadId || which == BlockSize ? block : grid;
  std::array<uint32_t, 3> sizes = {shape.x, shape.y, shape.z};
  if (which == BlockSize || which == GridSize)
    return sizes[dimension];
  uint64_t flat = which == ThreadId ? current : blockIndex;
  for (uint32_t earlier = 0; earlier < dimension; ++earlier)
    flat /= sizes[earlier];
  return flat % sizes[dimension];
}

void Launch::access(uint32_t index, const void *address) {
  const AccessSite &site = kernel.sites[index];
  Range range(address, site.bytes);
  if (range.begin & (site.alignment - 1))
    abandon({cudaErrorMisalignedAddress,
             concat(" touches ", range, ", which is not aligned to ",
                    site.alignment)});
  auto &[allocation, touched] = getReach(index, getThread().isEarly);
  if (allocation.contains(range)) {
    touched.begin = std::min(touched.begin, range.begin);
    touched.end = std::max(touched.end, range.end);
    return;
  }
  std::optional<Refusal> refusal;
  try {
    return accessElsewhere(index, range);
  } catch (const Refusal &caught) {
    refusal = caught;
  }
  abandon(*refusal);
}

void Launch::accessElsewhere(uint32_t index, Range range) {
  for (Range variable : kernel.sharedVariables)
    if (variable.contains(range))
      return accessShared(range, kernel.sites[index].isWrite);
  if (Range(getThread().stack.get(), sizeof(Stack)).contains(range))
    return;
  require(!Range(getSharedMemory().data(), sharedBytes).overlaps(range),
          cudaErrorIllegalAddress, " goes out of bounds in shared memory");
  flush(index, getThread().isEarly);
  getReach(index, getThread().isEarly) = {getGlobal<Memory>().find(range, ""),
                                          range};
}

void Launch::accessShared(Range range, bool isWrite) {
  static std::array<SharedUse, sharedBytes> uses;
  auto base = reinterpret_cast<uintptr_t>(getSharedMemory().data());
  int self = static_cast<int>(current);
  auto isOther = [&](int user) {
    return user != SharedUse::nobody && user != self;
  };
  for (uintptr_t at = range.begin; at < range.end; ++at) {
    SharedUse &use = uses[at - base];
    if (use.phase != phase)
      use = {phase};
    require(!isOther(use.writer) && !(isWrite && isOther(use.reader)),
            cudaErrorLaunchFailure,
            " races in shared memory: another thread uses the same bytes, "
            "with no barrier between");
    if (isWrite)
      use.writer = self;
    else
      use.reader = isOther(use.reader) ? SharedUse::several : self;
  }
}

void Launch::flush(uint32_t index, bool isEarly) {
  Range touched = getReach(index, isEarly).touched;
  footprint.add(touched, kernel.sites[index].isWrite, kernel.name);
  if ((isEarly || kernel.sites[index].ignoresWait) && footprint.beforeWait)
    footprint.beforeWait->add(touched, kernel.sites[index].isWrite,
                              kernel.name);
}

void cuda_double::runGrid(const HostKernel &kernel, dim3 grid, dim3 block,
                          const uint64_t *arguments, Footprint &footprint) {
  auto running =
      std::make_unique<Launch>(kernel, grid, block, arguments, footprint);
  launch = running.get();
  launch->run();
}

uint32_t hooks::readRegister(Register which, uint32_t dimension) {
  return launch->readRegister(which, dimension);
}

void hooks::access(uint32_t site, const void *address) {
  launch->access(site, address);
}

void hooks::barrier(uint32_t site) {
  launch->getThread().barrierSite = site;
  launch->suspend(State::AtBarrier);
}

uint32_t hooks::shuffle(Shuffle mode, uint32_t mask, uint32_t a, uint32_t b,
                        uint32_t c) {
  int lane = launch->getLane(), offset = b % warpSize;
  int segment = c >> 8 & 31, first = lane & segment;
  int limit = first | (c & 31 & ~segment);
  int source = lane ^ offset;
  if (mode == Shuffle::Index)
    source = first | (offset & ~segment);
  else if (mode != Shuffle::Butterfly)
    source = mode == Shuffle::Up ? lane - offset : lane + offset;
  bool isInRange = mode == Shuffle::Up ? source >= limit : source <= limit;

  Thread &thread = launch->getThread();
  thread.mask = mask;
  thread.sourceLane = isInRange ? source : lane;
  thread.sent = a;
  launch->suspend(State::AtShuffle);
  return thread.received;
}

void hooks::waitForInputs() { launch->waitForInputs(); }

void hooks::multiplyMatrices(uint32_t isBFloat, uint32_t *fragments) {
  // Only one warp runs at a time, and it does not stop between two shuffles.
  static std::array<const uint32_t *, warpSize> ofLane;
  auto waitForWarp = [] { shuffle(Shuffle::Butterfly, ~0U, 0, 0, 31); };
  uint32_t lane = launch->getLane();
  ofLane[lane] = fragments;
  waitForWarp();
  // Four lanes share a row of A or a column of B. Each has two of the terms 0
  // to 7 in the word `first`, and two of the terms 8 to 15 in the word
  // `second`.
  auto get = [&](uint32_t line, uint32_t term, uint32_t first,
                 uint32_t second) -> double {
    uint32_t word = ofLane[line * 4 + term % 8 / 2][term < 8 ? first : second];
    auto bits = static_cast<uint16_t>(word >> term % 2 * 16);
    using dtensor::runtime::BFloat16, dtensor::runtime::Float16;
    return isBFloat ? static_cast<float>(std::bit_cast<BFloat16>(bits))
                    : static_cast<float>(std::bit_cast<Float16>(bits));
  };
  for (uint32_t index = 0; index < 4; ++index) {
    uint32_t isHigh = index / 2, column = lane % 4 * 2 + index % 2;
    double sum = std::bit_cast<float>(fragments[6 + index]);
    for (uint32_t term = 0; term < 16; ++term)
      sum += get(lane / 4, term, isHigh, isHigh + 2) * get(column, term, 4, 5);
    fragments[6 + index] = std::bit_cast<uint32_t>(static_cast<float>(sum));
  }
  waitForWarp();
}

void hooks::trap() {
  launch->abandon({cudaErrorAssert, " fails an assertion"});
}
