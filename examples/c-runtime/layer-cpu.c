//===- layer-cpu.c - One rank of a CPU program ----------------------------===//

#include "layer.h"

int main(int argc, char **argv) {
  Layer layer;
  openLayer(&layer, argc, argv);

  DTensorInstance *instance;
  check(dtensorInstanceCreate(layer.program, layer.world, &instance));
  void *buffers[] = {layer.x, layer.w, layer.y};
  check(dtensorInstanceRun(instance, buffers, 3));

  dtensorInstanceDestroy(instance);
  printAndClose(&layer);
  return 0;
}
