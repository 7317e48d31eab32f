//===- dtensor-fuzz.cpp - Looks for inputs that break the tools -----------===//
//
// A case is a function of the corpus, the seed and its own number, so
// `--first=N --cases=1` runs it again.
//
//===----------------------------------------------------------------------===//

#include "Compilation.h"
#include "Mutators.h"
#include "Programs.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

#include <set>

using namespace mlir;
using namespace fuzz;
namespace cl = llvm::cl;

namespace {
enum class Mode : uint8_t { Graphs, Order, Programs };
} // namespace

static cl::OptionCategory category("Options");
static cl::opt<Mode> mode(
    cl::desc("What to try"), cl::Required, cl::cat(category),
    cl::values(clEnumValN(Mode::Graphs, "graphs", "Compile changed graphs"),
               clEnumValN(Mode::Order, "order",
                          "Run each pass at each stage, and leave each out"),
               clEnumValN(Mode::Programs, "programs",
                          "Load changed programs")));
static cl::list<std::string> paths(cl::Positional, cl::OneOrMore,
                                   cl::desc("<corpus file>..."),
                                   cl::cat(category));
static cl::opt<uint64_t> seed("seed", cl::desc("Of the random changes"),
                              cl::cat(category));
static cl::opt<uint64_t> first("first", cl::desc("The first case's number"),
                               cl::cat(category));
static cl::opt<uint64_t> numCases("cases",
                                  cl::desc("How many (1000; for --order, all)"),
                                  cl::init(1000), cl::cat(category));
static cl::opt<unsigned> maxFindings("max-findings",
                                     cl::desc("Stop after this many (20)"),
                                     cl::init(20), cl::cat(category));
static cl::opt<std::string> folder("findings", cl::desc("Where they are saved"),
                                   cl::init("findings"), cl::cat(category));

static constexpr StringLiteral cpuPipeline = "dtensor-to-cpu",
                               gpuPipeline = "dtensor-to-gpu{device-code=llvm}";

static std::string readFile(StringRef path) {
  auto file = llvm::MemoryBuffer::getFile(path);
  if (!file)
    llvm::reportFatalUsageError(llvm::createFileError(path, file.getError()));
  return (*file)->getBuffer().str();
}

/// Saves the input as a lit test.
static void recordTest(StringRef text, StringRef pipeline) {
  std::string command = "// RUN: dtensor-opt %s";
  for (StringRef step : llvm::split(pipeline, ',')) {
    auto [name, options] = step.rtrim('}').split('{');
    command += (" --" + name + "='" + options + "'").str();
  }
  recordInput(command + "\n" + text.str());
}

/// The valid parts of lit tests, with one public function in each.
static std::vector<std::string> readGraphs(Compiler &compiler) {
  std::vector<std::string> parts;
  for (StringRef path : paths) {
    std::string file = readFile(path);
    parts.emplace_back();
    for (StringRef line : llvm::split(file, '\n')) {
      if (line.starts_with("// -----") || line.starts_with("//--- "))
        parts.emplace_back();
      parts.back() += line.str() + "\n";
    }
  }
  std::vector<std::string> graphs;
  for (StringRef part : parts) {
    Module module = compiler.read(part);
    if (!module)
      continue;
    auto findEntries = [](ModuleOp in) {
      return llvm::filter_to_vector(in.getOps<func::FuncOp>(),
                                    [](auto op) { return op.isPublic(); });
    };
    for (size_t kept : llvm::seq(findEntries(*module).size())) {
      Module copy = module->clone();
      for (auto [index, function] : llvm::enumerate(findEntries(*copy)))
        if (index != kept)
          function.erase();
      graphs.push_back(print(*copy));
    }
  }
  if (graphs.empty())
    llvm::reportFatalUsageError("the corpus has no valid graph");
  return graphs;
}

static std::string choosePipeline(StringRef graph, Random &random) {
  bool isForGpu = random.oneIn(2);
  std::string pipeline = random.oneIn(10) ? "dtensor-strip-plan," : "";
  pipeline += isForGpu ? "dtensor-to-gpu{device-code=llvm " : "dtensor-to-cpu{";
  if (isForGpu && random.oneIn(3))
    pipeline += "decompose-attention ";
  bool isBackward = graph.contains("dtensor.tangent_of") && random.oneIn(2);
  return pipeline + (isBackward ? "entry=backward}" : "entry=forward}");
}

/// Checking a move takes time for each rank, which would pass for a hang.
static bool hasHugeMesh(ModuleOp module) {
  bool isHuge = false;
  AttrTypeWalker walker;
  walker.addWalk([&](dtensor::MeshAttr mesh) {
    isHuge |= llvm::product_of(mesh.getShape()) > 2048;
  });
  module.walk([&](Operation *op) {
    walker.walk(op->getAttrDictionary());
    for (Type type : op->getResultTypes())
      walker.walk(type);
  });
  return isHuge;
}

