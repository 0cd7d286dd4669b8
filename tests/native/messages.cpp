// The matcher over the rings, with several threads of each rank at it.

#include <deque>
#include <thread>

#include "ranks.h"
#include "shm/direct.h"
#include "transport/matcher.h"

namespace distops::checks {
namespace {

using Content = Envelope::Content;
using Outcome = Operation::Outcome;

struct Pending : Operation {
  Pending(Kind its_kind, int its_peer, int64_t tag) {
    kind = its_kind, peer = its_peer, envelope.tag = tag;
  }
  void use_array(size_t bytes, bool has_gaps) { data = array.emplace(bytes, has_gaps).piece(); }

  std::optional<Array> array;
  std::atomic<bool> is_finished = false;
};

// A rank's transfers. Whichever thread gets the news of one tells the thread that waits for it.
class Endpoint {
 public:
  explicit Endpoint(Channel& channel)
      : transport_(channel), matcher_(transport_, channel.rank(), channel.size()) {}

  void post(Operation& operation) {
    Operation* const only = &operation;
    with_news([&](Matcher::News& news) { matcher_.post({&only, 1}, news, caller_); });
  }
  bool cancel(Operation& operation) { return matcher_.cancel(operation, caller_); }

  Outcome wait(Pending& operation) {
    for (bool spins = true;; spins = false) {
      const uint32_t seen = matcher_.changes();
      if (operation.is_finished) return operation.outcome;
      with_news([&](Matcher::News& news) { matcher_.wait(seen, spins, news, caller_); });
    }
  }
  Outcome run(Pending& operation) {
    post(operation);
    return wait(operation);
  }

 private:
  void with_news(FunctionRef<void(Matcher::News&)> use) {
    Matcher::News news;
    use(news);
    for (Operation* operation : news.finished) {
      require(!static_cast<Pending*>(operation)->is_finished.exchange(true),
              "news that comes once");
    }
    if (!news.finished.empty()) matcher_.notify();
  }

  Patient caller_;
  SharedMemory transport_;
  Matcher matcher_;
};

// What its sender and its receiver both know of a message.
struct Message {
  Envelope envelope;
  Values values;

  Message(uint32_t seed, int64_t tag, size_t bytes, size_t description_bytes = 4)
      : envelope{tag, bytes, seed % 3 ? Content::Array : Content::Object, ""},
        values(values_of(seed, std::max(bytes, description_bytes) / 4 + 1)) {
    envelope.description.assign(reinterpret_cast<const char*>(values.data()), description_bytes);
  }

  Pending& send(std::deque<Pending>& sends, int peer, bool has_gaps = false) const {
    Pending& send = sends.emplace_back(Operation::Kind::Send, peer, envelope.tag);
    send.envelope = envelope;
    send.use_array(envelope.bytes, has_gaps);
    fill(send.data, values);
    return send;
  }

  void check_envelope(const Operation& it) const {
    require(it.envelope.tag == envelope.tag && it.envelope.bytes == envelope.bytes &&
                it.envelope.content == envelope.content &&
                it.envelope.description == envelope.description,
            "the envelope of the next message");
  }

  void check(const Operation& receive) const {
    require(receive.outcome == Outcome::Done, "a finished receive");
    check_envelope(receive);
    require(holds(receive.fills ? receive.data : receive.block.piece, values.data()),
            "a message's data");
  }

  void receive(Endpoint& endpoint, int peer) const {
    Pending receive(Operation::Kind::Receive, peer, envelope.tag);
    receive.takes_objects = envelope.content == Content::Object;
    endpoint.run(receive);
    check(receive);
  }
};

// A rank has a thread that receives each tag, and one that sends it to each rank, itself included.
class Streams {
 public:
  explicit Streams(Channel& channel)
      : endpoint_(channel), me_(channel.rank()), size_(channel.size()) {
    on_threads(kTags * (size_ + 1), [this](int thread) {
      std::mt19937 random(100 * me_ + thread);
      const int tag = thread % kTags, peer = thread / kTags;
      peer < size_ ? send_all(peer, tag, random) : receive_all(tag, random);
    });
  }

 private:
  static constexpr int kTags = 2, kMessages = 40;

