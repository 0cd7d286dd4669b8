// Ranks on several hosts: shared memory inside each, and a Wire between them. Without `local` every
// rank counts as a host. docs/hosts.md gives the algorithms' costs.
#pragma once

#include <deque>

#include "net/mailbox.h"
#include "net/summary.h"
#include "net/team.h"
#include "shm/liveness.h"
#include "shm/transport.h"

namespace distops::net {

class Network : public Transport {
 public:
  struct Counts {
    uint64_t steps = 0, messages = 0, bytes = 0;  // of collectives, that this rank has sent
  };

  // `hosts` numbers each rank's host, in the order that they first appear. Up to `few_hosts` of
  // them exchange directly. `local` has the ranks of this one, in their order.
  Network(std::shared_ptr<Wire> wire, int rank, std::vector<int> hosts, shm::Channel* local,
          bool in_rank_order, int few_hosts);

  Status allreduce(Exchange& it, Caller& caller) final {
    return perform(Kind::Allreduce, it, caller);
  }
  Status scan(Exchange& it, Caller& caller) final { return perform(Kind::Scan, it, caller); }
  Status reduce_scatter(Exchange& it, Caller& by) final {
    return perform(Kind::ReduceScatter, it, by);
  }
  Status allgather(Exchange& it, Caller& caller) final {
    return perform(Kind::Allgather, it, caller);
  }
  Status alltoall(Exchange& it, Caller& caller) final {
    return perform(Kind::Alltoall, it, caller);
  }

  Progress try_send(int peer, const Envelope&, const Piece&, bool is_busy, Caller&) final;
  Progress probe(int peer, Envelope&, Caller&) final;
  Progress try_recv(int peer, const Piece&, Caller&) final;
  void stop_transfers(Caller&) final;
  void wait(FunctionRef<bool()> ready, bool spins, Caller&) final;
  bool enter(const CallName&, bool is_collective) final;
  bool folds_in_rank_order() const final { return in_rank_order_; }

  // Any thread may call these. Once it is stopped, calls fail and waits end.
  void stop() { is_stopped_ = true; }
  bool usable() const;
  bool inherited_by_fork() const { return generation_ != shm::fork_generation; }
  uint64_t exchanges() const { return exchanges_; }  // that have begun
  uint64_t finished() const { return finished_; }
  double moved_at(int peer) const { return mailbox_.moved_at(peer); }
  Wire& wire() const { return *wire_; }

  Counts counts;
  bool oversubscribed = true;

 protected:
  // Asked at each tick of a collective's wait. It may stop the network.
  virtual bool keeps_waiting(Caller&, double waited) = 0;
  // Holds a Piece's `owner`.
  virtual Keeper keep(void* owner, Caller&) = 0;

 private:
  using Kind = Collective;
  struct Stopped {
    Status status;
  };
  class LocalCaller;

  // One chunk on its way through a pipeline. Sends read `from` until a step has written `to`.
  struct Chunk {
    char* room;  // its own, of the pipeline's chunk size
    const char* from;
    char* to;
    void *from_owner, *to_owner;
    std::vector<size_t> bounds;  // of the blocks
  };
  using ChunkStep = FunctionRef<void(size_t number, Chunk&)>;

  // network.cpp
  Status perform(Kind kind, Exchange& exchange, Caller& caller);
  Status carry_out(Kind kind, Exchange& exchange);
  void post(bool is_send, int peer, const char* data, size_t bytes, void* owner = nullptr);
  void finish_step();
  void abandon_step();
  void look_for_signals();
  void before_wire(Caller& caller) const;
  char* reserve(size_t bytes);
  void on_host(Status (shm::SharedMemory::*collective)(Exchange&, Caller&), Exchange exchange);
  void step_on_host();

  // opening.cpp
  Summary open(Kind kind, const Exchange& exchange, const Reduction* reduction);
  void describe(Kind kind, const Exchange& exchange, const Reduction* reduction, char* memory);
  void deliver(Kind kind, const Exchange& exchange, const Reduction* reduction, Summary summary);

  // pipeline.cpp
  void pipeline(const Team& team, const Steps& steps, bool takes_part, size_t chunks,
                size_t chunk_bytes, const Reduction* reduction, ChunkStep load, ChunkStep store);
  void allreduce_long(const Exchange& exchange, const Reduction* in_parts);
  void reduce_scatter_long(const Exchange& exchange, const Reduction& reduction);
  void allgather_long(const Exchange& exchange);
  void broadcast_long(const Exchange& exchange, int root);
  void reduce_on_host(const Piece& operand, char* total, const Reduction& reduction);
  void broadcast_on_host(int root, const Piece& source, const Piece& target);
  void lay_out(Chunk& chunk, FunctionRef<size_t(int rank)> bytes_of, std::vector<size_t>& offsets);

  // pairwise.cpp
  void move_pairwise(Kind kind, const Exchange& exchange);
  void fold_pairwise(Kind kind, const Exchange& exchange);
  void send_piece(int peer, const Piece& piece, char* room, bool must_copy);

  const std::vector<int>& neighbours() const { return members_[hosts_[rank_]]; }
  int local_rank_of(int rank) const {
    return static_cast<int>(std::ranges::lower_bound(neighbours(), rank) - neighbours().begin());
  }
  // Whether the wire may use it where it lies.
  bool may_lend(const Piece& piece) const { return wire_->may_use(piece); }
  bool leads() const { return local_rank_ == 0; }

  const std::shared_ptr<Wire> wire_;
  const int rank_, size_;
  const std::vector<int> hosts_;
  const std::vector<std::vector<int>> members_;  // of each host
  const int local_rank_;
  shm::Channel* const channel_;
  std::optional<shm::SharedMemory> local_;
  const bool in_rank_order_;
  const Team leaders_;
  std::optional<Team> everyone_;
  const size_t short_bytes_, summary_bytes_;
  const unsigned generation_ = shm::fork_generation;
  Mailbox mailbox_;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<uint64_t> exchanges_ = 0, finished_ = 0;
  std::atomic<Clock::time_point> quiet_since_;

  // Of the collective under way.
  Caller* caller_ = nullptr;
  std::vector<Header> headers_;
  std::deque<Request> requests_;
  size_t posted_ = 0;
  double asked_at_ = 0;
  Block summaries_, room_;
};

}  // namespace distops::net
