//===- Cpu.cpp - The CPU that a program is for ----------------------------===//

#include "Cpu.h"

#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/SubtargetFeature.h"
#include "llvm/TargetParser/X86TargetParser.h"

using namespace llvm;

static constexpr StringLiteral implicitFeatures[] = {
#define CPU_FEATURE(name, ...) name,
#include "dtensor/Runtime/CpuFeatures.def"
};

Expected<std::unique_ptr<TargetMachine>>
mlir::dtensor::createMachine(StringRef cpu) {
  InitializeNativeTarget();
  InitializeNativeTargetAsmPrinter();
  Triple triple(sys::getProcessTriple());
  std::string error;
  const Target *target = TargetRegistry::lookupTarget(triple, error);
  if (!target)
    return createStringError(error);

  SubtargetFeatures features;
  if (cpu == "native") {
    cpu = sys::getHostCPUName();
    for (const auto &feature : sys::getHostCPUFeatures())
      features.AddFeature(feature.getKey(), feature.getValue());
  } else if (X86::parseArchX86(cpu, /*Only64Bit=*/true) == X86::CK_None ||
             !std::unique_ptr<MCSubtargetInfo>(
                  target->createMCSubtargetInfo(triple, "", ""))
                  ->isCPUStringValid(cpu)) {
    return createStringError(
        "unknown CPU '" + cpu +
        "'; use native, x86-64, x86-64-v2, x86-64-v3, x86-64-v4, or a 64-bit "
        "name that clang's -march takes");
  }
  return std::unique_ptr<TargetMachine>(target->createTargetMachine(
      triple, cpu, features.getString(), TargetOptions(), Reloc::PIC_));
}

static bool has(const TargetMachine &machine, StringRef feature) {
  return machine.getMCSubtargetInfo()->checkFeatures(("+" + feature).str());
}

std::vector<StringRef>
mlir::dtensor::getFeatures(const TargetMachine &machine) {
  std::vector<StringRef> features;
  for (StringRef feature : implicitFeatures)
    if (has(machine, feature))
      features.push_back(feature);
  sort(features);
  return features;
}

int64_t mlir::dtensor::getVectorBits(const TargetMachine &machine) {
  if (has(machine, "avx512f"))
    return 512;
  return has(machine, "avx2") ? 256 : 128;
}
