//===- AssembleKernels.cpp - Device code as bytes -------------------------===//
//
// LLVM runs once, for the oldest chip. Its PTX is valid for every later one, so
// ptxas makes all the cubins from it, and a driver can do so for future chips.
//
// `griddepcontrol` exists only from sm_90 on. If the oldest chip is older, its
// PTX has that instruction in comments, and newer chips get a copy of the PTX
// in which it is real. The runtime overlaps kernels only if the code that the
// driver has loaded came from PTX for sm_90 or later.
//
//===----------------------------------------------------------------------===//

#include "Program/Symbols.h"
#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Support/MemoryFile.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_ASSEMBLEKERNELSPASS
#include "Program/Symbols.h"
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using dtensor::MemoryFile;

static std::string getToolkit() {
  return llvm::sys::Process::GetEnv("CUDA_ROOT").value_or(DTENSOR_CUDA_ROOT);
}

static InFlightDiagnostic emitFailure(gpu::GPUModuleOp device) {
  return emitError(device.getLoc(), "cannot assemble GPU kernels: ");
}

static FailureOr<std::string> findInToolkit(gpu::GPUModuleOp device,
                                            StringRef file) {
  std::string path = getToolkit() + "/" + file.str();
  if (llvm::sys::fs::exists(path))
    return path;
  return emitFailure(device)
         << path << " is missing; set CUDA_ROOT to a CUDA 13 toolkit";
}

/// The module's targets, oldest chip first.
static FailureOr<SmallVector<NVVM::NVVMTargetAttr>>
getTargets(gpu::GPUModuleOp device) {
  ArrayAttr targets = device.getTargetsAttr();
  if (!targets || !llvm::all_of(targets, llvm::IsaPred<NVVM::NVVMTargetAttr>))
    return emitFailure(device) << "their module needs NVVM targets";
  auto sorted = llvm::to_vector(targets.getAsRange<NVVM::NVVMTargetAttr>());
  llvm::sort(sorted, [](NVVM::NVVMTargetAttr a, NVVM::NVVMTargetAttr b) {
    return a.getChip().compare_numeric(b.getChip()) < 0;
  });
  return sorted;
}

static FailureOr<std::string> translateToLlvm(gpu::GPUModuleOp device) {
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module =
      translateModuleToLLVMIR(device, context, device.getName());
  if (!module)
    return failure();
  module->setTargetTriple(llvm::Triple("nvptx64-nvidia-cuda"));
  std::string text;
  llvm::raw_string_ostream(text) << *module << '\0';
  return text;
}

static bool canOverlap(NVVM::NVVMTargetAttr target) {
  return target.getChip().compare_numeric("sm_90") >= 0;
}

static void commentOutOverlap(gpu::GPUModuleOp device) {
  device.walk([](NVVM::GriddepcontrolOp op) {
    OpBuilder builder(op);
    // The clobber keeps LLVM from moving loads and stores across the comment.
    LLVM::InlineAsmOp::create(
        builder, op.getLoc(), Type(), ValueRange(),
        ("// griddepcontrol." + stringifyEnum(op.getKind()) + ";").str(),
        "~{memory}", /*has_side_effects=*/true, /*is_align_stack=*/false,
        LLVM::TailCallKind::None, LLVM::AsmDialectAttr(), ArrayAttr());
    op.erase();
  });
}

/// Turns `ptx` for an older chip into PTX for sm_90, whose kernels overlap.
static std::string enableOverlap(StringRef ptx) {
  std::string result;
  for (StringRef line : llvm::split(ptx, '\n')) {
    if (line.starts_with(".target "))
      line = ".target sm_90";
    else if (line.starts_with(".version ") &&
             line.compare_numeric(".version 7.8") < 0)
      line = ".version 7.8";
    else if (line.ltrim().starts_with("// griddepcontrol."))
      line = line.ltrim(" \t/");
    result.append(line.begin(), line.end()).push_back('\n');
  }
  return result;
}

static FailureOr<std::string> translateToPtx(gpu::GPUModuleOp device) {
  auto targets = getTargets(device);
  if (failed(targets) ||
      failed(findInToolkit(device, "nvvm/libdevice/libdevice.10.bc")))
    return failure();
  auto oldest = dyn_cast<gpu::TargetAttrInterface>(Attribute(targets->front()));
  if (!oldest)
    return emitFailure(device) << "the NVVM target is not registered";
  if (!canOverlap(targets->front()))
    commentOutOverlap(device);
  auto ptx = oldest.serializeToObject(
      device, gpu::TargetOptions(getToolkit(), {}, {}, {},
                                 gpu::CompilationTarget::Assembly));
  if (!ptx)
    return failure();
  return StringRef(ptx->data(), ptx->size()).rtrim('\0').str() + '\0';
}

