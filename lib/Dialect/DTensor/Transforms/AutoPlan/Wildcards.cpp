//===- Wildcards.cpp - Merging entries that are alike ---------------------===//

#include "AutoPlan/Wildcards.h"

#include "AutoPlan/Excerpt.h"
#include "Plan/PlanEntries.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;
using namespace mlir::dtensor;

using Names = SmallVector<std::string, 6>;

static Names splitKey(StringRef key) {
  return llvm::to_vector_of<std::string, 6>(llvm::split(key, '.'));
}

std::vector<PlanFileEntry>
dtensor::addWildcards(ArrayRef<PlanFileEntry> entries,
                      const ModuleTree &modules) {
  // All that a key could match, and the entry that it has, if any.
  std::map<Names, const PlanFileEntry *> targets;
  for (const auto &[path, module] : modules) {
    if (!path.empty())
      targets[splitKey(escapePath(path))];
    for (StringRef name : llvm::make_first_range(module.parameters))
      if (!name.contains('.'))
        targets[splitKey(escapePath(joinPath(path, name)))];
  }
  for (const PlanFileEntry &entry : entries)
    if (!entry.key.empty())
      targets[splitKey(entry.key)] = &entry;

  DenseSet<const PlanFileEntry *> covered;
  std::vector<PlanFileEntry> merged;
  for (const PlanFileEntry &entry : entries) {
    if (covered.contains(&entry))
      continue;
    // Returns what `pattern` matches, if all of that is like `entry`.
    auto match = [&](const Names &pattern) {
      SmallVector<const PlanFileEntry *> found;
      for (const auto &[names, its] : targets) {
        if (!llvm::equal(pattern, names, [](StringRef glob, StringRef name) {
              return glob == "*" || glob == name;
            }))
          continue;
        if (!its || covered.contains(its) || its->style != entry.style)
          return decltype(found)();
        found.push_back(its);
      }
      return found;
    };
    Names pattern = splitKey(entry.key);
    for (std::string &name : pattern) {
      if (!isNumber(name))
        continue;
      size_t before = match(pattern).size();
      std::string number = std::exchange(name, "*");
      if (match(pattern).size() <= before)
        name = number;
    }
    covered.insert_range(match(pattern));

    if (auto *name = llvm::find_if(pattern, isNumber); name != pattern.end()) {
      std::string first = *name;
      char last = first.back();
      while (name->back()++ < '9' && !match(pattern).empty()) {
        covered.insert_range(match(pattern));
        last = name->back();
      }
      *name = last == first.back() ? first
                                   : first.substr(0, first.size() - 1) + '[' +
                                         first.back() + '-' + last + ']';
    }
    merged.push_back({llvm::join(pattern, "."), entry.loc, entry.style});
  }
  return merged;
}
