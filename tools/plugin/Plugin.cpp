//===- Plugin.cpp - Our dialects and passes, for a stock mlir-opt ---------===//

#include "dtensor/InitAll.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

#include <mutex>

/// The library is loaded once for each entry point, and passes register once.
static void registerPassesOnce() {
  static std::once_flag registered;
  std::call_once(registered, mlir::dtensor::registerPasses);
}

extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "DTensor", DTENSOR_VERSION,
          [](mlir::DialectRegistry *registry) {
            mlir::dtensor::registerDialects(*registry);
            registerPassesOnce();
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "DTensor", DTENSOR_VERSION,
          registerPassesOnce};
}
