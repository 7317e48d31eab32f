//===- Grid.cpp - A kernel's threads, as fibers ---------------------------===//

#include "Grid.h"

#include "Peers/Links.h"
#include "Peers/Turns.h"
#include "Peers/Watch.h"
#include "Support/Numbers.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <numeric>
#include <optional>

using namespace cuda_double;

static constexpr size_t warpSize = 32, sharedBytes = 64 << 10;
/// One for each multiprocessor that the double reports.
static constexpr size_t maxResidentBlocks = 4;
/// A thread that polls in vain is not run, so it would never give up. So this
/// often, one of them spins: until it reads the host's memory, or for at most
/// `maxSpins` loads.
static constexpr std::chrono::milliseconds spinPeriod(4);
static constexpr int maxSpins = 1 << 16;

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
  enum class State { Runnable, AtBarrier, AtShuffle, Polling, Exited };
  State state = State::Runnable;
  std::unique_ptr<Stack> stack;
  void *fiber = nullptr;
  uint32_t barrierSite = 0;
  /// Whether earlier kernels may still be running, for all that it knows.
  bool isEarly = false;
  /// The operands and the result of the shuffle that this thread is waiting in.
  uint32_t mask = 0, sourceLane = 0, sent = 0, received = 0;
  std::unique_ptr<Watch> watch;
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
  void include(Range range) {
    touched.begin = std::min(touched.begin, range.begin);
    touched.end = std::max(touched.end, range.end);
  }

  Range allocation, touched;
};

/// The same for all system atomics of one kind, whose sites often go round the
/// memory of several ranks.
struct AtomicReach : SiteReach {
  bool isWrite, isEarly;
  bool isOnPeer, isOnHost;
};

struct Block {
  uint64_t index;
  std::vector<Thread> threads;
  /// The value of `numPhases` at its start or its last barrier.
  int64_t phase;
  /// Its shared variables, while another block runs.
  std::vector<std::byte> saved = {};
};

/// [0, count) from a random start, in a random direction.
class SeededOrder {
public:
  explicit SeededOrder(uint64_t count) : count(count), draw(getRandom()()) {}
  uint64_t operator[](uint64_t i) const {
    return (draw / 2 % count + (draw % 2 ? i : count - i)) % count;
  }
  uint64_t size() const { return count; }

private:
  uint64_t count, draw;
};

class Launch : LaunchConfig {
public:
  Launch(LaunchConfig config, Footprint &footprint);

  Progress advance();

  // These run on a thread's fiber.
  [[noreturn]] static void enter();
  uint32_t readRegister(hooks::Register which, uint32_t dimension) const;
  void access(uint32_t index, const void *address);
  void observe(uint32_t index, const void *address);
  void store(Store store);
  void fence() { links.deliverAll(); }
  Thread &getThread() { return running->threads[current]; }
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
  bool admitBlock();
  bool runBlocks();
  bool spinOneThread();
  void finish();
  /// Runs `body` with the shared memory of `block` in place.
  template <typename Body>
  bool within(Block &block, Body body);
  // These three return whether any thread has run.
  bool runBlock();
  bool runWarp(size_t first);
  bool resume(size_t index);
  bool completeShuffles(std::span<Thread> warp);
  void accessElsewhere(uint32_t index, Range range);
  void accessShared(Range range, bool isWrite);
  SiteReach &getReach(uint32_t index, bool isEarly) {
    return reaches[2 * index + isEarly];
  }
  AtomicReach *findAtomicReach(Range range, bool isWrite);
  void flush(uint32_t index, bool isEarly);
  std::string describeThread() const {
    return concat("thread ", current, " of block ", running->index, " of ",
                  kernel->name);
  }

  Footprint &footprint;
  /// Two for each site, since accesses before a thread's wait are kept apart.
  std::vector<SiteReach> reaches;
  std::vector<AtomicReach> atomicReaches;
  bool hasWaited = false;
  /// Only a kernel with atomics can tell how its threads are interleaved.
  bool interleaves;
  Links links;
  SeededOrder order;
  uint64_t numAdmitted = 0;
  size_t maxResidents;
  std::vector<Block> residents;
  /// When a thread last advanced or spun, and how many more loads it may spin.
  std::chrono::steady_clock::time_point lastRun;
  int spinsLeft = 0;

