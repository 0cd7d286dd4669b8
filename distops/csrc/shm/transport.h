// The ranks of one host, over shared memory.
#pragma once

#include "shm/channel.h"
#include "shm/mailbox.h"
#include "shm/spin.h"

namespace distops::shm {

class SharedMemory final : public Transport {
 public:
  explicit SharedMemory(Channel& channel) : channel_(channel), mailbox_(channel) {}

  // In reductions.cpp.
  Status allreduce(Exchange& exchange, Caller& caller) override;
  Status scan(Exchange& exchange, Caller& caller) override;
  Status reduce_scatter(Exchange& exchange, Caller& caller) override;
  Status allgather(Exchange& exchange, Caller& caller) override { return move(exchange, caller); }
  Status alltoall(Exchange& exchange, Caller& caller) override { return move(exchange, caller); }

  Progress try_send(int peer, const Envelope& envelope, const Piece& data, bool is_busy,
                    Caller& caller) override {
    return mailbox_.try_send(peer, envelope, data, is_busy, caller);
  }
  Progress probe(int peer, Envelope& envelope, Caller&) override {
    return mailbox_.probe(peer, envelope);
  }
  Progress try_recv(int peer, const Piece& data, Caller& caller) override {
    return mailbox_.try_recv(peer, data, caller);
  }
  void wait(FunctionRef<bool()> ready, bool spins, Caller& caller) override {
    mailbox_.wait(ready, spins, caller);
  }
  void notify() override { mailbox_.notify(channel_.rank()); }

  bool enter(const CallName& call, bool is_collective) override {
    if (is_collective) claim(&channel_.next().post);  // it comes while the arguments are read
    channel_.enter(call);
    return channel_.usable();
  }
  bool folds_in_rank_order() const override { return true; }
  bool may_have_messages() override { return mailbox_.may_have_messages(); }
  bool has_left_unread(int peer) override { return mailbox_.has_left_unread(peer); }

 private:
  Status move(Exchange& exchange, Caller& caller);  // in move.cpp

  Channel& channel_;
  Mailbox mailbox_;
};

}  // namespace distops::shm
