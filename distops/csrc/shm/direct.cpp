#include "shm/direct.h"

#include <cstring>

#include "float_mode.h"
#include "shm/copy.h"
#include "shm/region.h"
#include "shm/tuning.h"

namespace distops::shm::direct {
namespace {

// A result that goes to several ranks is folded and copied in blocks that stay in the first cache.
constexpr size_t kBlockBytes = 16 << 10;
// What a rank folds in one step when its peers have to collect the result from its slot.
constexpr size_t kRelayBytes = 128 << 10;

struct Offer {
  Place src, dst;
};
static_assert(sizeof(Offer) <= kTinyBytes);

struct Reference {
  uint64_t address;
  Place place;
};

// A reduction of contiguous arrays.
struct Folding {
  Fold fold;
  const char* src;
  char* dst;
  size_t bytes;  // of src
};

// A peer that gives up breaks the channel, and may then change its array. The fence keeps the reads
// before it ahead of step()'s look at the channel, so what they saw never counts.
Status confirm(Channel& channel, Caller& caller) {
  std::atomic_thread_fence(std::memory_order_acquire);
  return channel.step(caller);
}

// The ranks' offers for one reduction.
class Offers {
 public:
  Offers(Channel& channel, Caller& caller) : channel_(channel), caller_(caller) {}

  // Returns whether all ranks offered their sources in one region. They all say the same.
  bool match(Exchange& exchange, const Offer& own) {
    caller_.before_long_work();
    std::memcpy(channel_.next().post.tiny, &own, sizeof(own));
    status_ = channel_.agree(exchange, caller_, true);
    for (int rank = 0; status_ == Status::Ok && rank < channel_.size(); ++rank) {
      if (!channel_.offers(rank)) return false;
      Offer& offer = offers_.emplace_back();
      std::memcpy(&offer, channel_.posted(rank).post.tiny, sizeof(offer));
      if (offer.src.region != own.src.region) return false;
    }
    return status_ == Status::Ok;
  }

  Outcome failure() const { return status_ == Status::Ok ? Outcome() : status_; }

  template <class Test>
  bool all(Test test) const {
    return std::ranges::all_of(offers_, test);
  }

  // A peer's array is as far from this rank's in the mapping as it is in the file.
  template <class Byte>
  Byte* theirs(int rank, Place Offer::* array, Byte* own) const {
    return own - (offers_[channel_.rank()].*array).offset + (offers_[rank].*array).offset;
  }

  // Folds a range of every rank's `src`.
  void fold(const Folding& call, Range range, char* dst, char* copy) const {
    const char* sources[kMaxRanks];
    for (int rank = 0; rank < channel_.size(); ++rank) {
      sources[rank] = theirs(rank, &Offer::src, call.src) + range.at;
    }
    StandardFloatMode mode;
    call.fold(sources, channel_.size(), dst, copy, range.bytes);
  }

  // Calls `work(turn)` for each `width` of `bytes`, with a step after each.
  template <class Work>
  Status in_turns(size_t bytes, size_t width, Work work) {
    for (size_t turn = 0; turn * width < bytes; ++turn) {
      work(turn);
      if (Status status = confirm(channel_, caller_); status != Status::Ok) return status;
    }
    return Status::Ok;
  }

