//===- Cpu.cpp - The CPU that a program is for ----------------------------===//

#include "Cpu.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/SubtargetFeature.h"
#include "llvm/TargetParser/X86TargetParser.h"

using namespace llvm;

/// The extensions that LLVM uses unasked. The others need intrinsics, and to
/// list them would refuse a program where a hypervisor hides, say, `rdseed`.
static constexpr StringLiteral implicitFeatures =
    "adx avx avx10.1 avx10.2 avx2 avx512bf16 avx512bitalg avx512bw avx512cd "
    "avx512dq avx512f avx512fp16 avx512ifma avx512vbmi avx512vbmi2 avx512vl "
    "avx512vnni avx512vpopcntdq avxifma avxneconvert avxvnni avxvnniint16 "
    "avxvnniint8 bmi bmi2 cx16 egpr f16c fma fma4 gfni lzcnt movbe popcnt "
    "prfchw sahf sse3 sse4.1 sse4.2 sse4a ssse3 tbm xop";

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
  for (StringRef feature : split(implicitFeatures, ' '))
    if (has(machine, feature))
      features.push_back(feature);
  return features;
}

int64_t mlir::dtensor::getVectorBits(const TargetMachine &machine) {
  if (has(machine, "avx512f"))
    return 512;
  return has(machine, "avx2") ? 256 : 128;
}
