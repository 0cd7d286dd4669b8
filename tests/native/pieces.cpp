// Scattered pieces of random layouts, against a list of the place of every byte.

#include <numeric>

#include "ranks.h"

namespace distops::checks {
namespace {

struct Layouts {
  std::string memory;
  Scattered scattered;
  std::vector<size_t> places;  // in `memory`

  // Up to three arrays, with axes that may be empty, reversed, transposed or have gaps.
  Layouts(std::mt19937& random, size_t longest_axis) {
    struct View {
      size_t start, itemsize;
      std::vector<intptr_t> shape, strides;
    };
    std::vector<View> views(1 + random() % 3);
    size_t bytes = 0;
    for (View& view : views) {
      const size_t ndim = random() % 6, itemsizes[] = {1, 2, 3, 4, 8, 16};
      view = {bytes, itemsizes[random() % std::size(itemsizes)], {}, std::vector<intptr_t>(ndim)};
      for (size_t dim = 0; dim < ndim; ++dim) {
        view.shape.push_back(random() % 40 ? 1 + random() % (dim ? 3 : longest_axis) : 0);
      }
      std::vector<size_t> inner_first(ndim);
      std::iota(inner_first.rbegin(), inner_first.rend(), 0);
      if (ndim && random() % 2) std::swap(inner_first[random() % ndim], inner_first[0]);
      intptr_t extent = view.itemsize;
      for (const size_t dim : inner_first) {
        const intptr_t stride = extent + (random() % 3 ? 0 : random() % 9);
        extent = stride * std::max<intptr_t>(view.shape[dim], 1);
        view.strides[dim] = random() % 4 ? stride : -stride;
        if (view.strides[dim] < 0) view.start += extent - stride;
      }
      bytes += extent;
    }
    memory.assign(reinterpret_cast<const char*>(values_of(random(), bytes / 4 + 1).data()), bytes);
    for (const View& view : views) {
      scattered.add(memory.data() + view.start, view.itemsize, view.shape, view.strides);
      list_places(view.start, view.itemsize, view.shape, view.strides);
    }
  }

  void list_places(size_t start, size_t itemsize, std::span<const intptr_t> shape,
                   std::span<const intptr_t> strides) {
    for (size_t at = 0; shape.empty() && at < itemsize; ++at) places.push_back(start + at);
    for (intptr_t index = 0; !shape.empty() && index < shape[0]; ++index) {
      list_places(start + index * strides[0], itemsize, shape.subspan(1), strides.subspan(1));
    }
  }

  Piece piece() const { return {nullptr, scattered.bytes(), &scattered}; }

  std::string packed(Range range) const {
    std::string bytes;
    for (size_t at = 0; at < range.bytes; ++at) bytes += memory[places[range.at + at]];
    return bytes;
  }

  // All of the memory, so that a write to a gap shows.
  std::string after_writing(size_t start, const std::string& bytes) const {
    std::string result = memory;
    for (size_t at = 0; at < bytes.size(); ++at) result[places[start + at]] = bytes[at];
    return result;
  }
};

void copy_ranges(std::mt19937& random, size_t longest_axis) {
  Layouts from(random, longest_axis), to(random, longest_axis);
  require(from.scattered.bytes() == from.places.size(), "the length of a piece");
  const size_t most = std::min({from.places.size(), to.places.size(), kScratchBytes});
  for (int way = 0; way < 4; ++way) {
    const size_t bytes = random() % 3 ? random() % (most + 1) : most;
    const Range source{random() % (from.places.size() - bytes + 1), bytes};
    const Range target{random() % (to.places.size() - bytes + 1), bytes};
    std::string expected = from.packed(source), packed(bytes, 0);
    // A part of a part, which asks for more than there is.
    const Piece piece =
        from.piece().part({source.at / 2, SIZE_MAX}).part({source.at - source.at / 2, bytes});
    way % 2 ? piece.read(packed.data()) : Piece{packed.data(), bytes}.fill_from(piece);
    require(packed == expected, "the bytes read from a piece");
    require(std::string_view(piece.view(), bytes) == expected, "the view of a piece");

    expected = to.after_writing(target.at, expected);
    to.piece().part(target).fill_from(way / 2 ? piece : Piece{packed.data(), bytes});
    require(to.memory == expected, "the bytes written to a piece");
  }
}

}  // namespace

// On two threads, each of which must have its own scratch.
void pieces() {
  on_threads(2, [](int thread) {
    std::mt19937 random(thread);
    for (int round = 0; round < 400; ++round) copy_ranges(random, round % 40 ? 7 : 2000);
  });
}

}  // namespace distops::checks
