#include "shm/direct.h"

#include <cstring>

#include "float_mode.h"
#include "shm/pieces.h"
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
static_assert(sizeof(Offer) <= sizeof(Slot::tiny));

// The ranks' offers for one call.
class Offers {
 public:
  Offers(Channel& channel, Caller& caller) : channel_(channel), caller_(caller) {}

  // Returns whether all ranks offered this call, with `src` in one region. They all say the same.
  bool match(uint64_t signature, const Offer& own, size_t bytes) {
    caller_.before_long_work();
    std::memcpy(channel_.next().tiny, &own, sizeof(own));
    status_ = channel_.offer({kOffer, bytes, signature}, caller_);
    for (int rank = 0; status_ == Status::Ok && rank < channel_.size(); ++rank) {
      const Slot& slot = channel_.posted(rank);
      if (slot.claim.signature != kOffer || slot.claim.layout != signature) return false;
      Offer& offer = offers_.emplace_back();
      std::memcpy(&offer, slot.tiny, sizeof(offer));
      if (offer.src.region != own.src.region) return false;
      longest_ = std::max<size_t>(longest_, slot.claim.extent);
    }
    return status_ == Status::Ok;
  }

  // Lets the ranks go on to stage the call.
  Outcome withdraw() {
    if (status_ == Status::Ok) status_ = channel_.step(caller_);
    return status_ == Status::Ok ? Outcome() : status_;
  }

  template <class Test>
  bool all(Test test) const {
    return std::ranges::all_of(offers_, test);
  }
  size_t longest() const { return longest_; }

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
      // A peer that gives up breaks the channel, and may then change its array. The fence keeps
      // the reads above ahead of step()'s look at the channel, so what they saw never counts.
      std::atomic_thread_fence(std::memory_order_acquire);
      if (Status status = channel_.step(caller_); status != Status::Ok) return status;
    }
    return Status::Ok;
  }

 private:
  Channel& channel_;
  Caller& caller_;
  Status status_ = Status::Ok;
  std::vector<Offer> offers_;
  size_t longest_ = 0;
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

Outcome try_allreduce(Channel& channel, Caller& caller, const Folding& call) {
  const Place src = place_of(channel, call.src, call.bytes);
  if (!src.region) return std::nullopt;
  const Place dst = place_of(channel, call.dst, call.bytes);
  // A private result is better staged by a pair, whose lines then carry data both ways, and when it
  // is large enough to be streamed.
  if (!dst.region && (channel.size() == 2 || streams_result(call.bytes))) return std::nullopt;
  Offers offers(channel, caller);
  if (!offers.match(call.signature, {src, dst}, call.bytes)) return offers.withdraw();

  if (dst.region && offers.all([&](const Offer& each) { return each.dst.region == dst.region; })) {
    return push_shares(channel, offers, call);
  }
  return relay_shares(channel, offers, call);
}

Outcome try_reduce_scatter(Channel& channel, Caller& caller, const Folding& call,
                           std::span<const size_t> bounds) {
  const Place src = place_of(channel, call.src, call.bytes);
  if (!src.region) return std::nullopt;
  const int me = channel.rank();
  const Range own{bounds[me], bounds[me + 1] - bounds[me]};
  Offers offers(channel, caller);
  if (!offers.match(call.signature, {src, {}}, own.bytes)) return offers.withdraw();
  return fold_alone(offers, call, own, offers.longest());
}

Outcome try_pull(Channel& channel, Caller& caller, const Pull& call,
                 std::span<const Piece> incoming) {
  const Piece longest = std::ranges::max(incoming, {}, &Piece::bytes);
  const Piece anchor = call.src.bytes ? call.src : longest;
  const Place src = place_of(channel, anchor.data, anchor.bytes);
  if (!src.region) return std::nullopt;
  const int me = channel.rank(), size = channel.size();
  Offers offers(channel, caller);
  if (!offers.match(call.signature, {src, {}}, longest.bytes)) return offers.withdraw();
  size_t total = 0;
  for (const Piece& piece : incoming) total += piece.bytes;
  const Copy deliver = streams_result(total) ? loops().stream : loops().copy;
  return offers.in_turns(offers.longest(), kStretchBytes, [&](size_t turn) {
    for (int hop = 0; hop < size; ++hop) {
      const int rank = (me + hop) % size;
      const auto [at, bytes] = nth_range(incoming[rank].bytes, kStretchBytes, turn);
      if (bytes == 0) continue;
      const char* const from = offers.theirs(rank, &Offer::src, anchor.data) + call.skip + at;
      if (from != incoming[rank].data + at) deliver(incoming[rank].data + at, from, bytes);
    }
  });
}

}  // namespace distops::shm::direct
