// Ranks as threads of one process, where ThreadSanitizer can watch them.
#pragma once

#include <climits>
#include <functional>
#include <random>

#include "shm/transport.h"

namespace distops::checks {

using namespace shm;

struct Patient final : Caller {
  void before_long_work() override {}
  bool wants_to_stop() override { return false; }
};

void require(bool holds, const char* what);

void on_threads(int count, const std::function<void(int)>& work);
void on_ranks(int size, const std::function<void(Channel&)>& work);
void barrier(Channel& channel);

// How many more reads of a peer's private memory the system allows. `on_ranks` lifts the limit.
inline std::atomic<int> reads_allowed;

// Lets the peers run ahead, and fall asleep.
void sometimes_pause(std::mt19937& random);

// Words that differ by seed and by position.
using Values = std::vector<uint32_t>;
Values values_of(uint32_t seed, size_t count);

// Bytes for a transport, either in a row or with a gap after every few.
class Array {
 public:
  Array(size_t bytes, bool has_gaps);
  Array(const Array&) = delete;

  const Piece& piece() const { return piece_; }

 private:
  std::vector<char> memory_;
  Scattered scattered_;
  Piece piece_;
};

void fill(const Piece& piece, const Values& values);
// Whether the piece is the start of `values`.
bool holds(const Piece& piece, const uint32_t* values);

// The subjects, each in the file of its name.
void collectives();
void failures();
void groups();
void messages();
void pieces();

}  // namespace distops::checks
