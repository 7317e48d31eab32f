//===- Program.cpp - Programs and instances in Python ---------------------===//

#include "Program.h"

#include "Calls.h"
#include "World.h"

#include "dtensor/Runtime/Observer.h"
#include "dtensor/Runtime/Replicas.h"
#include "dtensor/Runtime/Runtime.h"
#include "dtensor/Runtime/Transports.h"

using namespace dtensor;
using namespace dtensor::python;

namespace {
struct Program {
  Ref observer;
  Handle<DTensorProgram, dtensorProgramDestroy> handle;
};

struct Instance {
  Ref program, fallbackHandler, stageHandler;
  /// A memoryview, which keeps the array that the runtime reads in place.
  Ref stamps;
  /// Declared last, so that it is destroyed before the program.
  Handle<DTensorInstance, dtensorInstanceDestroy> handle;

  int traverse(visitproc visit, void *arg) const {
    Py_VISIT(fallbackHandler.get());
    Py_VISIT(stageHandler.get());
    return 0;
  }
};
} // namespace

/// Holds `callable` while it runs, since it may be replaced meanwhile.
template <typename... Arguments>
static bool call(const Ref &callable, const char *format,
                 Arguments... arguments) {
  Ref held = retain(callable.get());
  return Ref(PyObject_CallFunction(held.get(), format, arguments...)) !=
         nullptr;
}

static Ref retainUnlessNone(PyObject *object) {
  return object == Py_None ? nullptr : retain(object);
}

//===----------------------------------------------------------------------===//
// Program
//===----------------------------------------------------------------------===//

static PyObject *loadProgram(const std::string &path) {
  Ref object = Object<Program>::create();
  if (!object)
    return nullptr;
  Program &program = Object<Program>::get(object.get());
  if (!checkStatus(withoutGil(dtensorProgramLoad, path.c_str(),
                              program.handle.receive())))
    return nullptr;
  return object.release();
}

static PyObject *getManifest(Program &self) {
  return PyBytes_FromString(dtensorProgramManifest(self.handle.use().get()));
}

static PyObject *measure(Program &self, const std::vector<int64_t> &sizes,
                         int64_t numExtents) {
  // A negative `numExtents` is left for the runtime to refuse.
  std::vector<int64_t> extents(std::max<int64_t>(numExtents, 0));
  if (!checkStatus(withoutGil(dtensorProgramMeasure, self.handle.use().get(),
                              sizes.data(), std::ssize(sizes), extents.data(),
                              numExtents)))
    return nullptr;
  return makeTuple(extents, PyLong_FromLongLong);
}

static void observe(void *program, int32_t begins) {
  callPython([&] {
    return call(static_cast<Program *>(program)->observer, "O",
                begins ? Py_True : Py_False);
  });
}

static PyObject *setObserver(Program &self, PyObject *observer) {
  self.observer = retainUnlessNone(observer);
  return callRuntime(dtensorProgramSetObserver, self.handle.use().get(),
                     self.observer ? observe : nullptr, &self);
}

//===----------------------------------------------------------------------===//
// Instance
//===----------------------------------------------------------------------===//

/// Gives the runtime the type and text of a handler's exception, or of its
/// `__cause__` if it has one, for the other ranks. The exception stays set.
static bool failInHandler() {
  Ref exception = takeException();
  Ref cause(PyException_GetCause(exception.get()));
  PyObject *shown = cause ? cause.get() : exception.get();
  Ref name(PyType_GetName(Py_TYPE(shown)));
  setLastError(
      Ref(name ? PyUnicode_FromFormat("%U: %S", name.get(), shown) : nullptr));
  restoreException(std::move(exception));
  return false;
}

/// The tuple (address, shape).
static PyObject *describeBuffer(const DTensorBuffer &buffer) {
  Ref shape(
      makeTuple(std::span(buffer.shape, buffer.rank), PyLong_FromLongLong));
  return shape
             ? Py_BuildValue("NO", PyLong_FromVoidPtr(buffer.data), shape.get())
             : nullptr;
}

static int32_t runFallback(void *instance, int64_t id,
                           const DTensorBuffer *buffers, int64_t numBuffers) {
  return callPython([&] {
    Ref described(makeTuple(std::span(buffers, numBuffers), describeBuffer));
    return (described &&
            call(static_cast<Instance *>(instance)->fallbackHandler, "LO",
                 static_cast<long long>(id), described.get())) ||
           failInHandler();
  });
}

static int32_t beginStage(void *instance, int64_t stage) {
  return callPython([&] {
    return call(static_cast<Instance *>(instance)->stageHandler, "L",
                static_cast<long long>(stage)) ||
           failInHandler();
  });
}

static PyObject *createInstance(PyObject *programObject, PyObject *worldObject,
                                PyObject *fallbackHandler) {
  Program *program = Object<Program>::cast(programObject);
  if (!program)
    return nullptr;
  World *world = nullptr;
  if (worldObject != Py_None) {
    world = Object<World>::cast(worldObject);
    if (!world)
      return nullptr;
  }

  Ref object = Object<Instance>::create();
  if (!object)
    return nullptr;
  Instance &instance = Object<Instance>::get(object.get());
  instance.program = retain(programObject);
  instance.fallbackHandler = retain(fallbackHandler);
  if (!checkStatus(withoutGil(dtensorInstanceCreate,
                              program->handle.use().get(),
                              world ? world->handle.use().get() : nullptr,
                              instance.handle.receive())))
    return nullptr;
  dtensorInstanceSetFallbackHandler(instance.handle.use().get(), runFallback,
                                    &instance);
  return object.release();
}

