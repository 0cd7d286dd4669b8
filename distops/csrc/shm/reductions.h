// The collectives that fold. Each carries the agreement on its first step, and writes `dst` only
// after it. `dst` may be the very part of `src` that it is the reduction of.
#pragma once

#include <span>

#include "isa.h"
#include "shm/channel.h"
#include "shm/pieces.h"

namespace distops::shm {

struct Folding {
  uint64_t signature;
  Fold fold;
  const char* src;
  char* dst;
  size_t bytes;  // of src
};

Status allreduce(Channel& channel, Caller& caller, const Folding& call);

// Folds the first `ranks` ranks, which may be none.
Status scan(Channel& channel, Caller& caller, const Folding& call, int ranks);

// For two ranks: each sends a piece of `src`, and folds what it gets with its `own` piece.
Status fold_with_peer(Channel& channel, Caller& caller, const Folding& call, Piece own, Piece sent);

// Rank r gets the bytes from bounds[r] to bounds[r + 1].
Status reduce_scatter(Channel& channel, Caller& caller, const Folding& call,
                      std::span<const size_t> bounds);

}  // namespace distops::shm
