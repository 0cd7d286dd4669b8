// As much of DLPack's C interface (major version 1) as reading a tensor needs.
#pragma once

#include <cstdint>
#include <optional>

#include "dtypes.h"

namespace distops::dlpack {

constexpr int32_t kCpu = 1;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;  // strides count elements
  uint64_t byte_offset;

  std::optional<DType> dtype() const {
    enum { Int, UInt, Float, BFloat = 4, Complex, Bool };
    if (lanes != 1 || bits < 8) return std::nullopt;
    const auto from = [this](DType first) {
      return static_cast<DType>(static_cast<int>(first) + __builtin_ctz(bits / 8));
    };
    if (code == Int && bits <= 64) return from(DType::Int8);
    if (code == UInt && bits <= 64) return from(DType::UInt8);
    if (code == Float && bits == 16) return DType::Float16;
    if (code == Float && bits == 32) return DType::Float32;
    if (code == Float && bits == 64) return DType::Float64;
    if (code == BFloat && bits == 16) return DType::BFloat16;
    if (code == Complex && bits == 64) return DType::Complex64;
    if (code == Complex && bits == 128) return DType::Complex128;
    if (code == Bool && bits == 8) return DType::Bool;
    return std::nullopt;
  }
};

// What a capsule named "dltensor_versioned" holds. One named "dltensor" begins with its Tensor.
struct Versioned {
  uint32_t major, minor;
  void* unused[2];
  uint64_t flags;  // the lowest says that it is read-only
  Tensor tensor;
};

// What a type's __dlpack_c_exchange_api__ holds.
struct Api {
  uint32_t major, minor;
  void* earlier_version;
  void* unused[3];
  int (*view)(void* object, Tensor* tensor);  // 0, or -1 with a Python error set
};

}  // namespace distops::dlpack