  // Data and descriptions that fit a cell, that take a few, and that are more than the ring holds.
  // The longest may go by reference.
  Message nth(int src, int dst, int tag, int n) const {
    const uint32_t seed = ((src * size_ + dst) * kTags + tag) * kMessages + n;
    std::mt19937 random(seed);
    const size_t limits[] = {1, kLine, kLine, 3 * kLine, 20'000, ring_bytes(size_) / 8};
    size_t bytes = random() % limits[random() % std::size(limits)];
    if (n % 10 == 7) bytes = (n == 27 ? kSingleCopySendBytes : ring_bytes(size_)) + 1 + n;
    return {seed, tag, bytes,
            n == 13 ? ring_cells(size_) * kLine : random() % limits[random() % 4]};
  }

  // Each array is freed as soon as its send has finished.
  void send_all(int dst, int tag, std::mt19937& random) {
    std::deque<Pending> sends;
    for (int n = 0; n < kMessages; ++n) {
      Pending& send = nth(me_, dst, tag, n).send(sends, dst, random() % 4 == 0);
      send.in_background = random() % 2;
      endpoint_.post(send);
      sometimes_pause(random);
      for (const size_t left = n + 1 < kMessages ? random() % 4 : 0; sends.size() > left;) {
        require(endpoint_.wait(sends.front()) == Outcome::Done, "a finished send");
        sends.pop_front();
      }
    }
  }

  void receive_all(int tag, std::mt19937& random) {
    std::vector<int> received(size_);
    for (int left = size_ * kMessages; left;) {
      int src = random() % size_;
      if (received[src] == kMessages || random() % 3 == 0) {
        Pending probe(Operation::Kind::Probe, kAnySource, tag);
        require(endpoint_.run(probe) == Outcome::Done, "a finished probe");
        src = probe.peer;
        nth(src, me_, tag, received[src]).check_envelope(probe);
      }
      const Message message = nth(src, me_, tag, received[src]);
      if (random() % 4 == 0) refuse(message, src, random() % 2);
      if (try_to_receive(message, src, random)) ++received[src], --left;
      sometimes_pause(random);
    }
  }

  // The message must stay for the next receive.
  void refuse(const Message& message, int src, bool for_its_content) {
    Pending unfit(Operation::Kind::Receive, src, message.envelope.tag);
    unfit.takes_objects = (message.envelope.content == Content::Object) != for_its_content;
    if (!for_its_content) unfit.expected = message.envelope.description + "?";
    require(endpoint_.run(unfit) == Outcome::Unfit, "an unfit receive");
    message.check_envelope(unfit);
  }

  // A cancellation races with the other threads, any of which may match the receive.
  bool try_to_receive(const Message& message, int src, std::mt19937& random) {
    Pending receive(Operation::Kind::Receive, src, message.envelope.tag);
    receive.takes_objects = message.envelope.content == Content::Object;
    receive.expected = message.envelope.description.substr(0, random() % kLine);
    receive.fills = random() % 2;
    if (receive.fills) receive.use_array(message.envelope.bytes, random() % 2);
    endpoint_.post(receive);
    if (random() % 2) {
      std::this_thread::yield();
      if (endpoint_.cancel(receive)) return false;
    }
    endpoint_.wait(receive);
    message.check(receive);
    return true;
  }

  Endpoint endpoint_;
  const int me_, size_;
};

// However posts and arrivals interleave, each message goes to the earliest receive that can have
// it.
void match_wildcards(Channel& channel) {
  constexpr int kCount = 30, kEnd = -2;
  Endpoint endpoint(channel);
  std::mt19937 shared, own(channel.rank());
  for (int round = 0; round < 30; ++round) {
    std::vector<Message> messages;
    for (int n = 0; n <= kCount; ++n) {
      const int64_t tag = n < kCount ? static_cast<int>(shared() % 4) - 1 : kEnd;
      messages.emplace_back(3 * (round * kCount + n) + 1, tag, shared() % 200);
    }
    std::deque<Pending> operations;
    if (channel.rank() == 1) {
      for (const Message& message : messages) endpoint.run(message.send(operations, 0));
      barrier(channel);
      continue;
    }
    std::vector<int64_t> tags;
    for (int n = 0; n < kCount; ++n) {
      tags.push_back(own() % 3 ? static_cast<int>(own() % 4) - 1 : kAnyTag);
      const int src = own() % 2 ? 1 : kAnySource;
      endpoint.post(operations.emplace_back(Operation::Kind::Receive, src, tags[n]));
    }
    messages.back().receive(endpoint, 1);
    messages.pop_back();
    for (int n = 0; n < kCount; ++n) {
      const auto first = std::ranges::find_if(messages, [&](const Message& it) {
        return tags[n] == kAnyTag ? it.envelope.tag >= 0 : it.envelope.tag == tags[n];
      });
      require(endpoint.cancel(operations[n]) == (first == messages.end()), "who is left waiting");
      if (first == messages.end()) continue;
      require(operations[n].peer == 1, "the source of a wildcard's message");
      first->check(operations[n]);
      messages.erase(first);
    }
    for (const Message& message : messages) message.receive(endpoint, kAnySource);
    barrier(channel);
  }
}

// Rank 1 sends more than the ring holds before rank 0 reads any.
void overfill(Channel& channel, int count, size_t bytes, bool in_background) {
  Endpoint endpoint(channel);
  std::deque<Pending> sends;
  for (int n = 0; channel.rank() == 1 && n < count; ++n) {
    Message(n, n % 2, bytes).send(sends, 0).in_background = in_background;
    endpoint.post(sends.back());
  }
  require(sends.empty() || !sends.back().is_finished, "a send that waits for its receiver");
  barrier(channel);
  for (int n = 0; n < count; ++n) {
    if (channel.rank() == 0) {
      Message(n ^ 1, (n ^ 1) % 2, bytes).receive(endpoint, 1);  // each pair in reverse
    } else {
      endpoint.wait(sends[n]);
      sends[n].array.reset();
    }
  }
}

// Returns how many of the messages were not staged.
uint64_t overfill_pair(int count, size_t bytes, bool in_background, int reads = INT_MAX) {
  const uint64_t before = direct::calls;
  on_ranks(2, [&](Channel& channel) {
    if (channel.rank() == 0) reads_allowed = reads;
    overfill(channel, count, bytes, in_background);
  });
  return direct::calls - before;
}

}  // namespace

void messages() {
  for (const int size : {2, 3}) on_ranks(size, [](Channel& channel) { Streams{channel}; });
  on_ranks(2, match_wildcards);

  overfill_pair(3 * ring_cells(2), 8, false);
  overfill_pair(40, ring_bytes(2) / 13, false);
  const size_t large =
      std::max(kSingleCopySendBytes, direct::kStretchBytes) + 77;  // read in two turns
  require(overfill_pair(2, large, false) == 0, "an idle sender, which stages");
  require(overfill_pair(2, large, true) == 2, "messages by reference");
  // One read checks the peer's identity, and two take the first message.
  require(overfill_pair(2, large, true, 4) == 1, "staging, after a read is refused half-way");
}

}  // namespace distops::checks
