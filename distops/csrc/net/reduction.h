// A reduction whose operands may be folded in parts: first within each host, and then between them.
#pragma once

#include <optional>

#include "float_mode.h"
#include "transport/transport.h"

namespace distops::net {

class Reduction {
 public:
  // Folds the operands as they are, so all of an element's must meet in one place.
  explicit Reduction(Fold fold) : fold_(fold) {}

  // Nothing if parts would change the result, other than by rounding a float sum where that is
  // allowed.
  static std::optional<Reduction> in_parts(const Exchange& exchange, int ranks, bool may_round) {
    const DType dtype = exchange.dtype;
    const ReduceOp op = exchange.op;
    const bool is_float = dtype >= DType::Float16;
    if (ranks == 1 || op == (is_float ? ReduceOp::Prod : ReduceOp::Avg)) return std::nullopt;
    Reduction reduction(exchange.fold);
    if (!is_float || op == ReduceOp::Max || op == ReduceOp::Min) return reduction;
    if (!may_round) return std::nullopt;
    reduction.sum_ = loops().find_partial_sum(dtype, op);
    reduction.fold_ = loops().find_fold(reduction.sum_.wide, ReduceOp::Sum);
    reduction.ranks_ = ranks;
    return reduction;
  }

  Fold fold() const { return fold_; }
  // A part has this many bytes for each of an operand's.
  size_t growth() const { return sum_.widen ? 2 : 1; }
  bool takes_operands_as_they_are() const { return !sum_.widen; }

  void apply(const char* const* operands, size_t count, char* total, size_t bytes) const {
    const StandardFloatMode mode;
    fold_(operands, static_cast<int>(count), total, nullptr, bytes);
  }

  // Unless they are contiguous or need no conversion, pieces must fit scratch().
  void load(const Piece& operand, char* part) const {
    if (!sum_.widen) return operand.read(part);
    const StandardFloatMode mode;
    sum_.widen(operand.view(), part, operand.bytes);
  }
  void store(const char* total, const Piece& result) const {
    if (!sum_.finish) return result.data == total ? void() : result.write(total);
    const StandardFloatMode mode;
    sum_.finish(total, result.is_contiguous() ? result.data : scratch(), result.bytes, ranks_);
    if (!result.is_contiguous()) result.write(scratch());
  }

 private:
  Fold fold_;
  PartialSum sum_;
  int ranks_ = 0;
};

}  // namespace distops::net
