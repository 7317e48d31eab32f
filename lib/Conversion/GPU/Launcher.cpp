//===- Launcher.cpp - Kernels, and the calls that launch them -------------===//

#include "GPU/Launcher.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace mlir::dtensor;
using NVVM::NVVMDialect;

Block *Launcher::getDeviceCode() {
  if (!deviceCode) {
    OpBuilder builder = OpBuilder::atBlockEnd(module.getBody());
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
        "shared_" + std::to_string(bytes), Attribute(), alignof(int64_t),
        static_cast<unsigned>(NVVM::NVVMMemorySpace::Shared));
  }
  return memory;
}

void Launcher::record(StringRef name, Form form, Value isChosen, Value blocks,
                      int64_t threads) {
  if (!log.isEnabled())
    return;
  Launch launch = work;
  launch.name = name;
  launch.details.push_back({"Threads", {Size(blocks) * threads}});
  launch.details.push_back({"Lanes", {form.lanes}});
  Value hasWork = host.less(host.i64(0), blocks);
  log.add(launch, isChosen ? host.both(isChosen, hasWork) : hasWork);
}

Launcher::Call Launcher::prepare(Form form, Value isChosen, Body body,
                                 ArgumentArea &area) {
  Value blocks;
  int32_t threads = 0;
  auto getShared = [&](int64_t bytes) { return getSharedMemory(bytes); };
  std::string name =
      work.name + (form.lanes > 1 ? "x" + std::to_string(form.lanes) : "");
  KernelCall kernel = kernels.getOrCreate(
      getDeviceCode(), host.getLoc(),
      [&](CodeBuilder &at) {
        DeviceBuilder builder(at, host, form, getShared);
        body(builder);
        blocks = builder.getBlocks();
        threads = static_cast<int32_t>(builder.getThreads());
      },
      name);

  LLVM::LLVMFuncOp function = kernel.function;
  record(function.getName(), form, isChosen, blocks, threads);
  auto bound = function->getAttrOfType<DenseI32ArrayAttr>(
      NVVMDialect::getMaxntidAttrName());
  if (!bound)
    manifest.append("kernels", function.getName().str());
  function->setAttr(NVVMDialect::getKernelFuncAttrName(), host.getUnitAttr());
  function->setAttr(
      NVVMDialect::getMaxntidAttrName(),
      host.getDenseI32ArrayAttr(std::max(threads, bound ? bound[0] : 0)));
  // Or else ptxas would spill registers to fit more blocks on a multiprocessor.
  function->setAttr(NVVMDialect::getMinctasmAttrName(),
                    host.getI32IntegerAttr(1));

  size_t count = kernel.arguments.size();
  Value &words = area[count];
  if (!words)
    words = host.allocate(count * sizeof(uint64_t));
  for (auto [index, argument] : llvm::enumerate(kernel.arguments)) {
    Type type = argument.getType();
    // The runtime compares whole words with those of earlier runs.
    if (type.isIntOrFloat() && type.getIntOrFloatBitWidth() < 64)
      host.storeAt(words, index * sizeof(uint64_t), host.i64(0));
    host.storeAt(words, index * sizeof(uint64_t),
                 type.isInteger(1) ? host.toStorage(argument, type) : argument);
  }
  return {host.i64(kernel.number), host.min(blocks, host.i64(maxBlocks)),
          host.i64(threads), words, host.i64(static_cast<int64_t>(count))};
}

void Launcher::launch(const Forms &forms, Body body) {
  Value isGeneral = forms.isFast ? host.negate(forms.isFast) : nullptr;
  Call call = prepare(forms.general, isGeneral, body, generalArea);
  if (forms.isFast) {
    Call fast = prepare(forms.fast, forms.isFast, body, fastArea);
    for (Value Call::*field : {&Call::kernel, &Call::blocks, &Call::threads,
                               &Call::arguments, &Call::count})
      call.*field = host.createOrFold<LLVM::SelectOp>(forms.isFast, fast.*field,
                                                      call.*field);
  }
  host.call("dtensorLaunchKernel",
            {host.loadPointer(offsetof(DTensorFrame, runtime)), call.kernel,
             call.blocks, call.threads, call.arguments, call.count});
}
