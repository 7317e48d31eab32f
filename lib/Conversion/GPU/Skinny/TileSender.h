//===- TileSender.h - Sending a tile to peers from its own block -*- C++
//-*-===//
//
// If a skinny matmul's result goes into an exchange over peer memory, each
// block sends its own tile as soon as it has stored it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_TILESENDER_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_TILESENDER_H

#include "GPU/Peers/Exchanges.h"
#include "GPU/Skinny/SkinnyShape.h"

namespace mlir::dtensor {

/// Whether all that `op` does is to store a dense matrix of tokens by columns,
/// of which each block has whole lines.
bool storesWholeLines(kernel::DispatchOp op, const SkinnyShape &shape);

/// Sends what the block has stored before its last barrier to the peers.
void sendTile(DeviceBuilder &builder, const SkinnyShape &shape,
              const Exchanges::EarlySend &send, const GroupLane &lane);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_TILESENDER_H
