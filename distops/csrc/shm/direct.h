// Collectives that read the peers' arrays where they lie: in a Region, or for a large move in
// their private memory.
//
// A rank whose sources allow it posts an offer in place of its first chunk. If all ranks that send
// anything have, the call is made here. It ends with a step, so that none returns while a peer is
// at its array. Otherwise, or if a read is refused, these return nothing, and all ranks begin again
// by staging.
#pragma once

#include <optional>

#include "shm/channel.h"

namespace distops::shm::direct {

// Below this the closing step costs more than the copy that it saves.
constexpr size_t kLeastBytes = 16 << 10;

// What a rank reads of each peer between two steps, which is where failures and signals show.
constexpr size_t kStretchBytes = 2 << 20;

// The collectives and messages that this process has received without staging, for tests.
inline std::atomic<uint64_t> calls;

using Outcome = std::optional<Status>;

// For a reduction of at least kLeastBytes.
Outcome try_allreduce(Channel& channel, Caller& caller, Exchange& exchange);
Outcome try_reduce_scatter(Channel& channel, Caller& caller, Exchange& exchange);

// For a move. Returns whether it has written an offer in the next slot.
bool offer_sources(Channel& channel, const Exchange& exchange);
// Follows an agreement in which some rank has offered.
Outcome pull(Channel& channel, Caller& caller, const Exchange& exchange);

}  // namespace distops::shm::direct
