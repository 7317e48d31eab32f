//===- Link.cpp - From an object file to a program ------------------------===//

#include "Link.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/raw_ostream.h"

#include <dlfcn.h>
#include <link.h>

using namespace llvm;

static Expected<std::string> findLinker() {
  if (std::optional<std::string> chosen =
          sys::Process::GetEnv("DTENSOR_LINKER")) {
    if (sys::fs::can_execute(*chosen))
      return *chosen;
    return createStringError("DTENSOR_LINKER is '" + *chosen +
                             "', which is not a program");
  }
  ErrorOr<std::string> found =
      sys::findProgramByName("ld.lld", {DTENSOR_LLVM_TOOLS_DIR});
  if (!found)
    found = sys::findProgramByName("ld.lld");
  if (!found)
    return createStringError(
        "cannot find the linker ld.lld; install lld-22, or set DTENSOR_LINKER");
  return *found;
}

/// The system libraries that generated code may call, where the dynamic loader
/// finds them. That way linking needs no development files.
static SmallVector<StringRef> findSystemLibraries() {
  SmallVector<StringRef> paths;
  for (const char *name :
       {"libmvec.so.1", "libm.so.6", "libgcc_s.so.1", "libc.so.6"}) {
    link_map *library = nullptr;
    if (void *handle = dlopen(name, RTLD_LAZY);
        handle &&
        dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void *>(&library)) == 0)
      paths.push_back(library->l_name);
  }
  return paths;
}

Error mlir::dtensor::linkProgram(StringRef object, StringRef path) {
  Expected<std::string> linker = findLinker();
  if (!linker)
    return linker.takeError();
  SmallString<128> folder;
  if (std::error_code error =
          sys::fs::createUniqueDirectory("dtensor-compile", folder))
    return createStringError("cannot make a temporary folder: " +
                             error.message());
  scope_exit cleanUp(
      [&] { std::ignore = sys::fs::remove_directories(folder); });

  auto write = [](StringRef file, StringRef bytes) {
    return writeToOutput(file, [&](raw_ostream &stream) {
      stream << bytes;
      return Error::success();
    });
  };
  std::string input = (folder + "/program.o").str(),
              output = (folder + "/program.so").str();
  if (Error error = write(input, object))
    return error;

  SmallVector<StringRef> arguments{
      *linker,      "-shared", "--no-undefined", "--as-needed",
      "-Bsymbolic", "-o",      output,           input};
  append_range(arguments, findSystemLibraries());
  std::string message;
  if (int status = sys::ExecuteAndWait(*linker, arguments, std::nullopt, {}, 0,
                                       0, &message))
    return createStringError(
        *linker + " failed: " +
        (message.empty() ? "exit status " + std::to_string(status) : message));

  ErrorOr<std::unique_ptr<MemoryBuffer>> linked = MemoryBuffer::getFile(output);
  if (!linked)
    return createFileError(output, linked.getError());
  return write(path, (*linked)->getBuffer());
}
