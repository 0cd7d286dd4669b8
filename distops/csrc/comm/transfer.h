// One send, receive or both: its arguments, its operations in the matcher, and its result.
#pragma once

#include <list>

#include "comm/communicator.h"
#include "comm/pieces.h"
#include "transport/matcher.h"

namespace distops::python {

// A tag from here on is matched by its hash, and travels at the end of the description.
constexpr int64_t kBigTag = int64_t{1} << 62;

// Negative tags are the library's own. The GPUs' rendezvous has the first three.
constexpr int64_t kBarrierTag = -4, kUnusedTag = -5, kFirstReceiptTag = -6;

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

  // Transfers of Content::Elements, which keep MPI's rules. Their memory is the first piece of
  // `outgoing` or `incoming`, and `type` is a code of the elements, or 0 for any.
  enum class Mode { Standard, Synchronous, Buffered };
  void send_elements(int dst, int64_t tag, uint32_t type, Mode mode);
  // The message is used up, whatever it is. With no piece, the result is its data and its type.
  void receive_elements(Operation::Kind kind, int src, int64_t tag, uint32_t type);
  // The tag of the empty message that the sender of this one waits for, or 0.
  int64_t receipt_due() const;

  // Marks where on the caller's streams its GPU work may begin.
  void need_background(const Communicator& comm);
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

  // The deadline runs while somebody waits, or a message that is not patient is leaving.
  void watch(int change);
  bool has_deadline(const Operation& operation) const {
    return watchers && !(is_patient && operation.awaited == kAnySource);
  }

  const Counted<Link> link;
  const Method* const method;
  const Transfers* all = nullptr;  // that it was posted to
  bool sends = false, receives = false, waits = true;
  // MPI's programs post requests that they never finish. A peer that closes fails such a one only
  // if a thread is `blocked` on it, and close() waits only for its message to leave.
  bool is_patient = false;
  int blocked = 0;
  bool lingers = false;  // a send that is over for the program, once it is posted
  bool awaits_receipt = false;
  int64_t tag = 0;  // the receive's own is the matcher's to change
  Operation send, receive;
  int unfinished = 0;  // of those two
  bool is_sending = false, is_receiving = false, is_finishing = false, is_being_cancelled = false;

  nb::object x, out;
  Buffer source, target;
  Pieces outgoing, incoming;
  nb::object kept;  // the memory of `outgoing`, unless that is `source`
  // Raises unless a message that `incoming` did not take as it came belongs there after all. It is
  // given `datatype`, the bytes of the piece and of the message, the message's type and its sender.
  nb::handle judge;
  nb::object datatype;

  nb::object background;   // of one that may have work on a GPU
  nb::object sent;         // the Future of NCCL's part of a send
  nb::object once_posted;  // begins that part
  nb::object end;          // what the observers want called
  int watchers = 0;
  double since = 0;
  std::list<nb::object>::iterator place;  // among the pending

 private:
  nb::object received();
  nb::object received_elements();
  [[noreturn]] void refuse_message();
};

// The dtype, shape and kind of an array's message.
nb::object layout_in(const Envelope& envelope);

}  // namespace distops::python
