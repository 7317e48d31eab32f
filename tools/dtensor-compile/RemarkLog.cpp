//===- RemarkLog.cpp - Remarks and warnings as JSON -----------------------===//

#include "RemarkLog.h"

#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "mlir/IR/Remarks.h"

using namespace mlir;
using namespace mlir::dtensor;
using remark::detail::Remark;
namespace json = llvm::json;

static std::string text(StringRef bytes) {
  return json::isUTF8(bytes) ? bytes.str() : json::fixUTF8(bytes);
}

static std::string getMessageWithNotes(Diagnostic &diagnostic) {
  std::string message = diagnostic.str();
  for (Diagnostic &note : diagnostic.getNotes())
    message += "\nnote: " + note.str();
  return message;
}

json::Object mlir::dtensor::describeWarning(Diagnostic &warning) {
  return json::Object{
      {"message", text(getMessageWithNotes(warning))},
      {"source", text(getSourcePosition(warning.getLocation()))}};
}

static std::string formatRecord(StringRef name, Location loc,
                                ArrayRef<Remark::Arg> args) {
  json::Array pairs;
  for (const Remark::Arg &arg : args)
    pairs.push_back(json::Array{arg.key, text(arg.val)});
  json::Value record = json::Object{{"name", name},
                                    {"source", text(getSourcePosition(loc))},
                                    {"args", std::move(pairs)}};
  return llvm::formatv("{0}\n", record);
}

namespace {
struct Streamer : remark::detail::MLIRRemarkStreamerBase {
  explicit Streamer(std::shared_ptr<std::string> lines)
      : lines(std::move(lines)) {}

  void streamOptimizationRemark(const Remark &remark) override {
    *lines += formatRecord(remark.getRemarkName(), remark.getLocation(),
                           remark.getArgs());
  }

  std::shared_ptr<std::string> lines;
};
} // namespace

RemarkLog::RemarkLog(MLIRContext &context)
    : handler(&context, [this](Diagnostic &diagnostic) {
        DiagnosticSeverity severity = diagnostic.getSeverity();
        if (severity == DiagnosticSeverity::Error)
          return failure();
        std::string message = getMessageWithNotes(diagnostic);
        *lines += formatRecord(
            severity == DiagnosticSeverity::Warning ? "warning" : "note",
            diagnostic.getLocation(), Remark::Arg("Message", message));
        return success();
      }) {
  remark::RemarkCategories categories;
  categories.analysis = "dtensor-.*";
  std::ignore = remark::enableOptimizationRemarks(
      context, std::make_unique<Streamer>(lines),
      std::make_unique<remark::RemarkEmittingPolicyAll>(), categories);
}

llvm::Error RemarkLog::write(StringRef path) const {
  return llvm::writeToOutput(path, [&](raw_ostream &os) {
    os << *lines;
    return llvm::Error::success();
  });
}