static PyObject *setStageHandler(Instance &self, PyObject *handler) {
  Ref replaced = std::exchange(self.stageHandler, retainUnlessNone(handler));
  dtensorInstanceSetStageHandler(
      self.handle.use().get(), self.stageHandler ? beginStage : nullptr, &self);
  return none();
}

static PyObject *compareReplicas(Instance &self,
                                 const std::vector<PyObject *> &described,
                                 PyObject *stamps) {
  std::vector<DTensorReplica> replicas;
  for (PyObject *each : described) {
    long long argument = 0, role = 0;
    const char *name = nullptr, *advice = nullptr;
    if (!PyArg_ParseTuple(each, "LLss", &argument, &role, &name, &advice))
      return nullptr;
    replicas.push_back({argument, role, name, advice});
  }
  Ref pinned(PyMemoryView_FromObject(stamps));
  BufferView view;
  if (!pinned || !fromPython(pinned.get(), view))
    return nullptr;
  if (view.as<uint64_t>().size() != replicas.size())
    return PyErr_Format(PyExc_ValueError, "each replica needs one stamp");
  int64_t status = withoutGil(dtensorInstanceCompareReplicas,
                              self.handle.use().get(), replicas.data(),
                              view.as<uint64_t>().data(), std::ssize(replicas));
  if (status == 0)
    self.stamps = std::move(pinned);
  return checkStatus(status) ? none() : nullptr;
}

static PyObject *setSizes(Instance &self, const std::vector<int64_t> &sizes) {
  return callRuntime(dtensorInstanceSetSizes, self.handle.use().get(),
                     sizes.data(), std::ssize(sizes));
}

static PyObject *setThreads(Instance &self, int64_t count) {
  return callRuntime(dtensorInstanceSetThreads, self.handle.use().get(), count);
}

static PyObject *run(Instance &self, const BufferView &buffers) {
  std::span<void *const> addresses = buffers.as<void *>();
  return callRuntime(dtensorInstanceRun, self.handle.use().get(),
                     addresses.data(), std::ssize(addresses));
}

static PyObject *getRegionBytes(Instance &self, int64_t index) {
  int64_t bytes =
      withoutGil(dtensorInstanceRegionBytes, self.handle.use().get(), index);
  return checkStatus(bytes < 0 ? DTENSOR_FAILURE : 0)
             ? PyLong_FromLongLong(bytes)
             : nullptr;
}

static PyObject *provideRegion(Instance &self, int64_t index, void *memory,
                               int64_t bytes) {
  return callRuntime(dtensorInstanceProvideRegion, self.handle.use().get(),
                     index, memory, bytes);
}

static PyObject *getWorkspaceBytes(Instance &self, void *stream) {
  int64_t bytes = withoutGil(dtensorInstanceNextWorkspaceBytes,
                             self.handle.use().get(), stream);
  return PyErr_Occurred() ? nullptr : PyLong_FromLongLong(bytes);
}

static PyObject *enqueue(Instance &self, const BufferView &buffers,
                         void *stream, void *workspace, int64_t workspaceBytes,
                         bool allowsTf32, bool allowsReplay) {
  std::span<void *const> addresses = buffers.as<void *>();
  DTensorLaunch launch = {.stream = stream,
                          .workspace = workspace,
                          .workspaceBytes = workspaceBytes,
                          .allowsTf32 = allowsTf32,
                          .allowsReplay = allowsReplay};
  return callRuntime(dtensorInstanceEnqueue, self.handle.use().get(),
                     addresses.data(), std::ssize(addresses), &launch);
}

static PyObject *synchronize(Instance &self, void *stream) {
  return callRuntime(dtensorInstanceSynchronize, self.handle.use().get(),
                     stream);
}

static PyObject *getTransport(Instance &self, int64_t group) {
  DTensorTransport transport = {};
  if (!checkStatus(dtensorInstanceGetTransport(self.handle.use().get(), group,
                                               &transport)))
    return nullptr;
  return Py_BuildValue("ss", transport.name, transport.reason);
}

static PyObject *closeInstance(Instance &self) { return self.handle.close(); }

bool python::addProgram(PyObject *module) {
  static PyMethodDef functions[] = {function<loadProgram>("load_program"),
                                    function<createInstance>("create_instance"),
                                    {}};
  static PyMethodDef programMethods[] = {method<getManifest>("manifest"),
                                         method<measure>("measure"),
                                         method<setObserver>("set_observer"),
                                         {}};
  static PyMethodDef instanceMethods[] = {
      method<setStageHandler>("set_stage_handler"),
      method<compareReplicas>("compare_replicas"),
      method<setSizes>("set_sizes"),
      method<setThreads>("set_threads"),
      method<run>("run"),
      method<getRegionBytes>("region_bytes"),
      method<provideRegion>("provide_region"),
      method<getWorkspaceBytes>("workspace_bytes"),
      method<enqueue>("enqueue"),
      method<synchronize>("synchronize"),
      method<getTransport>("transport"),
      method<closeInstance>("close"),
      {}};
  return PyModule_AddFunctions(module, functions) == 0 &&
         Object<Program>::addType(module,
                                  "dtensor_mlir._runtime.extension.Program",
                                  programMethods) &&
         Object<Instance>::addType(module,
                                   "dtensor_mlir._runtime.extension.Instance",
                                   instanceMethods);
}
