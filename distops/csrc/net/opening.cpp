// The first exchange of every collective, which is the same whatever call each rank is in. A host's
// ranks give their summaries to its first rank. Only those cross, and they hand back the result.

#include "net/network.h"
#include "shm/copy.h"

namespace distops::net {
namespace {

size_t total_of(std::span<const Piece> pieces) {
  size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += piece.bytes;
  return bytes;
}

}  // namespace

Summary Network::open(Kind kind, const Exchange& exchange, const Reduction* reduction) {
  if (!summaries_.memory) {
    const size_t most_peers = leaders_.is_direct ? leaders_.size() - 1 : 1;
    summaries_ = Transport::allocate((2 + most_peers) * summary_bytes_, *caller_);
  }
  char *own = summaries_.piece.data, *other = own + summary_bytes_;
  char* const received = other + summary_bytes_;
  const auto join = [&](auto add_parts) {
    SummaryWriter writer(other, short_bytes_, exchange.header, reduction);
    add_parts(writer);
    writer.finish();
    std::swap(own, other);
  };

  describe(kind, exchange, reduction, leads() ? own : channel_->next().data);
  if (channel_) {
    step_on_host();
    if (leads()) {
      join([&](SummaryWriter& writer) {
        writer.add(Summary(own));
        for (int at = 1; at < channel_->size(); ++at)
          writer.add(Summary(channel_->posted(at).data));
      });
    }
  }
  for (size_t number = 0; leads() && number < leaders_.exchange.size(); ++number) {
    const Step& step = leaders_.exchange[number];
    const int count = static_cast<int>(step.receives.size());
    for (const Move& move : step.sends) post(true, move.peer, own, Summary(own).bytes());
    for (int at = 0; at < count; ++at) {
      post(false, step.receives[at].peer, received + at * summary_bytes_, summary_bytes_);
    }
    finish_step();
    if (count == 0) continue;
    join([&](SummaryWriter& writer) {
      for (int at = 0; at <= count; ++at) {
        if (at == step.own_at) writer.add(Summary(own));
        if (at < count) writer.add(Summary(received + at * summary_bytes_));
      }
    });
  }
  if (channel_) {
    if (leads()) loops().copy(channel_->next().data, own, Summary(own).bytes());
    step_on_host();
    if (!leads()) own = channel_->posted(0).data;
  }

  const Summary summary(own);
  const Run* run = &summary.first();
  uint32_t used = 0;
  for (const std::vector<int>& ranks : members_) {
    for (int rank : ranks) {
      if (used++ == run->ranks) run = run->next(), used = 1;
      headers_[rank] = run->header;
    }
  }
  return summary;
}

void Network::describe(Kind kind, const Exchange& exchange, const Reduction* reduction,
                       char* memory) {
  const std::span<const Piece> sources = exchange.sources;
  // Only the sender knows the lengths of an alltoall, so those pieces lie equally far apart.
  const size_t stride = kind == Kind::Alltoall ? exchange.header.bytes : 0;
  const size_t growth = reduction ? reduction->growth() : 1;
  const size_t bytes = stride ? stride * sources.size() : total_of(sources) * growth;
  const size_t senders = reduction || exchange.sender >= 0 ? 1 : size_;
  const bool is_short = bytes * senders <= short_bytes_;
  const Run::Data data = !is_short   ? Run::Data::Absent
                         : reduction ? Run::Data::Folded
                                     : Run::Data::Each;
  SummaryWriter writer(memory, short_bytes_, exchange.header, reduction);
  char* at = writer.begin_run(Run{exchange.header, 1, data, uint32_t(is_short * bytes)}).payload();
  if (!is_short) return;
  if (stride) std::memset(at, 0, bytes);  // or the gaps would carry old memory to other hosts
  for (const Piece& source : sources) {
    reduction ? reduction->load(source, at) : source.read(at);
    at += stride ? stride : source.bytes * growth;
  }
}

void Network::deliver(Kind kind, const Exchange& exchange, const Reduction* reduction,
                      Summary summary) {
  const size_t before = kind == Kind::ReduceScatter ? total_of(exchange.sources.first(rank_)) : 0;
  if (reduction) {
    return reduction->store(summary.first().payload() + before * reduction->growth(),
                            exchange.targets[0]);
  }
  SmallVector<const char*, 8> pieces(size_);
  const Run* run = &summary.first();
  uint32_t used = 0;
  for (const std::vector<int>& ranks : members_) {
    for (int rank : ranks) {
      if (used == run->ranks) run = run->next(), used = 0;
      const size_t lane = kind == Kind::Alltoall ? rank_ * run->header.bytes : before;
      pieces[rank] = run->payload() + size_t{run->each} * used++ + lane;
    }
  }
  if (!exchange.fold) {
    for (int rank = 0; rank < size_; ++rank) exchange.targets[rank].write(pieces[rank]);
  } else if (const int ranks = kind == Kind::Scan ? rank_ + !exchange.exclusive : size_) {
    shm::fold_into(exchange.targets[0], exchange.fold, pieces.data(), ranks);
  }
}

}  // namespace distops::net
