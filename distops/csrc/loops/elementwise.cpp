#include "loops/elementwise.h"

#include "elementwise_ops.h"
#include "loops/blocks.h"
#include "loops/loops.h"
#include "loops/stream_line.h"

namespace distops::DISTOPS_ISA {
namespace {

template <class Op, class T = typename Op::Element>
inline auto result_of(T a, T b) {
  return Op::lower(Op::apply(Op::lift(a), Op::lift(b)), 2);
}

using Input = ElementwiseInput;

inline Input after(Input input, size_t count) {
  return {input.data + count * input.step, input.step};
}

template <class Op, class T, class Result>
inline void combine_each(const T* a, const T* b, Result* out, size_t count) {
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) out[i] = result_of<Op>(a[i], b[i]);
}

template <class Op, class T, class Result>
inline void combine_block(const T* a, const T* b, Result* out) {
  if constexpr (kWidensHalves<Op>) {
    constexpr int kPart = 32;  // as many as stay in registers
    for (size_t at = 0; at < kElementwiseBlock; at += kPart) {
      float left[kPart], right[kPart];
      lift<kPart, Op>(left, a + at);
      lift<kPart, Op>(right, b + at);
      decltype(Op::apply(0.0f, 0.0f)) results[kPart];
      for (int i = 0; i < kPart; ++i) results[i] = Op::apply(left[i], right[i]);
      store<kPart>(out + at, results);
    }
  } else if constexpr (std::is_same_v<Result, BFloat16> &&
                       std::is_same_v<typename Op::Accumulator, float>) {
    // Two to a word, each is a shift or a mask away from a float, so no lane has to move.
    typedef u32 Pair __attribute__((may_alias, aligned(2)));
    constexpr u32 kUpper = 0xffff0000u;
    const auto rounded = [](u32 x, u32 y) {
      return round_to_bfloat16(Op::apply(bits_as<float>(x), bits_as<float>(y)));
    };
#pragma GCC ivdep
    for (size_t i = 0; i < kElementwiseBlock / 2; ++i) {
      const u32 x = reinterpret_cast<const Pair*>(a)[i], y = reinterpret_cast<const Pair*>(b)[i];
      reinterpret_cast<Pair*>(out)[i] =
          rounded(x << 16, y << 16) >> 16 | (rounded(x & kUpper, y & kUpper) & kUpper);
    }
  } else {
    combine_each<Op>(a, b, out, kElementwiseBlock);
  }
}

template <class Op>
[[gnu::flatten]] void combine(Input a, Input b, char* out_bytes, size_t count) {
  using T = typename Op::Element;
  const auto elements = [](Input input) { return reinterpret_cast<const T*>(input.data); };
  auto* out = reinterpret_cast<decltype(result_of<Op>(T{}, T{}))*>(out_bytes);
  for (; count >= kElementwiseBlock; count -= kElementwiseBlock, out += kElementwiseBlock) {
    combine_block<Op>(elements(a), elements(b), out);
    a = after(a, kElementwiseBlock);
    b = after(b, kElementwiseBlock);
  }
  combine_each<Op>(elements(a), elements(b), out, count);
}

ElementwiseLoop find_logical(ElementwiseOp op) {
  switch (op) {
    case ElementwiseOp::And:
      return combine<Min<Bool>>;
    case ElementwiseOp::Or:
      return combine<Max<Bool>>;
    case ElementwiseOp::Xor:
      return combine<Xor>;
    default:
      return nullptr;
  }
}

// Signed integers share the loops of their unsigned kin, `Wrapping`, where the bits are the same.
template <class T, class Wrapping = T>
ElementwiseLoop find_unordered(ElementwiseOp op) {
  switch (op) {
    case ElementwiseOp::Sum:
      return combine<Sum<Wrapping>>;
    case ElementwiseOp::Prod:
      return combine<Prod<Wrapping>>;
    case ElementwiseOp::Sub:
      return combine<Sub<Wrapping>>;
    case ElementwiseOp::Div:
      return combine<Div<T>>;
    case ElementwiseOp::Pow:
      return combine<Pow<T>>;
    case ElementwiseOp::Equal:
      return combine<Equal<Wrapping>>;
    default:
      return nullptr;
  }
}

template <class T, class Wrapping = T>
ElementwiseLoop find_ordered(ElementwiseOp op) {
  switch (op) {
    case ElementwiseOp::Max:
      return combine<Max<T>>;
    case ElementwiseOp::Min:
      return combine<Min<T>>;
    case ElementwiseOp::FloorDiv:
      return combine<FloorDiv<T>>;
    case ElementwiseOp::Greater:
      return combine<Greater<T>>;
    case ElementwiseOp::Less:
      return combine<Less<T>>;
    default:
      return find_unordered<T, Wrapping>(op);
  }
}

ElementwiseLoop find(DType dtype, ElementwiseOp op) {
  switch (dtype) {
    case DType::Bool:
      return find_logical(op);
    case DType::Int8:
      return find_ordered<i8, u8>(op);
    case DType::Int16:
      return find_ordered<i16, u16>(op);
    case DType::Int32:
      return find_ordered<i32, u32>(op);
    case DType::Int64:
      return find_ordered<i64, u64>(op);
    case DType::UInt8:
      return find_ordered<u8>(op);
    case DType::UInt16:
      return find_ordered<u16>(op);
    case DType::UInt32:
      return find_ordered<u32>(op);
    case DType::UInt64:
      return find_ordered<u64>(op);
    case DType::Float16:
      return find_ordered<Half>(op);
    case DType::BFloat16:
      return find_ordered<BFloat16>(op);
    case DType::Float32:
      return find_ordered<float>(op);
    case DType::Float64:
      return find_ordered<double>(op);
    case DType::Complex64:
      return find_unordered<Complex<float>>(op);
    case DType::Complex128:
      return find_unordered<Complex<double>>(op);
  }
  return nullptr;
}

static_assert(kVectorBytes <= kRepeatOverrun);

// Stores whole vectors. The next element's stores cover what one element's wrote too far.
template <class T>
void repeat(char* dst, const char* src, intptr_t stride, size_t count, size_t times) {
  typedef T Vector __attribute__((vector_size(kVectorBytes)));
  const size_t bytes = times * sizeof(T);
  for (intptr_t i = 0; i < static_cast<intptr_t>(count); ++i, dst += bytes) {
    T element;
    __builtin_memcpy(&element, src + i * stride, sizeof(T));
    const Vector copies = Vector{} + element;
    for (size_t at = 0; at < bytes; at += kVectorBytes) {
      __builtin_memcpy(dst + at, &copies, kVectorBytes);
    }
  }
}

Repeat find_repeat(DType dtype) {
  switch (itemsize(dtype)) {
    case 1:
      return repeat<u8>;
    case 2:
      return repeat<u16>;
    case 4:
      return repeat<u32>;
    case 8:
      return repeat<u64>;
    default:
      return nullptr;
  }
}

void stream_results(ElementwiseLoop loop, Input a, Input b, char* out, size_t out_itemsize,
                    size_t count) {
  // Short, so that the reading of one piece overlaps the writing of the last.
  constexpr size_t kPieceBytes = 8 * kLine;
  const size_t piece = kPieceBytes / out_itemsize;
  const size_t to_line = -reinterpret_cast<uintptr_t>(out) % kLine;
  size_t at = to_line / out_itemsize;
  if (to_line % out_itemsize || at >= count) return loop(a, b, out, count);
  loop(a, b, out, at);
  for (const size_t per_line = kLine / out_itemsize; at + per_line <= count;) {
    alignas(kLine) char results[kPieceBytes];
    const size_t length = at + piece <= count ? piece : (count - at) & ~(per_line - 1);
    loop(after(a, at), after(b, at), results, length);
    for (size_t line = 0; line < length * out_itemsize; line += kLine) {
      stream_line(out + at * out_itemsize + line, results + line);
    }
    at += length;
  }
  loop(after(a, at), after(b, at), out + at * out_itemsize, count - at);
}

}  // namespace

const ElementwiseLoops kElementwiseLoops{find, find_repeat, stream_results, finish_streaming};

}  // namespace distops::DISTOPS_ISA
