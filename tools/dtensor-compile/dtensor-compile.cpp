//===- dtensor-compile.cpp - From an exported graph to a program ----------===//

#include "Cpu.h"
#include "Link.h"
#include "ObjectFile.h"
#include "PlanQuery.h"
#include "RemarkLog.h"
#include "Reproducer.h"
#include "common/GraphText.h"
#include "common/ReadGuard.h"
#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/InitAll.h"
#include "dtensor/Pipelines/Targets.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/InitAllDialects.h"
#include "mlir/InitAllExtensions.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Support/Timing.h"
#include "mlir/Target/LLVMIR/Dialect/All.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/WithColor.h"

#include <csignal>
#include <sys/prctl.h>
#include <unistd.h>

using namespace mlir;
using namespace mlir::dtensor;
namespace cl = llvm::cl;

namespace {
struct Options {
  cl::OptionCategory category{"Options"};
  cl::opt<std::string> input{cl::Positional, cl::desc("<graph>"), cl::Required,
                             cl::cat(category)};
  cl::opt<std::string> output{"o", cl::desc("The program to write"),
                              cl::value_desc("file"), cl::Required,
                              cl::cat(category)};
  cl::opt<Target> target{
      "target", cl::desc("What runs the program"),
      cl::values(clEnumValN(Target::Cpu, "cpu", "A CPU (the default)"),
                 clEnumValN(Target::Gpu, "gpu", "An NVIDIA GPU")),
      cl::init(Target::Cpu), cl::cat(category)};
  cl::opt<std::string> chip{
      "chip",
      cl::desc("The GPU's architectures; sm_80,sm_90,sm_100 by default"),
      cl::init(OutlineGpuPassOptions().chip), cl::cat(category)};
  cl::opt<std::string> deviceCode{
      "device-code",
      cl::desc("The format of the kernels: fatbin (the default), ptx or llvm"),
      cl::init(AssembleKernelsPassOptions().deviceCode), cl::cat(category)};
  cl::opt<bool> decomposeAttention{
      "decompose-attention",
      cl::desc("Need no attention kernel from the GPU program's caller"),
      cl::cat(category)};
  cl::opt<std::string> cpu{
      "cpu",
      cl::desc("The CPU: native (the default), or a name such as x86-64-v2"),
      cl::init("native"), cl::cat(category)};
  cl::opt<int64_t> vectorBits{
      "vector-bits",
      cl::desc("The width of the CPU's vectors: 128, 256 or 512"),
      cl::cat(category)};
  cl::opt<std::string> entry{
      "entry",
      cl::desc("'forward' (the default), or the 'backward' of a joint graph"),
      cl::init("forward"), cl::cat(category)};
  cl::list<std::string, bool, SwitchNameParser> disabled{
      "disable", cl::desc(describeSwitches()), cl::value_desc("names"),
      cl::CommaSeparated, cl::cat(category)};
  cl::opt<unsigned> lossChunk{
      "loss-chunk",
      cl::desc("Run any head and its loss on about this many tokens at a time"),
      cl::value_desc("tokens"), cl::cat(category)};
  cl::opt<std::string> costFile{
      "cost-model",
      cl::desc(
          "A JSON file whose fields replace those of the graph's cost model"),
      cl::value_desc("file"), cl::cat(category)};
  cl::list<std::string> links{
      "links",
      cl::desc("What joins the ranks of each mesh axis, as in network,nvlink"),
      cl::value_desc("names"), cl::CommaSeparated, cl::cat(category)};
  cl::opt<bool> keepsWeights{
      "keep-weights",
      cl::desc("Let the program take weights in other layouts than the plan's, "
               "which the manifest marks \"kept\""),
      cl::cat(category)};
  cl::opt<bool> unsharded{"unsharded",
                          cl::desc("Ignore the plan and all layouts"),
                          cl::cat(category)};
  cl::opt<bool> explain{
      "explain",
      cl::desc("Write no program, but the remarks of --dtensor-explain as "
               "JSON, for a joint graph's forward and backward unless --entry "
               "names one"),
      cl::cat(category)};
  cl::opt<PlanQuery> query{
      "query", cl::desc("Write no program, but JSON for the Python package"),
      cl::values(
          clEnumValN(PlanQuery::Entries, "plan", "The entries of a plan file"),
          clEnumValN(PlanQuery::Styles, "styles", "The table of named styles"),
          clEnumValN(PlanQuery::Costs, "costs", "The fields of a cost file"),
          clEnumValN(PlanQuery::Axis, "axis",
                     "The mesh axis that styles apply to")),
      cl::Hidden, cl::cat(category)};
  cl::opt<int> parent{"exit-with",
                      cl::desc("End when this parent process does"),
                      cl::value_desc("pid"), cl::Hidden, cl::cat(category)};
};
} // namespace

