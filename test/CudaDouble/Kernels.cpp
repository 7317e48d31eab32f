//===- Kernels.cpp - Device code, retargeted to the host ------------------===//

#include "Kernels.h"

#include "Support/Numbers.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/Analysis/ValueTracking.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/ExecutionEngine/Orc/AbsoluteSymbols.h"
#include "llvm/ExecutionEngine/Orc/CompileUtils.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/IntrinsicInst.h"
#include "llvm/IR/Verifier.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/Utils/Cloning.h"

#include <dlfcn.h>

using namespace cuda_double;
using namespace llvm;
using dtensor::runtime::BFloat16;

static constexpr unsigned sharedAddressSpace = 3;
static constexpr size_t maxSharedBytes = 48 << 10, maxParameterBytes = 4 << 10;

template <typename T>
static T unwrap(Expected<T> value) {
  if (!value)
    refuse(cudaErrorInvalidKernelImage, toString(value.takeError()));
  return std::move(*value);
}

/// Rounds to bf16 for code that LLVM generates; libgcc has this function only
/// from version 13. The result is typed _Float16 because the ABI returns both
/// types in the same register.
template <typename T>
static _Float16 truncateToBFloat16(T value) {
  auto narrow = static_cast<float>(value);
  // Rounding to odd first makes rounding twice the same as rounding once.
  auto bits = std::bit_cast<uint32_t>(narrow);
  if (narrow != value && !std::isnan(narrow) && bits % 2 == 0)
    bits += std::abs(narrow) < std::abs(value) ? 1 : -1;
  return std::bit_cast<_Float16>(BFloat16(std::bit_cast<float>(bits)));
}

/// The host's version of libdevice's `__nv_<name>`.
static void *findMathFunction(StringRef name) {
  auto address = [](auto function) {
    return reinterpret_cast<void *>(+function);
  };
  static void *libm = dlopen("libm.so.6", RTLD_LAZY);
  return StringSwitch<void *>(name)
      .Case("rsqrtf", address([](float x) { return 1 / std::sqrt(x); }))
      .Case("rsqrt", address([](double x) { return 1 / std::sqrt(x); }))
      .Case("powif", address([](float x, int n) { return powf(x, n); }))
      .Case("powi", address([](double x, int n) { return std::pow(x, n); }))
      .Case("isnand", dlsym(libm, "isnan"))
      .Case("isinfd", dlsym(libm, "isinf"))
      .Case("isfinited", dlsym(libm, "finite"))
      .Default(dlsym(libm, name.str().c_str()));
}

namespace {

class Jit {
public:
  Jit() {
    InitializeNativeTarget();
    InitializeNativeTargetAsmPrinter();
    // The baseline CPU, since newer ones flush bf16's denormals.
    orc::JITTargetMachineBuilder target((Triple(sys::getProcessTriple())));
    target.setCodeGenOptLevel(CodeGenOptLevel::None)
        .setRelocationModel(Reloc::PIC_)
        .setCodeModel(CodeModel::Small);
    machine = unwrap(target.createTargetMachine());
    jit =
        unwrap(orc::LLJITBuilder().setJITTargetMachineBuilder(target).create());
    orc::JITDylib &library = jit->getMainJITDylib();
    for (const char *name : {"libgcc_s.so.1", "libm.so.6"})
      library.addGenerator(
          unwrap(orc::DynamicLibrarySearchGenerator::Load(name, '\0')));
    auto define = [&](StringRef name, auto *function) {
      cantFail(library.define(
          orc::absoluteSymbols({{jit->mangleAndIntern(name),
                                 orc::ExecutorSymbolDef::fromPtr(function)}})));
    };
    define("__truncsfbf2", &truncateToBFloat16<float>);
    define("__truncdfbf2", &truncateToBFloat16<double>);
  }

