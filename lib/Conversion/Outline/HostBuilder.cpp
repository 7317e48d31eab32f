//===- HostBuilder.cpp - The code of dtensor_main -------------------------===//

#include "Outline/HostBuilder.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::dtensor;

HostBuilder::HostBuilder(ModuleOp module, Location loc, Manifest &manifest)
    : CodeBuilder(loc, module.getContext()), module(module),
      manifest(manifest) {
  setInsertionPointToEnd(module.getBody());
  entryPoint = LLVM::LLVMFuncOp::create(
      *this, "dtensor_main",
      LLVM::LLVMFunctionType::get(getI32Type(), getPointerType()));
  Block *entry = entryPoint.addEntryBlock(*this);

  failureBlock = createBlock(&entryPoint.getBody(), entryPoint.getBody().end());
  lastStatus = allocate(sizeof(int32_t));
  Value frame = entry->getArgument(0);
  storeAt(frame, offsetof(DTensorFrame, failedSite),
          loadField(offsetof(DTensorFrame, currentSite), getI64Type()));
  Value status = LLVM::LoadOp::create(*this, getI32Type(), lastStatus);
  storeAt(frame, offsetof(DTensorFrame, status),
          arith::ExtSIOp::create(*this, getI64Type(), status));
  LLVM::ReturnOp::create(*this, i32(1));
  setInsertionPointToEnd(entry);
}

void HostBuilder::finish() {
  LLVM::ReturnOp::create(*this, i32(0));
  if (failureBlock->hasNoPredecessors())
    failureBlock->erase();
  for (Block &block : llvm::reverse(entryPoint.getBody()))
    for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
      if (isOpTriviallyDead(&op))
        op.erase();
}

Value HostBuilder::fieldAddress(size_t field) {
  return address(entryPoint.getArgument(0), getI8Type(),
                 i64(static_cast<int64_t>(field)));
}

Value HostBuilder::loadField(size_t field, Type type) {
  return LLVM::LoadOp::create(*this, type, fieldAddress(field));
}

Value HostBuilder::loadPointer(size_t field, int64_t index) {
  return LLVM::LoadOp::create(
      *this, getPointerType(),
      address(loadPointer(field), getI64Type(), i64(index)));
}

Value HostBuilder::coordinate(unsigned axis) {
  Value coordinates = loadPointer(offsetof(DTensorFrame, coordinates));
  return load(address(coordinates, getI64Type(), i64(axis)), getI64Type());
}

Value HostBuilder::symbolicSize(unsigned index) {
  Value sizes = loadPointer(offsetof(DTensorFrame, sizes));
  return load(address(sizes, getI64Type(), i64(index)), getI64Type());
}

Value HostBuilder::allocate(size_t bytes) {
  InsertionGuard guard(*this);
  setInsertionPointToStart(&entryPoint.getBody().front());
  return LLVM::AllocaOp::create(*this, getPointerType(), getI8Type(),
                                i64(static_cast<int64_t>(bytes)),
                                alignof(std::max_align_t));
}

void HostBuilder::storeAt(Value base, size_t byteOffset, Value value) {
  LLVM::StoreOp::create(
      *this, value,
      address(base, getI8Type(), i64(static_cast<int64_t>(byteOffset))));
}

Value HostBuilder::spill(ValueRange values) {
  Value memory = allocate(values.size() * sizeof(int64_t));
  for (auto [index, value] : llvm::enumerate(values))
    storeAt(memory, index * sizeof(int64_t), value);
  return memory;
}

Value HostBuilder::addTable(ArrayRef<int32_t> values) {
  OpBuilder builder(entryPoint);
  auto global = LLVM::GlobalOp::create(
      builder, getLoc(), LLVM::LLVMArrayType::get(getI32Type(), values.size()),
      /*isConstant=*/true, LLVM::Linkage::Private,
      "table_" + std::to_string(numTables++), getI32TensorAttr(values));
  return LLVM::AddressOfOp::create(*this, global);
}

void HostBuilder::exportBytes(StringRef name, StringRef bytes) {
  OpBuilder builder(entryPoint);
  LLVM::GlobalOp::create(builder, module.getLoc(),
                         LLVM::LLVMArrayType::get(getI8Type(), bytes.size()),
                         /*isConstant=*/true, LLVM::Linkage::External, name,
                         getStringAttr(bytes), DTENSOR_WORKSPACE_ALIGNMENT);
}

Block *HostBuilder::addBlock(TypeRange arguments) {
  InsertionGuard guard(*this);
  return createBlock(failureBlock, arguments,
                     SmallVector<Location>(arguments.size(), getLoc()));
}

void HostBuilder::call(StringRef callee, ValueRange arguments) {
  LLVM::LLVMFuncOp &function = imports[callee];
  if (!function) {
    OpBuilder builder(entryPoint);
    function = LLVM::LLVMFuncOp::create(
        builder, module.getLoc(), callee,
        LLVM::LLVMFunctionType::get(getI32Type(),
                                    llvm::to_vector(arguments.getTypes())));
    manifest.append("imports", callee.str());
  }
  storeAt(entryPoint.getArgument(0), offsetof(DTensorFrame, currentSite),
          i64(manifest.addSite(getLoc(), callee)));
  Value status = LLVM::CallOp::create(*this, function, arguments).getResult();
  LLVM::StoreOp::create(*this, status, lastStatus);
  Block *next = addBlock();
  LLVM::CondBrOp::create(*this, equal(status, i32(0)), next, failureBlock);
  setInsertionPointToStart(next);
}

void HostBuilder::recordFailureIf(CodeBuilder &builder, Value hasFailed,
                                  Operation *check, StringRef message) {
  // The site's number is an `llvm.mlir.constant`, which becomes a kernel
  // argument, where an `arith.constant` would be cloned into the kernel. So
  // kernels that differ only in their sites can be shared.
  Value &site = checkSites[check];
  if (!site)
    site = LLVM::ConstantOp::create(*this, getI64Type(),
                                    manifest.addSite(check->getLoc(), message));
  Value failedSite = fieldAddress(offsetof(DTensorFrame, failedSite));
  builder.when(hasFailed, [&] {
    // Several threads may fail at once, and the first must win.
    LLVM::AtomicCmpXchgOp::create(builder, failedSite, builder.i64(-1), site,
                                  LLVM::AtomicOrdering::monotonic,
                                  LLVM::AtomicOrdering::monotonic);
  });
}

void HostBuilder::onlyIf(Value condition, function_ref<void()> body) {
  if (matchPattern(condition, m_One()))
    return body();
  Block *taken = addBlock(), *next = addBlock();
  LLVM::CondBrOp::create(*this, condition, taken, next);
  setInsertionPointToStart(taken);
  body();
  LLVM::BrOp::create(*this, next);
  next->moveBefore(failureBlock);
  setInsertionPointToStart(next);
}

void HostBuilder::forEach(ArrayRef<Loop> loops, const Position &start,
                          function_ref<void(const Position &)> body) {
  if (loops.empty())
    return body(start);
  Block *header = addBlock(getI64Type()), *inside = addBlock(),
        *next = addBlock();
  LLVM::BrOp::create(*this, i64(0), header);
  setInsertionPointToStart(header);
  Value index = header->getArgument(0);
  LLVM::CondBrOp::create(*this, less(index, i64(loops.front().extent)), inside,
                         next);
  setInsertionPointToStart(inside);
  forEach(loops.drop_front(), advance(*this, start, loops.front(), index),
          body);
  LLVM::BrOp::create(*this, add(index, i64(1)), header);
  next->moveBefore(failureBlock);
  setInsertionPointToStart(next);
}
