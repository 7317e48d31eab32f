//===- dtensor-fuzz.cpp - Looks for graphs that break the compiler --------===//

#include "Compilation.h"
#include "GraphMutator.h"
#include "TextMutator.h"
#include "dtensor/Analysis/StrictVerifier.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassRegistry.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

using namespace mlir;
using namespace fuzz;
namespace cl = llvm::cl;

static cl::opt<bool> shouldMisorder(
    "order",
    cl::desc("Do not change the graphs, but run each pass at each step, and "
             "leave each out"),
    cl::cat(getOptionCategory()));

static constexpr StringLiteral cpuPipeline = "dtensor-to-cpu",
                               gpuPipeline = "dtensor-to-gpu{device-code=llvm}";

static constexpr StringLiteral switches[] = {
#define SWITCH(enumerator, name, help) name,
#include "dtensor/Pipelines/Switches.def"
};

static constexpr StringLiteral meshes[] = {"tp=1", "tp=3", "tp=4", "dp=2,tp=2",
                                           "model=2"};

/// Saves the input as a lit test.
static void recordTest(StringRef text, StringRef pipeline) {
  std::string command =
      PassInfo::lookup(pipeline)
          ? llvm::formatv("// RUN: dtensor-opt %s --{0}", pipeline).str()
          : llvm::formatv("// RUN: dtensor-opt %s "
                          "--pass-pipeline='builtin.module({0})'",
                          pipeline)
                .str();
  recordInput(command + "\n" + text.str());
}