  /// Compiles the module of `entry`, its only public symbol.
  orc::ExecutorAddr compile(Function &entry) {
    entry.setName("entry" + Twine(++count));
    Module &module = *entry.getParent();
    module.setTargetTriple(machine->getTargetTriple());
    module.setDataLayout(machine->createDataLayout());
    cantFail(jit->addObjectFile(unwrap(orc::SimpleCompiler(*machine)(module))));
    return unwrap(jit->lookup(entry.getName()));
  }

private:
  std::unique_ptr<TargetMachine> machine;
  std::unique_ptr<orc::LLJIT> jit;
  int64_t count = 0;
};

class Retargeter : IRBuilder<> {
public:
  Retargeter(Module &module, Kernel &kernel)
      : IRBuilder(module.getContext()), module(module), kernel(kernel) {}

  /// Gives the function for HostKernel::entry.
  Function &run(Function &body);

private:
  Constant *getAddress(uintptr_t address, Type *type) {
    return ConstantExpr::getIntToPtr(getInt64(address), type);
  }
  template <typename Hook>
  Value *call(Hook *hook, Type *result, ArrayRef<Value *> arguments) {
    auto types =
        map_to_vector(arguments, [](Value *value) { return value->getType(); });
    return CreateCall(FunctionType::get(result, types, false),
                      getAddress(reinterpret_cast<uintptr_t>(hook), getPtrTy()),
                      arguments);
  }

  void placeSharedVariables();
  void checkAccess(Value *pointer, Type *type, Align align, bool isWrite);
  void rewriteAtomic(Instruction &op, Value *pointer, Type *type, Align align);
  Value *replaceFence(bool isSystemWide);
  Value *replaceIntrinsic(StringRef name, CallInst &op);
  Value *replaceMma(CallInst &op, bool isBFloat);
  void rewrite(Instruction &op);

  Module &module;
  Kernel &kernel;
  uint32_t numBarriers = 0;
};

} // namespace

void Retargeter::placeSharedVariables() {
  size_t offset = 0, total = 0;
  for (GlobalVariable &variable : make_early_inc_range(module.globals())) {
    variable.removeDeadConstantUsers();
    if (variable.use_empty()) {
      variable.eraseFromParent();
    } else if (variable.getAddressSpace() == sharedAddressSpace) {
      const DataLayout &layout = module.getDataLayout();
      size_t bytes = layout.getTypeAllocSize(variable.getValueType());
      // Leave a gap before each variable, and align it no more than it asks, so
      // that overruns and misaligned accesses are caught.
      offset = alignTo(offset, 256) + 256 +
               layout.getPreferredAlign(&variable).value();
      require((total += bytes) <= maxSharedBytes &&
                  offset + bytes <= getSharedMemory().size(),
              cudaErrorLaunchOutOfResources, kernel.name, " has more than ",
              maxSharedBytes, " bytes of shared memory");
      Range range = kernel.sharedVariables.emplace_back(
          &getSharedMemory()[std::exchange(offset, offset + bytes)], bytes);
      variable.replaceAllUsesWith(getAddress(range.begin, variable.getType()));
      variable.eraseFromParent();
    } else {
      variable.setLinkage(GlobalValue::InternalLinkage);
    }
  }
}

void Retargeter::checkAccess(Value *pointer, Type *type, Align align,
                             bool isWrite) {
  // A struct that is passed by value is the only pointer to the host's memory.
  Value *object = getUnderlyingObject(pointer);
  if (auto *parameter = dyn_cast<Argument>(object);
      isa<GlobalVariable>(object) || (parameter && parameter->hasByValAttr()))
    return;
  auto bytes =
      static_cast<uint32_t>(module.getDataLayout().getTypeStoreSize(type));
  call(hooks::access, getVoidTy(), {getInt32(kernel.sites.size()), pointer});
  kernel.sites.push_back(
      {bytes, static_cast<uint32_t>(align.value()), isWrite});
}

