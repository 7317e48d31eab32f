//===- CpuMath.cpp - Transcendental functions on the CPU ------------------===//
//
// Lowers math ops to glibc's libm and libmvec. Upstream's polynomial
// approximations are not used: their sin and cos lose all accuracy on large
// arguments, which RoPE has, and none of them takes f64.
//
//===----------------------------------------------------------------------===//

#include "CPU/HostCpu.h"
#include "Codegen/CodeBuilder.h"
#include "dtensor/Conversion/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/DynamicLibrary.h"
#include "llvm/Support/FormatVariadic.h"

#include <numbers>

namespace mlir::dtensor {
#define GEN_PASS_DEF_CPUMATHPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Expands exp of f32 to within 1 ulp, as 2^n * exp(r) with |r| <= ln(2) / 2.
/// libmvec is not used because it takes a scalar path for each lane that
/// underflows, which in a masked softmax is half of them.
static Value expandExp(CodeBuilder &builder, Value x) {
  using namespace arith;
  Type type = x.getType(),
       bits = CodeBuilder::withLanesOf(x, builder.getI32Type());
  auto real = [&](double value) { return builder.real(type, value); };
  auto fma = [&](Value a, Value b, Value c) -> Value {
    return LLVM::FMulAddOp::create(builder, a, b, c);
  };
  // Beyond these bounds the result is 0 or infinite. NaN is left as it is.
  Value vanishes = CmpFOp::create(builder, CmpFPredicate::OLT, x, real(-104));
  Value overflows = CmpFOp::create(builder, CmpFPredicate::OGT, x, real(89));
  x = builder.select(vanishes, real(0), builder.select(overflows, real(89), x));

  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
  Value shifter = real(0x1.8p23);
  Value shifted = fma(x, real(std::numbers::log2e), shifter);
  Value n = SubFOp::create(builder, shifted, shifter);
  // ln(2) is split in two. The high part has few enough bits that multiplying
  // it by n is exact.
  constexpr double ln2High = 0x1.62ep-1;
  Value r = fma(n, real(-ln2High), x);
  r = fma(n, real(ln2High - std::numbers::ln2), r);
  Value result = real(1.0 / 5040);
  for (double factorial : {720, 120, 24, 6, 2, 1, 1})
    result = fma(result, r, real(1 / factorial));

  // Scale by 2^n in two steps, as 2^n itself may not be a normal float.
  Value exponent = BitcastOp::create(builder, bits, shifted);
  exponent =
      builder.sub(exponent, builder.createOrFold<BitcastOp>(bits, shifter));
  Value half = ShRSIOp::create(builder, exponent, builder.integer(bits, 1));
  for (Value part : {half, builder.sub(exponent, half)}) {
    Value biased = builder.add(part, builder.integer(bits, 127));
    Value power = ShLIOp::create(builder, biased, builder.integer(bits, 23));
    result = MulFOp::create(builder, result,
                            BitcastOp::create(builder, type, power));
  }
  return builder.select(vanishes, real(0), result);
}

/// The name of libm's double-precision function for `op`. It is empty if LLVM
/// needs no library for the op.
static StringRef getLibmName(Operation *op) {
  using namespace math;
  if (isa<PowFOp>(op))
    return "pow";
  if (isa<AcosOp, AcoshOp, AsinOp, AsinhOp, AtanOp, Atan2Op, AtanhOp, CbrtOp,
          CosOp, CoshOp, ErfOp, ErfcOp, ExpOp, Exp2Op, ExpM1Op, LogOp, Log10Op,
          Log1pOp, Log2Op, SinOp, SinhOp, TanOp, TanhOp>(op))
    return op->getName().stripDialect();
  return {};
}

/// The name of libmvec's `function` on vectors of `bits`, in the x86-64 vector
/// function ABI. It is empty if this machine's glibc has no such function.
static std::string findVectorVariant(StringRef function, int64_t bits,
                                     int64_t lanes, unsigned numOperands) {
  static llvm::sys::DynamicLibrary libmvec =
      llvm::sys::DynamicLibrary::getPermanentLibrary("libmvec.so.1");
  StringRef isa = StringRef("bde").substr(llvm::Log2_64(bits / 128), 1);
  std::string name = llvm::formatv("_ZGV{0}N{1}{2}_{3}", isa, lanes,
                                   std::string(numOperands, 'v'), function);
  return libmvec.getAddressOfSymbol(name.c_str()) ? name : "";
}

namespace {
struct CpuMath : dtensor::impl::CpuMathPassBase<CpuMath> {
  using Base::Base;