template <typename T>
static FailureOr<T> orReport(gpu::GPUModuleOp device, llvm::Expected<T> value) {
  if (!value)
    return emitFailure(device) << toString(value.takeError());
  return std::move(*value);
}

/// Runs a tool of the toolkit, and returns the file that it wrote. `outputFlag`
/// is the tool's flag for that file.
static FailureOr<MemoryFile> runTool(gpu::GPUModuleOp device, StringRef tool,
                                     StringRef outputFlag,
                                     ArrayRef<std::string> arguments) {
  FailureOr<std::string> path = findInToolkit(device, tool);
  FailureOr<MemoryFile> output = orReport(device, MemoryFile::create()),
                        log = orReport(device, MemoryFile::create());
  if (failed(path) || failed(output) || failed(log))
    return failure();
  SmallVector<StringRef> command{*path, outputFlag, output->getPath()};
  llvm::append_range(command, arguments);
  std::string error;
  if (llvm::sys::ExecuteAndWait(*path, command, /*Env=*/std::nullopt,
                                {std::nullopt, log->getPath(), log->getPath()},
                                /*SecondsToWait=*/0, /*MemoryLimit=*/0,
                                &error) == 0)
    return output;
  error += StringRef(orReport(device, log->read()).value_or("")).rtrim();
  return emitFailure(device) << *path << " failed: " << error;
}

static FailureOr<std::string> assembleFatBinary(gpu::GPUModuleOp device) {
  if (failed(findInToolkit(device, "bin/ptxas")))
    return failure();
  FailureOr<std::string> ptx = translateToPtx(device);
  if (failed(ptx))
    return failure();
  ptx->pop_back();

  SmallVector<std::string> images{"-64"};
  auto addImage = [&](StringRef kind, StringRef chip, const MemoryFile &file) {
    images.push_back(("--image3=kind=" + kind + ",sm=" +
                      chip.split('_').second + ",file=" + file.getPath())
                         .str());
  };
  SmallVector<NVVM::NVVMTargetAttr> targets = *getTargets(device);
  SmallVector<MemoryFile> sources, cubins;
  auto addSource = [&](StringRef chip, StringRef text) {
    FailureOr<MemoryFile> source = orReport(device, MemoryFile::create(text));
    if (succeeded(source))
      addImage("ptx", chip, sources.emplace_back(std::move(*source)));
    return LogicalResult(source);
  };
  if (failed(addSource(targets.front().getChip(), *ptx)))
    return failure();
  bool overlaps = canOverlap(targets.front());
  for (NVVM::NVVMTargetAttr target : targets) {
    if (canOverlap(target) && !std::exchange(overlaps, true) &&
        failed(addSource("sm_90", enableOverlap(*ptx))))
      return failure();
    StringRef chip = target.getChip();
    FailureOr<MemoryFile> cubin =
        runTool(device, "bin/ptxas", "-o",
                {"-arch", chip.str(), sources.back().getPath()});
    if (failed(cubin))
      return failure();
    addImage("elf", chip, cubins.emplace_back(std::move(*cubin)));
  }
  FailureOr<MemoryFile> binary =
      runTool(device, "bin/fatbinary", "--create", images);
  if (failed(binary))
    return failure();
  return orReport(device, binary->read());
}

namespace {
struct AssembleKernels
    : dtensor::impl::AssembleKernelsPassBase<AssembleKernels> {
  using Base::Base;

  void runOnOperation() override {
    using Assembler = FailureOr<std::string> (*)(gpu::GPUModuleOp);
    Assembler assemble = llvm::StringSwitch<Assembler>(deviceCode)
                             .Case("fatbin", assembleFatBinary)
                             .Case("ptx", translateToPtx)
                             .Case("llvm", translateToLlvm)
                             .Default(nullptr);
    if (!assemble) {
      emitError(getOperation().getLoc(), "unknown kind of device code '")
          << deviceCode << "'; use fatbin, ptx or llvm";
      return signalPassFailure();
    }
    for (auto device : llvm::make_early_inc_range(
             getOperation().getOps<gpu::GPUModuleOp>())) {
      if (failed(dtensor::verifyLimits(device)))
        return signalPassFailure();
      FailureOr<std::string> bytes = assemble(device);
      if (failed(bytes))
        return signalPassFailure();
      dtensor::exportBytes(device, device.getName(), *bytes);
      device.erase();
    }
  }
};
} // namespace
