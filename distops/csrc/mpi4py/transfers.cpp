// MPI's sends, receives and probes, as the communicator's transfers of elements.

#include <sched.h>

#include "comm/blobs.h"
#include "comm/p2p.h"
#include "mpi4py/declared.h"

namespace distops::python {
namespace {

using Verb = Declared::Verb;
using Timing = Declared::Timing;
using Mode = Transfer::Mode;

// As in MPI/constants.py.
constexpr int kProcNull = -1, kMpiAnySource = -2, kMpiAnyTag = -1;

// A call whose arguments have been read.
class Route {
 public:
  Route(const Declared& method, nb::handle self, const Communicator& comm,
        PyObject* const* arguments)
      : method_(method),
        sent_(has_two_buffers() ? "sendbuf" : "buf", Memory::Use::Read, lasts()),
        received_(has_two_buffers() ? "recvbuf" : "buf", Memory::Use::Write, lasts()) {
    static Name dumps("_dumps"), check_attached("_check_attached");
    static Name warn_of_buffer("_warn_of_buffer");
    const Verb verb = method.verb;
    if (verb != Verb::Recv && verb < Verb::Probe) {
      first_ = nb::borrow(*arguments++);
      dest_ = as_peer(*arguments++, comm.size, false);
      sendtag_ = as_tag(*arguments++, false);
      if (dest_ != kProcNull) {
        method.pickles ? void(parts_ = dumps(self, first_)) : sent_.read(first_);
        if (verb == Verb::Bsend)
          check_attached(self, parts_ ? nb::len(parts_) : sent_.blocks[0].bytes());
      }
    }
    if (verb < Verb::Recv) return;
    const bool has_own_buffer = verb == Verb::Recv || verb == Verb::Sendrecv;
    const nb::handle buffer = has_own_buffer ? *arguments++ : first_.ptr();
    if (method.pickles && has_own_buffer && !buffer.is_none() && !lasts()) warn_of_buffer(self);
    source_ = as_peer(*arguments++, comm.size, true);
    recvtag_ = as_tag(*arguments++, true);
    if (!method.pickles && verb < Verb::Probe && source_ != kProcNull) received_.read(buffer);
    if (method.timing == Timing::Blocking || verb >= Verb::Probe) status_ = *arguments;
    check_status(status_);
  }

  nb::object run(Communicator& comm) const {
    const nb::object held = Transfers::run(comm, method_, [&](Transfer& it) { fill(it, comm); });
    if (method_.verb < Verb::Recv) return nb::none();
    const Request& request = Request::of(held);
    if (source_ != kProcNull && !request.source) {  // a probe that found nothing
      yield_core();
      return method_.verb == Verb::Probe ? nb::object(nb::bool_(false)) : nb::none();
    }
    if (!status_.is_none()) {
      static Name fill("_fill");
      request.source ? fill(status_, request.source, request.tag, request.bytes, false)
                     : fill(status_, kProcNull, kMpiAnyTag, 0, false);
    }
    if (method_.verb == Verb::Probe) return nb::bool_(true);
    return method_.verb == Verb::Mprobe ? held : request.result;
  }

  // Returns a future, or for a call that is over already, whether it was a send.
  nb::object start(Communicator& comm) const {
    if (dest_ == kProcNull && source_ == kProcNull) return nb::bool_(method_.verb < Verb::Recv);
    if (method_.verb < Verb::Recv && mode(comm) == Mode::Buffered)
      return run(comm), nb::bool_(true);
    const Counted<Link> link = attributed(method_, comm, [&] {
      comm.open()->check_thread(true);
      return comm.link;
    });
    return link->transfers().submit(method_, [&](Transfer& it) { fill(it, comm); });
  }

 private:
  bool has_two_buffers() const { return method_.verb == Verb::Sendrecv; }
  bool lasts() const { return method_.timing != Timing::Blocking; }

  static int as_peer(nb::handle value, int size, bool is_source) {
    const intptr_t peer = as_int(value);
    if (peer >= size || peer < (is_source ? kMpiAnySource : kProcNull)) {
      refuse("bad_peer", is_source, peer, size);
    }
    return peer;
  }