  void runOnOperation() override {
    if (!getOperation().getOps<gpu::GPUModuleOp>().empty()) {
      getOperation().emitError("this is a GPU program; --dtensor-cpu-math "
                               "follows --dtensor-outline-cpu");
      return signalPassFailure();
    }
    SymbolTable symbols(getOperation());
    // A libmvec function needs the instruction set of its width, so stay within
    // this CPU's.
    maxBits = getHostVectorBits();
    if (vectorBits > 0)
      maxBits = std::min<int64_t>(maxBits, vectorBits);
    getOperation().walk([&](Operation *op) {
      if (getLibmName(op).empty())
        return;
      Type type = op->getResult(0).getType(),
           element = getElementTypeOrSelf(type);
      auto vector = dyn_cast<VectorType>(type);
      if (!isa<Float32Type, Float64Type>(element) ||
          (vector ? vector.getRank() != 1 : type != element))
        return;
      CodeBuilder builder(op->getLoc(), op);
      op->getResult(0).replaceAllUsesWith(
          isa<math::ExpOp>(op) && element.isF32()
              ? expandExp(builder, op->getOperand(0))
              : callLibrary(builder, symbols, op));
      op->erase();
    });
  }

  static Value call(CodeBuilder &builder, SymbolTable &symbols, StringRef name,
                    ValueRange arguments) {
    auto function = symbols.lookup<LLVM::LLVMFuncOp>(name);
    if (!function) {
      OpBuilder detached(builder.getContext());
      function = LLVM::LLVMFuncOp::create(
          detached, builder.getLoc(), name,
          LLVM::LLVMFunctionType::get(arguments.front().getType(),
                                      llvm::to_vector(arguments.getTypes())));
      Block &body = symbols.getOp()->getRegion(0).front();
      symbols.insert(function, body.begin());
    }
    return LLVM::CallOp::create(builder, function, arguments).getResult();
  }

  /// Calls libmvec once for each register of lanes, or else libm once for each
  /// lane. A shorter vector is repeated to fill a register, because the
  /// functions for other widths round differently, and a backward may compare a
  /// recomputed value with a maximum from the forward.
  Value callLibrary(CodeBuilder &builder, SymbolTable &symbols,
                    Operation *op) const {
    Type element = getElementTypeOrSelf(op->getResult(0));
    auto type = dyn_cast<VectorType>(op->getResult(0).getType());
    int64_t lanes = type ? type.getNumElements() : 1,
            chunk = maxBits / element.getIntOrFloatBitWidth();
    std::string scalarName =
        (getLibmName(op) + (element.isF32() ? "f" : "")).str();
    std::string vectorName;
    if (maxBits >= 128 && llvm::isPowerOf2_64(lanes))
      vectorName =
          findVectorVariant(scalarName, maxBits, chunk, op->getNumOperands());
    if (vectorName.empty())
      chunk = 1;
    if (!type && chunk == 1)
      return call(builder, symbols, scalarName, op->getOperands());

    auto take = [&](Value whole, int64_t first, int64_t count) {
      return builder.createOrFold<vector::ShuffleOp>(
          whole, whole,
          llvm::map_to_vector(llvm::seq(first, first + count),
                              [&](int64_t lane) { return lane % lanes; }));
    };
    Values parts;
    for (int64_t first = 0; first < lanes; first += chunk) {
      auto arguments =
          llvm::map_to_vector(op->getOperands(), [&](Value whole) -> Value {
            if (chunk == 1)
              return vector::ExtractOp::create(builder, whole, first);
            return type ? take(whole, first, chunk)
                        : builder.broadcast(whole, chunk);
          });
      parts.push_back(call(builder, symbols,
                           chunk == 1 ? scalarName : vectorName, arguments));
    }
    if (chunk == 1)
      return vector::FromElementsOp::create(builder, type, parts);
    if (!type)
      return vector::ExtractOp::create(builder, parts.front(), int64_t{0});
    if (lanes < chunk)
      return take(parts.front(), 0, lanes);
    // Concatenate the parts pairwise. Each result is appended to `parts`, so
    // the last is the whole vector.
    for (size_t next = 0; next + 1 < parts.size(); next += 2) {
      int64_t joined =
          2 * cast<VectorType>(parts[next].getType()).getNumElements();
      parts.push_back(
          vector::ShuffleOp::create(builder, parts[next], parts[next + 1],
                                    llvm::to_vector(llvm::seq(joined))));
    }
    return parts.back();
  }

  int64_t maxBits = 0;
};
} // namespace