static constexpr StringLiteral toolName = "dtensor-compile";

static LogicalResult fail(const Twine &message) {
  llvm::WithColor::error(llvm::errs(), toolName) << message << "\n";
  return failure();
}

static LogicalResult addPasses(PassManager &pm, const Options &options) {
  if (failed(applyPassManagerCLOptions(pm)))
    return failure();
  if (options.unsharded) {
    buildImportPipeline(pm);
    pm.addPass(createStripPlanPass());
  }
  bool keepsBoth = options.explain && options.entry.getNumOccurrences() == 0;
  (options.explain ? buildExplainPipeline : buildTargetPipeline)(
      pm, {.target = options.target,
           .entry = keepsBoth ? "" : options.entry.getValue(),
           .disabled = {options.disabled.begin(), options.disabled.end()},
           .lossChunk = options.lossChunk,
           .keepsWeights = options.keepsWeights,
           .costFile = options.costFile,
           .links = {options.links.begin(), options.links.end()},
           .vectorBits = options.vectorBits,
           .chip = options.chip,
           .deviceCode = options.deviceCode,
           .decomposeAttention = options.decomposeAttention});
  return success();
}

static LogicalResult checkOptions(const Options &options) {
  if (options.target == Target::Cpu && options.chip.getNumOccurrences() > 0)
    return fail("--chip needs --target=gpu");
  if (options.target == Target::Cpu &&
      options.deviceCode.getNumOccurrences() > 0)
    return fail("--device-code needs --target=gpu");
  if (options.target == Target::Cpu && options.decomposeAttention)
    return fail("--decompose-attention needs --target=gpu");
  if (options.target == Target::Gpu &&
      options.vectorBits.getNumOccurrences() > 0)
    return fail("--vector-bits needs --target=cpu");
  if (options.target == Target::Gpu && options.cpu.getNumOccurrences() > 0)
    return fail("--cpu needs --target=cpu");
  if (options.unsharded &&
      (!options.costFile.empty() || !options.links.empty()))
    return fail("--unsharded takes neither --cost-model nor --links");
  if (llvm::sys::fs::equivalent(options.input, options.output) ||
      llvm::sys::fs::equivalent(options.costFile, options.output))
    return fail("the output '" + options.output + "' is the input");
  // The program is written to a temporary file and then renamed. If the output
  // were a device or a pipe, the rename would replace it.
  if (options.output != "/dev/null" && llvm::sys::fs::exists(options.output) &&
      !llvm::sys::fs::is_regular_file(options.output))
    return fail("the output '" + options.output + "' is not a regular file");
  return success();
}

static OwningOpRef<ModuleOp> parse(llvm::SourceMgr &sources,
                                   MLIRContext &context) {
  const auto *file = sources.getMemoryBuffer(sources.getMainFileID());
  ReadGuard guard(toolName, file->getBufferIdentifier(),
                  ReadBudget::forText(file->getBufferSize()));
  return parseSourceFile<ModuleOp>(sources, &context);
}

/// Finds the other paths of each parameter that has several, as tied weights
/// do.
static ManifestAdditions::Aliases findAliases(ModuleOp graph) {
  ManifestAdditions::Aliases aliases;
  for (func::FuncOp function : graph.getOps<func::FuncOp>()) {
    for (unsigned index : llvm::seq(function.getNumArguments())) {
      auto paths =
          function.getArgAttrOfType<ArrayAttr>(index, attr_names::parameter);
      if (!paths || !function.isPublic())
        continue;
      auto name =
          function.getArgAttrOfType<StringAttr>(index, attr_names::name);
      name = name ? name : cast<StringAttr>(paths[0]);
      for (auto path : paths.getAsRange<StringAttr>())
        if (path != name && llvm::json::isUTF8(path))
          aliases[name].push_back(path.str());
    }
  }
  return aliases;
}

