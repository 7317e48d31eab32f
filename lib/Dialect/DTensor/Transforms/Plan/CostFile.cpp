//===- CostFile.cpp - Cost models as JSON files ---------------------------===//

#include "dtensor/Dialect/DTensor/Transforms/Plan/CostFile.h"

#include "Plan/JsonFile.h"
#include "dtensor/Sharding/CostModel.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace mlir;
using namespace mlir::dtensor;
using llvm::Error;
namespace json = llvm::json;

static Error checkLink(const json::Value &value) {
  if (symbolizeLink(value.getAsString().value_or("")))
    return Error::success();
  return expected("one of " + llvm::join(getLinkNames(), ", "), value);
}

static Error checkSeconds(const json::Value &value) {
  double seconds = value.getAsNumber().value_or(-1);
  if (std::isfinite(seconds) && seconds >= 0)
    return Error::success();
  return expected("a number of seconds, such as 2e-5", value);
}

static Error checkRate(const json::Value &value) {
  double rate = value.getAsNumber().value_or(0);
  if (std::isnormal(rate) && rate > 0)
    return Error::success();
  return expected("a positive number, such as 5e10", value);
}

static Error checkBytes(const json::Value &value) {
  if (value.getAsInteger().value_or(-1) >= 0)
    return Error::success();
  return expected("a whole number of bytes", value);
}

static Error checkBoolean(const json::Value &value) {
  return value.getAsBoolean() ? Error::success()
                              : expected("true or false", value);
}

template <Error (&check)(const json::Value &)>
static Error checkEachAxis(const json::Value &value) {
  if (const json::Array *list = value.getAsArray()) {
    for (auto [axis, each] : llvm::enumerate(*list))
      if (Error error = within("item " + Twine(axis), check(each)))
        return error;
    return Error::success();
  }
  const json::Object *byName = value.getAsObject();
  if (!byName)
    return check(value);
  for (const json::Object::value_type *axis : json::sortedElements(*byName))
    if (Error error =
            within("'" + axis->first.str() + "'", check(axis->second)))
      return error;
  return Error::success();
}

Error dtensor::checkCostField(StringRef name, const json::Value &value) {
  static constexpr std::pair<StringLiteral, Error (*)(const json::Value &)>
      checks[] = {{"links", checkEachAxis<checkLink>},
                  {"latency", checkEachAxis<checkSeconds>},
                  {"bandwidth", checkEachAxis<checkRate>},
                  {"peer_latency", checkSeconds},
                  {"flops", checkRate},
                  {"f32_flops", checkRate},
                  {"memory_bandwidth", checkRate},
                  {"overlap", checkBoolean},
                  {"memory_limit", checkBytes},
                  {"schedule_memory", checkBytes}};
  for (auto [known, check] : checks)
    if (name == known)
      return value.getAsNull() ? Error::success() : check(value);
  return llvm::createStringError(
      "a cost model has no such field; use " +
      llvm::join(llvm::make_first_range(checks), ", "));
}

FailureOr<std::vector<CostField>> dtensor::readCostFile(StringRef path,
                                                        MLIRContext *context) {
  std::vector<CostField> fields;
  auto read = [&](StringRef name, Location loc, const json::Value &value) {
    if (!value.getAsNull())
      fields.push_back({name.str(), loc, value});
    return checkCostField(name, value);
  };
  if (failed(readJsonObject(path, R"({"links": "nvlink"})", context, read)))
    return failure();
  return fields;
}
