// The operations as a pass of a reduction uses them. lift() makes a link of an element, moved()
// adds to a link's place in its chunk, and join() combines a link with a later one. settle() makes
// an accumulator of a thread's last link, and apply() combines those in any order.
#pragma once

#include "cuda/layout.h"

namespace distops::DISTOPS_ISA {

template <class Op>
struct Plain : Op {
  using Link = typename Op::Accumulator;
  static Link lift(typename Op::Element x, float /*scale*/) { return Op::lift(x); }
  static Link moved(Link link, int /*places*/) { return link; }
  static Link join(Link a, Link b) { return Op::apply(a, b); }
  static Link settle(Link link, i64 /*start*/) { return link; }
  static auto lower(Link total, i64 count, float /*scale*/) { return Op::lower(total, count); }
};

// A GPU has no 8-bit arithmetic, so the maximum of bytes is quicker to take in the tops of words.
template <class T, bool kLargest>
  requires(sizeof(T) == 1)
struct Plain<Extreme<T, kLargest>> : Extreme<T, kLargest> {
  using Op = Extreme<T, kLargest>;
  using A = typename Op::Accumulator;
  using Link = Either<(A(-1) < 0), i32, u32>;
  static Link lift(T x, float /*scale*/) { return u32(Op::lift(x)) << 24; }
  static Link moved(Link link, int /*places*/) { return link; }
  static Link join(Link a, Link b) { return Op::apply(a, b); }
  static A settle(Link link, i64 /*start*/) { return link >> 24; }
  static auto lower(A total, i64 count, float /*scale*/) { return Op::lower(total, count); }
};

template <class Op>
struct Quantized : Plain<Op> {
  using Element = i8;
  static auto lift(i8 x, float scale) { return Op::lift(x * scale); }
  static i8 lower(typename Op::Accumulator total, i64 count, float scale) {
    const float steps = ::rintf(Op::lower(total, count) / scale);
    return static_cast<i8>(steps >= -128 ? (steps < 127 ? steps : 127)
                                         : -128);  // NaN fails the test
  }
};

// Reads the totals of an earlier pass.
template <class Op>
struct Totals : Plain<Op> {
  using Element = typename Op::Accumulator;
  static Element lift(Element total, float /*scale*/) { return total; }
};

// The result is the index. The value goes to the same place of a second contiguous array.
template <class T, bool kLargest>
struct Search {
  using Element = T;
  struct alignas(8) Accumulator {
    T value;
    i32 index;
  };
  using Link = Accumulator;

  static Link lift(T x, float /*scale*/) { return {x, 0}; }
  static Link moved(Link link, int places) { return {link.value, link.index + places}; }
  static Link join(Link a, Link b) { return choose(beats(b.value, a.value), b, a); }
  static Accumulator settle(Link best, i64 start) {
    return {best.value, static_cast<i32>(start + best.index)};
  }
  static Accumulator apply(Accumulator a, Accumulator b) {
    const bool in_order = a.index < b.index;
    return join(choose(in_order, a, b), choose(in_order, b, a));
  }
  static i32 lower(Accumulator best, i64 /*count*/, float /*scale*/) { return best.index; }

 private:
  static Link choose(bool first, Link a, Link b) {
    return {first ? a.value : b.value, first ? a.index : b.index};
  }
  // The order of Merit, in fewer instructions: a GPU compares floats as quickly as integers.
  static bool beats(T challenger, T holder) {
    const auto x = widen(challenger), best = widen(holder);
    return !(kLargest ? x <= best : x >= best) & (best == best);
  }
};

// Bytes come too fast for that. Their links hold the merit above the place, so one maximum joins
// them.
template <class T, bool kLargest>
struct ByteSearch : Search<T, kLargest> {
  using Link = i32;
  static constexpr i32 kLastPlace = (1 << 24) - 1;

  static Link lift(T x, float /*scale*/) {
    return static_cast<u32>(Merit<kLargest>::of(x)) << 24 | kLastPlace;
  }
  static Link moved(Link link, int places) { return link - places; }
  static Link join(Link a, Link b) { return a > b ? a : b; }
  static auto settle(Link best, i64 start) {
    // A byte's merit is that byte with some bits flipped: those that are set in the merit of 0.
    const T value = bits_as<T>(static_cast<i8>(best >> 24 ^ Merit<kLargest>::of(T{})));
    return Search<T, kLargest>::settle({value, kLastPlace - (best & kLastPlace)}, start);
  }
};

}  // namespace distops::DISTOPS_ISA
