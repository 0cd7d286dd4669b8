// What a composite, a collective that is written in Python, makes its exchanges with.

#include "comm/arguments.h"
#include "comm/blobs.h"
#include "comm/collectives.h"
#include "comm/operands.h"

namespace distops::python {
namespace {

struct InnerCalls {
  nb::object communicator;

  Call& call() const {
    Call* const current = Communicator::of(communicator).call;
    if (!current) throw std::logic_error("the composite has ended");
    return *current;
  }

  nb::object collective(const Method& method, nb::args given, nb::kwargs named) const {
    SmallVector<PyObject*, 8> raw;
    nb::list keywords;
    for (nb::handle value : given) raw.push_back(value.ptr());
    for (auto [keyword, value] : named) keywords.append(keyword), raw.push_back(value.ptr());
    const nb::tuple names(keywords);
    PyObject* arguments[Method::kMaxParameters];
    if (!method.arrange(raw.data(), given.size(), names.ptr(), arguments)) {
      method.reject(communicator, raw.data(), given.size(), names.ptr());
    }
    nb::object result = method.collective(call(), arguments);
    call().leave_gpu(true);
    return result;
  }

  nb::list gather_bytes(nb::handle parts, int sender, int receiver) const {
    Pieces own;
    const nb::object kept = add_parts(own.next(), parts);
    Blobs blobs;
    share_blobs(call(), call().sign(-8).add(sender).add(receiver), own, blobs, {sender, receiver});
    return listed(blobs);
  }

  nb::list alltoall_bytes(nb::handle by_rank, int sender) const {
    Pieces own;
    nb::list kept;
    for (nb::handle parts : by_rank) kept.append(add_parts(own.next(), parts));
    Blobs blobs;
    swap_blobs(call(), call().sign(-9).add(sender), own.pad(call().size), blobs, sender);
    return listed(blobs);
  }

  // Checks `out` for a result that this rank has made of `x`. Returns the function that fills it.
  nb::object prepare_copy(nb::handle x, nb::object result, nb::object out) const {
    struct Copy {
      Copy(Call& call, nb::object result, nb::object out)
          : held{result, out},
            tree(result, "the result"),
            results(call, tree, out, Buffer::Use::ReduceInto) {}
      const nb::object held[2];
      const Tree tree;
      Results results;
    };
    const auto copy = std::make_shared<Copy>(call(), std::move(result), std::move(out));
    for (size_t leaf = 0; leaf < copy->tree.size(); ++leaf) {
      copy->results.expect_value(leaf, copy->tree.leaf(leaf));
    }
    const Tree given(x, "x");
    Inputs inputs(call(), given, {.use = Buffer::Use::Reduce});
    copy->results.check_aliases(given.size() == copy->tree.size() ? &inputs : nullptr, false);
    return nb::cpp_function([copy] { return copy->results.deliver(); });
  }

  static nb::list listed(const Blobs& blobs) {
    nb::list all;
    for (const Blob& blob : blobs) all.append(blob.object);
    return all;
  }
};

}  // namespace

nb::object Communicator::inner_calls() { return nb::cast(InnerCalls{nb::borrow(self_)}); }

void bind_inner_calls(nb::module_& module) {
  nb::class_<InnerCalls>(module, "InnerCalls")
      .def_prop_ro("rank", [](const InnerCalls& it) { return it.call().rank; })
      .def_prop_ro("size", [](const InnerCalls& it) { return it.call().size; })
      .def("sign", [](const InnerCalls& it, nb::object facts) { it.call().set_facts(facts); })
      .def(
          "agree",
          [](const InnerCalls& it, nb::handle data) {
            return share_data(it.call(), it.call().sign(-10), data);
          },
          nb::arg().none() = nb::none())
      .def("show_root", [](const InnerCalls& it, int root) { it.call().shown_root = root; })
      .def("disagree", [](const InnerCalls& it) { it.call().disagree(); })
      .def("finish", [](const InnerCalls& it) { it.call().finish(true); })
      .def("prepare_copy", &InnerCalls::prepare_copy)
      .def("gather_bytes", &InnerCalls::gather_bytes)
      .def("alltoall_bytes", &InnerCalls::alltoall_bytes)
      .def("__getattr__", [](const InnerCalls& it, nb::handle name) {
        return nb::cpp_function(
            [it, &method = method_named(name)](nb::args given, nb::kwargs named) {
              return it.collective(method, given, named);
            });
      });
}

}  // namespace distops::python
