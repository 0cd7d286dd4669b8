// The inputs have any layout. `out` is contiguous, of their dtype, which is float32 or float64.
#include "loops/float_math.h"

#include "float_mode.h"
#include "parallel.h"
#include "python/caller.h"
#include "python/ndarray.h"

namespace distops::python {
namespace {

constexpr size_t kTaskElements = 16 << 10;

// The binding library then raises its TypeError.
void require(bool condition) {
  if (!condition) throw nb::next_overload();
}

// An input's elements in C order, copied if they lie otherwise.
template <class T>
class Input {
 public:
  Input(nb::handle object, size_t count) {
    require(PyArray_Check(object.ptr()));
    owner_ = nb::steal(PyArray_FromArray(reinterpret_cast<PyArrayObject*>(object.ptr()), nullptr,
                                         NPY_ARRAY_CARRAY_RO | NPY_ARRAY_ENSUREARRAY));
    if (!owner_) throw nb::python_error();
    const std::optional<Plain> plain = Plain::from(owner_);
    require(plain && plain->dtype == (sizeof(T) == 4 ? DType::Float32 : DType::Float64) &&
            plain->bytes == count * sizeof(T));
    data = reinterpret_cast<const T*>(plain->data);
  }

  const T* data;

 private:
  nb::object owner_;
};

// Calls body(loops, x, out, count) with the element type of `out`.
template <class Body>
void with_elements(nb::handle x, nb::handle out_object, Body body) {
  const std::optional<Plain> out = Plain::writable(out_object);
  require(out && (out->dtype == DType::Float32 || out->dtype == DType::Float64));
  const auto call = [&]<class T>(const RowLoops<T>& loops) {
    const size_t count = out->bytes / sizeof(T);
    body(loops, Input<T>(x, count).data, reinterpret_cast<T*>(out->data), count);
  };
  if (out->dtype == DType::Float32) return call(float_math_loops().floats);
  call(float_math_loops().doubles);
}

// Calls work(begin, end) for runs of whole rows that cover `count` elements of T.
template <class T, class Work>
void in_runs(size_t count, size_t width, Work work) {
  require(width && count % width == 0);
  if (count * sizeof(T) < kParallelBytes) {
    const StandardFloatMode mode;
    return work(0, count);
  }
  const size_t run = std::max(kTaskElements / width, size_t{1}) * width;
  PythonCaller caller;
  caller.before_long_work();
  parallel_for((count + run - 1) / run,
               [&](size_t task) { work(task * run, std::min(count, (task + 1) * run)); });
}

template <Curve kCurve>
void curve(nb::handle input, nb::handle output) {
  with_elements(input, output, []<class T>(const auto& loops, const T* x, T* out, size_t count) {
    in_runs<T>(count, 1, [&](size_t begin, size_t end) {
      loops.curves[static_cast<int>(kCurve)](x + begin, out + begin, end - begin);
    });
  });
}

void softmax(size_t width, nb::handle input, nb::handle output) {
  with_elements(input, output, [&]<class T>(const auto& loops, const T* x, T* out, size_t count) {
    in_runs<T>(count, width, [&](size_t begin, size_t end) {
      for (size_t at = begin; at < end; at += width) loops.softmax(x + at, out + at, width);
    });
  });
}

void normalize(size_t width, double epsilon, nb::handle input, nb::handle scale, nb::handle bias,
               nb::handle output) {
  with_elements(input, output, [&]<class T>(const auto& loops, const T* x, T* out, size_t count) {
    const auto run = [&](const T* scales, const T* biases) {
      in_runs<T>(count, width, [&](size_t begin, size_t end) {
        for (size_t at = begin; at < end; at += width)
          loops.normalize(x + at, scales, biases, out + at, width, epsilon);
      });
    };
    if (scale.is_none()) return run(nullptr, nullptr);
    run(Input<T>(scale, width).data, Input<T>(bias, width).data);
  });
}

}  // namespace

void bind_float_math(nb::module_& module) {
  module.def("erf", curve<Curve::Erf>);
  module.def("gelu_erf", curve<Curve::GeluErf>);
  module.def("gelu_tanh", curve<Curve::GeluTanh>);
  module.def("softmax", softmax);
  module.def("normalize", normalize, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg());
}

}  // namespace distops::python
