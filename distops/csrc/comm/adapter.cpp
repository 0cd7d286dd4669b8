#include "comm/adapter.h"

#include <thread>

#include "float_mode.h"
#include "shm/transport.h"
#include "transport/futex.h"

namespace distops::python {
namespace {

// A reduction of any length needs no more scratch than this.
constexpr size_t kWindowBytes = 8 << 20;

// Every caller of a transport in this folder is one.
void hold_gil(Caller& caller) { static_cast<PythonCaller&>(caller).hold_gil(); }

size_t total_of(std::span<const Piece> pieces) {
  size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += piece.bytes;
  return bytes;
}

nb::list counts_of(std::span<const Piece> pieces) {
  nb::list counts;
  for (const Piece& piece : pieces) counts.append(piece.bytes);
  return counts;
}

nb::object new_row(DType dtype, size_t bytes) {
  const npy_intp length = bytes / itemsize(dtype);
  auto* const descr = reinterpret_cast<PyArray_Descr*>(dtype_for(dtype).ptr());
  return checked(new_array(descr, {&length, 1}).release().ptr());
}

// One array on the pieces, if they lie in a row. It keeps their memory alive, since a call that MPI
// cannot cancel may outlast the caller.
nb::object row_on(std::span<const Piece> pieces, DType dtype) {
  const Piece* first = nullptr;
  size_t bytes = 0;
  for (const Piece& piece : pieces) {
    if (piece.bytes == 0) continue;
    if (!first) first = &piece;
    if (!piece.owner || piece.owner != first->owner || piece.data != first->data + bytes) return {};
    bytes += piece.bytes;
  }
  if (!first) return {};
  const npy_intp length = bytes / itemsize(dtype);
  return array_on(dtype_for(dtype), {&length, 1}, nullptr, first->data,
                  static_cast<PyObject*>(first->owner));
}

nb::object packed(std::span<const Piece> pieces, DType dtype, bool must_copy = false) {
  if (nb::object row = must_copy ? nb::object() : row_on(pieces, dtype)) return row;
  nb::object row = new_row(dtype, total_of(pieces));
  char* at = data_of(row);
  for (const Piece& piece : pieces) piece.read(std::exchange(at, at + piece.bytes));
  return row;
}

// An array for an engine to fill, whose contents `unpack` puts in the pieces.
struct Room {
  Room() = default;
  Room(std::span<const Piece> pieces, DType dtype)
      : array(row_on(pieces, dtype)), is_apart(!array) {
    if (is_apart) array = new_row(dtype, total_of(pieces));
  }
  void unpack(std::span<const Piece> pieces) const {
    const char* at = data_of(array);
    for (size_t i = 0; is_apart && i < pieces.size(); at += pieces[i++].bytes) pieces[i].write(at);
  }
  nb::object array;
  bool is_apart = false;
};

// For a rank that has no peer, as an engine's may be.
class Alone : public Transport {
 public:
  Status allreduce(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  Status scan(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  Status reduce_scatter(Exchange& it, Caller& caller) override { return copy(it, caller); }
  Status allgather(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  Status alltoall(Exchange& exchange, Caller& caller) override { return copy(exchange, caller); }
  // The matcher delivers a rank's messages to itself.
  Progress try_send(int, const Envelope&, const Piece&, bool, Caller&) override { return {}; }
  Progress probe(int, Envelope&, Caller&) override { return {}; }
  Progress try_recv(int, const Piece&, Caller&) override { return {}; }
  void wait(FunctionRef<bool()> ready, bool, Caller& caller) override {
    caller.before_long_work();
    if (!ready()) std::this_thread::sleep_for(kTick / 20);
  }
  bool enter(const CallName&, bool) override { return true; }
  bool may_have_messages() override { return false; }

 private:
  static Status copy(Exchange& exchange, Caller& caller) {
    if (exchange.meanwhile) exchange.meanwhile();
    const Status status = exchange.verdict({nullptr, 0, 0, exchange.header}, 1);
    if (status != Status::Ok || exchange.exclusive) return status;
    if (exchange.header.bytes > kLongWorkBytes) caller.before_long_work();
    exchange.targets[0].fill_from(exchange.sources[0]);
    return status;
  }
};

class Adapter final : public Transport {
 public:
  Adapter(nb::handle transport, int rank, int size)
      : transport_(transport),
        rank_(rank),
        size_(size),
        short_bytes_(nb::cast<size_t>(transport.attr("short_bytes"))),
        peers_(size) {}

  Status allreduce(Exchange& it, Caller& caller) override {
    return run(Collective::Allreduce, it, caller);
  }
  Status scan(Exchange& it, Caller& caller) override { return run(Collective::Scan, it, caller); }
  Status reduce_scatter(Exchange& it, Caller& caller) override {
    return run(Collective::ReduceScatter, it, caller);
  }
  Status allgather(Exchange& it, Caller& caller) override {
    return run(Collective::Allgather, it, caller);
  }
  Status alltoall(Exchange& it, Caller& caller) override {
    return run(Collective::Alltoall, it, caller);
  }

  Progress try_send(int rank, const Envelope& envelope, const Piece& data, bool,
                    Caller& caller) override {
    static Name try_send("try_send");
    hold_gil(caller);
    Peer& peer = peers_[rank];
    if (!peer.data) {
      const Head head{envelope.tag, envelope.bytes, static_cast<uint64_t>(envelope.content)};
      peer.envelope = bytes_from(std::string(reinterpret_cast<const char*>(&head), sizeof(head)) +
                                 envelope.description);
      peer.data = packed({&data, 1}, DType::UInt8, data.bytes <= kEagerBytes);
    }
    const Progress progress =
        progress_of(try_send(transport_, rank, peer.envelope, peer.data), peer.unsent);
    if (progress == Progress::Done) peer.data.reset();
    return progress;
  }

  Progress probe(int rank, Envelope& envelope, Caller& caller) override {
    static Name probe("probe");
    hold_gil(caller);
    const nb::object bytes = probe(transport_, rank);
    if (bytes.is_none()) return Progress::None;
    Head head{};
    text_of(bytes).copy(reinterpret_cast<char*>(&head), sizeof(head));
    envelope = {head.tag, head.bytes, static_cast<Envelope::Content>(head.content),
                std::string(text_of(bytes).substr(sizeof(head)))};
    return Progress::Done;
  }

  Progress try_recv(int rank, const Piece& data, Caller& caller) override {
    static Name try_recv("try_recv");
    hold_gil(caller);
    Room& room = peers_[rank].room;
    if (!room.array) room = Room({&data, 1}, DType::UInt8);
    const Progress progress =
        progress_of(try_recv(transport_, rank, room.array), peers_[rank].unreceived);
    if (progress == Progress::Done) std::exchange(room, {}).unpack({&data, 1});
    return progress;
  }

  Block allocate(size_t bytes, Caller& caller) override {
    Block block = Transport::allocate(bytes, caller);
    hold_gil(caller);
    // An array that shares the memory can outlive the block, which needs the GIL to let go of it.
    PyObject* const keeper = keeper_of(block.memory).release().ptr();
    block.piece.owner = keeper;
    block.memory = {block.piece.data, [keeper](char*) {
                      const nb::gil_scoped_acquire gil;
                      Py_DECREF(keeper);
                    }};
    return block;
  }

  // MPI moves data only while it is asked, so sleeps begin late and stay short.
  void wait(FunctionRef<bool()> ready, bool spins, Caller& caller) override {
    const Clock::time_point start = Clock::now();
    if (spins) quiet_since_ = start;
    for (Clock::time_point now = start; now - start < kTick && !ready(); now = Clock::now()) {
      const Clock::duration quiet = now - quiet_since_.load();
      caller.before_long_work();
      if (quiet < kTick / 2) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(quiet / 50, kTick / 2));
      }
    }
  }

  bool enter(const CallName&, bool) override { return true; }

 private:
  struct Head {
    int64_t tag;
    uint64_t bytes, content;
  };
  struct Peer {
    nb::object envelope, data;          // of the message on its way there
    Room room;                          // for the message on its way here
    size_t unsent = 0, unreceived = 0;  // parts of those
  };

  static Progress progress_of(nb::handle parts_left, size_t& known) {
    const size_t before = std::exchange(known, nb::cast<size_t>(parts_left));
    return !known ? Progress::Done : known < before ? Progress::Some : Progress::None;
  }

  Status run(Collective collective, Exchange& exchange, Caller& caller) {
    static Name share_records("exchange");
    hold_gil(caller);
    if (exchange.meanwhile) std::exchange(exchange.meanwhile, {})();
    // Short data travels with the header, in lanes of the longest piece's length.
    const size_t lanes = exchange.sources.size(), stride = sizeof(Header) + short_bytes_;
    const auto is_short = [&](const Header& header) {
      return header.bytes * lanes <= short_bytes_;
    };
    const nb::object record = checked(PyBytes_FromStringAndSize(nullptr, stride));
    char* const own = PyBytes_AS_STRING(record.ptr());
    std::memset(own, 0, stride);
    std::memcpy(own, &exchange.header, sizeof(Header));
    for (size_t lane = 0; is_short(exchange.header) && lane < lanes; ++lane) {
      exchange.sources[lane].read(own + sizeof(Header) + lane * exchange.header.bytes);
    }
    const nb::object records = share_records(transport_, record);
    const Headers headers{text_of(records).data(), stride, rank_, exchange.header};
    if (Status status = exchange.verdict(headers, size_); status != Status::Ok) return status;

    SmallVector<const char*, 8> pieces;
    for (int rank = 0; rank < size_ && is_short(headers[rank]); ++rank) {
      pieces.push_back(headers.first + rank * stride + sizeof(Header) +
                       (lanes > 1) * rank_ * headers[rank].bytes);
    }
    if (pieces.size() < static_cast<size_t>(size_)) {
      move_data(collective, exchange, headers);
    } else if (exchange.fold) {
      fold(collective == Collective::Scan ? rank_ + !exchange.exclusive : size_, exchange, pieces);
    } else {
      for (int rank = 0; rank < size_; ++rank) exchange.targets[rank].write(pieces[rank]);
    }
    return Status::Ok;
  }

  static void fold(int ranks, const Exchange& exchange, std::span<const char*> pieces) {
    if (ranks == 0) return;
    const Piece& target = exchange.targets[0];
    const size_t stride = round_up(target.bytes, 16);  // a record aligns nothing
    for (int rank = 0; rank < ranks; ++rank) {
      pieces[rank] =
          static_cast<char*>(std::memcpy(scratch() + rank * stride, pieces[rank], target.bytes));
    }
    const StandardFloatMode mode;
    exchange.fold(pieces.data(), ranks, scratch(), nullptr, target.bytes);
    target.write(scratch());
  }

  void move_data(Collective collective, Exchange exchange, const Headers& headers) {
    const auto move = [&](std::span<const Piece> sources, std::span<const Piece> targets) {
      const Room room(targets, exchange.dtype);
      call_engine(transport_, collective, exchange,
                  packed(sources, exchange.dtype, exchange.in_place), room.array);
      if (!exchange.exclusive || rank_) room.unpack(targets);
    };
    if (collective <= Collective::Scan) {
      for (size_t at = 0; at < exchange.header.bytes; at += kWindowBytes) {
        const Piece source = exchange.sources[0].part({at, kWindowBytes});
        const Piece target = exchange.targets[0].part({at, kWindowBytes});
        move({&source, 1}, {&target, 1});
      }
    } else if (exchange.sender == rank_ && collective == Collective::Allgather &&
               total_of(exchange.targets) == 0) {
      // An engine's broadcast has a target on its root too.
      SmallVector<Piece, 8> own(size_);
      own[rank_].bytes = headers[rank_].bytes;
      exchange.targets = own;
      const nb::object data = packed(exchange.sources, exchange.dtype);
      call_engine(transport_, collective, exchange, data, data);
    } else {
      move(exchange.sources, exchange.targets);
    }
  }

  const nb::handle transport_;
  const int rank_, size_;
  const size_t short_bytes_;
  std::vector<Peer> peers_;
  std::atomic<Clock::time_point> quiet_since_;
};

}  // namespace

std::unique_ptr<Transport> native_transport(nb::handle transport, int rank, int size) {
  static Name channel_of("channel");
  const nb::object channel = channel_of.of(transport);
  if (!channel.is_none()) {
    return std::make_unique<shm::SharedMemory>(nb::cast<shm::Channel&>(channel));
  }
  if (!nb::hasattr(transport, "exchange")) return std::make_unique<Alone>();
  return std::make_unique<Adapter>(transport, rank, size);
}

void call_engine(nb::handle engine, Collective collective, const Exchange& exchange, nb::handle src,
                 nb::handle dst) {
  static Name allreduce("allreduce"), scan("scan"), reduce_scatter("reduce_scatter"),
      allgather("allgather"), alltoall("alltoall");
  const auto rank_or_none = [](int rank) { return rank < 0 ? nb::none() : nb::cast(rank); };
  switch (collective) {
    case Collective::Allreduce:
      allreduce(engine, src, dst, operation_for(exchange.op));
      break;
    case Collective::Scan:
      scan(engine, src, dst, operation_for(exchange.op), exchange.exclusive);
      break;
    case Collective::ReduceScatter:
      reduce_scatter(engine, src, dst, operation_for(exchange.op), counts_of(exchange.sources));
      break;
    case Collective::Allgather:
      allgather(engine, src, dst, counts_of(exchange.targets), rank_or_none(exchange.sender),
                rank_or_none(exchange.receiver));
      break;
    case Collective::Alltoall:
      alltoall(engine, src, counts_of(exchange.sources), dst, counts_of(exchange.targets));
  }
}

nb::handle operation_for(ReduceOp op) {
  static Imported by_number("distops.enums", "REDUCTIONS");
  return PyTuple_GET_ITEM(by_number.get().ptr(), static_cast<int>(op));
}

}  // namespace distops::python
