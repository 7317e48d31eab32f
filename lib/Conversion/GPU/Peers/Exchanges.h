//===- Exchanges.h - Outlining collectives over peer memory -----*- C++ -*-===//
//
// Turns each `collective.exchange` into the prelude of the next launch, and
// into host code that decides which of its collectives NCCL must run instead.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_PEERS_EXCHANGES_H
#define DTENSOR_LIB_CONVERSION_GPU_PEERS_EXCHANGES_H

#include "GPU/Launcher.h"
#include "GPU/Peers/Protocol.h"
#include "Outline/Outliner.h"

namespace mlir::dtensor {

class Exchanges {
public:
  /// Adds the patterns for collectives, their waits and their exchanges.
  Exchanges(Outliner &outliner, Launcher &launcher);

  /// A message that the kernel that makes it sends with `emitSend`.
  struct EarlySend {
    PeerGroup group;
    Message message;
  };
  /// If `buffer`, which `producer` writes, is next sent whole to all peers,
  /// leaves that to the kernel that is about to be launched for `producer`. If
  /// the host's `isLaunched` holds, it must send every line of the message.
  std::optional<EarlySend> sendEarly(Operation *producer, Value buffer,
                                     Value isLaunched);

private:
  struct Member {
    collective::StartOpInterface start;
    Message message;
    /// The host's condition for NCCL to carry it.
    Value usesNccl;
  };
  /// An exchange whose collectives are being outlined.
  struct Round {
    PeerGroup group;
    SmallVector<Member, 1> members;
    /// The host's count of the lines so far, and a bound on that.
    Value lines, mostLines;
  };

  /// The first call for `start` gives it the next lines of its round.
  Member &getMember(collective::ExchangeOp exchange,
                    collective::StartOpInterface start, View input);
  LogicalResult outlineStart(collective::StartOpInterface start);
  void outlineExchange(collective::ExchangeOp op);

  Outliner &outliner;
  Launcher &launcher;
  HostBuilder &host;
  DenseMap<Operation *, Round> rounds;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_PEERS_EXCHANGES_H
