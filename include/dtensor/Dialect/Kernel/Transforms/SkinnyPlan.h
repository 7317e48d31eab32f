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
// The rows of a grouped matmul are in different blocks, and an op may gather
// them, as the weighted sum of a token's experts does. The blocks then store
// what it gathers from, and the last one of each tile of columns goes on with
// the *column stores*.
//
// A plan with no matmul has only plain stores, such as a scatter's.
//
// The pass that forms these dispatches asks for a plan to learn whether a set
// of ops can be one kernel, and the kernel's generator follows the same plan.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYPLAN_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYPLAN_H

#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Kernel/Transforms/SkinnyMatmul.h"

#include <deque>

namespace mlir::dtensor {

/// One block finishes a whole head, so a wider reduction is left to the next
/// kernel. A head is a whole row or has whole tiles, of at most 16 columns.
inline constexpr int64_t maxHeadWidth = 256, headWidthUnit = 16;

/// Whether `op` is a generic whose elements a plan can trace: each of its
/// results is either elementwise or reduces all its reduction loops by an
/// associative op, and its body has only arithmetic and, if it `mayGather`,
/// `tensor.extract`.
bool isTraceable(linalg::GenericOp op, bool mayGather = false);
/// Whether `op` is a reshape or a slice whose indices follow from static sizes.
/// A plan assumes that a slice takes all of each dynamic dimension.
bool isTraceableView(Operation *op);

struct SkinnyPlan {
  /// An element of a tensor, as a function of a point in some space.
  struct Element {
    enum class Kind : uint8_t {
      /// It is in memory.
      Load,
      /// A `tensor.extract` loads it. A symbol stands for each index that is
      /// not a loop's, and that may be out of range.
      Gathered,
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
    /// The indices into the tensor if the element is in memory, and otherwise
    /// into the loops of its op.
    SmallVector<AffineExpr> indices;
    /// One for each input of the generic; null if the result does not need it.
    SmallVector<const Element *> inputs;
    /// One for each `tensor.extract` that the result needs, in order.
    SmallVector<const Element *, 0> gathers;
    size_t number = 0;
    /// For a sum, its weights as a function of the part's columns.
    AffineMap row;
  };

  /// The elements that some element needs, and that need the matmuls.
  struct Sources {
    bool empty() const {
      return sums.empty() && headReduced.empty() && gathered.empty();
    }

    SmallVector<Element *> sums, headReduced, gathered;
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
    /// Each gathers from its own column of what `stores` have left in memory.
    SmallVector<Store, 0> columnStores;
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
  /// The same for the body of `op`. Returns why it cannot, or an empty string.
  StringRef buildFor(kernel::DispatchOp op);
  bool isGrouped() const { return !matmuls.empty() && matmuls.front().bounds; }

  SmallVector<SkinnyMatmul, 3> matmuls;
  /// Its space is the activations' dimensions.
  const Element *activations = nullptr;
  /// Null unless the matmuls are grouped. Its space is the bounds' dimensions.
  const Element *bounds = nullptr;
  /// With groups, the reduced elements that the activations need. Each is the
  /// same for a whole row, and no other element needs a reduction.
  SmallVector<const Element *, 0> rowValues;
  /// Each comes after those that it reads.
  SmallVector<Reduction, 2> reductions;
  SmallVector<Reduction, 0> headReductions;
  /// The tensors that head stores and column stores read. They are stored even
  /// if they are not among the `results`.
  SetVector<Value> staged;
  SmallVector<Part, 0> parts;
  /// The stores that read no sum, such as that of a residual before a norm.
  SmallVector<Store, 2> plainStores;
  std::deque<Element> elements;

private:
  std::optional<Obstacle> tracePrologue(const DenseSet<Operation *> &members);
  std::optional<Obstacle> addToParts(SmallVector<Store, 0> stores);
  std::optional<Obstacle> addHeadStore(Store store);
  std::optional<Obstacle> addColumnStore(Store store);
};

/// The value of the body that `element` stands for, unless it is a load or a
/// sum. For a reduction's generic, that is the term and not the total.
Value getBodyValue(const SkinnyPlan::Element &element);

/// The ops of a generic's body that `value` depends on, in order.
SmallVector<Operation *> getOpsFor(Value value, Block *body);

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYPLAN_H
