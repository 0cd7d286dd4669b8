// Products that are too small or too thin for BLAS, and conversions for those that go to it.

#include "kernels/matmul.h"

#include "loops/blocks.h"

namespace distops::DISTOPS_ISA {
namespace {

constexpr int kBlock = 32;

template <class T>
T* element(const Matrix& x, intptr_t row, intptr_t column) {
  return reinterpret_cast<T*>(x.data + row * x.row + column * x.column);
}

template <class T, class Add = Sum<T>, class Times = Prod<T>>
struct Products {
  using A = Widened<T>;
  static constexpr intptr_t kItem = sizeof(T);

  static void multiply(const MatrixProduct& p) {
    if (p.n >= kBlock && p.b.column == kItem) return by_rows(p);
    const bool in_lanes = p.k >= kBlock && p.a.column == kItem && p.b.row == kItem;
    for (intptr_t j = 0; j < p.n; ++j) {
      for (intptr_t i = 0; i < p.m; ++i) {
        A total = in_lanes ? dot_of_blocks(element<T>(p.a, i, 0), element<T>(p.b, 0, j), p.k) : A{};
        for (intptr_t at = in_lanes ? p.k - p.k % kBlock : 0; at < p.k; ++at) {
          total = plus(total, widen(*element<T>(p.a, i, at)), widen(*element<T>(p.b, at, j)));
        }
        *element<T>(p.out, i, j) = narrow<T>(total);
      }
    }
  }

 private:
  static A plus(A total, A x, A y) { return Add::apply(total, Times::apply(x, y)); }

  // Leaves out the elements after the last whole block.
  static A dot_of_blocks(const T* a, const T* b, intptr_t count) {
    A lanes[kBlock] = {}, x[kBlock], y[kBlock];
    for (intptr_t at = 0; at + kBlock <= count; at += kBlock) {
      load<kBlock>(x, a + at);
      load<kBlock>(y, b + at);
      for (int lane = 0; lane < kBlock; ++lane) lanes[lane] = plus(lanes[lane], x[lane], y[lane]);
    }
    A total{};
    for (A lane : lanes) total = Add::apply(total, lane);
    return total;
  }

  // Adds `factor` times whole blocks of N elements from `at` on, and returns where it stopped.
  template <int N>
  static intptr_t add_scaled(A* __restrict totals, A factor, const T* row, intptr_t at,
                             intptr_t end) {
    for (; at + N <= end; at += N) {
      A wide[N];
      load<N>(wide, row + at);
      for (int i = 0; i < N; ++i) totals[at + i] = plus(totals[at + i], factor, wide[i]);
    }
    return at;
  }

  // Makes each row of the result as a weighted sum of the rows of b.
  static void by_rows(const MatrixProduct& p) {
    constexpr intptr_t kWidth = 8192 / sizeof(A);  // the totals stay in the first-level cache
    A totals[kWidth];
    for (intptr_t first = 0; first < p.n; first += kWidth) {
      const intptr_t width = p.n - first < kWidth ? p.n - first : kWidth;
      for (intptr_t i = 0; i < p.m; ++i) {
        for (intptr_t j = 0; j < width; ++j) totals[j] = A{};
        for (intptr_t at = 0; at < p.k; ++at) {
          const A factor = widen(*element<T>(p.a, i, at));
          const T* const row = element<T>(p.b, at, first);
          const intptr_t done = add_scaled<kBlock>(totals, factor, row, 0, width);
          add_scaled<1>(totals, factor, row, done, width);
        }
        for (intptr_t j = 0; j < width; ++j)
          *element<T>(p.out, i, first + j) = narrow<T>(totals[j]);
      }
    }
  }
};

MatmulLoops::Multiply find_multiply(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return Products<Bool, Max<Bool>, Min<Bool>>::multiply;
    case DType::Int8:
    case DType::UInt8:
      return Products<u8>::multiply;
    case DType::Int16:
    case DType::UInt16:
      return Products<u16>::multiply;
    case DType::Int32:
    case DType::UInt32:
      return Products<u32>::multiply;
    case DType::Int64:
    case DType::UInt64:
      return Products<u64>::multiply;
    case DType::Float16:
      return Products<Half>::multiply;
    case DType::BFloat16:
      return Products<BFloat16>::multiply;
    case DType::Float32:
      return Products<float>::multiply;
    case DType::Float64:
      return Products<double>::multiply;
    case DType::Complex64:
      return Products<Complex<float>>::multiply;
    case DType::Complex128:
      return Products<Complex<double>>::multiply;
  }
  return nullptr;
}

template <int N, class To, class From>
void convert_block(char* dst, const char* src) {
  if constexpr (std::is_same_v<To, float>) {
    load<N>(reinterpret_cast<To*>(dst), reinterpret_cast<const From*>(src));
  } else {
    store<N>(reinterpret_cast<To*>(dst), reinterpret_cast<const From*>(src));
  }
}

template <class To, class From>
void convert(char* dst, intptr_t dst_stride, const char* src, intptr_t src_stride, intptr_t count) {
  intptr_t at = 0;
  if (dst_stride == sizeof(To) && src_stride == sizeof(From)) {
    for (; at + kBlock <= count; at += kBlock)
      convert_block<kBlock, To, From>(dst + at * dst_stride, src + at * src_stride);
  }
  for (; at < count; ++at) convert_block<1, To, From>(dst + at * dst_stride, src + at * src_stride);
}

Convert find_convert(DType from, DType to) {
  if (from == DType::Float16 && to == DType::Float32) return convert<float, Half>;
  if (from == DType::BFloat16 && to == DType::Float32) return convert<float, BFloat16>;
  if (from == DType::Float32 && to == DType::Float16) return convert<Half, float>;
  if (from == DType::Float32 && to == DType::BFloat16) return convert<BFloat16, float>;
  return nullptr;
}

}  // namespace

extern const MatmulLoops kMatmulLoops{.find_multiply = find_multiply, .find_convert = find_convert};

}  // namespace distops::DISTOPS_ISA
