// Filling targets, whether or not they are contiguous.
#pragma once

#include "float_mode.h"
#include "loops/swap.h"
#include "transport/piece.h"

namespace distops::shm {

// `streams` has a large result written past the caches.
inline void deliver(const Piece& target, const Piece& source, bool streams) {
  if (streams && target.is_contiguous() && source.is_contiguous() && target.data != source.data) {
    loops().stream(target.data, source.data, target.bytes);
  } else {
    target.fill_from(source);
  }
}

// Empties staging of which this rank is the only reader into `target`, and refills it.
inline void swap_staged(char* staged, const Piece& target, const Piece& refill, bool streams) {
  if (target.is_contiguous() && refill.is_contiguous()) {
    return swap_loops().move(
        {staged, target.data, target.bytes, refill.data, refill.bytes, streams});
  }
  target.write(staged);
  if (target.bytes > refill.bytes) {
    swap_loops().take_over(staged + refill.bytes, target.bytes - refill.bytes);
  }
  refill.stage(staged);
}

// One of `operands` may be scratch().
inline void fold_into(const Piece& target, Fold fold, const char* const* operands, int count) {
  StandardFloatMode mode;
  fold(operands, count, target.is_contiguous() ? target.data : scratch(), nullptr, target.bytes);
  if (!target.is_contiguous()) target.write(scratch());
}

}  // namespace distops::shm
