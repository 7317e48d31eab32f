//===- Loops.cpp - Loops over a model's tensors and dicts -----------------===//

#include "Loops.h"

#include <exception>

using namespace dtensor::python;

static PyObject *areEmpty(PyObject *dicts) {
  Py_ssize_t count = PyTuple_Size(dicts);
  if (count < 0)
    return nullptr;
  for (Py_ssize_t index = 0; index < count; ++index)
    if (Py_ssize_t size = PyDict_Size(PyTuple_GetItem(dicts, index)))
      return size < 0 ? nullptr : Py_NewRef(Py_False);
  return Py_NewRef(Py_True);
}

namespace {
/// How a dict starts in Python 3.11 and 3.12. The stable ABI has no function
/// for the version, and PyTorch's misses an `update` of an empty dict in 3.12.
struct DictHeader {
  PyObject header;
  Py_ssize_t size;
  uint64_t version;
};
} // namespace

static PyObject *versionsOf(PyObject *dicts) {
  Py_ssize_t count = PyTuple_Size(dicts);
  if (count < 0)
    return nullptr;
  std::vector<uint64_t> versions(count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyObject *dict = PyTuple_GetItem(dicts, index);
    if (!Py_IS_TYPE(dict, &PyDict_Type) && !PyDict_Check(dict))
      return PyErr_Format(PyExc_TypeError, "expected a dict, not %R", dict);
    versions[index] = reinterpret_cast<const DictHeader *>(dict)->version;
  }
  return PyBytes_FromStringAndSize(
      reinterpret_cast<const char *>(versions.data()),
      std::span(versions).size_bytes());
}

static PyObject *typesAre(PyObject *objects, PyObject *types) {
  Py_ssize_t count = PyTuple_Size(objects);
  if (count < 0)
    return nullptr;
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyTypeObject *type = Py_TYPE(PyTuple_GetItem(objects, index));
    if (reinterpret_cast<PyObject *>(type) != PyTuple_GetItem(types, index))
      return PyErr_Occurred() ? nullptr : Py_NewRef(Py_False);
  }
  return Py_NewRef(Py_True);
}

static PyObject *attributesAre(PyObject *name, PyObject *owners,
                               PyObject *expected) {
  Py_ssize_t count = PyTuple_Size(owners);
  if (count < 0)
    return nullptr;
  for (Py_ssize_t index = 0; index < count; ++index) {
    Ref found(PyObject_GetAttr(PyTuple_GetItem(owners, index), name));
    if (!found || found.get() != PyTuple_GetItem(expected, index))
      return PyErr_Occurred() ? nullptr : Py_NewRef(Py_False);
  }
  return Py_NewRef(Py_True);
}

/// `dataPtr` is a C++ function of PyTorch's, which this module does not link.
/// It throws for an object that is no tensor or has no storage.
static PyObject *readAddresses(void *dataPtr, PyObject *tensors) {
  Ref items(PySequence_Tuple(tensors));
  if (!items)
    return nullptr;
  auto *read = reinterpret_cast<void *(*)(PyObject *)>(dataPtr);
  std::vector<void *> addresses(PyTuple_Size(items.get()));
  try {
    for (size_t index = 0; index < addresses.size(); ++index)
      addresses[index] = read(PyTuple_GetItem(items.get(), index));
  } catch (const std::exception &) {
    return none();
  }
  return PyBytes_FromStringAndSize(
      reinterpret_cast<const char *>(addresses.data()),
      std::span(addresses).size_bytes());
}

/// Returns the tuple `shape` with each None replaced by the first of `extents`,
/// which is then removed.
static PyObject *fillShape(PyObject *shape,
                           std::span<PyObject *const> &extents) {
  Py_ssize_t rank = PyTuple_Size(shape);
  Ref filled(rank < 0 ? nullptr : PyTuple_New(rank));
  for (Py_ssize_t dim = 0; filled && dim < rank; ++dim) {
    PyObject *size = PyTuple_GetItem(shape, dim);
    if (size == Py_None) {
      if (extents.empty())
        return PyErr_Format(PyExc_ValueError, "there are too few extents");
      size = extents.front();
      extents = extents.subspan(1);
    }
    PyTuple_SetItem(filled.get(), dim, Py_NewRef(size));
  }
  return filled.release();
}

static PyObject *fillShapes(PyObject *shapes,
                            const std::vector<int64_t> &symbolic,
                            PyObject *extents) {
  // This keeps alive what `values` borrows.
  Ref owner(PySequence_Tuple(extents));
  std::vector<PyObject *> values;
  if (!owner || !fromPython(owner.get(), values))
    return nullptr;
  Ref result(PySequence_List(shapes));
  if (!result)
    return nullptr;
  std::span<PyObject *const> rest = values;
  for (int64_t index : symbolic) {
    PyObject *shape = PyList_GetItem(result.get(), index);
    PyObject *filled = shape ? fillShape(shape, rest) : nullptr;
    if (!filled || PyList_SetItem(result.get(), index, filled) < 0)
      return nullptr;
  }
  return result.release();
}

bool dtensor::python::addLoops(PyObject *module) {
  static PyMethodDef functions[] = {function<areEmpty>("are_empty"),
                                    function<versionsOf>("versions_of"),
                                    function<typesAre>("types_are"),
                                    function<attributesAre>("attributes_are"),
                                    function<readAddresses>("read_addresses"),
                                    function<fillShapes>("fill_shapes"),
                                    {}};
  return PyModule_AddFunctions(module, functions) == 0;
}
