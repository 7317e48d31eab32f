//===- SkinnyPlan.h - What a skinny matmul's threads compute ----*- C++ -*-===//
//
// A skinny dispatch has matmuls of a few tokens that share their activations,
// and the ops before and after them. None of its private tensors exists as a
// whole. Instead, the plan traces each element that is stored back through the
// generics and views, to the loads and the matmuls' sums that it depends on.
//
// That tells which rows of weights one block needs together. For RoPE on heads
// of 128, the stores of q[h, d] and q[h, d + 64] both read the rows
// 128 * h + d and 128 * h + d + 64, so they are one *part* with two *reads*.
//
// A reduction of sums, such as the norm of q[h, :], needs more rows than a
// block takes. Those adjacent columns are a *head*. The blocks then store their
// sums, and the one that is the last of its head goes on with the *head
// stores*.
//
// The pass that forms these dispatches asks for a plan to learn whether a set
// of ops can be one kernel, and the kernel's generator follows the same plan.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYPLAN_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYPLAN_H

#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

#include <deque>

namespace mlir::dtensor {

/// With more tokens, cuBLASLt is faster, since each block of a skinny kernel
/// reads all the activations.
inline constexpr int64_t maxSkinnyTokens = 16;

/// One block finishes a whole head, so a wider reduction is left to the next
/// kernel. A head has whole tiles, and a tile has at most 16 columns.
inline constexpr int64_t maxHeadWidth = 256, headWidthUnit = 16;

using Dims = SmallVector<unsigned, 4>;

/// A matmul of bf16 or f16 with no batch loop, seen as activations times
/// weights. Loops that run once are in none of the lists.
struct SkinnyMatmul {
  /// Takes input number `side` as the activations.
  static std::optional<SkinnyMatmul> match(linalg::GenericOp op, unsigned side);
  /// Records on the op which input has the weights, and whether they are
  /// constant, which means that no op of the program writes them.
  void mark(bool areWeightsConstant);
  /// Matches an op as `mark` has left it. Without marks, the second input has
  /// the weights.
  static std::optional<SkinnyMatmul> matchMarked(linalg::GenericOp op);
  bool hasConstantWeights() const;
  bool startsFromZero();
  /// Whether both read the same activations in the same way.
  bool sharesActivationsWith(const SkinnyMatmul &other) const;

  linalg::GenericOp op;
  OpOperand *activations = nullptr, *weights = nullptr;
  /// The token and depth loops are in the order of the activations' dimensions,
  /// and the column loops in that of the weights'.
  Dims tokenLoops, depthLoops, columnLoops;
  /// The dimensions of the activations that those loops index.
  Dims tokenDims, depthDims;
};

/// Whether `op` is a generic whose elements a plan can trace: each of its
/// results is either elementwise or reduces all its reduction loops by an
/// associative op, and its body has only arithmetic.
bool isTraceable(linalg::GenericOp op);
/// Whether `op` is a reshape or a slice whose indices follow from static sizes.
/// A plan assumes that a slice takes all of each dynamic dimension.
bool isTraceableView(Operation *op);

struct SkinnyPlan {
  /// An element of a tensor, as a function of a point in some space.
  struct Element {
    enum class Kind : uint8_t {
      /// It is in memory.
      Load,
      /// A generic's body computes it from `inputs`.
      Compute,
      /// It is the result of `reductions[number]`.
      Reduced,
      /// It is the result of `headReductions[number]`.
      HeadReduced,
      /// It is the result of `matmuls[number]`.
      Sum
    };
    bool dependsOn(unsigned dim) const;

    Kind kind = Kind::Load;
    Value tensor;
    /// The indices into the tensor for a load, and otherwise into the loops of
    /// its generic.
    SmallVector<AffineExpr> indices;
    /// One for each input of the generic; null if the result does not need it.
    SmallVector<const Element *> inputs;
    size_t number = 0;
    /// For a sum, its weights as a function of the part's columns.
    AffineMap row;
  };

  /// The elements that some element needs, and that need the matmuls.
  struct Sources {
    bool empty() const { return sums.empty() && headReduced.empty(); }

    SmallVector<Element *> sums, headReduced;
  };

  /// A reduction of each of a few rows, such as a norm's. Its space is the
  /// loops of its generic.
  struct Reduction {
    OpResult result;
    Operation *combiner = nullptr;
    /// The scalar from which each row starts.
    Value initial;
    Dims rowLoops, termLoops;
    /// Computes the term that `combiner` adds.
    const Element *term = nullptr;
    Sources sources;
  };

  /// A box of the elements of a result, or of a scatter's updates.
  struct Store {
    Value result;
    /// The tensor whose dimensions make the space.
    Value domain;
    /// A dynamic dimension is whole.
    SmallVector<int64_t> offsets, sizes;
    const Element *value = nullptr;
    /// For a scatter, the index along its dimension.
    const Element *target = nullptr;
    /// If it reads no sum, all its dimensions are columns.
    Dims tokenDims, columnDims;
    Sources sources;
    /// In a head store, these dimensions count the heads from `firstHead` on.
    Dims headDims;
    int64_t firstHead = 0;
  };

  /// A row of weights for each column. The results of `row` index the matmul's
  /// column loops.
  struct Read {
    bool operator==(const Read &) const = default;

    size_t matmul;
    AffineMap row;
  };

  /// Stores with the same columns, and the one or two reads that they share.
  struct Part {
    SmallVector<Read, 2> reads;
    SmallVector<Store, 2> stores;
    /// Each reads sums of one head, which `stores` have left in memory.
    SmallVector<Store, 0> headStores;
    int64_t headWidth = 0;
  };

  /// Why a set of ops cannot be one kernel.
  struct Obstacle {
    /// The op to leave out; null if the matmuls themselves do not fit.
    Operation *op = nullptr;
    StringRef reason;
  };

  SkinnyPlan() = default;
  SkinnyPlan(const SkinnyPlan &) = delete;
  SkinnyPlan &operator=(const SkinnyPlan &) = delete;

  /// Plans to store `results` of the ops `members`, after `matmuls` is set.
  std::optional<Obstacle> build(const DenseSet<Operation *> &members,
                                ValueRange results);

  SmallVector<SkinnyMatmul, 3> matmuls;
  /// Its space is the activations' dimensions.
  const Element *activations = nullptr;
  /// Each comes after those that it reads.
  SmallVector<Reduction, 2> reductions;
  SmallVector<Reduction, 0> headReductions;
  /// The results of the matmuls that head stores read. They are stored even if
  /// they are not among the `results`.
  SetVector<Value> storedSums;
  SmallVector<Part, 0> parts;
  /// The stores that read no sum, such as that of a residual before a norm.
  SmallVector<Store, 2> plainStores;
  std::deque<Element> elements;

private:
  std::optional<Obstacle> addToParts(SmallVector<Store, 0> stores);
  std::optional<Obstacle> addHeadStore(Store store);
};

/// The value of the body that `element` stands for, unless it is a load or a
/// sum. For a reduction's generic, that is the term and not the total.
Value getBodyValue(const SkinnyPlan::Element &element);

/// The ops of a generic's body that `value` depends on, in order.
SmallVector<Operation *> getOpsFor(Value value, Block *body);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYPLAN_H
