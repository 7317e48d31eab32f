//===- Launcher.cpp - Kernels, and the ops that launch them ---------------===//

#include "GPU/Launcher.h"

#include "Outline/LaunchWork.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;
using NVVM::NVVMDialect;

/// The shared memory that a kernel may declare.
static constexpr int64_t maxSharedBytes = 48 << 10;

Block *Launcher::getDeviceCode() {
  if (!deviceCode) {
    OpBuilder builder = OpBuilder::atBlockEnd(module.getBody());
    module->setAttr(gpu::GPUDialect::getContainerModuleAttrName(),
                    builder.getUnitAttr());
    deviceCode = gpu::GPUModuleOp::create(builder, module.getLoc(),
                                          "dtensor_device_code",
                                          builder.getArrayAttr(targets))
                     .getBody();
  }
  return deviceCode;
}

LLVM::GlobalOp Launcher::getSharedMemory(int64_t bytes) {
  LLVM::GlobalOp &memory = sharedMemories[bytes];
  if (!memory) {
    OpBuilder front = OpBuilder::atBlockBegin(getDeviceCode());
    memory = LLVM::GlobalOp::create(
        front, module.getLoc(),
        LLVM::LLVMArrayType::get(front.getI8Type(), bytes),
        /*isConstant=*/false, LLVM::Linkage::Internal,
        "shared_" + std::to_string(bytes), Attribute(), vectorBytes,
        static_cast<unsigned>(NVVM::NVVMMemorySpace::Shared));
  }
  return memory;
}

Launcher::Part Launcher::build(KernelVariant variant, Body body,
                               std::optional<GridShare> share) {
  auto code = std::make_unique<Block>();
  SmallVector<int64_t> sharedBytes;
  auto getShared = [&](int64_t bytes) {
    sharedBytes.push_back(bytes);
    return getSharedMemory(bytes);
  };
  // The block is in no op yet, so it cannot give the builder a context.
  CodeBuilder start(host.getLoc(), host.getContext());
  start.setInsertionPointToEnd(code.get());
  DeviceBuilder builder(start, host, variant, getShared, share);
  builder.beginKernel();
  body(builder);
  Value blocks = builder.getBlocks();
  return {std::move(code),
          share ? share->firstBlock : nullptr,
          host.min(blocks, host.i64(maxBlocks)),
          blocks,
          builder.getThreads(),
          variant,
          builder.fitsShare(),
          work,
          sharedBytes,
          builder.getWait()};
}

int64_t Launcher::countSharedBytes(const Parts &parts, ArrayRef<int64_t> more) {
  // Parts that ask for the same number of bytes get the same memory.
  SetVector<int64_t> sizes(llvm::from_range, more);
  for (const Part &part : parts)
    sizes.insert_range(part.sharedBytes);
  return llvm::sum_of(sizes);
}

/// Describes a launch that does all of `works`.
static Launch addUp(ArrayRef<const Launch *> works) {
  Launch total = *works.front();
  SetVector<StringRef> names;
  names.insert(works.front()->name);
  for (const Launch *work : works.drop_front()) {
    names.insert(work->name);
    if (work->kind != total.kind)
      total.kind = "kernel";
    total.bytes.append(work->bytes);
    total.flops.append(work->flops);
    for (const auto &detail : work->details) {
      auto *known = llvm::find_if(total.details, [&](const auto &other) {
        return other.first == detail.first;
      });
      if (known == total.details.end())
        total.details.push_back(detail);
      else
        known->second.append(detail.second);
    }
  }
  // A longer name would be cut off in a profile's table.
  constexpr size_t maxNames = 2;
  total.name = llvm::join(names.getArrayRef().take_front(maxNames), "_and_") +
               (names.size() > maxNames ? "_etc" : "");
  return total;
}