  Block *running = nullptr;
  size_t current = 0;
  void *scheduler = nullptr;
  std::optional<Refusal> fault;
};

} // namespace

// The double's lock lets one kernel run at a time.
static Launch *launch = nullptr;
/// Counts blocks and barriers, so that older uses of shared memory can be told
/// from those that may race.
static int64_t numPhases = 0;

static std::vector<std::unique_ptr<Stack>> &getSpareStacks() {
  return getGlobal<std::vector<std::unique_ptr<Stack>>>();
}

std::span<std::byte> cuda_double::getSharedMemory() {
  alignas(256) static std::array<std::byte, sharedBytes> memory;
  return memory;
}

template <typename Body>
static void inSeededOrder(uint64_t count, Body body) {
  SeededOrder order(count);
  for (uint64_t i = 0; i < count; ++i)
    body(order[i]);
}

static bool hasEnded(const Block &block) {
  return std::ranges::all_of(block.threads, [](const Thread &thread) {
    return thread.state == State::Exited;
  });
}

/// Whether the thread will go on without the others of its block.
static bool isUnderway(const Thread &thread) {
  return thread.state == State::Runnable || thread.state == State::Polling;
}

Launch::Launch(LaunchConfig config, Footprint &footprint)
    : LaunchConfig(std::move(config)), footprint(footprint),
      reaches(2 * kernel->sites.size()),
      interleaves(getGlobal<Turns>().isActive() &&
                  std::ranges::any_of(kernel->sites, &AccessSite::isAtomic)),
      links(interleaves), order(uint64_t{grid.x} * grid.y * grid.z),
      maxResidents(interleaves ? 1 + getRandom()() % maxResidentBlocks
                               : maxResidentBlocks) {}

Progress Launch::advance() {
  launch = this;
  // The host may have freed memory since the kernel last ran.
  for (const AtomicReach &reach : atomicReaches)
    getGlobal<Memory>().find(reach.touched, kernel->name);
  bool hasAdvanced = false;
  if (interleaves) {
    while (admitBlock())
      continue;
    hasAdvanced = runBlocks();
    if (!links.isEmpty() && (!hasAdvanced || getRandom()() % 4 == 0)) {
      links.deliverSome();
      // The other ranks should see that some stores have come and others not.
      if (!links.isEmpty())
        getGlobal<Turns>().giveWay();
      hasAdvanced = true;
    }
  } else {
    while (runBlocks() || admitBlock())
      hasAdvanced = true;
  }
  if (residents.empty() && numAdmitted == order.size() && links.isEmpty()) {
    finish();
    return Progress::Ends;
  }
  auto now = std::chrono::steady_clock::now();
  if (hasAdvanced) {
    lastRun = now;
    return Progress::Advances;
  }
  if (!interleaves && now - lastRun < spinPeriod)
    return Progress::Polls;
  // If one thread gives up, the others need not wait to do so too.
  if (spinOneThread()) {
    while (runBlocks() || admitBlock() || spinOneThread())
      continue;
    return Progress::Advances;
  }
  lastRun = now;
  return Progress::Polls;
}

bool Launch::admitBlock() {
  if (numAdmitted == order.size() || residents.size() == maxResidents)
    return false;
  residents.push_back({order[numAdmitted++],
                       std::vector<Thread>(size_t{block.x} * block.y * block.z),
                       ++numPhases});
  for (Thread &thread : residents.back().threads)
    thread.isEarly = footprint.beforeWait != nullptr;
  return true;
}

template <typename Body>
bool Launch::within(Block &block, Body body) {
  running = &block;
  const std::byte *saved = block.saved.data();
  for (Range variable : kernel->sharedVariables) {
    size_t bytes = variable.end - variable.begin;
    if (block.saved.empty())
      std::fill_n(variable.as<uint8_t>(), bytes, 0xff);
    else
      std::copy_n(std::exchange(saved, saved + bytes), bytes,
                  variable.as<std::byte>());
  }
  bool result = body();
  block.saved.clear();
  if (hasEnded(block))
    residents.erase(residents.begin() + (&block - residents.data()));
  else
    for (Range variable : kernel->sharedVariables)
      block.saved.insert(block.saved.end(), variable.as<std::byte>(),
                         variable.as<std::byte>() +
                             (variable.end - variable.begin));
  return result;
}

