// Collectives that work straight on the peers' arrays, where those lie in a Region.
//
// A rank whose array does posts an offer in place of its first chunk. If all ranks offer the same
// call on the same region, they do it here, and end with a step so that none returns while a peer
// is at its array. Otherwise these return nothing, having written nothing, and the caller goes on
// to stage: see Channel::agree for how the ranks that made no offer wait for that.
#pragma once

#include <optional>
#include <span>

#include "shm/move.h"
#include "shm/reductions.h"

namespace distops::shm::direct {

// Below this the closing step costs more than the copy that it saves.
constexpr size_t kLeastBytes = 16 << 10;

// What a rank reads of each peer between two steps, which is where failures and signals show.
constexpr size_t kStretchBytes = 2 << 20;

using Outcome = std::optional<Status>;

struct Pull {
  uint64_t signature;  // must settle how much each rank takes from each
  Piece src;           // if it is empty, the longest incoming piece names the region
  size_t skip = 0;     // this rank's piece starts so far into each `src`
};

Outcome try_allreduce(Channel& channel, Caller& caller, const Folding& call);
Outcome try_reduce_scatter(Channel& channel, Caller& caller, const Folding& call,
                           std::span<const size_t> bounds);
Outcome try_pull(Channel& channel, Caller& caller, const Pull& call,
                 std::span<const Piece> incoming);

// Small calls go no further than these comparisons.
inline Outcome allreduce(Channel& channel, Caller& caller, const Folding& call) {
  return call.bytes < kLeastBytes ? Outcome() : try_allreduce(channel, caller, call);
}

inline Outcome reduce_scatter(Channel& channel, Caller& caller, const Folding& call,
                              std::span<const size_t> bounds) {
  return call.bytes < kLeastBytes ? Outcome() : try_reduce_scatter(channel, caller, call, bounds);
}

// Fills `incoming` from the ranks' `src`. No rank may write a byte that a peer reads.
inline Outcome pull(Channel& channel, Caller& caller, const Pull& call,
                    std::span<const Piece> incoming) {
  const bool small = call.src.bytes > 0 && call.src.bytes < kLeastBytes;
  return small ? Outcome() : try_pull(channel, caller, call, incoming);
}

}  // namespace distops::shm::direct