  // A barrier's messages have the tag `...`.
  int64_t as_tag(nb::handle value, bool may_be_any) const {
    if (value.is(Py_Ellipsis) && method_.name.equal(nb::str("Ibarrier"))) return kBarrierTag;
    const intptr_t tag = as_int(value);
    if (may_be_any && tag == kMpiAnyTag) return kAnyTag;
    if (tag < 0 || tag > INT_MAX) refuse("bad_tag", tag);
    return tag;
  }

  static void check_status(nb::handle status) {
    static Imported status_class("distops.MPI.status", "Status");
    if (!status.is_none() && !nb::isinstance(status, status_class.get())) {
      refuse("no_status", status);
    }
  }

  Mode mode(Communicator& comm) const {
    if (method_.verb == Verb::Ssend) return Mode::Synchronous;
    if (method_.verb != Verb::Send) {
      return method_.verb == Verb::Bsend ? Mode::Buffered : Mode::Standard;
    }
    const bool is_small = parts_
                              ? PyBytes_Check(parts_.ptr()) && text_of(parts_).size() <= kEagerBytes
                              : sent_.blocks[0].bytes() <= kEagerBytes;
    return is_small && comm.link && comm.link->transfers().takes_lingering() ? Mode::Buffered
                                                                             : Mode::Standard;
  }

  void fill(Transfer& transfer, Communicator& comm) const {
    static Imported judge("distops.MPI.complaints", "judge_message");
    if (PyList_GET_SIZE(comm.observers.ptr())) {
      transfer.end = comm.observe(method_, sent_.memory.owner ? sent_.memory.owner : nb::none());
    }
    if (dest_ != kProcNull) {
      Pieces& pieces = transfer.outgoing.next();
      if (parts_) {
        transfer.kept = add_parts(pieces, parts_);
      } else {
        transfer.x = sent_.memory.owner;
        sent_.add_to(pieces, sent_.blocks[0]);
      }
      transfer.send_elements(dest_, sendtag_, parts_ ? 0 : sent_.blocks[0].type(), mode(comm));
    }
    if (source_ == kProcNull) return;
    if (!received_.empty()) {
      transfer.target.owner = received_.memory.owner;
      transfer.datatype = received_.blocks[0].is_raw ? nb::none() : received_.maps,
      transfer.judge = judge.get();
      received_.add_to(transfer.incoming.next(), received_.blocks[0]);
    }
    transfer.receive_elements(
        method_.verb == Verb::Probe ? Operation::Kind::Probe : Operation::Kind::Receive,
        source_ == kMpiAnySource ? kAnySource : source_, recvtag_,
        received_.empty() ? 0 : received_.blocks[0].type());
    if (!sent_.empty() && overlap(sent_, received_)) transfer.receive.fills = false;
    transfer.waits = method_.verb < Verb::Probe || method_.timing == Timing::Blocking;
  }

  const Declared& method_;
  Spec sent_, received_;
  nb::object first_, parts_;
  int dest_ = kProcNull, source_ = kProcNull;
  int64_t sendtag_ = 0, recvtag_ = 0;
  nb::handle status_ = Py_None;
};

}  // namespace

void yield_core() {
  PythonCaller caller;
  caller.before_long_work();
  sched_yield();
}

nb::object call_transfer(const Declared& method, nb::handle self, Communicator& comm,
                         PyObject* const* arguments) {
  static Name loads("_loads"), matched("_matched");
  const auto read = [&] { return Route(method, self, comm, arguments); };
  const Route route = attributed(method, comm, read);
  const bool unpickles = method.pickles && method.verb >= Verb::Recv;
  if (method.timing == Timing::Persistent) {
    return make_persistent(closure([route, kept = kept_open(comm)] { return route.start(*kept); }));
  }
  if (method.timing == Timing::Immediate && method.verb < Verb::Probe) {
    return make_request(route.start(comm), unpickles ? loads.of(self) : nb::object());
  }
  const nb::object result = route.run(comm);
  if (result.is_none() || method.verb == Verb::Probe) return result;
  return method.verb == Verb::Mprobe ? matched(self, result) : loads(self, nb::object(result[0]));
}

}  // namespace distops::python