/// Runs one of the resident blocks, and returns false if none can go on.
bool Launch::runBlocks() {
  SeededOrder blocks(residents.size());
  for (uint64_t i = 0; i < blocks.size(); ++i)
    if (within(residents[blocks[i]], [&] { return runBlock(); }))
      return true;
  return false;
}

/// Returns whether the thread has stopped waiting for what it polled.
bool Launch::spinOneThread() {
  if (residents.empty())
    return false;
  return within(residents[getRandom()() % residents.size()], [&] {
    SeededOrder threads(running->threads.size());
    for (uint64_t i = 0; i < threads.size(); ++i) {
      Thread &thread = running->threads[threads[i]];
      if (thread.state != State::Polling)
        continue;
      Range polled = thread.watch->getFirst();
      thread.state = State::Runnable;
      spinsLeft = maxSpins;
      // Its loop may have a barrier or a shuffle.
      while (runBlock())
        continue;
      spinsLeft = 0;
      return thread.state != State::Polling || !thread.watch->includes(polled);
    }
    return false;
  });
}

void Launch::finish() {
  count("peerStores", links.getNumSent());
  for (uint32_t index = 0; index < kernel->sites.size(); ++index)
    for (bool isEarly : {false, true})
      flush(index, isEarly);
  for (const AtomicReach &reach : atomicReaches) {
    footprint.add(reach.touched, reach.isWrite, kernel->name,
                  /*isSystemAtomic=*/true);
    if (reach.isEarly)
      footprint.beforeWait->add(reach.touched, reach.isWrite, kernel->name,
                                /*isSystemAtomic=*/true);
  }
  // The next kernel waits only for this one, which must pass the wait on.
  require(hasWaited || !footprint.beforeWait, cudaErrorLaunchFailure,
          kernel->name, " starts early, but never waits for its inputs");
}

bool Launch::runBlock() {
  std::vector<Thread> &threads = running->threads;
  bool hasRun = false;
  while (true) {
    inSeededOrder((threads.size() + warpSize - 1) / warpSize,
                  [&](uint64_t warp) { hasRun |= runWarp(warp * warpSize); });
    auto waiting = std::ranges::find(threads, State::AtBarrier, &Thread::state);
    if (waiting == threads.end() || std::ranges::any_of(threads, isUnderway))
      return hasRun;
    for (current = 0; current < threads.size(); ++current)
      if (getThread().state != State::AtBarrier ||
          getThread().barrierSite != waiting->barrierSite)
        refuse(cudaErrorLaunchFailure, describeThread(),
               " diverges: it does not reach the barrier that thread ",
               waiting - threads.begin(), " waits at");
    running->phase = ++numPhases;
    for (Thread &thread : threads)
      thread.state = State::Runnable;
    if (interleaves)
      return true;
  }
}