/// Volatile accesses count as relaxed ones at system scope, as in PTX. Threads
/// run in turn, so the host's atomic instructions do what the device's would.
void Retargeter::rewriteAtomic(Instruction &op, Value *pointer, Type *type,
                               Align align) {
  if (isa<AllocaInst>(getUnderlyingObject(pointer)))
    return;
  const DataLayout &layout = module.getDataLayout();
  bool isSystemWide = getAtomicSyncScopeID(&op).value_or(SyncScope::System) ==
                      SyncScope::System;
  Value *site = getInt32(kernel.sites.size());
  kernel.sites.push_back(
      {.bytes = static_cast<uint32_t>(layout.getTypeStoreSize(type)),
       .alignment = static_cast<uint32_t>(align.value()),
       .isWrite = !isa<LoadInst>(op),
       .isAtomic = true,
       .isSystemAtomic = isSystemWide});
  call(hooks::access, getVoidTy(), {site, pointer});
  auto *store = dyn_cast<StoreInst>(&op);
  if (!store) {
    if (auto *update = dyn_cast<AtomicRMWInst>(&op))
      replaceFence(isSystemWide && isReleaseOrStronger(update->getOrdering()));
    call(hooks::observe, getVoidTy(), {site, pointer});
    return;
  }
  replaceFence(isSystemWide && isReleaseOrStronger(store->getOrdering()));
  // Each element of a vector is a store of its own.
  auto *vector = dyn_cast<FixedVectorType>(type);
  Type *element = type->getScalarType();
  uint64_t bytes = layout.getTypeStoreSize(element);
  require(bytes <= sizeof(uint64_t), cudaErrorNotSupported,
          "the double has no atomic store of ", bytes, " bytes");
  for (unsigned i = 0; i < (vector ? vector->getNumElements() : 1); ++i) {
    Value *value = store->getValueOperand();
    value = CreateBitOrPointerCast(
        vector ? CreateExtractElement(value, i) : value, getIntNTy(8 * bytes));
    call(hooks::store, getVoidTy(),
         {CreateConstGEP1_64(element, pointer, i), getInt32(bytes),
          CreateZExt(value, getInt64Ty())});
  }
  store->eraseFromParent();
}

/// A device's own threads see each store at once.
Value *Retargeter::replaceFence(bool isSystemWide) {
  return isSystemWide ? call(hooks::fence, getVoidTy(), {})
                      : CreateIntrinsic(Intrinsic::donothing, {});
}

Value *Retargeter::replaceMma(CallInst &op, bool isBFloat) {
  constexpr unsigned firstSum = 6;
  Value *words = IRBuilder<>(&op.getFunction()->front().front())
                     .CreateAlloca(getInt32Ty(), getInt32(op.arg_size()));
  for (auto [index, operand] : enumerate(op.args()))
    CreateStore(operand, CreateConstGEP1_64(getInt32Ty(), words, index));
  call(hooks::multiplyMatrices, getVoidTy(), {getInt32(isBFloat), words});
  return CreateLoad(op.getType(),
                    CreateConstGEP1_64(getInt32Ty(), words, firstSum));
}

Value *Retargeter::replaceIntrinsic(StringRef name, CallInst &op) {
  auto findIn = [](std::initializer_list<StringRef> names, StringRef wanted) {
    const auto *found = find(names, wanted);
    return found == names.end() ? -1 : found - names.begin();
  };
  if (name.consume_front("read.ptx.sreg.")) {
    auto [which, axis] = name.split('.');
    int64_t index = findIn({"tid", "ntid", "ctaid", "nctaid"}, which);
    int64_t dimension = findIn({"x", "y", "z"}, axis);
    if (index >= 0 && dimension >= 0)
      return call(hooks::readRegister, getInt32Ty(),
                  {getInt32(index), getInt32(dimension)});
  } else if (name == "griddepcontrol.wait") {
    return call(hooks::waitForInputs, getVoidTy(), {});
  } else if (name == "griddepcontrol.launch.dependents" ||
             name == "nanosleep") {
    // Kernels are taken to let the next one start at once.
    return CreateIntrinsic(Intrinsic::donothing, {});
  } else if (name.starts_with("membar.")) {
    return replaceFence(name == "membar.sys");
  } else if (name == "barrier.cta.sync.aligned.all") {
    return call(hooks::barrier, getVoidTy(), getInt32(numBarriers++));
  } else if (name.consume_front("mma.m16n8k16.row.col.")) {
    if (name == "bf16" || name == "f32.f32")
      return replaceMma(op, name == "bf16");
  } else if (name.consume_front("shfl.sync.") && !name.ends_with("p")) {
    int64_t mode = findIn({"idx", "up", "down", "bfly"}, name.split('.').first);
    return CreateBitCast(call(hooks::shuffle, getInt32Ty(),
                              {getInt32(mode), op.getArgOperand(0),
                               CreateBitCast(op.getArgOperand(1), getInt32Ty()),
                               op.getArgOperand(2), op.getArgOperand(3)}),
                         op.getType());
  }
  return nullptr;
}

