#include "comm/numbers.h"

#include "comm/adapter.h"
#include "float_mode.h"
#include "kernels/reducer.h"

namespace distops::python {
namespace {

constexpr size_t kWindowBytes = 256 << 10;  // of all ranks' numbers in one exchange

struct Number {
  union {
    int64_t integer;
    double real;
  };
  enum Type : uint64_t { PythonInt = 1, Int64 = 2, Float64 = 4 } type;
};

// One leaf's numbers, by rank.
struct Column {
  const Number* first;
  size_t stride;
  uint64_t types;
  bool has_out;

  const Number& operator[](int rank) const { return first[rank * stride]; }
  double real(int rank) const {
    const Number& number = (*this)[rank];
    return number.type == Number::Float64 ? number.real : static_cast<double>(number.integer);
  }
};

template <class Visit>
bool visit_columns(const NumberCall& numbers, Visit visit) {
  Call& call = numbers.call;
  Inputs& inputs = numbers.inputs;
  bool has_exchanged = false, has_out = false;
  const auto settle = [&](const Headers& headers) {
    for (int rank = 0; rank < call.size; ++rank) has_out |= headers[rank].expects;
    return true;
  };
  const size_t window = kWindowBytes / sizeof(Number) / call.size + 1;
  for (size_t at = 0; at < inputs.size();) {
    SmallVector<Number, 2> own;
    SmallVector<size_t, 2> leaves;
    for (; at < inputs.size() && own.size() < window; ++at) {
      const Buffer& x = inputs[at].buffer;
      if (inputs[at].value || !is_number(x)) continue;
      Number& number = own.emplace_back();
      std::memcpy(&number.integer, x.data, sizeof(number.integer));
      number.type = x.code == DType::Float64 ? Number::Float64
                    : x.kind == Kind::Number ? Number::PythonInt
                                             : Number::Int64;
      leaves.push_back(at);
    }
    if (own.empty()) break;
    SmallVector<Number, 16> all(own.size() * call.size);
    call.share(numbers.signature, own.data(), all.data(), own.size() * sizeof(Number),
               numbers.has_out, settle);
    has_exchanged = true;
    const StandardFloatMode mode;  // an int beyond 2**53 is rounded
    for (size_t i = 0; i < own.size(); ++i) {
      Column column{&all[i], own.size(), 0, has_out};
      for (int rank = 0; rank < call.size; ++rank) column.types |= column[rank].type;
      visit(leaves[i], column);
    }
  }
  return has_exchanged && !has_out;
}

// Python's ints become floats opposite a float. An int64 never does.
bool becomes_real(Call& call, uint64_t types, bool ints_do = false) {
  const bool is_real = types & Number::Float64 || (ints_do && types & Number::PythonInt);
  if (is_real && types & Number::Int64) call.disagree();
  return is_real;
}

// An array whose elements are at `values`.
nb::object wrap(Kind kind, bool is_real, const Number* values, std::optional<int> length = {}) {
  if (kind == Kind::Number && !length) {
    return checked(is_real ? PyFloat_FromDouble(values->real) : PyLong_FromLong(values->integer));
  }
  Buffer result;
  result.set_dtype(is_real ? DType::Float64 : DType::Int64);
  result.kind = kind;
  if (length) result.shape.push_back(*length);
  result.allocate();
  for (int i = 0; i < length.value_or(1); ++i) std::memcpy(result.data + 8 * i, &values[i], 8);
  return result.in_kind();
}

void convert(const Column& column, int ranks, bool is_real, SmallVector<Number, 8>& values) {
  for (int rank = 0; rank < ranks; ++rank) {
    Number& value = values.emplace_back(column[rank]);
    if (is_real) value.real = column.real(rank);
  }
}

// Of a sum or a product, which may pass the range of int64 and come back.
nb::object exact(const Column& column, int ranks, ReduceOp op) {
  nb::object total = nb::int_(column[0].integer);
  for (int rank = 1; rank < ranks; ++rank) {
    const nb::int_ next(column[rank].integer);
    total = op == ReduceOp::Sum ? total + next : total * next;
  }
  return total;
}

double rounded_once(const Column& column, int ranks, ReduceOp op) {
  SmallVector<double, 16> terms;
  for (int rank = 0; rank < ranks; ++rank) {
    const Number& number = column[rank];
    if (number.type == Number::Float64) {
      terms.push_back(number.real);
    } else {  // in halves, each of which a double holds
      terms.push_back(number.integer & 0xffffffff);
      terms.push_back(number.integer & ~int64_t{0xffffffff});
    }
  }
  const Settler& settler = *exact_reducer_finder()(DType::Float64, op, ranks)->settler;
  int64_t digits[kMostDigitBytes / sizeof(int64_t)] = {};
  settler.add(digits, reinterpret_cast<char*>(terms.data()), sizeof(double), terms.size());
  double result;
  settler.round(reinterpret_cast<char*>(&result), digits, ranks);
  return result;
}

bool fits_int64(nb::handle number) {
  int overflow;
  PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  return !overflow;
}

// The first number of ranks whose fold passes the range of int64, or 0.
int first_overflow(const Column& column, int size, ReduceOp op) {
  if (op != ReduceOp::Sum && op != ReduceOp::Prod) return 0;
  int64_t total = column[0].integer;
  for (int rank = 1; rank < size; ++rank) {
    if (op == ReduceOp::Sum ? __builtin_add_overflow(total, column[rank].integer, &total)
                            : __builtin_mul_overflow(total, column[rank].integer, &total)) {
      return rank + 1;
    }
  }
  return 0;
}

}  // namespace

bool NumberCall::fold(ReduceOp op, int ranks, bool is_scan, bool rounds_once) {
  static Imported empty_value("distops.dtypes", "empty_value");
  return visit_columns(*this, [&](size_t leaf, const Column& column) {
    const Kind kind = inputs[leaf].buffer.kind;
    const bool is_real = becomes_real(call, column.types, op == ReduceOp::Avg);
    const DType dtype = is_real ? DType::Float64 : DType::Int64;
    const bool is_exact = !is_real && column.types & Number::PythonInt;
    if (const int overflow = is_exact ? first_overflow(column, call.size, op) : 0) {
      if (column.has_out || column.types & Number::Int64) {
        const nb::object whole = exact(column, is_scan ? overflow : call.size, op);
        if (!fits_int64(whole)) {
          call.finish(true);  // every rank raises
          complain("overflow", whole);
        }
      } else if (ranks >= overflow) {
        inputs[leaf].value = exact(column, ranks, op);
        return;
      }
    }
    Number result;
    if (ranks == 0 && op == ReduceOp::Sum) {
      result.integer = 0;  // the bits of 0.0 too
    } else if (ranks == 0) {
      const nb::object value = empty_value(dtype_for(dtype), operation_for(op));
      is_real ? void(result.real = nb::cast<double>(value))
              : void(result.integer = nb::cast<int64_t>(value));
    } else if (is_real && rounds_once) {
      result.real = rounded_once(column, ranks, op);
    } else {
      SmallVector<Number, 8> values;
      convert(column, ranks, is_real, values);
      SmallVector<const char*, 8> operands;
      for (const Number& value : values) operands.push_back(reinterpret_cast<const char*>(&value));
      loops().find_fold(dtype, op)(operands.data(), ranks, reinterpret_cast<char*>(&result),
                                   nullptr, 8);
    }
    inputs[leaf].value = wrap(kind, is_real, &result);
  });
}

bool NumberCall::gather() {
  return visit_columns(*this, [&](size_t leaf, const Column& column) {
    const bool is_real = becomes_real(call, column.types);
    SmallVector<Number, 8> values;
    convert(column, call.size, is_real, values);
    inputs[leaf].value = wrap(inputs[leaf].buffer.kind, is_real, values.data(), call.size);
  });
}

bool NumberCall::transpose() {
  uint64_t types = 0;
  std::vector<Number> own(call.size);
  const bool is_settled = visit_columns(*this, [&](size_t leaf, const Column& column) {
    types |= column.types;
    if (leaf != static_cast<size_t>(call.rank)) return;
    for (int rank = 0; rank < call.size; ++rank) own[rank] = column[rank];
  });
  const bool is_real = becomes_real(call, types);
  SmallVector<Number, 8> values;
  const StandardFloatMode mode;
  convert({own.data(), 1, types, false}, call.size, is_real, values);
  for (int rank = 0; rank < call.size; ++rank) {
    inputs[rank].value = wrap(inputs[0].buffer.kind, is_real, &values[rank]);
  }
  return is_settled;
}

}  // namespace distops::python