/// Splits the lit tests of `corpus` into valid modules that each have one
/// public function.
static std::vector<std::string> readGraphs(Compiler &compiler,
                                           ArrayRef<CorpusFile> corpus) {
  std::vector<std::string> parts;
  for (const CorpusFile &file : corpus) {
    parts.emplace_back();
    for (StringRef line : llvm::split(file.bytes, '\n')) {
      if (line.starts_with("// -----") || line.starts_with("//--- "))
        parts.emplace_back();
      parts.back() += line.str() + "\n";
    }
  }
  std::vector<std::string> graphs;
  for (StringRef part : parts) {
    Module module = compiler.read(part);
    // Verify strictly, because upstream's printer may crash on an invalid op
    // that upstream's verifier accepts.
    if (!module || failed(dtensor::verifyAllStrictly(*module)))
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
  if (graph.contains("program.manifest"))
    return std::string(graph.contains("collective.wait")
                           ? "dtensor-assign-streams,"
                           : "") +
           "dtensor-convert-program,dtensor-lower-to-llvm";
  std::string pipeline;
  if (random.oneIn(10))
    pipeline = "dtensor-import,dtensor-strip-plan,";
  else if (random.oneIn(10))
    pipeline = "dtensor-apply-plan{mesh=" + random.pick(meshes).str() + "},";
  if (random.oneIn(6))
    return pipeline + "dtensor-explain";
  bool isForGpu = random.oneIn(2);
  pipeline += isForGpu ? "dtensor-to-gpu{device-code=llvm " : "dtensor-to-cpu{";
  if (isForGpu && random.oneIn(3))
    pipeline += "decompose-attention ";
  if (random.oneIn(4))
    pipeline += "disable=" + random.pick(switches).str() + " ";
  bool isBackward = graph.contains("dtensor.tangent_of") && random.oneIn(2);
  return pipeline + (isBackward ? "entry=backward}" : "entry=forward}");
}

/// Checking a redistribution takes time for each rank, so a huge mesh would
/// look like a hang.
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

/// Runs `pipeline` up to a random pass of ours. Then `text` becomes the IR
/// before that pass, and `pipeline` that pass alone. Both are unchanged if the
/// graph does not get that far.
static void advance(Compiler &compiler, std::string &text,
                    std::string &pipeline, Random &random) {
  recordTest(text, pipeline);
  Module module = compiler.read(text);
  if (!module)
    return;
  constexpr size_t mostPasses = 64;
  size_t left = random.below(mostPasses);
  std::string next;
  compiler.run(*module, pipeline,
               [&](StringRef pass, function_ref<void()> run) {
                 if (!next.empty())
                   return;
                 if (!PassInfo::lookup(pass) || left-- > 0)
                   return run();
                 next = pass;
                 text = print(*module);
               });
  if (!next.empty())
    pipeline = next;
}

static Outcome fuzzGraph(Compiler &compiler, std::string text, Random &random) {
  std::string pipeline = choosePipeline(text, random);
  if (random.oneIn(3))
    advance(compiler, text, pipeline, random);
  Module module;
  auto read = [&] {
    recordTest(text, pipeline);
    module = compiler.read(text);
    return static_cast<bool>(module);
  };
  for (size_t changes = 1 + random.below(3); changes > 0; --changes) {
    if (random.oneIn(2)) {
      text = mutateText(text, random);
      continue;
    }
    if (!read())
      return Outcome::Invalid;
    // Mutating the generic form gives verifiers IR that the custom parsers
    // never produce.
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
  return outcome == Outcome::Accepted &&
                 StringRef(pipeline).contains("dtensor-to-") && random.oneIn(3)
             ? compiler.generateCode(*module)
             : outcome;
}

static Outcome fuzzPlan(Compiler &compiler, StringRef graph, std::string plan,
                        Random &random) {
  do {
    plan = mutateText(plan, random);
  } while (random.oneIn(3));
  InputFile file(plan);
  Module module = compiler.read(graph);
  return compiler.run(
      *module,
      llvm::formatv("dtensor-apply-plan{{plan={0} mesh={1}},dtensor-spmd",
                    file.getPath(), random.pick(meshes))
          .str());
}

namespace {
/// A case of `--order`: one pass on the IR of some step, or a pipeline without
/// its `omitted`th pass.
struct Misorder {
  StringRef text, pipeline;
  int omitted = -1;
};
} // namespace

static Outcome runMisorder(const Misorder &misorder) {
  // Use a new context, so that a dialect missing from a pass's
  // `dependentDialects` is not already loaded.
  Compiler compiler;
  recordTest(misorder.text, misorder.pipeline);
  Module module = compiler.read(misorder.text);
  if (!module)
    reportFinding("a step's text does not read back");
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

static bool fuzzOrder(Compiler &compiler, ArrayRef<std::string> graphs) {
  std::vector<std::string> passes = listPasses();
  std::set<std::string> snapshots(graphs.begin(), graphs.end());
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
        snapshots.insert(before);
        ++position;
      });
    }
  }
  for (StringRef snapshot : snapshots)
    for (StringRef pass : passes)
      cases.push_back({snapshot, pass});
  llvm::outs() << passes.size() << " passes at " << snapshots.size()
               << " steps\n";
  return runCampaign(
      [&](uint64_t index, Random &) { return runMisorder(cases[index]); },
      cases.size());
}

int main(int argc, char **argv) {
  std::vector<CorpusFile> corpus =
      readCorpus(argc, argv, "Looks for graphs that break the compiler\n");
  Compiler compiler;
  std::vector<std::string> graphs = readGraphs(compiler, corpus);
  auto plans = llvm::filter_to_vector(corpus, [](const CorpusFile &file) {
    return file.path.ends_with(".json");
  });
  // The plan files of the corpus apply to its first graph.
  auto fuzzAnyGraph = [&](uint64_t, Random &random) {
    if (!plans.empty() && random.oneIn(5))
      return fuzzPlan(compiler, graphs.front(), random.pick(plans).bytes,
                      random);
    return fuzzGraph(compiler, random.pick(graphs), random);
  };
  bool hasPassed =
      shouldMisorder ? fuzzOrder(compiler, graphs) : runCampaign(fuzzAnyGraph);
  return hasPassed ? EXIT_SUCCESS : EXIT_FAILURE;
}
