//===- dtensor-opt.cpp - mlir-opt with our dialects and passes ------------===//

#include "dtensor/Dialect/DTensor/IR/GraphFile.h"
#include "dtensor/InitAll.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/InitAllDialects.h"
#include "mlir/InitAllExtensions.h"
#include "mlir/InitAllPasses.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Target/LLVMIR/Dialect/All.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/ToolOutputFile.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;

static LogicalResult fail(const Twine &message) {
  llvm::WithColor::error(llvm::errs(), "dtensor-opt") << message << "\n";
  return failure();
}

/// As upstream's, but reads the file as dtensor-compile does, and leaves the
/// output alone unless all went well, since it may be the input.
static LogicalResult run(StringRef inputPath, StringRef outputPath,
                         DialectRegistry &registry,
                         const MlirOptMainConfig &config) {
  auto input = dtensor::openGraphFile(inputPath);
  if (!input)
    return fail(toString(input.takeError()));
  if (outputPath == "-")
    return MlirOptMain(llvm::outs(), std::move(*input), registry, config);

  std::string result, error;
  llvm::raw_string_ostream stream(result);
  if (failed(MlirOptMain(stream, std::move(*input), registry, config)))
    return failure();
  std::unique_ptr<llvm::ToolOutputFile> output =
      openOutputFile(outputPath, &error);
  if (!output)
    return fail(error);
  output->os() << result;
  output->os().flush();
  if (std::error_code code = output->os().error()) {
    output->os().clear_error();
    return fail("cannot write '" + outputPath + "': " + code.message());
  }
  output->keep();
  return success();
}

int main(int argc, char **argv) {
  registerAllPasses();
  dtensor::registerPasses();

  DialectRegistry registry;
  registerAllDialects(registry);
  registerAllExtensions(registry);
  registerAllGPUToLLVMIRTranslations(registry);
  dtensor::registerDialects(registry);
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "The tensor parallelism compiler's passes\n", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
  llvm::InitLLVM init(argc, argv);
  return asMainReturnCode(run(input, output, registry, config));
}
