// The message that opens every collective: the headers of a row of ranks, and their data if it is
// short. Neighbours with equal headers share a run, and in a reduction their data is folded. So
// where all ranks agree, the message does not grow with the job.
#pragma once

#include <optional>

#include "net/reduction.h"

namespace distops::net {

struct Run {
  enum class Data : uint32_t { Absent, Each, Folded };

  Header header;
  uint32_t ranks;
  Data data : 2;
  uint32_t each : 30;  // bytes of one rank's, or of their fold

  size_t data_bytes() const { return data == Data::Each ? size_t{each} * ranks : each; }
  char* payload() { return reinterpret_cast<char*>(this + 1); }
  const char* payload() const { return reinterpret_cast<const char*>(this + 1); }
  // With room for the next run to be aligned.
  size_t bytes() const { return sizeof(Run) + round_up(data_bytes(), alignof(Run)); }
  const Run* next() const {
    return reinterpret_cast<const Run*>(reinterpret_cast<const char*>(this) + bytes());
  }
};

// The number of runs, and then the runs.
class Summary {
 public:
  static constexpr size_t capacity(size_t most_data, int ranks) {
    return sizeof(uint64_t) + most_data + (sizeof(Run) + alignof(Run)) * ranks;
  }

  explicit Summary(const char* memory) : memory_(memory) {}

  const char* memory() const { return memory_; }
  uint64_t runs() const { return *reinterpret_cast<const uint64_t*>(memory_); }
  const Run& first() const { return *reinterpret_cast<const Run*>(memory_ + sizeof(uint64_t)); }

  template <class Visit>
  void for_each(Visit visit) const {
    const Run* run = &first();
    for (uint64_t left = runs(); left--; run = run->next()) visit(*run);
  }
  size_t bytes() const {
    size_t total = sizeof(uint64_t);
    for_each([&](const Run& run) { total += run.bytes(); });
    return total;
  }
  // Whether it holds the whole result, or all that is needed to make it.
  bool is_complete() const {
    bool has_each = true;
    for_each([&](const Run& run) { has_each &= run.data == Run::Data::Each; });
    return has_each || (runs() == 1 && first().data == Run::Data::Folded);
  }

 private:
  const char* memory_;
};

// Joins summaries. Data past `most_data` is left out, which all ranks then see alike.
class SummaryWriter {
 public:
  // `reduction` folds the runs that have this rank's `own` header.
  SummaryWriter(char* memory, size_t most_data, const Header& own, const Reduction* reduction)
      : memory_(memory), room_(most_data), own_(own), reduction_(reduction) {
    runs() = 0;
  }

  // The caller fills in the data.
  Run& begin_run(const Run& like) {
    char* const at = last_ ? reinterpret_cast<char*>(last_) + last_->bytes() : memory_ + 8;
    ++runs();
    last_ = new (at) Run(like);
    const size_t bytes = like.data_bytes();
    room_ -= bytes;
    std::memset(last_->payload() + bytes, 0, like.bytes() - sizeof(Run) - bytes);
    return *last_;
  }

  void add(Summary summary) {
    summary.for_each([this](const Run& run) { add(run); });
  }

  // Call it after the last `add`.
  void finish() {
    if (uncopied_)
      std::memcpy(last_->payload(), std::exchange(uncopied_, nullptr), last_->data_bytes());
  }

 private:
  uint64_t& runs() { return *reinterpret_cast<uint64_t*>(memory_); }

  void add(const Run& run) {
    const bool is_alike =
        last_ && last_->header == run.header && last_->data == run.data && last_->each == run.each;
    const size_t bytes = run.data_bytes();
    if (is_alike && run.data == Run::Data::Folded && reduction_ && run.header == own_) {
      const char* const operands[] = {uncopied_ ? uncopied_ : last_->payload(), run.payload()};
      uncopied_ = nullptr;
      reduction_->apply(operands, 2, last_->payload(), bytes);
      last_->ranks += run.ranks;
    } else if (bytes > room_) {
      add(Run{run.header, run.ranks, Run::Data::Absent, 0});
    } else if (is_alike && run.data != Run::Data::Folded) {
      char* const end = last_->payload() + last_->data_bytes();
      std::memcpy(end, run.payload(), bytes);
      last_->ranks += run.ranks, room_ -= bytes;
      std::memset(end + bytes, 0, last_->bytes() - sizeof(Run) - last_->data_bytes());
    } else {
      finish();
      begin_run(run);
      uncopied_ = run.payload();
      if (run.data != Run::Data::Folded) finish();
    }
  }

  char* const memory_;
  size_t room_;
  const Header& own_;
  const Reduction* const reduction_;
  Run* last_ = nullptr;
  const char* uncopied_ = nullptr;  // its data, which a fold can read where it lies
};

}  // namespace distops::net
