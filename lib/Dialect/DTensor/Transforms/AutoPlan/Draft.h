//===- Draft.h - A plan while it is being chosen ----------------*- C++ -*-===//
//
// A site is something that a plan can lay out: a parameter, or an input or an
// output of a module. A draft gives layouts to some of the sites. The sites of
// a repeated layer stand for those of all layers that are like it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_DRAFT_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_DRAFT_H

#include "AutoPlan/Excerpt.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/PlanFile.h"

namespace mlir::dtensor {

struct Site {
  enum class Kind : uint8_t { Parameter, Input, Output };
  bool isParameter() const { return kind == Kind::Parameter; }

  Kind kind;
  RankedTensorType type;
  /// The module's path, and the tensor's name in it. A tied parameter has
  /// several.
  SmallVector<std::pair<std::string, std::string>, 1> names;
};

struct Draft {
  bool operator==(const Draft &) const = default;

  /// A placed type for each site, or null to leave it alone.
  SmallVector<RankedTensorType> types;
  /// The modules whose entries are the names of styles.
  std::map<std::string, StringRef> styles;
};

/// What a search may choose, which is all that the graph's plan leaves open.
class PlanSpace {
public:
  PlanSpace(const Excerpt &excerpt, bool mayGiveShards);

  std::optional<unsigned> findSite(Site::Kind kind, StringRef module,
                                   StringRef name) const;
  /// The site of a parameter of the excerpt, or of a copy of the excerpt.
  std::optional<unsigned> findSite(BlockArgument parameter) const;

  /// The layout that a plan can give `site` that is nearest to `placed`. Null
  /// if that is the same as leaving the site alone.
  RankedTensorType approximate(unsigned site, RankedTensorType placed) const;

  /// The usual styles that lay out the parameters of `module` as `draft` does.
  SmallVector<StringRef> findStyles(const Draft &draft, StringRef module) const;

  /// An entry for each of `modules` to which `draft` applies, in the order of
  /// their sites. `modules` are those of the excerpt, or of the whole graph.
  std::vector<PlanFileEntry> getEntries(const Draft &draft,
                                        const ModuleTree &modules) const;

  const Excerpt &excerpt;
  MeshAttr mesh;
  SmallVector<Site, 0> sites;
  /// Whether the model must return whole, plain tensors, as on one device.
  bool returnsWholeTensors = true;
  /// Whether any module may return a local shard.
  bool mayGiveShards;

private:
  void addSite(Site::Kind kind, Type type,
               ArrayRef<std::pair<StringRef, StringRef>> names);
  PlacementsRecord spell(RankedTensorType placed) const;
  std::map<std::string, BoundaryRecord> getRecords(const Draft &draft) const;

  std::map<std::tuple<Site::Kind, std::string, std::string>, unsigned> numbers;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_DRAFT_H
