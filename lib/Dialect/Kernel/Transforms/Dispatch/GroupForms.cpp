//===- GroupForms.cpp - Which kernel a group of generics makes ------------===//

#include "LoopGroup.h"

using namespace mlir;
using namespace mlir::dtensor;
using AxisSet = LoopGroup::AxisSet;
using Member = LoopGroup::Member;

/// A row goes to one worker, so fewer than `fewRows` rows leave most of the
/// machine idle. That costs more than the launches that fusion saves once the
/// rows are longer than `longRow`.
static constexpr double fewRows = 64, longRow = 32768;
/// Rows of dynamic length are assumed to be long if there are fewer than this.
static constexpr double veryFewRows = 4;
/// A row with fewer columns does not fill the vectors of a CPU.
static constexpr double minCpuColumns = 16;
/// The longest row that a GPU's thread group keeps in its registers.
static constexpr double maxResidentColumns = 16384;
/// With fewer rows, their tiles are too few to keep a GPU busy.
static constexpr double minRowsForColumnSums = 128;
/// Columns that are far apart in memory are read without vectors, which is as
/// fast only for this many elements in all, and for this many in a row.
static constexpr double maxDistantElements = 1 << 22, maxDistantColumns = 8192;

/// The axis along which `operand` is contiguous, as a set.
static AxisSet getInnermost(const Member &member, OpOperand &operand) {
  for (AffineExpr index :
       llvm::reverse(member.getIndices(operand).getResults())) {
    if (auto axis = dyn_cast<AffineDimExpr>(index))
      return 1U << axis.getPosition();
    if (!isa<AffineConstantExpr>(index))
      break;
  }
  return 0;
}

/// Whether some operand has all the axes of `member`, and is contiguous along
/// one of `set`.
static bool isContiguousAlong(const Member &member, AxisSet set) {
  return llvm::any_of(member.op->getOpOperands(), [&](OpOperand &operand) {
    return member.getAxes(operand) == member.axes &&
           getInnermost(member, operand) & set;
  });
}

const char *LoopGroup::checkSingle() const {
  AxisSet reduced = 0;
  for (const Member &member : members) {
    if (member.axes != members.front().axes)
      return "their loops differ";
    for (OpOperand &output : member.op.getDpsInitsMutable()) {
      AxisSet own = member.axes & ~member.getAxes(output);
      if (!own)
        continue;
      if (reduced && own != reduced)
        return "they reduce over different loops";
      reduced = own;
      if (llvm::any_of(member.op.getTiedOpResult(&output).getUsers(),
                       [&](Operation *user) { return findMember(user); }))
        return "one needs all of the other's reduction";
      // A CPU would walk the other members' operands in narrow strips.
      if (!options->isForGpu && !isContiguousAlong(member, own))
        return "one reduces across rows";
    }
  }
  return nullptr;
}

const char *LoopGroup::checkColumnSum(const Member &member,
                                      AxisSet candidate) const {
  if (!options->isForGpu || count(candidate) < minRowsForColumnSums ||
      count(member.axes & ~candidate) > maxResidentColumns)
    return "one reduces across rows";
  return nullptr;
}

const char *LoopGroup::checkRowsMember(const Member &member,
                                       AxisSet candidate) const {
  if ((member.axes & candidate) != candidate)
    return "their rows differ";
  AxisSet columns = member.axes & ~candidate;
  AxisSet last = columns ? 1U << sort(columns).back() : 0;
  for (OpOperand &output : member.op.getDpsInitsMutable()) {
    AxisSet written = member.getAxes(output);
    if (written == candidate)
      continue;
    if (written != member.axes && (written != columns || !columns))
      return "they reduce over different loops";
    if (written != member.axes)
      if (const char *reason = checkColumnSum(member, candidate))
        return reason;
    for (Operation *op : member.op.getTiedOpResult(&output).getUsers())
      if (const Member *user = findMember(op);
          user && (user->axes != member.axes || written != member.axes))
        return "one needs other rows or columns of the other's result";
    if (getInnermost(member, output) != last)
      return "a result is not contiguous along the rows";
  }
  if (options->isForGpu || !columns)
    return nullptr;
  const Axis &innermost = axes[llvm::countr_zero(last)];
  if (innermost.isStatic &&
      static_cast<double>(innermost.typical) < minCpuColumns)
    return "the rows are too short for vectors";
  for (OpOperand *input : member.op.getDpsInputOperands())
    if (member.getAxes(*input) & last && getInnermost(member, *input) != last)
      return "an input is not contiguous along the rows";
  return nullptr;
}

const char *LoopGroup::checkRowsPay(AxisSet candidate) const {
  auto isStatic = [&](AxisSet set) {
    return llvm::all_of(sort(set),
                        [&](unsigned axis) { return axes[axis].isStatic; });
  };
  double numRows = count(candidate);
  for (const Member &member : members) {
    AxisSet columns = member.axes & ~candidate;
    if (!columns)
      continue;
    double length = count(columns);
    bool isLong = isStatic(columns) ? length > longRow : numRows < veryFewRows;
    if (isStatic(candidate) && numRows < fewRows && isLong)
      return "there are few rows, and they are long";
    // Columns that no member reduces could be spread over the whole machine.
    bool reduces = llvm::any_of(members, [&](const Member &other) {
      return other.axes == member.axes && other.getReduced();
    });
    if (!reduces && (!isStatic(columns) || length > maxResidentColumns))
      return "the rows are long";
    // Distant columns are only for a reduction across rows, with what follows
    // from its results.
    if (!isContiguousAlong(member, columns) &&
        (!options->isForGpu || &member != members.begin() ||
         length > maxDistantColumns || numRows * length > maxDistantElements))
      return "the elements of a row are far apart";
  }
  return nullptr;
}

const char *LoopGroup::checkRows(AxisSet candidate) const {
  for (const Member &member : members)
    if (const char *reason = checkRowsMember(member, candidate))
      return reason;
  return checkRowsPay(candidate);
}

const char *LoopGroup::chooseForm() {
  rows.reset();
  const char *reason = checkSingle();
  // A reduction across rows takes two launches either way. With the rows form,
  // the second can share its launch with other small work.
  bool reducesAcrossRows = llvm::any_of(members, [](const Member &member) {
    return member.getReduced() &&
           !isContiguousAlong(member, member.getReduced());
  });
  if (!options->joinsRows || (!reason && !reducesAcrossRows))
    return reason;

  SetVector<AxisSet> candidates;
  for (const Member &member : members)
    if (AxisSet reduced = member.getReduced())
      candidates.insert(isContiguousAlong(member, reduced)
                            ? member.axes & ~reduced
                            : reduced);
  for (const Member &member : members)
    if (reason && llvm::any_of(members, [&](const Member &other) {
          return other.axes & ~member.axes;
        }))
      candidates.insert(member.axes);
  const char *first = nullptr;
  for (AxisSet candidate : candidates) {
    const char *obstacle = checkRows(candidate);
    if (!obstacle) {
      rows = candidate;
      return nullptr;
    }
    first = first ? first : obstacle;
  }
  return reason && first ? first : reason;
}
