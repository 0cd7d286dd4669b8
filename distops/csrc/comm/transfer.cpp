#include "comm/transfer.h"

#include "comm/arguments.h"
#include "comm/blobs.h"
#include "comm/encoding.h"
#include "comm/interruption.h"
#include "transport/futex.h"
#include "transport/memory.h"

namespace distops::python {
namespace {

using Content = Envelope::Content;
using Outcome = Operation::Outcome;
using enum Method::Transfer;

Imported any_source("distops.enums", "ANY_SOURCE"), any_tag("distops.enums", "ANY_TAG");
Imported dumps("distops.comm.objects", "dumps"), loads("distops.comm.objects", "loads");

int64_t as_tag(nb::handle value, bool may_be_any, nb::object& big_tag) {
  static Imported convert("distops.arguments", "as_tag");
  if (const std::optional<int> tag = int_below(value, INT_MAX)) return *tag;
  if (may_be_any && value.is(any_tag.get())) return kAnyTag;
  const nb::object tag = convert(value);
  if (tag < nb::int_(kBigTag)) return nb::cast<int64_t>(tag);
  big_tag = tag;
  return kBigTag | Signature().add(text_of(marshalled(tag))).value() >> 2;
}

nb::object tag_in(const Envelope& envelope) {
  if (envelope.tag < kBigTag) return nb::int_(envelope.tag);
  std::string_view text = envelope.description;
  if (envelope.content != Content::Object) Layout().decode(text);
  return take_data(text);
}

void decode(const Envelope& envelope, Layout& layout) {
  std::string_view text = envelope.description;
  layout.decode(text);
}

nb::object array_on_block(const Block& block, nb::handle dtype, Shape shape) {
  return array_on(dtype, shape, nullptr, block.piece.data, keeper_of(block.memory));
}

nb::object bytes_in(const Block& block) {
  const npy_intp length = block.piece.bytes;
  return block.piece.bytes < kLongWorkBytes
             ? bytes_from({block.piece.data, block.piece.bytes})
             : array_on_block(block, dtype_for(DType::UInt8), {&length, 1});
}

void* spare[16];  // the GIL guards these
size_t spares = 0;

}  // namespace

void* Transfer::operator new(size_t bytes) {
  return spares ? spare[--spares] : ::operator new(bytes);
}

void Transfer::operator delete(void* memory) {
  spares < std::size(spare) ? void(spare[spares++] = memory) : ::operator delete(memory);
}

nb::object layout_in(const Envelope& envelope) {
  Layout layout;
  decode(envelope, layout);
  return nb::make_tuple(layout.dtype, tuple_from(layout.shape), name_of(layout.kind));
}

void Transfer::read(const Communicator& comm, PyObject* const* arguments) {
  const Method::Transfer kind = method->transfer;
  const auto next_if = [&](bool has) { return nb::handle(has ? *arguments++ : Py_None); };
  const bool has_x = kind == Send || kind == Sendrecv || kind == SendObject;
  const nb::handle given = next_if(has_x), dst = next_if(has_x);
  const nb::handle src = next_if(kind != Send && kind != SendObject), given_tag = next_if(true);
  out = nb::borrow(next_if(kind == Recv || kind == Sendrecv));
  if (kind == Probe) waits = as_flag(next_if(true), "wait");

  const int to = dst.is_none() ? 0 : as_rank(dst, comm.size, "dst");
  const bool is_any = !PyLong_CheckExact(src.ptr()) && !src.is_none() && src.is(any_source.get());
  const int from = is_any || src.is_none() ? kAnySource : as_rank(src, comm.size, "src");
  nb::object big_tag;
  const int64_t tag =
      as_tag(given_tag, dst.is_none() && kind != Send && kind != SendObject, big_tag);
  if (!dst.is_none()) prepare_send(comm, given, to, tag, big_tag);
  if (!src.is_none()) prepare_receive(from, tag, out);
  if (receives && !receive.fills && may_use_gpus()) need_background(comm);
}

void Transfer::need_background(const Communicator& comm) {
  PyObject* const arrays[] = {source.on_gpu() ? x.ptr() : nullptr, out.ptr()};
  if (!background) background = background_of(comm, nb::none(), arrays);
}

void Transfer::prepare_send(const Communicator& comm, nb::handle given, int dst, int64_t tag,
                            nb::handle big_tag) {
  static Name rendezvous("_rendezvous"), request_to_send("request_to_send");
  Envelope& envelope = send.envelope;
  x = nb::borrow(given);
  outgoing.next();
  if (method && method->transfer == SendObject) {
    envelope.content = Content::Object;
    kept = add_parts(outgoing, dumps(given));
  } else {
    source.read(given, Buffer::Use::Move, name_x);
    source.encode(envelope.description);
    if (source.on_gpu()) {
      envelope.content = Content::Request;
      need_background(comm);
      const nb::object parts = request_to_send(rendezvous(comm.self()), source.owner,
                                               name_of(source.kind), dst, background);
      kept = add_parts(outgoing, parts[0]);
      sent = parts[1], once_posted = parts[2];
    } else {
      outgoing.add(source);
    }
  }
  if (big_tag) put_data(envelope.description, big_tag);
  envelope.tag = tag, envelope.bytes = outgoing[0].bytes;
  send.peer = dst, send.data = outgoing[0];
  sends = true;
}

void Transfer::prepare_receive(int src, int64_t tag, nb::handle given) {
  const Method::Transfer kind = method ? method->transfer : Recv;
  receive.kind = kind == Probe ? Operation::Kind::Probe : Operation::Kind::Receive;
  receive.peer = src, this->tag = receive.envelope.tag = tag;
  receive.takes_objects = kind == RecvObject;
  receives = true;
  out = nb::borrow(given);
  if (given.is_none()) return;
  // What is wrong with `out` is said once the message has come, so that the sender goes on.
  receive.expected.assign(1, '\xff');  // begins no form
  try {
    target.read(given, Buffer::Use::MoveInto, name_out);
  } catch (nb::python_error& error) {
    if (is_interruption(error.value())) throw;
    return;
  }
  if (target.unfit(target) != Unfit::No) return;
  receive.expected.clear();
  target.encode_form(receive.expected);
  if (target.on_gpu() || target.is_indirect) return;
  receive.data = incoming.next().add(target)[0];
  receive.fills = !(sends && target.may_overlap(source));
}

void Transfer::send_elements(int dst, int64_t tag, uint32_t type, Mode mode) {
  static uint64_t receipts = 0;
  Envelope& envelope = send.envelope;
  send.peer = dst, send.data = outgoing[0];
  envelope.content = Content::Elements, envelope.tag = tag, envelope.bytes = send.data.bytes;
  put_number(envelope.description, envelope.bytes ? type : 0);
  sends = is_patient = true;
  if (mode == Mode::Synchronous) {
    put_number(envelope.description, receipts);
    incoming.next();
    receive_elements(Operation::Kind::Receive, dst, kFirstReceiptTag - receipts++, 0);
    awaits_receipt = true;
  }
  lingers = mode == Mode::Buffered;
  send.is_eager = lingers && envelope.bytes <= kEagerBytes;
  if (lingers && !send.is_eager) {
    kept = checked(PyBytes_FromStringAndSize(nullptr, envelope.bytes));
    send.data.read(PyBytes_AS_STRING(kept.ptr()));
    send.data = {PyBytes_AS_STRING(kept.ptr()), envelope.bytes, nullptr, 0, kept.ptr()};
  }
}

void Transfer::receive_elements(Operation::Kind kind, int src, int64_t tag, uint32_t type) {
  receive.kind = kind, receive.peer = src, this->tag = receive.envelope.tag = tag;
  receives = is_patient = receive.takes_any = true;
  if (incoming.empty()) return;
  receive.data = incoming[0], receive.fills = true;
  if (type) put_number(receive.expected, type);
}

int64_t Transfer::receipt_due() const {
  if (!receive.takes_any || receive.kind != Operation::Kind::Receive) return 0;
  std::string_view text = receive.envelope.description;
  if (text.size() < 2 || receive.outcome != Outcome::Done) return 0;
  take_number(text);
  return text.empty() ? 0 : kFirstReceiptTag - static_cast<int64_t>(take_number(text));
}

bool Transfer::needs_gpu() const {
  return sent || (receives && receive.kind == Operation::Kind::Receive &&
                  receive.outcome == Outcome::Done && receive.envelope.content == Content::Request);
}

nb::object Transfer::result(Request& request) {
  static Imported probed("distops.comm.probed", "Probed");
  if (send.outcome == Outcome::NoMemory)
    complain("no_room_for_message", send.envelope.bytes, false);
  if (!receives || awaits_receipt) return out ? out : nb::none();
  if (receive.outcome == Outcome::NoMemory) {
    complain("no_room_for_message", receive.envelope.bytes, true);
  }
  if (receive.outcome == Outcome::Unfit) refuse_message();
  if (request.is_future || receive.kind == Operation::Kind::Probe || receive.takes_any) {
    request.source = nb::int_(receive.peer), request.tag = tag_in(receive.envelope);
    request.bytes = receive.envelope.bytes;
  }
  if (receive.takes_any) return received_elements();
  if (receive.kind == Operation::Kind::Receive) return received();
  if (receive.envelope.content == Content::Object ||
      receive.envelope.content == Content::Elements) {
    return probed(request.source, request.tag, nb::none(), nb::none());
  }
  const nb::object layout = layout_in(receive.envelope);
  return probed(request.source, request.tag, nb::object(layout[1]), nb::object(layout[0]));
}

nb::object Transfer::received_elements() {
  if (receive.fills || receive.kind == Operation::Kind::Probe) return nb::none();
  std::string_view text = receive.envelope.description;
  const uint64_t type = take_number(text);
  if (incoming.empty()) return nb::make_tuple(bytes_in(receive.block), type);
  invoke(judge, datatype, incoming[0].bytes, receive.envelope.bytes, type, receive.peer);
  PythonCaller caller;
  if (receive.data.bytes > kLongWorkBytes) caller.before_long_work();
  receive.data.write(receive.block.piece.data);
  return nb::none();
}

nb::object Transfer::received() {
  const Piece& data = receive.block.piece;
  if (receive.envelope.content == Content::Request) return bytes_from({data.data, data.bytes});
  if (receive.envelope.content == Content::Object) return loads(bytes_in(receive.block));
  if (out.is_none()) {
    Buffer fresh;
    decode(receive.envelope, fresh);
    if (data.bytes >= memory::kLargeBytes) {
      fresh.owner = array_on_block(receive.block, fresh.dtype, fresh.shape);
    } else {
      fresh.allocate();
      std::memcpy(fresh.data, data.data, data.bytes);
    }
    return fresh.in_kind();
  }
  if (target.is_indirect) {
    copy_array(target.owner, array_on_block(receive.block, target.dtype, target.shape));
  } else if (!receive.fills) {  // only now, since `out` is what was sent
    PythonCaller caller;
    if (data.bytes > kLongWorkBytes) caller.before_long_work();
    receive.data.write(data.data);
  }
  if (target.kind == Kind::Tensor) mark_written(out);
  return out;
}

void Transfer::refuse_message() {
  const bool is_object = receive.envelope.content == Content::Object;
  if (is_object != receive.takes_objects) complain("wrong_content", receive.peer, is_object);
  try {
    Layout layout;
    decode(receive.envelope, layout);
    Buffer view;
    view.read(out, Buffer::Use::MoveInto, name_out);
    view.check_fits(layout, out, name_out);
  } catch (nb::python_error& error) {
    if (is_interruption(error.value())) throw;
    complain("message_is_kept", error.value());
  }
  complain("out_has_changed");
}

void Transfer::watch(int change) {
  if (watchers == 0) since = coarse_seconds();
  watchers += change;
}

}  // namespace distops::python
