// One send, receive or both: its arguments, its operations in the matcher, and its result.
#pragma once

#include <list>

#include "comm/communicator.h"
#include "comm/pieces.h"
#include "transport/matcher.h"

namespace distops::python {

// A tag from here on is matched by its hash, and travels at the end of the description.
constexpr int64_t kBigTag = int64_t{1} << 62;

struct Transfer {
  // A null `method` is for a control message.
  Transfer(Counted<Link> link, const Method* method) : link(std::move(link)), method(method) {}

  // The last few are kept, since malloc is slow at this size.
  static void* operator new(size_t bytes);
  static void operator delete(void* memory);

  // Takes the arguments in the order of the method's parameters.
  void read(const Communicator& comm, PyObject* const* arguments);
  void prepare_send(const Communicator& comm, nb::handle x, int dst, int64_t tag,
                    nb::handle big_tag);
  void prepare_receive(int src, int64_t tag, nb::handle out);

  // Whether the result must wait for NCCL's part, once the operations have finished.
  bool needs_gpu() const;
  nb::object result(Request& request);

  // Calls `visit` with each operation that waits for a peer, and whether only NCCL's part is left.
  // That waits for control messages, which are pending too.
  template <class Visit>
  void for_each_awaited(Visit visit) const {
    if (sends && (is_sending || !unfinished)) visit(send, !unfinished);
    if (receives && (is_receiving || !unfinished)) visit(receive, !unfinished);
  }

  // The deadline runs while a message is leaving, or somebody waits.
  void watch(int change);

  const Counted<Link> link;
  const Method* const method;
  const Transfers* all = nullptr;  // that it was posted to
  bool sends = false, receives = false, waits = true;
  int64_t tag = 0;  // the operations' own are the matcher's to change
  Operation send, receive;
  int unfinished = 0;  // of those two
  bool is_sending = false, is_receiving = false, is_finishing = false, is_being_cancelled = false;

  nb::object x, out;
  Buffer source, target;
  Pieces outgoing, incoming;
  nb::object kept;  // the memory of `outgoing`, unless that is `source`

  nb::object selection;  // of the GPUs and streams of the thread that made it
  nb::object sent;       // the Future of NCCL's part of a send
  nb::object end;        // what the observers want called
  int watchers = 0;
  double since = 0;
  std::list<nb::object>::iterator place;  // among the pending

 private:
  nb::object received();
  [[noreturn]] void refuse_message();
};

// The dtype, shape and kind of an array's message.
nb::object layout_in(const Envelope& envelope);

}  // namespace distops::python
