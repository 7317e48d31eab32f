//===- Npy.cpp - NumPy's file of one array --------------------------------===//
//
// A magic string, a version, the header's length, the header and the elements.
// The header is a Python literal:
//
//   {'descr': '<f4', 'fortran_order': False, 'shape': (4, 8), }
//
//===----------------------------------------------------------------------===//

#include "TensorFile.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/DataExtractor.h"
#include "llvm/Support/EndianStream.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace mlir::dtensor;

static constexpr StringLiteral magic = "\x93NUMPY";

namespace {
class HeaderParser {
public:
  explicit HeaderParser(StringRef header) : rest(header) {}

  bool parse(StoredTensor &tensor) {
    StringSet<> keys;
    auto parseEntry = [&] {
      StringRef key;
      if (!parseString(key) || !keys.insert(key).second || !consume(":"))
        return false;
      if (key == "descr")
        return parseType(tensor);
      if (key == "shape")
        return parseList("(", ")", [&] {
          rest = rest.ltrim();
          return !rest.consumeInteger(10, tensor.shape.emplace_back());
        });
      tensor.isColumnMajor = consume("True");
      return key == "fortran_order" &&
             (tensor.isColumnMajor || consume("False"));
    };
    return parseList("{", "}", parseEntry) && keys.size() == 3 &&
           rest.ltrim().empty();
  }

private:
  bool consume(StringRef token) {
    rest = rest.ltrim();
    return rest.consume_front(token);
  }

  bool parseList(StringRef open, StringRef close, function_ref<bool()> item) {
    if (!consume(open))
      return false;
    while (!consume(close)) {
      if (!item())
        return false;
      if (!consume(","))
        return consume(close);
    }
    return true;
  }

  bool parseString(StringRef &text) {
    for (StringRef quote : {"'", "\""}) {
      if (consume(quote) && rest.contains(quote)) {
        std::tie(text, rest) = rest.split(quote);
        return true;
      }
    }
    return false;
  }

  bool parseType(StoredTensor &tensor) {
    StringRef name;
    if (!parseString(name))
      return false;
    tensor.typeName = name;
    tensor.isBigEndian = name.starts_with(">");
    for (const ElementType &type : ElementType::getAll())
      if (type.numpyName.drop_front() == name.ltrim("<>|="))
        tensor.type = type;
    return true;
  }

  StringRef rest;
};
} // namespace

Expected<StoredTensor> mlir::dtensor::readNpy(StringRef file) {
  if (!file.consume_front(magic))
    return createStringError("it does not start as a .npy file does");
  DataExtractor data(file, /*IsLittleEndian=*/true, /*AddressSize=*/0);
  DataExtractor::Cursor cursor(0);
  unsigned major = data.getU8(cursor), minor = data.getU8(cursor);
  bool isKnown = major >= 1 && major <= 3 && minor == 0;
  if (cursor && !isKnown)
    return createStringError(
        formatv("its version is {0}.{1}, not 1.0, 2.0 or 3.0", major, minor));
  StringRef header = data.getBytes(cursor, major == 1 ? data.getU16(cursor)
                                                      : data.getU32(cursor));
  if (errorToBool(cursor.takeError()))
    return createStringError("it ends inside its header");

  StoredTensor tensor;
  if (!HeaderParser(header).parse(tensor))
    return createStringError("its header is not that of a plain array, with a "
                             "'descr', a 'fortran_order' and a 'shape'");
  tensor.bytes = file.drop_front(cursor.tell());
  if (Error error = tensor.verifySize())
    return error;
  return tensor;
}

void mlir::dtensor::writeNpy(raw_ostream &os, const StoredTensor &tensor) {
  std::string header = formatv(
      "{{'descr': '{0}', 'fortran_order': False, 'shape': ({1}{2}), }",
      tensor.type.value_or(ElementType()).numpyName,
      iterator_range(tensor.shape), tensor.shape.size() == 1 ? "," : "");
  // The elements start at a multiple of 64, after a newline.
  size_t start = magic.size() + 2 + sizeof(uint16_t);
  header.resize(alignTo(start + header.size() + 1, 64) - start, ' ');
  header.back() = '\n';
  os << magic << '\1' << '\0';
  support::endian::write<uint16_t>(os, header.size(), endianness::little);
  os << header << tensor.bytes;
}