Operation *Launcher::emitVariant(Parts &parts, Value isChosen,
                                 const Prelude *first) {
  Launch total = addUp(
      llvm::map_to_vector(parts, [](const Part &part) { return &part.work; }));
  int64_t threads = parts.front().threads, lanes = 1;
  Value grid = host.i64(0), blocks = grid;
  for (const Part &part : parts) {
    lanes = std::max(lanes, part.variant.lanes);
    grid = host.add(grid, part.grid);
    blocks = host.add(blocks, part.blocks);
  }
  if (lanes > 1)
    total.name += "x" + std::to_string(lanes);
  if (first) {
    total.name += (total.name.empty() ? "" : "_after_") + first->work.name;
    total.details.append(first->work.details);
  }
  auto buildKernel = [&](CodeBuilder &builder) {
    if (first) {
      auto getShared = std::bind_front(&Launcher::getSharedMemory, this);
      DeviceBuilder device(builder, host, {}, getShared, {});
      // A body that has the kernel to itself may load weights before its wait.
      if (parts.size() == 1)
        device.setInsertionPointAfter(parts.front().wait);
      else
        device.beginKernel();
      first->build(device, first->items, grid, threads);
    }
    for (Part &part : parts) {
      auto place = [&] {
        builder.getInsertionBlock()->getOperations().splice(
            builder.getInsertionPoint(), part.code->getOperations());
      };
      if (parts.size() == 1)
        place();
      else
        builder.when(
            builder.inRange(getBlockIndex(builder, part.firstBlock), part.grid),
            place);
    }
  };
  KernelCall kernel = kernels.getOrCreate(getDeviceCode(), host.getLoc(),
                                          buildKernel, total.name);

  auto function = cast<gpu::GPUFuncOp>(*kernel.function);
  auto bound = function->getAttrOfType<DenseI32ArrayAttr>(
      NVVMDialect::getMaxntidAttrName());
  function->setAttr(NVVMDialect::getMaxntidAttrName(),
                    host.getDenseI32ArrayAttr(std::max(
                        static_cast<int32_t>(threads), bound ? bound[0] : 0)));
  // Without this limit, ptxas would spill registers to fit more blocks.
  int32_t minBlocks =
      parts.size() == 1 && !first ? parts.front().variant.minBlocks : 1;
  function->setAttr(NVVMDialect::getMinctasmAttrName(),
                    host.getI32IntegerAttr(minBlocks));

  if (log.isEnabled()) {
    total.name = function.getName();
    total.details.push_back({"Threads", {Size(blocks) * threads}});
    total.details.push_back({"Lanes", {lanes}});
    Value hasWork = host.less(host.i64(0), blocks);
    log.add(total, isChosen ? host.both(isChosen, hasWork) : hasWork);
  }
  Value one = host.i64(1), blockSize = host.i64(threads);
  return gpu::LaunchFuncOp::create(
      host, function, gpu::KernelDim3{grid, one, one},
      gpu::KernelDim3{blockSize, one, one},
      /*dynamicSharedMemorySize=*/Value(), kernel.arguments);
}

void Launcher::emitLaunch(Choice &choice) {
  Value isFast = choice.isFast;
  std::optional<Prelude> taken = takePrelude(choice);
  const Prelude *first = taken ? &*taken : nullptr;
  Operation *general = emitVariant(
      choice.general, isFast ? host.negate(isFast) : nullptr, first);
  if (!isFast)
    return;
  Operation *fast = emitVariant(choice.fast, isFast, first);
  auto branch = scf::IfOp::create(host, isFast, /*withElseRegion=*/true);
  fast->moveBefore(branch.thenYield());
  general->moveBefore(branch.elseYield());
}

void Launcher::launch(const KernelVariants &variants, Body body) {
  if (shared && join(variants, body))
    return;
  Choice choice;
  choice.isFast = variants.isFast;
  choice.general.push_back(build(variants.general, body));
  if (variants.isFast)
    choice.fast.push_back(build(variants.fast, body));
  emitLaunch(choice);
}

program::MatmulOp Launcher::matmul(const Gemm &gemm, Value bias,
                                   Activation activation) {
  if (log.isEnabled())
    log.add(describeGemm(gemm),
            host.less(host.i64(0), host.i64(gemm.batch * gemm.m * gemm.n)));
  return host.matmul(gemm, bias, activation);
}

//===----------------------------------------------------------------------===//
// Preludes
//===----------------------------------------------------------------------===//

void Launcher::addPrelude(Prelude work) {
  flushPrelude();
  // Nothing uses this op, so it is erased in the end.
  prelude = {std::move(work), host.i64(0).getDefiningOp()};
}

bool Launcher::hasPrelude() {
  auto isHarmless = [&](Operation &op) {
    return isMemoryEffectFree(&op) ||
           isa<program::BufferOp, program::SiteOp, program::ArrivalsOp,
               program::LaunchInfoOp>(op) ||
           prelude->mayFollow(&op);
  };
  if (prelude && (host.getInsertionBlock() != prelude->place->getBlock() ||
                  !std::all_of(prelude->place->getIterator(),
                               host.getInsertionPoint(), isHarmless)))
    flushPrelude();
  return prelude.has_value();
}

