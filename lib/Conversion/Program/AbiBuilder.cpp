//===- AbiBuilder.cpp - Host code against the program ABI -----------------===//

#include "Program/AbiBuilder.h"

#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Rewrite/PatternApplicator.h"

using namespace mlir;
using namespace mlir::dtensor;

AbiBuilder::AbiBuilder(OutlinedProgram outlined)
    : CodeBuilder(outlined.function.getLoc(), outlined.function.getContext()),
      module(outlined.function->getParentOfType<ModuleOp>()),
      manifest(outlined.manifest.getEntries()), outlined(outlined),
      frame(outlined.function.front().addArgument(getPointerType(), getLoc())) {
}

/// Splitting a block moves the ops after the split. So this and `checkStatuses`
/// go from the last op to the first, which moves each op only once.
static void lowerToBranches(Region &body) {
  SmallVector<Operation *> structured, loops;
  body.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isa<scf::IfOp, scf::ForOp>(op))
      structured.push_back(op);
    else if (isa<scf::WhileOp>(op))
      loops.push_back(op);
  });
  RewritePatternSet patterns(body.getContext());
  populateSCFToControlFlowConversionPatterns(patterns);
  FrozenRewritePatternSet frozen(std::move(patterns));
  PatternApplicator applicator(frozen);
  applicator.applyDefaultCostModel();
  PatternRewriter rewriter(body.getContext());
  // Upstream's pattern for an scf.while needs each region to be one block
  // still.
  for (Operation *op : loops)
    (void)applicator.matchAndRewrite(op, rewriter);
  for (Operation *op : llvm::reverse(structured))
    (void)applicator.matchAndRewrite(op, rewriter);
}

void AbiBuilder::checkStatuses(Region &body) {
  if (calls.empty())
    return;
  // The status goes through the stack. As a block argument, it would take LLVM
  // time quadratic in the number of calls.
  Value lastStatus = allocate(sizeof(int32_t));
  Block *failureBlock = createBlock(&body, body.end());
  storeAt(
      frame, offsetof(DTensorFrame, failedSite),
      load(fieldAddress(offsetof(DTensorFrame, currentSite)), getI64Type()));
  storeAt(frame, offsetof(DTensorFrame, status),
          arith::ExtSIOp::create(*this, getI64Type(),
                                 load(lastStatus, getI32Type())));
  LLVM::ReturnOp::create(*this, i32(1));

  for (LLVM::CallOp checked : llvm::reverse(calls)) {
    Block *next = checked->getBlock()->splitBlock(checked->getNextNode());
    setInsertionPointAfter(checked);
    setLoc(checked.getLoc());
    LLVM::StoreOp::create(*this, checked.getResult(), lastStatus);
    LLVM::CondBrOp::create(*this, equal(checked.getResult(), i32(0)), next,
                           failureBlock);
  }
}

void AbiBuilder::finish() {
  func::FuncOp function = outlined.function;
  setLoc(function.getLoc());
  setInsertionPointToEnd(&function.front());
  function.front().back().erase();
  LLVM::ReturnOp::create(*this, i32(0));
  lowerToBranches(function.getBody());
  checkStatuses(function.getBody());

  exportBytes(function, "dtensor_manifest", manifest.str() + '\0');
  setInsertionPoint(function);
  LLVM::LLVMFuncOp::create(
      *this, function.getLoc(), entryPointName,
      LLVM::LLVMFunctionType::get(getI32Type(), getPointerType()))
      .getBody()
      .takeBody(function.getBody());
  function.erase();
  outlined.manifest.erase();
}

Value AbiBuilder::fieldAddress(size_t field) {
  return address(frame, getI8Type(), i64(static_cast<int64_t>(field)));
}

Value AbiBuilder::loadPointer(size_t field) {
  return LLVM::LoadOp::create(*this, getPointerType(), fieldAddress(field));
}

Value AbiBuilder::loadElement(size_t field, int64_t index, Type type) {
  Value array = loadPointer(field);
  return LLVM::LoadOp::create(*this, type,
                              address(array, getI64Type(), i64(index)));
}

SmallVector<Size, 4> AbiBuilder::getSizes(ArrayRef<int64_t> known,
                                          ValueRange dynamic) {
  auto next = dynamic.begin();
  return llvm::map_to_vector<4>(known, [&](int64_t size) {
    return ShapedType::isDynamic(size) ? Size(*next++) : Size(size);
  });
}

View AbiBuilder::getView(Value memref) {
  auto view = memref.getDefiningOp<program::ViewOp>();
  return {view.getPointer(), view.getType().getElementType(),
          getSizes(view.getStaticSizes(), view.getSizes()),
          getSizes(view.getStaticStrides(), view.getStrides())};
}

Value AbiBuilder::allocate(size_t bytes) {
  InsertionGuard guard(*this);
  setInsertionPointToStart(frame.getParentBlock());
  return LLVM::AllocaOp::create(*this, getPointerType(), getI8Type(),
                                i64(static_cast<int64_t>(bytes)),
                                alignof(std::max_align_t));
}

void AbiBuilder::storeAt(Value base, size_t byteOffset, Value value) {
  LLVM::StoreOp::create(
      *this, value,
      address(base, getI8Type(), i64(static_cast<int64_t>(byteOffset))));
}

Value AbiBuilder::getArgumentArea(size_t bytes, unsigned slot) {
  Value &area = argumentAreas[{bytes, slot}];
  if (!area)
    area = allocate(bytes);
  return area;
}

Value AbiBuilder::addTable(ArrayRef<int32_t> values) {
  OpBuilder builder(outlined.function);
  auto global = LLVM::GlobalOp::create(
      builder, getLoc(), LLVM::LLVMArrayType::get(getI32Type(), values.size()),
      /*isConstant=*/true, LLVM::Linkage::Private,
      "table_" + std::to_string(numTables++), getI32TensorAttr(values));
  return LLVM::AddressOfOp::create(*this, global);
}

void AbiBuilder::call(StringRef callee, ValueRange arguments) {
  LLVM::LLVMFuncOp &function = imports[callee];
  if (!function) {
    OpBuilder builder(outlined.function);
    function = LLVM::LLVMFuncOp::create(
        builder, module.getLoc(), callee,
        LLVM::LLVMFunctionType::get(getI32Type(),
                                    llvm::to_vector(arguments.getTypes())));
    manifest.append("imports", callee.str());
  }
  storeAt(frame, offsetof(DTensorFrame, currentSite),
          i64(manifest.addSite(getLoc(), callee)));
  calls.push_back(LLVM::CallOp::create(*this, function, arguments));
}

void AbiBuilder::callRuntime(StringRef callee, ValueRange arguments) {
  Values all{loadPointer(offsetof(DTensorFrame, runtime))};
  llvm::append_range(all, arguments);
  call(callee, all);
}