bool Launch::runWarp(size_t first) {
  std::vector<Thread> &threads = running->threads;
  std::span<Thread> warp(&threads[first],
                         std::min(warpSize, threads.size() - first));
  bool hasRun = false;
  do
    inSeededOrder(warp.size(),
                  [&](uint64_t lane) { hasRun |= resume(first + lane); });
  while (completeShuffles(warp));
  auto stuck = std::ranges::find(warp, State::AtShuffle, &Thread::state);
  if (stuck == warp.end() || std::ranges::any_of(warp, isUnderway))
    return hasRun;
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

bool Launch::resume(size_t index) {
  current = index;
  Thread &thread = getThread();
  if (thread.state != State::Runnable &&
      !(thread.state == State::Polling && thread.watch->hasChanged()))
    return false;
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
  return true;
}

void Launch::enter() {
  launch->kernel->entry(launch->arguments.data());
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
  uint64_t flat = which == ThreadId ? current : running->index;
  for (uint32_t earlier = 0; earlier < dimension; ++earlier)
    flat /= sizes[earlier];
  return flat % sizes[dimension];
}

void Launch::access(uint32_t index, const void *address) {
  const AccessSite &site = kernel->sites[index];
  Range range(address, site.bytes);
  if (range.begin & (site.alignment - 1))
    abandon({cudaErrorMisalignedAddress,
             concat(" touches ", range, ", which is not aligned to ",
                    site.alignment)});
  if (SiteReach &reach = getReach(index, getThread().isEarly);
      reach.allocation.contains(range))
    return reach.include(range);
  if (AtomicReach *reach =
          site.isSystemAtomic ? findAtomicReach(range, site.isWrite) : nullptr)
    return reach->include(range);
  std::optional<Refusal> refusal;
  try {
    return accessElsewhere(index, range);
  } catch (const Refusal &caught) {
    refusal = caught;
  }
  abandon(*refusal);
}

AtomicReach *Launch::findAtomicReach(Range range, bool isWrite) {
  for (AtomicReach &reach : atomicReaches)
    if (reach.allocation.contains(range) && reach.isWrite == isWrite &&
        reach.isEarly == getThread().isEarly)
      return &reach;
  return nullptr;
}

void Launch::observe(uint32_t index, const void *address) {
  const AccessSite &site = kernel->sites[index];
  Range range(address, site.bytes);
  if (spinsLeft > 0) {
    const AtomicReach *reach = findAtomicReach(range, site.isWrite);
    spinsLeft = reach && reach->isOnHost ? 0 : spinsLeft - 1;
  }
  std::unique_ptr<Watch> &watch = getThread().watch;
  if (!watch)
    watch = std::make_unique<Watch>();
  if (watch->isRepeated(range)) {
    if (spinsLeft > 0)
      return;
    suspend(State::Polling);
    if (watch->hasChanged())
      watch->noteChange();
  } else if (interleaves && spinsLeft == 0 && !watch->isGoingRound() &&
             getRandom()() % 4 == 0) {
    suspend(State::Runnable);
  }
}

void Launch::store(Store store) {
  const AtomicReach *reach = findAtomicReach(store.range, /*isWrite=*/true);
  if (reach && reach->isOnPeer)
    links.send(store);
  else
    store.perform();
}

void Launch::accessElsewhere(uint32_t index, Range range) {
  const AccessSite &site = kernel->sites[index];
  for (Range variable : kernel->sharedVariables)
    if (variable.contains(range))
      return site.isAtomic ? void() : accessShared(range, site.isWrite);
  if (Range(getThread().stack.get(), sizeof(Stack)).contains(range))
    return;
  require(!Range(getSharedMemory().data(), sharedBytes).overlaps(range),
          cudaErrorIllegalAddress, " goes out of bounds in shared memory");
  const Memory::Allocation &found =
      getGlobal<Memory>().findFrom(device, range, "");
  bool isEarly = getThread().isEarly;
  if (site.isSystemAtomic) {
    bool isOnPeer = found.kind == Memory::Kind::Opened ||
                    (found.isOnDevice() && found.device != device);
    return atomicReaches.push_back({{found.range, range},
                                    site.isWrite,
                                    isEarly,
                                    isOnPeer,
                                    found.kind == Memory::Kind::Pinned});
  }
  flush(index, isEarly);
  getReach(index, isEarly) = {found.range, range};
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
    if (use.phase != running->phase)
      use = {running->phase};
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
  footprint.add(touched, kernel->sites[index].isWrite, kernel->name);
  if ((isEarly || kernel->sites[index].ignoresWait) && footprint.beforeWait)
    footprint.beforeWait->add(touched, kernel->sites[index].isWrite,
                              kernel->name);
}

Work::Poll cuda_double::startGrid(LaunchConfig config, Footprint &footprint) {
  auto started = std::make_shared<Launch>(std::move(config), footprint);
  return [started] { return started->advance(); };
}

uint32_t hooks::readRegister(Register which, uint32_t dimension) {
  return launch->readRegister(which, dimension);
}

void hooks::access(uint32_t site, const void *address) {
  launch->access(site, address);
}

void hooks::observe(uint32_t site, const void *address) {
  launch->observe(site, address);
}

void hooks::store(void *address, uint32_t bytes, uint64_t value) {
  launch->store({{address, bytes}, value});
}

void hooks::fence() { launch->fence(); }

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