/// Empty unless `call` is inline assembly.
static StringRef getAssembly(const CallInst &call) {
  auto *assembly = dyn_cast<InlineAsm>(call.getCalledOperand());
  return assembly ? assembly->getAsmString() : StringRef();
}

void Retargeter::rewrite(Instruction &op) {
  SetInsertPoint(&op);
  if (auto *update = dyn_cast<AtomicRMWInst>(&op))
    return rewriteAtomic(op, update->getPointerOperand(), update->getType(),
                         update->getAlign());
  if (Value *pointer = getLoadStorePointerOperand(&op)) {
    Type *type = getLoadStoreType(&op);
    Align align = getLoadStoreAlignment(&op);
    if (op.isAtomic() || op.isVolatile())
      return rewriteAtomic(op, pointer, type, align);
    return checkAccess(pointer, type, align, isa<StoreInst>(op));
  }
  if (auto *fill = dyn_cast<MemIntrinsic>(&op);
      fill && isa<ConstantInt>(fill->getLength())) {
    Type *bytes = ArrayType::get(
        getInt8Ty(), cast<ConstantInt>(fill->getLength())->getZExtValue());
    if (auto *copy = dyn_cast<MemTransferInst>(fill))
      checkAccess(copy->getRawSource(), bytes,
                  copy->getSourceAlign().valueOrOne(), false);
    return checkAccess(fill->getRawDest(), bytes,
                       fill->getDestAlign().valueOrOne(), true);
  }
  auto *called = dyn_cast<CallInst>(&op);
  Function *callee = called ? called->getCalledFunction() : nullptr;
  StringRef name = callee ? callee->getName() : op.getOpcodeName();
  Value *replacement = nullptr;
  if (StringRef rest = name; rest.consume_front("llvm.nvvm.")) {
    replacement = replaceIntrinsic(rest, *called);
  } else if (rest.consume_front("__nv_")) {
    if (void *function = findMathFunction(rest))
      replacement =
          call(function, op.getType(), SmallVector<Value *>(called->args()));
  } else if (called && getAssembly(*called).starts_with("ld.global.")) {
    Align whole(module.getDataLayout().getTypeStoreSize(op.getType()));
    checkAccess(called->getArgOperand(0), op.getType(), whole, false);
    kernel.sites.back().ignoresWait = getAssembly(*called).contains(".nc.");
    replacement = CreateLoad(op.getType(), called->getArgOperand(0));
  } else if (auto *fence = dyn_cast<FenceInst>(&op)) {
    replacement = replaceFence(fence->getSyncScopeID() == SyncScope::System);
  } else if (name == "__assertfail" || name == "llvm.trap") {
    replacement = call(hooks::trap, getVoidTy(), {});
  } else if (!op.mayReadOrWriteMemory() ||
             isa<AssumeInst, NoAliasScopeDeclInst>(op) ||
             op.isLifetimeStartOrEnd()) {
    return;
  }
  require(replacement, cudaErrorNotSupported, "the double cannot run ",
          name.str(), ", which ", kernel.name, " uses");
  op.replaceAllUsesWith(replacement);
  op.eraseFromParent();
}

