// How two ranks move data. Each holds one of two buffers, and they swap them after every step. A
// rank thus writes the lines that it read last, even from one call to the next, so a line crosses
// between the cores once for each use and not twice.
#pragma once

#include <cstring>

#include "shm/channel.h"
#include "shm/tuning.h"

namespace distops::shm {

inline Chunks pair_chunks(const Channel& channel, size_t longest, bool is_one_way) {
  return Chunks::of(std::min(channel.chunk_bytes(), kPairBufferBytes), longest, is_one_way);
}

// Stages the first chunk, before the agreement. `extent` bounds the piece, and the peer knows it.
inline void load_pair_buffer(Channel& channel, const Piece& outgoing, size_t extent,
                             bool is_one_way) {
  outgoing.part(pair_chunks(channel, extent, is_one_way).first())
      .stage(extent <= kTinyBytes ? channel.next().post.tiny : channel.pair_buffer());
}

// Follows the agreement. For each chunk, `swap(staged, now, next)` must empty the range `now` of
// the peer's piece from `staged`, and put the range `next` of this rank's there.
template <class Swap>
Status swap_chunks(Channel& channel, Caller& caller, size_t extent, size_t peer_extent,
                   bool is_one_way, Swap swap) {
  const size_t longest = std::max(extent, peer_extent);
  const Chunks chunks = pair_chunks(channel, longest, is_one_way);
  alignas(16) char tiny[kTinyBytes];
  for (Range now = chunks.first();;) {
    const Range next = chunks.after(now);
    if (longest > kTinyBytes) channel.swap_pair_buffers();
    char* const staged = longest > kTinyBytes ? channel.pair_buffer() : tiny;
    if (now.at == 0 && peer_extent <= kTinyBytes) {
      std::memcpy(staged, channel.posted(1 - channel.rank()).post.tiny, kTinyBytes);
    }
    swap(staged, now, next);
    if (next.at >= longest) return Status::Ok;
    if (Status status = channel.step(caller); status != Status::Ok) return status;
    now = next;
  }
}

}  // namespace distops::shm
