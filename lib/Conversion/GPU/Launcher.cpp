//===- Launcher.cpp - Kernels, and the ops that launch them ---------------===//

#include "GPU/Launcher.h"

#include "Outline/LaunchWork.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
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
          sharedBytes};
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

Operation *Launcher::emitVariant(Parts &parts, Value isChosen) {
  Launch total = addUp(
      llvm::map_to_vector(parts, [](const Part &part) { return &part.work; }));
  int64_t threads = parts.front().threads, lanes = 1;
  Value grid = host.i64(0), blocks = grid;
  for (const Part &part : parts) {
    lanes = std::max(lanes, part.variant.lanes);
    grid = host.add(grid, part.grid);
    blocks = host.add(blocks, part.blocks);
  }
  auto buildKernel = [&](CodeBuilder &builder) {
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
  KernelCall kernel = kernels.getOrCreate(
      getDeviceCode(), host.getLoc(), buildKernel,
      total.name + (lanes > 1 ? "x" + std::to_string(lanes) : ""));

  auto function = cast<gpu::GPUFuncOp>(*kernel.function);
  auto bound = function->getAttrOfType<DenseI32ArrayAttr>(
      NVVMDialect::getMaxntidAttrName());
  function->setAttr(NVVMDialect::getMaxntidAttrName(),
                    host.getDenseI32ArrayAttr(std::max(
                        static_cast<int32_t>(threads), bound ? bound[0] : 0)));
  // Without this limit, ptxas would spill registers to fit more blocks.
  int32_t minBlocks = parts.size() == 1 ? parts.front().variant.minBlocks : 1;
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
  Operation *general =
      emitVariant(choice.general, isFast ? host.negate(isFast) : nullptr);
  if (!isFast)
    return;
  Operation *fast = emitVariant(choice.fast, isFast);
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
    // Parts that ask for the same number of bytes get the same memory.
    SetVector<int64_t> sizes(llvm::from_range, part.sharedBytes);
    for (const Part &other : earlier)
      sizes.insert_range(other.sharedBytes);
    if (!part.canShare || llvm::sum_of(sizes) > maxSharedBytes)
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
