#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>

namespace distops {

// A vector whose first N elements need no allocation, which would be a tenth of a small call.
template <class T, size_t N>
class SmallVector {
 public:
  SmallVector() {}
  explicit SmallVector(size_t count, const T& value = T()) {
    reserve(count);
    while (size_ < count) push_back(value);
  }
  SmallVector(std::span<const T> items) { fill(items); }
  SmallVector(const SmallVector& other) { fill(other); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other);
    return *this;
  }
  ~SmallVector() {
    clear();
    release();
  }

  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  T* data() { return items_; }
  const T* data() const { return items_; }
  T& operator[](size_t at) { return items_[at]; }
  const T& operator[](size_t at) const { return items_[at]; }
  T& back() { return items_[size_ - 1]; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool operator==(const SmallVector& other) const {
    size_t at = 0;
    while (at < size_ && at < other.size_ && items_[at] == other.items_[at]) ++at;
    return at == size_ && at == other.size_;
  }

  // The arguments must not lie in this vector.
  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    if (size_ == capacity_) [[unlikely]]
      grow(2 * capacity_);
    if constexpr (sizeof...(Arguments) == 0) {
      new (end()) T;  // T() would first fill it with zeros
    } else {
      new (end()) T{std::forward<Arguments>(arguments)...};
    }
    return items_[size_++];
  }
  void push_back(T item) { emplace_back(std::move(item)); }
  void pop_back() { std::destroy_at(&items_[--size_]); }

  void assign(std::span<const T> items) {
    clear();
    fill(items);
  }

  void clear() {
    std::destroy(begin(), end());
    size_ = 0;
  }

  void reserve(size_t capacity) {
    if (capacity > capacity_) [[unlikely]]
      grow(capacity);
  }

 private:
  // Of an empty one.
  void fill(std::span<const T> items) {
    reserve(items.size());
    // One by one, since a call of memcpy costs more than the usual element or two.
    for (T* to = items_; const T& item : items) {
      new (to++) T(item);
      asm("");
    }
    size_ = items.size();
  }

  [[gnu::noinline, gnu::cold]] void grow(size_t capacity) {
    T* const items = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), items);
    std::destroy(begin(), end());
    release();
    items_ = items;
    capacity_ = capacity;
  }

  void release() {
    if (items_ != first_) [[unlikely]]
      std::allocator<T>().deallocate(items_, capacity_);
  }

  T* items_ = first_;
  size_t size_ = 0, capacity_ = N;
  union {
    T first_[N];
  };
};

}  // namespace distops