Function &Retargeter::run(Function &body) {
  placeSharedVariables();
  for (Instruction &op : make_early_inc_range(instructions(body)))
    rewrite(op);
  for (Function &function : make_early_inc_range(module))
    if (&function != &body && function.use_empty())
      function.eraseFromParent();
  auto isStruct = map_to_vector(
      body.args(), [](Argument &each) { return each.hasByValAttr(); });
  body.setAttributes({});
  body.setCallingConv(CallingConv::C);
  body.setLinkage(GlobalValue::InternalLinkage);

  Function *entry =
      Function::Create(FunctionType::get(getVoidTy(), getPtrTy(), false),
                       GlobalValue::ExternalLinkage, "", module);
  SetInsertPoint(BasicBlock::Create(getContext(), "", entry));
  SmallVector<Value *> arguments;
  size_t word = 0;
  for (auto [index, parameter] : enumerate(body.args())) {
    Value *at = CreateConstGEP1_64(getInt64Ty(), entry->getArg(0), word);
    arguments.push_back(isStruct[index] ? at
                                        : CreateLoad(parameter.getType(), at));
    word += countWords(kernel.parameterBytes[index]);
  }
  CreateCall(&body, arguments);
  CreateRetVoid();
  return *entry;
}

Kernel::Kernel(Function &source) : source(source) {
  name = source.getName();
  size_t total = 0;
  for (Argument &parameter : source.args()) {
    size_t bytes = source.getDataLayout().getTypeAllocSize(
        parameter.hasByValAttr() ? parameter.getParamByValType()
                                 : parameter.getType());
    parameterBytes.push_back(bytes);
    total = alignTo(total, std::min(bytes, sizeof(uint64_t))) + bytes;
  }
  require(total <= maxParameterBytes, cudaErrorInvalidKernelImage, name,
          " has more than ", maxParameterBytes, " bytes of parameters");
  if (Attribute limit = source.getFnAttribute("nvvm.maxntid");
      limit.isValid()) {
    unsigned product = 1;
    for (StringRef factor : split(limit.getValueAsString(), ','))
      product *= std::stoul(factor.str());
    maxThreads = std::min(maxThreads, product);
  }
}

int Kernel::getPtxVersion() const {
  bool overlaps = source.getParent()->getFunction(
      "llvm.nvvm.griddepcontrol.launch.dependents");
  return std::min(getCapability(), overlaps ? 90 : 80);
}

void Kernel::compile() {
  if (entry)
    return;
  sites.clear();
  sharedVariables.clear();
  ValueToValueMapTy copies;
  std::unique_ptr<Module> module =
      CloneModule(*source.getParent(), copies, [&](const GlobalValue *value) {
        return value == &source || isa<GlobalVariable>(value);
      });
  Function &host =
      Retargeter(*module, *this).run(*cast<Function>(copies[&source]));
  entry = getGlobal<Jit>().compile(host).toPtr<decltype(entry)>();
}

extern "C" const unsigned long long dtensorOwnKernels[];
extern "C" const char ownKernelsAsText[];

/// Returns the LLVM IR that stands for the fat binary of the runtime's own
/// kernels, and refuses any other. A fat binary's second word is the size of
/// what follows its header.
static const char *findText(const char *binary) {
  constexpr size_t header = 2 * sizeof(uint64_t);
  require(std::memcmp(binary, dtensorOwnKernels, header) == 0 &&
              std::memcmp(binary, dtensorOwnKernels,
                          header + dtensorOwnKernels[1]) == 0,
          cudaErrorNoKernelImageForDevice,
          "the double cannot run a fat binary; compile the program with "
          "--device-code=llvm");
  return ownKernelsAsText;
}

Library::Library(const char *code) : context(std::make_unique<LLVMContext>()) {
  if (StringRef(code).starts_with("\x50\xed\x55\xba"))
    code = findText(code);
  SMDiagnostic problem;
  module = parseAssemblyString(code, problem, *context);
  require(module && !verifyModule(*module), cudaErrorInvalidKernelImage,
          "the device code is not valid LLVM IR: ", problem.getMessage().str());
}

Library::~Library() = default;

std::shared_ptr<Kernel> Library::getKernel(const char *name) {
  Function *function = module->getFunction(name);
  require(function && function->getCallingConv() == CallingConv::PTX_Kernel,
          cudaErrorSymbolNotFound, "there is no kernel named ", name);
  std::shared_ptr<Kernel> &kernel = kernels[name];
  if (!kernel)
    kernel = std::make_shared<Kernel>(*function);
  return kernel;
}
