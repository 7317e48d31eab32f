//===- Cudnn.cpp - cuDNN's backend, as a store of attributes --------------===//

#include "Cudnn.h"

#include "Streams.h"

using namespace cuda_double;

// NOLINTNEXTLINE(readability-identifier-naming): the header declares it.
struct cudnnContext {
  cudaStream_t stream = nullptr;
};

static constexpr int bad = CUDNN_STATUS_BAD_PARAM;
static constexpr int64_t workspaceBytes = 4096;

static const SharedDescriptor &find(cudnnBackendDescriptor_t handle) {
  return getHandles<Descriptor>().get(handle, bad);
}

static size_t sizeOf(cudnnBackendAttributeType_t type) {
  switch (type) {
  case CUDNN_TYPE_BOOLEAN:
  case CUDNN_TYPE_CHAR:
    return 1;
  case CUDNN_TYPE_HANDLE:
  case CUDNN_TYPE_INT64:
  case CUDNN_TYPE_DOUBLE:
  case CUDNN_TYPE_VOID_PTR:
    return 8;
  default:
    return 4;
  }
}

size_t cudnnGetVersion() { return 91900; }
size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

const char *cudnnGetErrorString(cudnnStatus_t) { return lastRefusal.c_str(); }

void cudnnGetLastErrorString(char *message, size_t size) {
  message[lastRefusal.copy(message, size - 1)] = '\0';
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    checkSafeDuringCapture();
    *handle = getHandles<cudnnContext>().create();
  });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    getHandles<cudnnContext>().get(handle, bad)->stream = stream;
  });
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    *stream = getHandles<cudnnContext>().get(handle, bad)->stream;
  });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *handle) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    *handle = getHandles<Descriptor>().create(Descriptor{type});
  });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t,
                    { getHandles<Descriptor>().destroy(handle, bad); });
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type,
                                       int64_t size, const void *values) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    Descriptor::Attribute &attribute = find(handle)->attributes[name] = {};
    const auto *bytes = static_cast<const std::byte *>(values);
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR)
      return attribute.bytes.assign(bytes, bytes + size * sizeOf(type));
    for (int64_t i = 0; i < size; ++i)
      attribute.descriptors.push_back(
          find(static_cast<const cudnnBackendDescriptor_t *>(values)[i]));
  });
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    if (find(handle)->type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      return;
    require(!getSetting("CUDA_DOUBLE_NO_CUDNN_PLAN", 0),
            CUDNN_STATUS_NOT_SUPPORTED, "no engine takes this graph");
    count("cudnnPlans", 1);
  });
}

/// There is one engine, with no knobs and no notes. The heuristic hands its
/// graph on to the engine's configuration, which hands it on to the engine.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type,
                                       int64_t capacity, int64_t *size,
                                       void *values) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    const Descriptor &descriptor = *find(handle);
    bool isHandedOn = name == CUDNN_ATTR_ENGINEHEUR_RESULTS ||
                      name == CUDNN_ATTR_ENGINECFG_ENGINE;
    if (size)
      *size =
          isHandedOn || type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
    if (capacity == 0 || !values)
      return;
    if (isHandedOn)
      find(*static_cast<cudnnBackendDescriptor_t *>(values))->attributes =
          descriptor.attributes;
    else if (type == CUDNN_TYPE_INT32)
      *static_cast<int32_t *>(values) = 0;
    else if (type == CUDNN_TYPE_INT64)
      *static_cast<int64_t *>(values) =
          name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE ? workspaceBytes : 0;
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle,
                                  cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variantPack) {
  CUDA_DOUBLE_SERVE(cudnnStatus_t, {
    const Descriptor &pack = *find(variantPack);
    auto ids = pack.getAll<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto pointers = pack.getAll<void *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    TensorAddresses addresses;
    for (size_t i = 0; i < ids.size(); ++i)
      addresses[ids[i]] = pointers.at(i);
    SharedDescriptor graph =
        (*find(plan))[CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG]
            .at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
            .descriptors.at(0);
    Range workspace(pack.get<void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE),
                    workspaceBytes);
    submit(getHandles<cudnnContext>().get(handle, bad)->stream,
           {"cudnnBackendExecute",
            [workspace, run = bindGraph(graph, addresses)](Footprint &used) {
              used.add(workspace, true, "cudnnBackendExecute");
              std::memset(workspace.as<void>(), 0xff, workspaceBytes);
              run(used);
              return nullptr;
            }});
  });
}