static LogicalResult compile(Options &options) {
  // The host code of a GPU program is only calls, and runs on any CPU.
  auto machine = createMachine(
      options.target == Target::Cpu ? StringRef(options.cpu) : "x86-64");
  if (!machine)
    return fail(toString(machine.takeError()));
  int64_t widestVectors = getVectorBits(**machine);
  if (options.vectorBits > widestVectors && options.cpu != "native")
    return fail("the vectors of " + options.cpu + " have at most " +
                Twine(widestVectors) + " bits");
  if (options.vectorBits == 0)
    options.vectorBits = widestVectors;

  DialectRegistry registry;
  registerAllDialects(registry);
  registerAllExtensions(registry);
  registerAllToLLVMIRTranslations(registry);
  registerDialects(registry);
  auto input = openGraphText(toolName, options.input, registry);
  if (!input)
    return fail(toString(input.takeError()));
  // One thread is used, because all ranks of a job may be compiling at once.
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);

  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(*input), llvm::SMLoc());
  SourceMgrDiagnosticHandler printer(sources, &context);
  ManifestAdditions additions;
  ScopedDiagnosticHandler collector(&context, [&](Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() == DiagnosticSeverity::Warning)
      additions.warnings.push_back(describeWarning(diagnostic));
    return failure(); // Passes the diagnostic on to the printer.
  });

  std::optional<RemarkLog> remarks;
  if (options.explain)
    remarks.emplace(context);

  DefaultTimingManager timer;
  applyDefaultTimingManagerCLOptions(timer);
  TimingScope timing = timer.getRootScope();
  PassManager pm(&context, ModuleOp::getOperationName());
  if (failed(addPasses(pm, options)))
    return failure();
  pm.enableTiming(timing);
  Reproducer reproducer(
      sources.getMemoryBuffer(sources.getMainFileID())->getBuffer(), pm);

  TimingScope step = timing.nest("Parse");
  OwningOpRef<ModuleOp> module = parse(sources, context);
  step.stop();
  // A graph that cannot be read is its own reproducer.
  if (!module) {
    reproducer.discard();
    return failure();
  }
  additions.aliases = findAliases(*module);
  if (failed(pm.run(*module)))
    return failure();

  if (remarks) {
    reproducer.discard();
    llvm::Error error = remarks->write(options.output);
    return error ? fail("cannot write " + toString(std::move(error)))
                 : success();
  }

  step = timing.nest("LLVM");
  llvm::LLVMContext llvmContext;
  std::unique_ptr<llvm::Module> program =
      translateModuleToLLVMIR(*module, llvmContext);
  if (!program)
    return failure();
  llvm::Expected<llvm::SmallVector<ObjectFile>> objects =
      emitObjectFiles(*program, **machine, std::move(additions));
  if (!objects)
    return fail(toString(objects.takeError()));

  step = timing.nest("Link");
  if (llvm::Error linkError = linkProgram(*objects, options.output))
    return fail(toString(std::move(linkError)));
  reproducer.discard();
  return success();
}

static LogicalResult answerQuery(const Options &options) {
  MLIRContext context(MLIRContext::Threading::DISABLED);
  llvm::SourceMgr sources;
  SourceMgrDiagnosticHandler printer(sources, &context);
  FailureOr<llvm::json::Value> answer =
      answerPlanQuery(options.query, options.input, &context);
  if (failed(answer))
    return failure();
  llvm::Error error = llvm::writeToOutput(options.output, [&](raw_ostream &os) {
    os << *answer << "\n";
    return llvm::Error::success();
  });
  return error ? fail("cannot write " + toString(std::move(error))) : success();
}

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  Options options;
  // Options such as --mlir-print-ir-after name passes, so register those first.
  registerPasses();
  registerAsmPrinterCLOptions();
  registerPassManagerCLOptions();
  registerDefaultTimingManagerCLOptions();
  cl::HideUnrelatedOptions(options.category);
  cl::ParseCommandLineOptions(
      argc, argv,
      "Compiles an exported graph into one program for all ranks\n");
  if (options.parent.getNumOccurrences() > 0 &&
      (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != options.parent)) {
    (void)fail("process " + Twine(options.parent) + " is not the parent");
    return EXIT_FAILURE;
  }
  if (failed(checkOptions(options)))
    return EXIT_FAILURE;
  bool isQuery = options.query.getNumOccurrences() > 0;
  return failed(isQuery ? answerQuery(options) : compile(options))
             ? EXIT_FAILURE
             : EXIT_SUCCESS;
}
