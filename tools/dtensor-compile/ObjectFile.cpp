//===- ObjectFile.cpp - From LLVM IR to machine code ----------------------===//

#include "ObjectFile.h"

#include "Cpu.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Transforms/Utils/Cloning.h"

using namespace llvm;
using mlir::dtensor::ObjectFile;

/// Kernels arrive vectorized, and only need cleaning up. -O2 would take several
/// times as long.
static constexpr StringLiteral kernelPasses =
    "early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
    "loop-mssa(loop-rotate,licm),early-cse,simplifycfg";

static void replaceManifest(GlobalVariable *old, const json::Value &manifest) {
  Constant *text = ConstantDataArray::getString(old->getContext(),
                                                formatv("{0}", manifest).str());
  old->replaceInitializer(text);
}

static void callThroughTable(Module &program, const json::Array &imports) {
  PointerType *pointer = PointerType::getUnqual(program.getContext());
  ArrayType *type = ArrayType::get(pointer, imports.size());
  auto *table =
      cast<GlobalVariable>(program.getOrInsertGlobal("dtensor_imports", type));
  table->setInitializer(Constant::getNullValue(type));
  table->setVisibility(GlobalValue::ProtectedVisibility);
  for (auto [slot, name] : enumerate(imports)) {
    Function *import = program.getFunction(name.getAsString().value_or(""));
    for (User *user : make_early_inc_range(import->users())) {
      auto *call = cast<CallInst>(user);
      IRBuilder<> builder(call);
      call->setCalledOperand(builder.CreateLoad(
          pointer, builder.CreateConstGEP1_64(pointer, table, slot)));
    }
    import->eraseFromParent();
  }
}

static Error optimize(Module &kernels, TargetMachine &machine) {
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager components;
  ModuleAnalysisManager modules;
  PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  FunctionPassManager passes;
  if (Error error = builder.parsePassPipeline(passes, kernelPasses))
    return error;

  for (Function &function : kernels)
    if (!function.isDeclaration())
      passes.run(function, functions);
  return Error::success();
}

/// Moves the kernels out of `program`, into a module of their own.
static std::unique_ptr<Module> extractKernels(Module &program) {
  SmallPtrSet<const GlobalValue *, 16> kernels;
  for (Function &function : program) {
    if (!function.isDeclaration())
      function.setDoesNotThrow();
    if (function.hasLocalLinkage())
      kernels.insert(&function);
  }
  for (GlobalValue &value : program.global_values()) {
    if (value.hasLocalLinkage()) {
      value.setLinkage(GlobalValue::ExternalLinkage);
      value.setVisibility(GlobalValue::HiddenVisibility);
    }
  }
  ValueToValueMapTy mapping;
  std::unique_ptr<Module> extracted =
      CloneModule(program, mapping, [&](const GlobalValue *value) {
        return kernels.contains(value);
      });
  for (Function &function : program)
    if (kernels.contains(&function))
      function.deleteBody();
  return extracted;
}

static Error generateCode(Module &module, TargetMachine &machine,
                          CodeGenOptLevel level, ObjectFile &object) {
  machine.setOptLevel(level);
  raw_svector_ostream stream(object);
  legacy::PassManager codegen;
  if (machine.addPassesToEmitFile(codegen, stream, nullptr,
                                  CodeGenFileType::ObjectFile))
    return createStringError("LLVM cannot write object files for this machine");
  codegen.run(module);
  return Error::success();
}

Expected<SmallVector<ObjectFile>>
mlir::dtensor::emitObjectFiles(Module &program, TargetMachine &machine,
                               ManifestAdditions additions) {
  GlobalVariable *text = program.getNamedGlobal("dtensor_manifest");
  Expected<json::Value> parsed = json::parse(
      cast<ConstantDataArray>(text->getInitializer())->getAsCString());
  if (!parsed)
    return parsed.takeError();
  json::Object &manifest = *parsed->getAsObject();
  manifest["warnings"] = std::move(additions.warnings);
  for (json::Value &argument : *manifest.getArray("arguments")) {
    json::Object &record = *argument.getAsObject();
    auto found = additions.aliases.find(record.getString("name").value_or(""));
    if (found != additions.aliases.end())
      record["aliases"] = found->second;
  }
  manifest["features"] = json::Array(getFeatures(machine));
  if (manifest.getString("target") == "cpu")
    manifest["chip"] = machine.getTargetCPU();
  replaceManifest(text, *parsed);

  program.setTargetTriple(machine.getTargetTriple());
  program.setDataLayout(machine.createDataLayout());
  callThroughTable(program, *manifest.getArray("imports"));

  std::unique_ptr<Module> kernels = extractKernels(program);
  SmallVector<ObjectFile> objects(2);
  if (Error error = optimize(*kernels, machine))
    return error;
  if (Error error =
          generateCode(*kernels, machine, CodeGenOptLevel::Default, objects[0]))
    return error;
  // What is left is a long list of calls. Optimizing it gains nothing, and
  // takes more than linear time.
  if (Error error =
          generateCode(program, machine, CodeGenOptLevel::None, objects[1]))
    return error;
  return objects;
}