 private:
  Channel& channel_;
  Caller& caller_;
  Status status_ = Status::Ok;
  std::vector<Offer> offers_;
};

Place place_of(const Channel& channel, const char* data, size_t bytes) {
  return bytes >= kLeastBytes && channel.size() > 1 ? Region::place_of(data, bytes) : Place{};
}

Range nth_within(Range whole, size_t width, size_t n) {
  const Range part = nth_range(whole.bytes, width, n);
  return {whole.at + part.at, part.bytes};
}

size_t share_bytes(size_t bytes, int size) { return round_up((bytes + size - 1) / size, kLine); }

// Each rank folds a share and writes it into every `dst`. Nobody else touches that share of any
// array, so `dst` may be `src`.
Status push_shares(Channel& channel, Offers& offers, const Folding& call) {
  const int me = channel.rank(), size = channel.size();
  const size_t width = share_bytes(call.bytes, size);
  const Range share = nth_range(call.bytes, width, me);
  const auto dst = [&](int hop) { return offers.theirs((me + hop) % size, &Offer::dst, call.dst); };
  return offers.in_turns(width, kStretchBytes, [&](size_t turn) {
    const Range stretch = nth_within(share, kStretchBytes, turn);
    const size_t block_bytes = size == 2 ? kStretchBytes : kBlockBytes;
    for (size_t n = 0; n * block_bytes < stretch.bytes; ++n) {
      const Range block = nth_within(stretch, block_bytes, n);
      offers.fold(call, block, call.dst + block.at, dst(1) + block.at);
      for (int hop = 2; hop < size; ++hop) {
        loops().copy(dst(hop) + block.at, call.dst + block.at, block.bytes);
      }
    }
  });
}

// Each rank folds a share into its slot, and the others copy it from there.
Status relay_shares(Channel& channel, Offers& offers, const Folding& call) {
  const int me = channel.rank(), size = channel.size();
  const size_t width = share_bytes(call.bytes, size);
  const auto piece = [&](int rank, size_t turn) {
    return nth_within(nth_range(call.bytes, width, rank), kRelayBytes, turn);
  };
  const auto collect = [&](size_t turn) {
    for (int hop = 1; hop < size; ++hop) {
      const int peer = (me + hop) % size;
      const auto [at, bytes] = piece(peer, turn);
      loops().copy(call.dst + at, channel.posted(peer).data, bytes);
    }
  };
  const Status status = offers.in_turns(width, kRelayBytes, [&](size_t turn) {
    if (turn > 0) collect(turn - 1);
    const Range mine = piece(me, turn);
    offers.fold(call, mine, channel.next().data, call.dst + mine.at);
  });
  if (status == Status::Ok) collect((width - 1) / kRelayBytes);
  return status;
}

// This rank folds `own` by itself. No rank's range is longer than `longest`.
Status fold_alone(Offers& offers, const Folding& call, Range own, size_t longest) {
  return offers.in_turns(longest, kStretchBytes, [&](size_t turn) {
    const Range stretch = nth_within(own, kStretchBytes, turn);
    offers.fold(call, stretch, call.dst + (stretch.at - own.at), nullptr);
  });
}

}  // namespace

Outcome try_allreduce(Channel& channel, Caller& caller, Exchange& exchange) {
  const Piece &source = exchange.sources[0], &target = exchange.targets[0];
  if (!source.is_contiguous() || !target.is_contiguous()) return std::nullopt;
  const Folding call{exchange.fold, source.data, target.data, source.bytes};
  const Place src = place_of(channel, call.src, call.bytes);
  if (!src.region) return std::nullopt;
  const Place dst = place_of(channel, call.dst, call.bytes);
  // A private result is better staged by a pair, whose lines then carry data both ways, and when it
  // is large enough to be streamed.
  if (!dst.region && (channel.is_pair() || streams_result(call.bytes))) return std::nullopt;
  Offers offers(channel, caller);
  if (!offers.match(exchange, {src, dst})) return offers.failure();
  ++calls;
  if (dst.region && offers.all([&](const Offer& each) { return each.dst.region == dst.region; })) {
    return push_shares(channel, offers, call);
  }
  return relay_shares(channel, offers, call);
}

Outcome try_reduce_scatter(Channel& channel, Caller& caller, Exchange& exchange) {
  Folding call{exchange.fold, nullptr, exchange.targets[0].data, 0};
  Range own{};
  for (int rank = 0; rank < channel.size(); ++rank) {
    const Piece& piece = exchange.sources[rank];
    if (rank == channel.rank()) own = {call.bytes, piece.bytes};
    if (piece.bytes == 0) continue;
    if (!call.src) call.src = piece.data;
    if (!piece.is_contiguous() || piece.data != call.src + call.bytes) return std::nullopt;
    call.bytes += piece.bytes;
  }
  const Place src = place_of(channel, call.src, call.bytes);
  if (!src.region || !exchange.targets[0].is_contiguous()) return std::nullopt;
  Offers offers(channel, caller);
  if (!offers.match(exchange, {src, {}})) return offers.failure();
  ++calls;
  return fold_alone(offers, call, own, exchange.header.bytes);
}

bool offer_sources(Channel& channel, const Exchange& exchange) {
  const int size = channel.size();
  const bool has_lanes = exchange.sources.size() > 1;
  if (size == 1 || exchange.in_place) return false;
  // Staging serves all readers of one piece with one copy.
  const bool reading_pays = has_lanes && !channel.is_pair() &&
                            exchange.header.bytes >= kSingleCopyBytes && channel.may_read_peers();
  char* const room = channel.next().room_for(exchange.sources.size() * sizeof(Reference));
  for (size_t lane = 0; lane < exchange.sources.size(); ++lane) {
    const Piece& piece = exchange.sources[lane];
    if (piece.bytes == 0) continue;
    if (!piece.is_contiguous()) return false;
    const Reference reference{reinterpret_cast<uint64_t>(piece.data),
                              Region::place_of(piece.data, piece.bytes)};
    if (!reference.place.region && !reading_pays) return false;
    std::memcpy(room + lane * sizeof(Reference), &reference, sizeof(reference));
  }
  return true;
}

Outcome pull(Channel& channel, Caller& caller, const Exchange& exchange) {
  const int me = channel.rank(), size = channel.size();
  const size_t lanes = exchange.sources.size(), lane = lanes > 1 ? me : 0;
  const Headers headers = channel.headers(exchange);
  size_t longest = 0, total = 0;
  for (int rank = 0; rank < size; ++rank) {
    if (headers[rank].bytes && !channel.offers(rank)) return std::nullopt;
    longest = std::max<size_t>(longest, headers[rank].bytes);
    total += exchange.targets[rank].bytes;
  }
  caller.before_long_work();
  SmallVector<Reference, 8> references(size);
  SmallVector<std::shared_ptr<const char>, 8> mapped(size);
  for (int rank = 0; rank < size; ++rank) {
    if (rank == me || exchange.targets[rank].bytes == 0) continue;
    const char* const room = channel.posted(rank).room_for(lanes * sizeof(Reference));
    std::memcpy(&references[rank], room + lane * sizeof(Reference), sizeof(Reference));
    if (references[rank].place.region) mapped[rank] = Region::find(references[rank].place);
  }
  const bool streams = streams_result(total);
  for (size_t at = 0; at < longest; at += kStretchBytes) {
    bool is_read = true;
    // Starting after itself and going round, each rank reads a different peer at any moment.
    for (int hop = 1; hop <= size; ++hop) {
      const int rank = (me + hop) % size;
      const Piece to = exchange.targets[rank].part({at, kStretchBytes});
      if (to.bytes == 0) continue;
      if (rank == me) {
        deliver(to, exchange.sources[lane].part({at, to.bytes}), streams);
      } else if (mapped[rank]) {
        deliver(to, {const_cast<char*>(mapped[rank].get()) + at, to.bytes}, streams);
      } else {
        is_read &=
            channel.may_read_peers() && channel.read(rank, references[rank].address + at, to);
      }
    }
    channel.next().post.tiny[0] = is_read;
    if (Status status = confirm(channel, caller); status != Status::Ok) return status;
    for (int rank = 0; rank < size; ++rank) {
      if (!channel.posted(rank).post.tiny[0]) return std::nullopt;
    }
  }
  ++calls;
  return Status::Ok;
}

}  // namespace distops::shm::direct