void Launcher::flushPrelude() {
  if (!prelude)
    return;
  PendingPrelude pending = *std::exchange(prelude, std::nullopt);
  OpBuilder::InsertionGuard guard(host);
  Location loc = host.getLoc();
  // It comes after the same ops as if a kernel had taken it.
  Operation *last = pending.place;
  while (pending.mayFollow(last->getNextNode()))
    last = last->getNextNode();
  host.setInsertionPointAfter(last);
  host.setLoc(pending.place->getLoc());
  launchAlone(pending);
  host.setLoc(loc);
}

void Launcher::launchAlone(const Prelude &work) {
  Parts parts;
  parts.push_back(build({}, [&](DeviceBuilder &builder) {
    builder.forEachThread(Size(work.items), [](Value) {});
  }));
  parts.front().work = work.work;
  parts.front().work.name.clear();
  parts.front().work.details.clear();
  emitVariant(parts, nullptr, &work);
}

Value Launcher::canHost(const Parts &parts, const Prelude &work) {
  // With more items for each thread, a launch of their own is quicker.
  constexpr int64_t maxItemsPerThread = 4;
  int64_t threads = parts.front().threads;
  if (countSharedBytes(parts, work.sharedBytes) > maxSharedBytes)
    return host.integer(host.getI1Type(), 0);
  Value blocks = host.i64(0);
  for (const Part &part : parts)
    blocks = host.add(blocks, part.blocks);
  Value room = host.mul(blocks, host.i64(threads * maxItemsPerThread));
  // In a larger grid, a block could come to its wait more than once.
  return host.negate(host.either(host.less(room, work.mostItems),
                                 host.less(host.i64(maxBlocks), blocks)));
}

std::optional<Launcher::Prelude> Launcher::takePrelude(const Choice &choice) {
  if (!hasPrelude())
    return std::nullopt;
  Value isFit = canHost(choice.general, *prelude);
  if (choice.isFast)
    isFit = host.both(isFit, canHost(choice.fast, *prelude));
  if (isZeroInteger(isFit)) {
    flushPrelude();
    return std::nullopt;
  }
  // If the sizes decide, both kernels have the prelude, and one has no items.
  Prelude hosted = *std::exchange(prelude, std::nullopt), alone = hosted;
  hosted.items = host.select(isFit, hosted.items, host.i64(0));
  alone.items = host.select(isFit, host.i64(0), alone.items);
  if (!isZeroInteger(alone.items))
    launchAlone(alone);
  return hosted;
}

//===----------------------------------------------------------------------===//
// Side by side
//===----------------------------------------------------------------------===//

bool Launcher::join(const KernelVariants &variants, Body body) {
  if (host.getInsertionBlock() != shared->place)
    return false;
  auto buildAfter = [&](const Parts &earlier,
                        KernelVariant variant) -> std::optional<Part> {
    Value first = earlier.empty() ? host.i64(0)
                                  : host.add(earlier.back().firstBlock,
                                             earlier.back().grid);
    Part part = build(variant, body, GridShare{shared->threads, first});
    if (!part.canShare ||
        countSharedBytes(earlier, part.sharedBytes) > maxSharedBytes)
      return std::nullopt;
    return part;
  };
  std::optional<Part> general = buildAfter(shared->general, variants.general);
  std::optional<Part> fast = buildAfter(
      shared->fast, variants.isFast ? variants.fast : variants.general);
  if (!general || !fast)
    return false;
  shared->general.push_back(std::move(*general));
  shared->fast.push_back(std::move(*fast));
  if (Value &all = shared->isFast; variants.isFast)
    all = all ? host.both(all, variants.isFast) : variants.isFast;
  return true;
}

void Launcher::sideBySide(int64_t threads, function_ref<void()> emit) {
  SharedLaunch collected{{}, threads, host.getInsertionBlock()};
  llvm::SaveAndRestore collecting(shared, &collected);
  Location loc = host.getLoc();
  emit();
  host.setLoc(loc);
  if (!collected.general.empty())
    emitLaunch(collected);
}

void Launcher::inOrder(function_ref<void()> emit) {
  llvm::SaveAndRestore<SharedLaunch *> suspended(shared, nullptr);
  emit();
}

void Launcher::sortScratch(const Size &count, int64_t wordBytes, Value firstBit,
                           Value endBit) {
  if (log.isEnabled()) {
    // CUB reads the words to count their digits, and moves them for each byte.
    Size passes(host.ceilDiv(host.sub(endBit, firstBit), host.i64(8)));
    Size bytes = count * wordBytes;
    log.add({"kernel",
             "cub_radix_sort",
             work.element,
             {bytes, bytes * passes * 2},
             {},
             {{"Passes", {passes}}}});
  }
  program::RadixSortOp::create(host, host.i64(count), host.i64(wordBytes),
                               firstBit, endBit);
}
