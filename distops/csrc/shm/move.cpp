// The collectives that only move bytes. Staged, each byte is copied twice: into staging, and out.

#include "shm/copy.h"
#include "shm/direct.h"
#include "shm/pair.h"
#include "shm/transport.h"

namespace distops::shm {
namespace {

// In two halves, because a receiver may learn only from the agreement what it will receive.
class Staging {
 public:
  Staging(Channel& channel, Caller& caller, const Exchange& exchange)
      : channel_(channel),
        caller_(caller),
        exchange_(exchange),
        lanes_(exchange.sources.size()),
        extent_(exchange.header.bytes),
        is_one_way_(exchange.sender >= 0 || exchange.receiver >= 0) {}

  void begin() {
    if (extent_ == 0) return;
    if (extent_ * lanes_ > kLongWorkBytes) caller_.before_long_work();
    if (channel_.is_pair()) {
      load_pair_buffer(channel_, for_peer(), extent_, is_one_way_);
    } else {
      stage(Chunks::of(lane(), extent_, is_one_way_).first());
    }
  }

  Status finish() { return channel_.is_pair() ? finish_pair() : finish_many(); }

 private:
  const Piece& source_for(int rank) const { return exchange_.sources[lanes_ > 1 ? rank : 0]; }
  bool is_read() const { return channel_.size() > 1 && exchange_.receiver != channel_.rank(); }
  Piece for_peer() const { return is_read() ? source_for(1 - channel_.rank()) : Piece(); }
  size_t lane() const { return lane_bytes(channel_.chunk_bytes(), static_cast<int>(lanes_)); }

  void stage(Range range) {
    if (!is_read()) return;
    // Short pieces are packed close, so that they share cache lines.
    const size_t stride = std::min(extent_, lane());
    char* const room = channel_.next().room_for(stride * lanes_);
    for (size_t each = 0; each < lanes_; ++each) {
      if (lanes_ > 1 && each == static_cast<size_t>(channel_.rank())) continue;
      exchange_.sources[each].part(range).stage(room + each * stride);
    }
  }

  Status finish_pair() {
    const int me = channel_.rank(), peer = 1 - me;
    const size_t peer_extent = channel_.posted(peer).post.header.bytes;
    if (extent_ == 0 && peer_extent == 0) return Status::Ok;
    if (2 * std::max(extent_, peer_extent) > kLongWorkBytes) caller_.before_long_work();
    const Piece sent = for_peer(), &kept = source_for(me);
    const Piece &theirs = exchange_.targets[peer], &own = exchange_.targets[me];
    const bool streams = streams_result(own.bytes + theirs.bytes);
    const auto swap = [&](char* staged, Range now, Range next) {
      // In place, the lines of the result are in the cache already.
      swap_staged(staged, theirs.part(now), sent.part(next), streams && !exchange_.in_place);
      if (now.at < own.bytes) deliver(own.part(now), kept.part(now), streams);
    };
    return swap_chunks(channel_, caller_, extent_, peer_extent, is_one_way_, swap);
  }

  Status finish_many() {
    const int me = channel_.rank(), size = channel_.size();
    const size_t my_lane = lanes_ > 1 ? me : 0, width = lane();
    const Headers headers = channel_.headers(exchange_);
    size_t strides[kMaxRanks], longest = 0, total = 0;
    for (int rank = 0; rank < size; ++rank) {
      strides[rank] = std::min<size_t>(headers[rank].bytes, width);
      longest = std::max<size_t>(longest, headers[rank].bytes);
      total += exchange_.targets[rank].bytes;
    }
    if (longest * size > kLongWorkBytes) caller_.before_long_work();
    const bool streams = streams_result(total) && !exchange_.in_place;

    const Chunks chunks = Chunks::of(width, longest, is_one_way_);
    for (Range now = chunks.first();;) {
      // Starting with itself and going round, each rank reads a different peer at any moment.
      for (int hop = 0, rank = me; hop < size; ++hop, rank = rank + 1 < size ? rank + 1 : 0) {
        const Piece to = exchange_.targets[rank].part(now);
        if (to.bytes == 0) continue;
        if (rank == me) {
          deliver(to, source_for(me).part(now), streams);
          continue;
        }
        char* const from =
            channel_.posted(rank).room_for(strides[rank] * lanes_) + my_lane * strides[rank];
        if (lanes_ > 1 || size == 2 || exchange_.receiver >= 0) {
          swap_staged(from, to, {}, streams);  // nobody else reads it
        } else {
          deliver(to, {from, to.bytes}, streams);
        }
      }
      now = chunks.after(now);
      if (now.at >= longest) return Status::Ok;
      stage(now);
      if (Status status = channel_.step(caller_); status != Status::Ok) return status;
    }
  }

  Channel& channel_;
  Caller& caller_;
  const Exchange& exchange_;
  const size_t lanes_, extent_;
  const bool is_one_way_;
};

}  // namespace

Status SharedMemory::move(Exchange& exchange, Caller& caller) {
  Staging staging(channel_, caller, exchange);
  bool offers =
      exchange.header.bytes >= direct::kLeastBytes && direct::offer_sources(channel_, exchange);
  for (;; offers = false) {
    if (!offers) staging.begin();
    if (Status status = channel_.agree(exchange, caller, offers); status != Status::Ok) {
      return status;
    }
    if (!channel_.has_offer()) return staging.finish();
    if (const direct::Outcome outcome = direct::pull(channel_, caller, exchange)) return *outcome;
  }
}

}  // namespace distops::shm
