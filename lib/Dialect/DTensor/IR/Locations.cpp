//===- Locations.cpp - Where in the user's model an op came from ----------===//

#include "dtensor/Dialect/DTensor/IR/Locations.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::dtensor {

Location inModule(Location loc, StringRef path) {
  if (getModulePath(loc))
    return loc;
  MLIRContext *context = loc.getContext();
  return FusedLoc::get(context, {loc}, StringAttr::get(context, path));
}

std::optional<StringRef> getModulePath(Location loc) {
  if (auto fused = loc->findInstanceOf<FusedLocWith<StringAttr>>())
    return fused.getMetadata().getValue();
  return std::nullopt;
}

std::string getSourcePosition(Location loc) {
  auto position = loc->findInstanceOf<FileLineColLoc>();
  if (!position)
    return "";
  return llvm::formatv("{0}:{1}:{2}", position.getFilename().getValue(),
                       position.getLine(), position.getColumn());
}

} // namespace mlir::dtensor
