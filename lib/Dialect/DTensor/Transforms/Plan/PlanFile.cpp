//===- PlanFile.cpp - Plans as JSON files ---------------------------------===//

#include "dtensor/Dialect/DTensor/Transforms/Plan/PlanFile.h"

#include "Plan/JsonFile.h"
#include "dtensor/Dialect/DTensor/Transforms/Plan/StyleNames.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::dtensor;
using llvm::createStringError;
using llvm::Error;
namespace json = llvm::json;

static constexpr StringRef leafFields[] = {"declared", "wanted", "local",
                                           "gradient"};

using MemberReader = function_ref<Error(StringRef, const json::Value &)>;

/// Calls `read` on each member of `object` that is not null.
static Error readMembers(const json::Object &object, MemberReader read) {
  for (const json::Object::value_type *member : json::sortedElements(object)) {
    StringRef name = member->first;
    if (!member->second.getAsNull())
      if (Error error = within("'" + name + "'", read(name, member->second)))
        return error;
  }
  return Error::success();
}

/// Reads an object that may only have `fields`. `what` describes it for errors.
static Error readFields(const json::Value &value, StringRef what,
                        ArrayRef<StringRef> fields, MemberReader read) {
  const json::Object *record = value.getAsObject();
  if (!record)
    return expected(what, value);
  for (const json::Object::value_type *member : json::sortedElements(*record))
    if (StringRef name = member->first; !llvm::is_contained(fields, name))
      return createStringError("'" + name + "' is not a field; use " +
                               llvm::join(fields, ", "));
  return readMembers(*record, read);
}

static Error readPlacement(const json::Value &value, Placement &placement) {
  static const llvm::Regex pattern(
      R"(^(replicate|partial\((sum|avg|max|min|product)\)|)"
      R"(shard\((-?[0-9]{1,9})(, *outer *= *([1-9][0-9]{0,8}))?\))$)");
  SmallVector<StringRef> groups;
  if (!pattern.match(value.getAsString().value_or(""), &groups))
    return expected(R"-("replicate", "shard(0)", "shard(0, outer = 3)" or )-"
                    R"-("partial(sum)")-",
                    value);
  if (std::optional<Reduction> reduction = symbolizeReduction(groups[2]))
    placement = Placement::partial(*reduction);
  if (int64_t dim = 0; llvm::to_integer(groups[3], dim, 10))
    placement = Placement::shard(dim);
  llvm::to_integer(groups[5], placement.outer, 10);
  return Error::success();
}

static Error readPlacements(const json::Value &value,
                            PlacementsRecord &record) {
  if (const json::Object *object = value.getAsObject()) {
    auto &byAxis = record.emplace<PlacementsByAxis>();
    return readMembers(*object, [&](StringRef axis, const json::Value &each) {
      return readPlacement(each, byAxis[axis.str()]);
    });
  }
  if (const json::Array *array = value.getAsArray()) {
    auto &list = record.emplace<PlacementList>();
    for (auto [axis, each] : llvm::enumerate(*array))
      if (Error error = within("item " + Twine(axis),
                               readPlacement(each, list.emplace_back())))
        return error;
    return Error::success();
  }
  return readPlacement(value, record.emplace<Placement>());
}

static Error readLeaf(const json::Value &value, LeafRecord &leaf) {
  leaf = {};
  auto read = [&](StringRef field, const json::Value &each) -> Error {
    if (field == "declared")
      return readPlacements(each, leaf.declared.emplace());
    if (field == "wanted")
      return readPlacements(each, leaf.wanted.emplace());
    if (field == "gradient")
      return readPlacements(each, leaf.gradient.emplace());
    leaf.local = each.getAsBoolean().value_or(false);
    return each.getAsBoolean() ? Error::success()
                               : expected("true or false", each);
  };
  if (Error error =
          readFields(value, R"(a setting such as {"wanted": "replicate"})",
                     leafFields, read))
    return error;
  if (leaf.local && !leaf.declared && !leaf.wanted)
    return createStringError(
        "a local setting needs a declared or a wanted layout to leave in");
  if (leaf.gradient && !leaf.local)
    return createStringError(
        R"(only a local setting takes a gradient; add "local": true)");
  return Error::success();
}

static Error readSide(const json::Value &value, SideRecord &side) {
  if (const json::Array *list = value.getAsArray()) {
    side.length = list->size();
    for (auto [position, each] : llvm::enumerate(*list))
      if (!each.getAsNull())
        if (Error error = within("item " + Twine(position),
                                 readLeaf(each, side.byPosition[position])))
          return error;
    return Error::success();
  }
  // An object is either one setting, as {"wanted": ...}, or a map of settings,
  // as {"x": {"wanted": ...}}. Its keys and the kinds of its values tell which.
  auto belongsToLeaf = [](const json::Object::value_type &member) {
    return llvm::is_contained(leafFields, StringRef(member.first)) ||
           !(member.second.getAsObject() || member.second.getAsNull());
  };
  const json::Object *byName = value.getAsObject();
  if (!byName || llvm::any_of(*byName, belongsToLeaf))
    return readLeaf(value, side.every.emplace());
  return readMembers(*byName, [&](StringRef name, const json::Value &each) {
    size_t position = 0;
    return readLeaf(each, llvm::to_integer(name, position, 10)
                              ? side.byPosition[position]
                              : side.byName[name.str()]);
  });
}

static Error readStyle(const json::Value &value, PlanFileEntry &entry) {
  if (std::optional<StringRef> name = value.getAsString()) {
    entry.style = name->str();
    if (getNamedStyles().contains(*name))
      return Error::success();
    return createStringError(
        "'" + *name +
        "' is not the name of a style; write a boundary record, or use one "
        "of " +
        llvm::join(llvm::make_first_range(getNamedStyles()), ", "));
  }
  BoundaryRecord &record = entry.style.emplace<BoundaryRecord>();
  auto read = [&](StringRef field, const json::Value &each) {
    if (field != "parameters")
      return readSide(each, field == "inputs" ? record.inputs : record.outputs);
    if (!each.getAsObject())
      return expected(R"-(an object such as {"weight": "shard(0)"})-", each);
    return readMembers(
        *each.getAsObject(), [&](StringRef name, const json::Value &given) {
          return readPlacements(given, record.parameters[name.str()]);
        });
  };
  return readFields(value, R"(a style such as "colwise", or a boundary record)",
                    {"parameters", "inputs", "outputs"}, read);
}

FailureOr<std::vector<PlanFileEntry>>
dtensor::readPlanFile(StringRef path, MLIRContext *context) {
  std::vector<PlanFileEntry> entries;
  auto read = [&](StringRef key, Location loc, const json::Value &style) {
    entries.push_back({key.str(), loc, {}});
    return readStyle(style, entries.back());
  };
  if (failed(
          readJsonObject(path, R"({"layers.*.up": "colwise"})", context, read)))
    return failure();
  return entries;
}
