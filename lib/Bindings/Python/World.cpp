//===- World.cpp - DTensorWorld in Python ---------------------------------===//

#include "World.h"

#include "dtensor/Runtime/Replicas.h"

using namespace dtensor;
using namespace dtensor::python;

/// Tells the runtime why the store raised. An ordinary exception becomes part
/// of the runtime's own error; one such as KeyboardInterrupt stays set.
static bool failInStore() {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) {
    dtensorSetLastError("it was interrupted");
    return false;
  }
  Ref exception = takeException();
  setLastError(Ref(PyObject_Str(exception.get())));
  return false;
}

static int32_t setInStore(void *store, const char *key, const char *value) {
  return callPython([&] {
    Ref result(PyObject_CallMethod(static_cast<PyObject *>(store), "set", "sy",
                                   key, value));
    return result || failInStore();
  });
}

static int32_t getFromStore(void *store, const char *key, char *value,
                            int64_t capacity) {
  return callPython([&] {
    Ref found(
        PyObject_CallMethod(static_cast<PyObject *>(store), "get", "s", key));
    if (found.get() == Py_None)
      return true;
    const char *text = found ? PyBytes_AsString(found.get()) : nullptr;
    if (!text)
      return failInStore();
    value[std::string_view(text).copy(value, capacity - 1)] = '\0';
    return true;
  });
}

static PyObject *connect(const std::string &id, int64_t rank,
                         double timeoutSeconds,
                         const std::vector<int64_t> &rankNumbers,
                         const std::vector<std::string> &hosts,
                         PyObject *store) {
  if (hosts.size() != rankNumbers.size())
    return PyErr_Format(PyExc_ValueError, "each rank needs one host name");
  std::vector<const char *> hostNames;
  hostNames.reserve(hosts.size());
  for (const std::string &host : hosts)
    hostNames.push_back(host.c_str());
  DTensorStore callbacks = {.rankNumbers = rankNumbers.data(),
                            .hostNames = hostNames.data(),
                            .userData = store,
                            .set = setInStore,
                            .get = getFromStore};

  Ref object = Object<World>::create();
  if (!object)
    return nullptr;
  World &world = Object<World>::get(object.get());
  world.size = std::ssize(rankNumbers);
  if (!checkStatus(withoutGil(dtensorWorldConnectThroughStore, id.c_str(),
                              world.size, rank, timeoutSeconds, &callbacks,
                              world.handle.receive())))
    return nullptr;
  return object.release();
}

static PyObject *spansHosts(World &self) {
  return PyBool_FromLong(dtensorWorldSpansHosts(self.handle.use().get()));
}

static PyObject *setTimeout(World &self, double seconds) {
  return callRuntime(dtensorWorldSetTimeout, self.handle.use().get(), seconds);
}

static PyObject *abortWorld(World &self, const std::string &reason) {
  return callRuntime(dtensorWorldAbort, self.handle.use().get(),
                     reason.c_str());
}

static PyObject *leave(World &self) {
  return callRuntime(dtensorWorldLeave, self.handle.use().get());
}

static PyObject *check(World &self) {
  return callRuntime(dtensorWorldCheck, self.handle.use().get());
}

static PyObject *confirmReplicas(World &self) {
  return callRuntime(dtensorWorldConfirmReplicas, self.handle.use().get());
}

static PyObject *exchange(World &self, const BufferView &message) {
  std::span<const char> ours = message.as<char>();
  std::vector<DTensorBytes> all(self.size);
  // The messages lie in the world's memory.
  auto world = self.handle.use();
  if (!checkStatus(withoutGil(dtensorWorldMeet, world.get(), ours.data(),
                              std::ssize(ours), all.data())))
    return nullptr;
  return makeTuple(all, [](DTensorBytes each) {
    return PyBytes_FromStringAndSize(static_cast<const char *>(each.data),
                                     each.size);
  });
}

static PyObject *closeWorld(World &self) { return self.handle.close(); }

bool python::addWorld(PyObject *module) {
  static PyMethodDef functions[] = {function<connect>("connect"), {}};
  static PyMethodDef methods[] = {method<spansHosts>("spans_hosts"),
                                  method<setTimeout>("set_timeout"),
                                  method<abortWorld>("abort"),
                                  method<leave>("leave"),
                                  method<check>("check"),
                                  method<confirmReplicas>("confirm_replicas"),
                                  method<exchange>("exchange"),
                                  method<closeWorld>("close"),
                                  {}};
  return PyModule_AddFunctions(module, functions) == 0 &&
         Object<World>::addType(module, "dtensor_mlir._runtime.extension.World",
                                methods);
}