static Outcome fuzzGraph(Compiler &compiler, std::string text, Random &random) {
  std::string pipeline = choosePipeline(text, random);
  Module module;
  auto read = [&] {
    recordTest(text, pipeline);
    setIsReading(true);
    module = compiler.read(text);
    setIsReading(false);
    return static_cast<bool>(module);
  };
  for (size_t changes = 1 + random.below(3); changes > 0; --changes) {
    if (random.oneIn(2)) {
      text = mutateText(text, random);
      continue;
    }
    if (!read())
      return Outcome::Invalid;
    // The generic form reaches verifiers with what custom parsers never make.
    if (random.oneIn(4)) {
      text = mutateText(print(*module, /*isGeneric=*/true), random);
    } else {
      mutateGraph(*module, random);
      text = print(*module);
    }
  }
  if (!read() || hasHugeMesh(*module))
    return Outcome::Invalid;

  if (random.oneIn(8)) {
    compiler.checkRoundTrips(*module);
    std::string bytecode = toBytecode(*module);
    bytecode.resize(4 + random.below(bytecode.size() - 4));
    recordInput(bytecode);
    if (compiler.read(bytecode))
      reportFinding("bytecode that is cut short is read");
    recordTest(text, pipeline);
  }
  Outcome outcome = compiler.run(*module, pipeline);
  return outcome == Outcome::Accepted && random.oneIn(3)
             ? compiler.generateCode(*module)
             : outcome;
}

namespace {
/// A pass at some stage, or a pipeline without its `omitted`th pass.
struct Misorder {
  StringRef text, pipeline;
  int omitted = -1;
};
} // namespace

static Outcome runMisorder(const Misorder &misorder) {
  // A new context, which lacks the dialects that a pass forgets to ask for.
  Compiler compiler;
  recordTest(misorder.text, misorder.pipeline);
  Module module = compiler.read(misorder.text);
  if (!module)
    reportFinding("a stage's text does not read back");
  int position = 0;
  return compiler.run(*module, misorder.pipeline,
                      [&](StringRef pass, function_ref<void()> run) {
                        if (position++ != misorder.omitted)
                          return run();
                        recordTest(
                            ("// Without " + pass + "\n" + misorder.text).str(),
                            misorder.pipeline);
                      });
}

static bool fuzzOrder(Compiler &compiler, Campaign campaign) {
  std::vector<std::string> graphs = readGraphs(compiler), passes = listPasses();
  std::set<std::string> stages(graphs.begin(), graphs.end());
  std::vector<Misorder> cases;
  for (StringRef graph : graphs) {
    for (StringRef pipeline : {cpuPipeline, gpuPipeline}) {
      Module module = compiler.read(graph);
      int position = 0;
      compiler.run(*module, pipeline, [&](StringRef, function_ref<void()> run) {
        std::string before = print(*module);
        run();
        if (print(*module) != before)
          cases.push_back({graph, pipeline, position});
        stages.insert(before);
        ++position;
      });
    }
  }
  for (StringRef stage : stages)
    for (StringRef pass : passes)
      cases.push_back({stage, pass});
  llvm::outs() << passes.size() << " passes at " << stages.size()
               << " stages\n";
  uint64_t left = cases.size() - std::min<uint64_t>(first, cases.size());
  campaign.numCases = numCases.getNumOccurrences() > 0
                          ? std::min<uint64_t>(numCases, left)
                          : left;
  return runIsolated(campaign,
                     [&](uint64_t index) { return runMisorder(cases[index]); });
}

static bool run() {
  Campaign campaign{first, numCases, folder, maxFindings};
  if (mode == Mode::Programs) {
    auto programs = llvm::map_to_vector(paths, readFile);
    return runIsolated(campaign, [&](uint64_t index) {
      Random random(seed, index);
      return fuzzProgram(random.pick(programs), random);
    });
  }
  Compiler compiler;
  if (mode == Mode::Order)
    return fuzzOrder(compiler, campaign);
  std::vector<std::string> graphs = readGraphs(compiler);
  return runIsolated(campaign, [&](uint64_t index) {
    Random random(seed, index);
    return fuzzGraph(compiler, random.pick(graphs), random);
  });
}

int main(int argc, char **argv) {
  cl::HideUnrelatedOptions(category);
  cl::ParseCommandLineOptions(argc, argv,
                              "Looks for inputs that break the tools\n");
  return run() ? EXIT_SUCCESS : EXIT_FAILURE;
}
