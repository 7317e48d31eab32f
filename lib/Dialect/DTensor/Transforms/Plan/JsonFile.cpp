//===- JsonFile.cpp - Reading a user's JSON file --------------------------===//

#include "Plan/JsonFile.h"

#include "dtensor/Dialect/DTensor/IR/GraphFile.h"
#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::dtensor;
using llvm::createStringError;
using llvm::Error;
namespace json = llvm::json;

Error dtensor::expected(StringRef what, const json::Value &found) {
  std::string shown = found.getAsObject()  ? "an object"
                      : found.getAsArray() ? "a list"
                                           : llvm::formatv("{0}", found).str();
  return createStringError("expected " + what + ", not " + shown);
}

Error dtensor::within(const Twine &step, Error error) {
  if (!error)
    return error;
  return createStringError(step + ": " + toString(std::move(error)));
}

using Keys = std::vector<std::pair<std::string, Location>>;

/// Returns each top-level key of `text`, which is valid JSON, with its
/// position, and fails if any object repeats a key. This scans the text because
/// llvm::json keeps neither the order nor the lines of keys, and drops repeats.
static FailureOr<Keys> findKeys(StringRef text, StringAttr file) {
  Keys keys;
  SmallVector<llvm::StringSet<>> open;
  size_t line = 1, lineStart = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\n') {
      ++line;
      lineStart = at + 1;
    } else if (text[at] == '{') {
      open.emplace_back();
    } else if (text[at] == '}') {
      open.pop_back();
    } else if (text[at] == '"') {
      size_t start = at++;
      while (text[at] != '"')
        at += text[at] == '\\' ? 2 : 1;
      if (!text.substr(at + 1).ltrim().starts_with(":"))
        continue;
      auto key = cantFail(json::parse<std::string>(text.slice(start, at + 1)));
      Location loc = FileLineColLoc::get(file, line, start - lineStart + 1);
      if (!open.back().insert(key).second)
        return emitError(loc) << "the key '" << key << "' appears twice";
      if (open.size() == 1)
        keys.emplace_back(key, loc);
    }
  }
  return keys;
}

/// Reports a syntax error at its position in `file`. llvm::json gives that only
/// in its message, as in "[2:1, byte=23]: Expected object key".
static LogicalResult reportSyntaxError(Error error, StringAttr file) {
  std::string message = toString(std::move(error));
  SmallVector<StringRef> groups;
  unsigned line = 1, column = 1;
  StringRef reason = message;
  if (llvm::Regex(R"(^\[([0-9]+):([0-9]+), byte=[0-9]+\]: (.*)$)")
          .match(message, &groups)) {
    llvm::to_integer(groups[1], line);
    llvm::to_integer(groups[2], column);
    reason = groups[3];
  }
  return emitError(FileLineColLoc::get(file, line, std::max(column, 1U)))
         << "invalid JSON: " << reason;
}

LogicalResult dtensor::readJsonObject(
    StringRef path, StringRef example, MLIRContext *context,
    function_ref<Error(StringRef, Location, const json::Value &)> read) {
  // This handles a byte order mark, and refuses nesting that is deep enough to
  // overflow the parser's stack.
  auto file = openGraphFile(path);
  if (!file)
    return emitError(UnknownLoc::get(context), toString(file.takeError()));
  StringRef text = (*file)->getBuffer();
  auto name = StringAttr::get(context, (*file)->getBufferIdentifier());
  llvm::Expected<json::Value> root = json::parse(text);
  if (!root)
    return reportSyntaxError(root.takeError(), name);
  if (!root->getAsObject())
    return emitError(
        FileLineColLoc::get(name, 1, 1),
        toString(expected(("an object such as " + example).str(), *root)));

  FailureOr<Keys> keys = findKeys(text, name);
  if (failed(keys))
    return failure();
  for (const auto &[key, loc] : *keys)
    if (Error error = read(key, loc, *root->getAsObject()->get(key)))
      return emitError(loc)
             << "'" << key << "': " << toString(std::move(error));
  return success();
}
