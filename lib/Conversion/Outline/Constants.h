//===- Constants.h - The bytes of a program's constants ---------*- C++ -*-===//
//
// One program serves all ranks, so it has every shard of a sharded constant,
// one after the other. On the CPU, a rank reads its own where it lies. A GPU
// gets a copy that leaves the others out, as the manifest's "constant_shards"
// says.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_CONSTANTS_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_CONSTANTS_H

#include "Program/Manifest.h"

namespace mlir::dtensor {

class Constants {
public:
  /// A rank's shard starts `offset + stride * i` bytes into
  /// `program.constants`, where i is its position in its group over `axes`.
  struct Place {
    int64_t offset, stride;
    Axes axes;
  };

  explicit Constants(Manifest &manifest) : manifest(manifest) {}

  /// Adds `contents` in the layout of `type`, if it has one. Emits an error at
  /// `loc` unless it has dense data of that shape.
  FailureOr<Place> add(Attribute contents, ShapedType type, Location loc);
  StringRef getBytes() const { return bytes; }

private:
  Manifest &manifest;
  std::string bytes;
  /// How many of the bytes so far a GPU does not get.
  int64_t skipped = 0;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_CONSTANTS_H
