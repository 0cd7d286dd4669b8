#include "comm/call.h"

#include <array>

#include "comm/adapter.h"
#include "comm/blobs.h"
#include "comm/encoding.h"
#include "comm/interruption.h"

namespace distops::python {
namespace {

constexpr uint64_t kRefusal = 1, kDescriptions = 2;  // signatures that no call has

Imported describe("distops.comm.mismatch", "describe");
Imported in_step("distops.comm.mismatch", "in_step");
Imported raise_mismatch("distops.comm.mismatch", "raise_mismatch");

}  // namespace

Call::Call(Communicator& comm, const Method& method, PyObject* const* arguments, bool is_composite)
    : comm(comm),
      rank(comm.rank),
      size(comm.size),
      method_(method),
      arguments_(arguments),
      link_(comm.open().get()),
      is_composite_(is_composite),
      number_(comm.calls++),
      signature_(Signature(method.signature).add(number_)) {
  if (!link_->transport->enter(method.call_name, true)) Counted(comm.link)->raise_failure();
  comm.call = this;
  caller.transport = link_->python;
}

nb::object Call::run(FunctionRef<nb::object()> body) {
  nb::object error;
  try {
    nb::object result = body();
    if (gpu_arrays_) leave_gpu(true);
    return result;
  } catch (...) {
    caller.hold_gil();
    error = caught();
  }
  if (peers_wait_) is_interruption(error) ? abort() : refuse(error);
  leave_gpu(false);
  raise_again(error);
}

void Call::set_facts(nb::object facts) {
  signature_ =
      Signature(method_.signature).add(number_).add(extra_).add(text_of(marshalled(facts)));
  facts_ = std::move(facts);
}

bool Call::transport(Collective collective, Exchange& exchange) {
  Status status;
  try {
    status = link_->transport->run(collective, exchange, caller);
    needs_gil_ |= status != Status::Ok;
    if (needs_gil_) caller.hold_gil();
    if (status == Status::Broken) link_->raise_failure();
  } catch (...) {
    caller.hold_gil();
    const nb::object error = caught();
    abort();
    raise_again(error);
  }
  if (status == Status::Interrupted) raise_interruption();
  if (status == Status::Disagreed && exchange.header.signature != kRefusal) disagree();
  return status == Status::Ok;
}

void Call::check_signals() {
  if (caller.wants_to_stop()) raise_interruption();
}

void Call::raise_interruption() {
  caller.hold_gil();
  comm.queue.note_interruption();
  const nb::object error = nb::borrow(nb::python_error().value());
  abort();
  raise_again(error);
}

bool Call::exchange(Collective collective, Exchange& exchange, const Pieces& sources,
                    const Pieces& targets, const Layout* like) {
  exchange.sources = sources, exchange.targets = targets;
  exchange.header.bytes = sources.longest();
  if (!like || !like->on_gpu()) return transport(collective, exchange);
  exchange_on_gpu(collective, exchange, sources, targets, *like);
  return true;
}

// The ranks agree on the host, so the mismatch check never waits for a stream.
void Call::exchange_on_gpu(Collective collective, Exchange& exchange, const Pieces& sources,
                           const Pieces& targets, const Layout& like) {
  static Name join("join"), room_for("room_for"), spread("spread"), engine("engine"),
      channel_name("channel"), end_turn("end_turn");
  place(like.kind);
  const auto listed = [](const Pieces& pieces) {
    nb::list arrays;
    for (const nb::object& array : pieces.gpu_arrays()) arrays.append(array);
    return arrays;
  };
  const nb::object src = sources.is_one_contiguous_gpu_array() && !exchange.in_place
                             ? sources.gpu_arrays()[0]
                             : join(placement_, listed(sources), like.dtype);
  const bool is_direct = targets.is_one_contiguous_gpu_array();
  const nb::object dst =
      is_direct ? targets.gpu_arrays()[0] : room_for(placement_, listed(targets), like.dtype);
  SmallVector<int, 8> devices(size);
  share(Signature().add(exchange.header.signature), &device_, devices.data(), sizeof(device_));
  try {
    const nb::object key =
        bytes_from({reinterpret_cast<char*>(devices.data()), size * sizeof(int)});
    const nb::object mover = engine(placement_, key);
    const nb::object channel = channel_name.of(placement_);
    if (!channel.is_none())
      take_launch_turn(channel, Signature().add(exchange.header.signature).add(1));
    call_engine(mover, collective, exchange, src, dst);
    if (!channel.is_none()) end_turn(channel);
    if (!is_direct) spread(placement_, dst, listed(targets));
  } catch (...) {
    const nb::object error = caught();
    abort();
    raise_again(error);
  }
}

// A step of its own, since a ticket holds up the device's other launches until all ranks have one.
void Call::take_launch_turn(nb::handle channel, Signature signature) {
  static Name draw("draw"), take_turn("take_turn");
  using Stamp = std::array<unsigned char, 16>;
  const nb::object own = draw(channel);
  if (text_of(own).size() != sizeof(Stamp)) throw std::logic_error("a stamp has another length");
  SmallVector<Stamp, 8> all(size);
  share(signature, text_of(own).data(), all.data(), sizeof(Stamp));
  const Stamp& greatest = *std::ranges::max_element(all);
  take_turn(channel, bytes_from({reinterpret_cast<const char*>(greatest.data()), sizeof(Stamp)}));
}

void Call::agree(Signature signature) { share(signature, nullptr, nullptr, 0); }

void Call::share(Signature signature, const void* own, void* all, size_t bytes, uint64_t expects,
                 FunctionRef<bool(const Headers&)> settle) {
  const Piece source{static_cast<char*>(const_cast<void*>(own)), bytes};
  SmallVector<Piece, 8> targets;
  targets.reserve(size);
  for (int from = 0; from < size; ++from) {
    targets.emplace_back(static_cast<char*>(all) + from * bytes, bytes);
  }
  Exchange exchange{.header = {signature.value(), bytes, expects},
                    .sources = {&source, 1},
                    .targets = targets,
                    .settle = settle};
  transport(Collective::Allgather, exchange);
}

void Call::disagree() {
  raise_mismatch(describe_calls(nb::none()));
  throw std::logic_error("a mismatch raised no error");
}

// Takes part as a rank with bad arguments, so that the peers are not left waiting.
void Call::refuse(nb::handle error) {
  static Imported ours("distops.errors", "DistopsError");
  const Piece nothing;
  const SmallVector<Piece, 8> targets(size);
  Exchange exchange{.header = {kRefusal}, .sources = {&nothing, 1}, .targets = targets};
  try {
    transport(Collective::Allgather, exchange);
    describe_calls(error);
  } catch (nb::python_error& failure) {
    // This rank's own error says more than a broken transport.
    if (!failure.matches(ours.get())) throw;
  }
}

// Only after a disagreement do the ranks tell each other their calls and source lines.
nb::list Call::describe_calls(nb::handle error) {
  peers_wait_ = false;
  try {
    nb::dict arguments;
    for (size_t at = 0; arguments_ && at < method_.parameters.size(); ++at) {
      arguments[method_.parameters[at]] = nb::handle(arguments_[at]);
    }
    if (shown_root >= 0) arguments["root"] = shown_root;
    if (explain && error.is_none()) facts_ = explain();
    const nb::object own = describe(method_.name, arguments, facts_ ? facts_ : nb::none(), error);
    const nb::list all =
        share_data(*this, Signature().add(kDescriptions), nb::make_tuple(number_, own));
    return nb::borrow<nb::list>(in_step(link_->python, all));
  } catch (...) {
    const nb::object failure = caught();
    abort();
    raise_again(failure);
  }
}

void Call::abort() {
  peers_wait_ = false;
  link_->abort();
}

void Call::note_gpu_array(const Buffer& buffer, Label label) {
  if (!gpu_arrays_) gpu_arrays_ = nb::list(), gpu_kind_ = buffer.kind;
  // Beside tensors the work goes on PyTorch's stream, so that PyTorch allocates their results.
  if (buffer.kind == Kind::CudaTensor) gpu_kind_ = buffer.kind;
  if (device_ < 0) device_ = buffer.device, first_gpu_array_ = label();
  if (buffer.device != device_) {
    complain("two_gpus", label(), buffer.device, first_gpu_array_, device_);
  }
  nb::borrow<nb::list>(gpu_arrays_).append(nb::make_tuple(buffer.owner, name_of(buffer.kind)));
}

void Call::place(Kind kind) {
  static Imported placement("distops.transport.gpu.placement", "Placement");
  static Name gpus("_gpus"), transport("transport"), device("device");
  if (placement_) return;
  if (!gpu_arrays_) gpu_arrays_ = nb::list(), gpu_kind_ = kind;
  placement_ = placement(transport(gpus.of(comm.self())), name_of(gpu_kind_), device_, gpu_arrays_,
                         hint ? hint : nb::none());
  device_ = nb::cast<int>(device.of(placement_));
}

void Call::leave_gpu(bool has_succeeded) {
  static Name leave("leave");
  gpu_arrays_.reset();
  device_ = -1, hint = {};
  if (const nb::object placement = std::move(placement_)) leave(placement, has_succeeded);
}

}  // namespace distops::python
