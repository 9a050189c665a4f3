#include <cstring>

#include "cpu/algorithms/algorithms.h"

namespace jaxcoll {

// Everyone gets the input of their source: a broadcast, or a permutation. With the first chunk, all
// other pairs exchange an empty message, or two members that both thought that they were the root
// would never find out.
Status DirectRoute(Steps& steps, const Call& call) {
  const int self = steps.rank(), source = call.sources[self];
  const u64 capacity = steps.transport().capacity();
  const bool is_on_one_host = steps.transport().SendsBack();
  return Pipeline(
      is_on_one_host ? Chunks::InQuarters(call.bytes, capacity) : Chunks(call.bytes, capacity),
      [&](Range chunk) {
        JAXCOLL_TRY(
            steps.SendInput(call, chunk, [&](int peer) { return call.sources[peer] == self; }));
        if (!steps.includes_self()) return Status();
        if (source == self) steps.CopyInputToOutput(call, 0, 0, chunk);
        if (source != kNoSource) return Status();
        ForEachPiece(call, chunk,
                     [](const Piece& piece) { std::memset(OutputOf(piece, 0), 0, piece.bytes); });
        return Status();
      },
      [&](Range chunk) {
        return steps.ForEachPeer([&](int peer) {
          if (peer == source) return steps.ReceiveOutput(call, peer, 0, chunk);
          return chunk.begin == 0 ? steps.ReceiveOutput(call, peer, 0, {0, 0}) : Status();
        });
      });
}

}  // namespace jaxcoll
