// What a communicator's transfers wait for, and which messages nobody has received.

#include <set>

#include "comm/p2p.h"
#include "transport/futex.h"

namespace distops::python {
namespace {

constexpr size_t kMostUnexpected = 64;

}  // namespace

TransferFacts Transfers::facts(bool in_detail) {
  TransferFacts facts{};
  facts.posted = posted_, facts.looks = looks_;
  facts.has_work = !ready_.empty() || !callbacks_.empty();
  facts.calling_back = calling_back_, facts.followers = followers_, facts.gone = gone_;
  // Of those that differ only in tag and line, the oldest stands for all.
  std::set<std::tuple<bool, int, uintptr_t, bool, bool, bool>> seen;
  const double now = coarse_seconds();
  for (const nb::object& held : pending_) {
    const Request& request = Request::of(held);
    const Transfer& transfer = *request.transfer;
    const bool calls_back = !request.callbacks.empty();
    transfer.for_each_awaited([&](const Operation& operation, bool) {
      const bool sends = &operation == &transfer.send;
      const int peer = operation.awaited;
      const double watched = transfer.has_deadline(operation) ? now - transfer.since : -1;
      const bool is_receipt = !sends && transfer.awaits_receipt;
      const int64_t tag = sends || is_receipt ? transfer.send.envelope.tag : transfer.tag;
      const auto add = [&](const Waiter& waiter) {
        const std::tuple kind(sends, peer, waiter.number, calls_back, watched < 0,
                              watched >= comm_.timeout);
        if (!seen.insert(kind).second) return;
        facts.pending.emplace_back(transfer.method ? transfer.method->call_name.data() : "", sends,
                                   is_receipt, peer, tag,
                                   request.site.code ? request.site.text() : "", waiter.thread,
                                   waiter.number, calls_back, watched);
      };
      if (request.waiters.empty()) add({});
      std::ranges::for_each(request.waiters, add);
    });
  }
  for (int peer = 0; peer < comm_.size; ++peer) {
    if (sent_[peer]) facts.sent.emplace_back(peer, sent_[peer]);
    if (finished_[peer]) facts.finished.emplace_back(peer, finished_[peer]);
    if (matcher_.arrived(peer)) facts.arrived.emplace_back(peer, matcher_.arrived(peer));
  }
  if (!in_detail) return facts;
  for (const Sent& sent : latest_sent_) {
    if (sent.number)
      facts.latest_sent.emplace_back(sent.peer, sent.number, sent.tag, sent.site.text());
  }
  facts.unexpected = unexpected(false);  // last, since it may release the GIL
  return facts;
}

std::vector<TransferFacts::Message> Transfers::unexpected(bool peeks) {
  PythonCaller caller;
  std::vector<TransferFacts::Message> messages;
  for (const Matcher::Unexpected& each : matcher_.unexpected(kMostUnexpected, peeks, caller)) {
    messages.emplace_back(each.peer, each.number, each.tag, "");
  }
  return messages;
}

// The last to each such peer.
std::vector<TransferFacts::Message> Transfers::left_unread() const {
  std::vector<TransferFacts::Message> messages;
  for (const Sent& sent : latest_sent_) {
    const bool is_last = sent.number && sent.number == sent_[sent.peer] && sent.peer != comm_.rank;
    if (is_last && link_.transport->has_left_unread(sent.peer)) {
      messages.emplace_back(sent.peer, sent.number, sent.tag, sent.site.text());
    }
  }
  return messages;
}

}  // namespace distops::python
