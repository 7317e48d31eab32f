//===- Access.cpp - CUDA's peer access and IPC ----------------------------===//

#include "Api.h"
#include "Memory.h"
#include "Streams.h"

#include <cstdio>
#include <cstring>

using namespace cuda_double;

static bool canAccessPeer(int device, int peer) {
  checkDevice(device);
  checkDevice(peer);
  return device != peer && getSetting("CUDA_DOUBLE_PEER_ACCESS", 1) != 0;
}

static int getPciBus(int device) {
  return 0x10 + (getSetting("CUDA_DOUBLE_SHARED_GPU", 0) ? 0 : device);
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int device) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkDevice(device);
    std::snprintf(id, length, "0000:%02X:00.0", getPciBus(device));
  });
}

cudaError_t cudaDeviceGetByPCIBusId(int *device, const char *id) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    const char *bus = std::strchr(id, ':');
    require(bus, cudaErrorInvalidValue, id, " is no PCI bus id");
    for (*device = 0; *device < countDevices(); ++*device)
      if (getPciBus(*device) == std::stoi(bus + 1, nullptr, 16))
        return;
    refuse(cudaErrorInvalidDevice, "no visible device is at ", id);
  });
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  CUDA_DOUBLE_SERVE(cudaError_t, { *can = canAccessPeer(device, peer); });
}

/// Every link is as NVLink is.
cudaError_t cudaDeviceGetP2PAttribute(int *value, cudaDeviceP2PAttr attribute,
                                      int device, int peer) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(device != peer, cudaErrorInvalidDevice,
            "a device is not its own peer");
    *value = canAccessPeer(device, peer) &&
             attribute != cudaDevP2PAttrPerformanceRank;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(flags == 0, cudaErrorInvalidValue, "the flags must be 0");
    require(canAccessPeer(currentDevice, peer), cudaErrorInvalidDevice,
            "device ", currentDevice, " cannot access device ", peer);
    require(getGlobal<Memory>().enablePeerAccess(currentDevice, peer),
            cudaErrorPeerAccessAlreadyEnabled, "peer access is enabled");
  });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *data) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    Memory::Export exported = getGlobal<Memory>().share(data);
    static_assert(sizeof(exported) <= sizeof(*handle));
    *handle = {};
    std::memcpy(handle, &exported, sizeof(exported));
  });
}

cudaError_t cudaIpcOpenMemHandle(void **data, cudaIpcMemHandle_t handle,
                                 unsigned flags) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkSafeDuringCapture();
    require(flags == cudaIpcMemLazyEnablePeerAccess, cudaErrorInvalidValue,
            "the flags must be cudaIpcMemLazyEnablePeerAccess");
    Memory::Export exported;
    std::memcpy(&exported, &handle, sizeof(exported));
    require(exported.device == currentDevice ||
                canAccessPeer(currentDevice, exported.device),
            cudaErrorPeerAccessUnsupported, "device ", currentDevice,
            " cannot access device ", exported.device);
    *data = getGlobal<Memory>().open(exported);
    getGlobal<Memory>().enablePeerAccess(currentDevice, exported.device);
  });
}

cudaError_t cudaIpcCloseMemHandle(void *data) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkSafeDuringCapture();
    getGlobal<Memory>().remove(data, Memory::Kind::Opened);
  });
}
