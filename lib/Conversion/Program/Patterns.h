//===- Patterns.h - The patterns that convert a program ---------*- C++ -*-===//
//
// Each op of an outlined program has one pattern, which is a function that
// builds the op's replacement.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_PATTERNS_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_PATTERNS_H

#include "Program/AbiBuilder.h"
#include "mlir/IR/PatternMatch.h"

namespace mlir::dtensor {

class ProgramPatterns {
public:
  explicit ProgramPatterns(AbiBuilder &host)
      : set(host.getContext()), host(host) {}

  /// Replaces each `OpT` that `matches` with what `convert` builds. `convert`
  /// returns the op's new result, nothing, or whether it succeeded.
  template <typename OpT, typename Result>
  void add(Result (*convert)(AbiBuilder &, OpT),
           bool (*matches)(OpT) = nullptr) {
    set.add<Pattern<OpT, Result>>(host, convert, matches);
  }

  RewritePatternSet set;

private:
  /// Moves `host` to `op`. Fails if an earlier op has failed, and with a
  /// message if `op` takes a tensor, or a memref that is not a `program.view`.
  static LogicalResult prepare(AbiBuilder &host, Operation *op);

  template <typename OpT, typename Result>
  struct Pattern : OpRewritePattern<OpT> {
    Pattern(AbiBuilder &host, Result (*convert)(AbiBuilder &, OpT),
            bool (*matches)(OpT))
        : OpRewritePattern<OpT>(host.getContext()), host(host),
          convert(convert), matches(matches) {}

    LogicalResult matchAndRewrite(OpT op,
                                  PatternRewriter &rewriter) const override {
      if ((matches && !matches(op)) || failed(prepare(host, op)))
        return failure();
      if constexpr (std::is_same_v<Result, Value>)
        rewriter.replaceAllOpUsesWith(op, convert(host, op));
      else if constexpr (std::is_void_v<Result>)
        convert(host, op);
      else
        host.hasFailed = failed(convert(host, op));
      if (host.hasFailed)
        return failure();
      rewriter.eraseOp(op);
      return success();
    }

    AbiBuilder &host;
    Result (*convert)(AbiBuilder &, OpT);
    bool (*matches)(OpT);
  };

  AbiBuilder &host;
};

/// For `gpu.launch_func` and `program.parallel_call`.
void addLaunchPatterns(ProgramPatterns &patterns);
/// For `program.matmul`, groups of them, and `compute.grouped_matmul`.
void addMatmulPatterns(ProgramPatterns &patterns, bool isForGpu);
void addAttentionPatterns(ProgramPatterns &patterns);
/// For `compute.convolution` and `program.radix_sort`.
void addGpuLibraryPatterns(ProgramPatterns &patterns);
/// For collectives, streams and events.
void addNcclPatterns(ProgramPatterns &patterns);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_PATTERNS_H
