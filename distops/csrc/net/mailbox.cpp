#include "net/mailbox.h"

#include "transport/memory.h"

namespace distops::net {
namespace {

struct Head {
  int64_t tag;
  uint64_t bytes;
  Envelope::Content content;
  uint32_t description_bytes;
};

constexpr size_t kShortDescription = 232;  // a longer one is a part of its own
constexpr size_t kPieceBytes = 512 << 10, kPiecesUnderWay = 4;

bool is_enclosed(size_t bytes) { return bytes <= kEagerBytes; }
size_t enclosed_description(const Head& head) {
  return head.description_bytes <= kShortDescription ? head.description_bytes : 0;
}

}  // namespace

// One direction of a pair. It has all the memory that its requests use, but for the program's.
struct Mailbox::Stream {
  enum class Stage { Idle, First, Description, Data };

  Stream(int peer, bool is_send) : peer(peer), is_send(is_send) {}
  Head& head() { return *reinterpret_cast<Head*>(first_part); }
  char* enclosed_data() { return first_part + sizeof(Head) + enclosed_description(head()); }

  const int peer;
  const bool is_send;
  Stage stage = Stage::Idle;
  Request first, long_description, pieces[kPiecesUnderWay];
  size_t posted = 0, finished = 0;  // pieces
  std::string description;
  std::unique_ptr<char, decltype(&memory::release)> staging{nullptr, memory::release};
  alignas(Head) char first_part[sizeof(Head) + kShortDescription + kEagerBytes];
};

Mailbox::Mailbox(Wire& wire, int size) : wire_(wire), streams_(size), moved_at_(size) {}

// Requests on the program's memory have ended with their transfers.
Mailbox::~Mailbox() {
  stop([](void*) { return Keeper(); });
}

Mailbox::Stream& Mailbox::stream(int peer, bool is_send) {
  std::shared_ptr<Stream>& stream = streams_[peer][is_send];
  if (!stream) stream = std::make_shared<Stream>(peer, is_send);
  return *stream;
}

void Mailbox::post(Stream& stream, Request& request, char* data, size_t bytes, void* owner) {
  request.is_send = stream.is_send, request.peer = stream.peer, request.lane = Lane::Transfers;
  request.data = data, request.bytes = bytes, request.owner = owner;
  wire_.post(request);
}

Progress Mailbox::try_send(int peer, const Envelope& envelope, const Piece& data) {
  using enum Stream::Stage;
  if (has_stopped_) return Progress::None;
  Stream& out = stream(peer, true);
  const bool begins = out.stage == Idle;
  if (begins) {
    std::memset(out.first_part, 0, sizeof(Head));
    Head& head = out.head();
    head.tag = envelope.tag, head.bytes = envelope.bytes, head.content = envelope.content;
    head.description_bytes = static_cast<uint32_t>(envelope.description.size());
    envelope.description.copy(out.first_part + sizeof(Head), enclosed_description(head));
    const size_t enclosed = is_enclosed(data.bytes) ? data.bytes : 0;
    if (enclosed) data.read(out.enclosed_data());
    post(out, out.first, out.first_part, out.enclosed_data() + enclosed - out.first_part);
    out.stage = First;
    if (head.description_bytes > kShortDescription) {
      out.description = envelope.description;
      post(out, out.long_description, out.description.data(), out.description.size());
      out.stage = Description;
    }
  }
  const Progress progress = is_enclosed(data.bytes) ? Progress::Done : move_pieces(out, data);
  if (progress != Progress::Done) return begins ? Progress::Some : progress;
  // As on shared memory, a short message for a rank that has gone is dropped.
  const auto is_over = [&](Request& request) {
    return wire_.test(request) || request.state == Request::State::Failed;
  };
  if (!is_over(out.first) || (out.stage == Description && !is_over(out.long_description)) ||
      !wire_.has_sent_all(peer)) {
    return begins ? Progress::Some : Progress::None;
  }
  out.stage = Idle, out.posted = out.finished = 0;
  return Progress::Done;
}

Progress Mailbox::probe(int peer, Envelope& envelope) {
  using enum Stream::Stage;
  if (has_stopped_ || (!streams_[peer][false] && !wire_.has_heard_from(peer)))
    return Progress::None;
  Stream& in = stream(peer, false);
  if (in.stage == Idle) {
    post(in, in.first, in.first_part, sizeof(in.first_part));
    in.stage = First;
  }
  if (in.stage == First) {
    if (!wire_.test(in.first)) return Progress::None;
    in.description.assign(in.first_part + sizeof(Head), enclosed_description(in.head()));
    if (in.head().description_bytes > kShortDescription) {
      in.description.resize(in.head().description_bytes);
      post(in, in.long_description, in.description.data(), in.description.size());
      in.stage = Description;
    }
  }
  if (in.stage == Description && !wire_.test(in.long_description)) return Progress::None;
  in.stage = Data;
  moved_at_[peer].store(coarse_seconds(), std::memory_order_relaxed);
  envelope = {in.head().tag, in.head().bytes, in.head().content, in.description};
  return Progress::Done;
}

Progress Mailbox::try_recv(int peer, const Piece& data) {
  if (has_stopped_) return Progress::None;
  Stream& in = stream(peer, false);
  if (is_enclosed(data.bytes)) {
    data.write(in.enclosed_data());
  } else if (const Progress progress = move_pieces(in, data); progress != Progress::Done) {
    return progress;
  }
  in.stage = Stream::Stage::Idle, in.posted = in.finished = 0;
  return Progress::Done;
}

Progress Mailbox::move_pieces(Stream& stream, const Piece& data) {
  const size_t count = (data.bytes + kPieceBytes - 1) / kPieceBytes, before = stream.finished;
  const bool is_staged = !wire_.may_use(data);
  if (is_staged && !stream.staging && before < count) {
    stream.staging.reset(static_cast<char*>(memory::allocate(kPiecesUnderWay * kPieceBytes)));
    if (!stream.staging) throw std::bad_alloc();
  }
  const auto piece = [&](size_t number) { return data.part({number * kPieceBytes, kPieceBytes}); };
  const auto room = [&](size_t number) {
    return stream.staging.get() + number % kPiecesUnderWay * kPieceBytes;
  };
  for (; stream.posted < std::min(count, before + kPiecesUnderWay); ++stream.posted) {
    const Piece next = piece(stream.posted);
    if (is_staged && stream.is_send) next.read(room(stream.posted));
    post(stream, stream.pieces[stream.posted % kPiecesUnderWay],
         is_staged ? room(stream.posted) : next.data, next.bytes, is_staged ? nullptr : next.owner);
  }
  for (; stream.finished < stream.posted; ++stream.finished) {
    if (!wire_.test(stream.pieces[stream.finished % kPiecesUnderWay])) break;
    if (stream.is_send) continue;
    if (is_staged) piece(stream.finished).write(room(stream.finished));
    moved_at_[stream.peer].store(coarse_seconds(), std::memory_order_relaxed);
  }
  if (stream.finished < count) return stream.finished > before ? Progress::Some : Progress::None;
  stream.staging.reset();
  return Progress::Done;
}

void Mailbox::stop(FunctionRef<Keeper(void*)> keep) {
  if (std::exchange(has_stopped_, true)) return;
  for (auto& both : streams_) {
    for (const std::shared_ptr<Stream>& stream : both) {
      if (!stream) continue;
      const auto abandon = [&](Request& request) {
        if (!request.is_unfinished()) return;
        wire_.abandon(request, request.owner ? keep(request.owner) : Keeper(stream));
      };
      abandon(stream->first), abandon(stream->long_description);
      for (Request& request : stream->pieces) abandon(request);
    }
  }
}

}  // namespace distops::net
