//===- TensorFile.cpp - What the formats of tensor files share ------------===//

#include "TensorFile.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"

using namespace llvm;
using namespace mlir::dtensor;

Error StoredTensor::verifySize() const {
  if (any_of(shape, [](int64_t size) { return size < 0; }))
    return createStringError("its shape has a negative size");
  if (!type)
    return Error::success();
  uint64_t needed = type->bytes;
  for (int64_t size : shape)
    needed = SaturatingMultiply<uint64_t>(needed, size);
  if (needed == bytes.size())
    return Error::success();
  return createStringError(
      formatv("it has {0} bytes of data, which is too {1} for {2}",
              bytes.size(), needed > bytes.size() ? "few" : "many", *this));
}

Number StoredTensor::get(int64_t position) const {
  if (!type)
    llvm_unreachable("the elements of an unknown type are never read");
  int64_t index = position;
  if (isColumnMajor) {
    index = 0;
    for (int64_t size : reverse(shape)) {
      index = index * size + position % size;
      position /= size;
    }
  }
  // The file need not align its elements.
  alignas(int64_t) std::byte element[sizeof(int64_t)];
  std::memcpy(element, bytes.data() + index * type->bytes, type->bytes);
  if (isBigEndian)
    std::reverse(element, element + type->bytes);
  Number value = type->load(element);
  return type->isBool() ? value != 0 : value;
}

raw_ostream &mlir::dtensor::operator<<(raw_ostream &os,
                                       const StoredTensor &tensor) {
  for (int64_t size : tensor.shape)
    os << size << 'x';
  if (tensor.type)
    return os << tensor.type->name;
  return (os << '\'').write_escaped(tensor.typeName) << '\'';
}
