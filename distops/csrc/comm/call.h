// One rank's part in one collective: agreeing on it, or finding out why the ranks do not.
#pragma once

#include "comm/communicator.h"
#include "comm/pieces.h"

namespace distops::python {

// From here on memory for a result is found before the ranks commit to a call, at the cost of a
// step, so that a rank that has none can refuse it.
constexpr size_t kLargeResultBytes = 1 << 20;

// It lives on the stack, while its thread has the communicator's turn. Until it is finished, an
// error in it finds the peers waiting, and is told to them.
class Call {
 public:
  // A composite is written in Python, out of other collectives.
  Call(Communicator& comm, const Method& method, PyObject* const* arguments, bool is_composite);
  ~Call() { comm.call = nullptr; }
  Call(const Call&) = delete;

  nb::object run(FunctionRef<nb::object()> body);

  nb::object name() const { return method_.name; }

  Communicator& comm;
  const int rank, size;
  PythonCaller caller;
  Counted<Link> closed_link;  // kept for this call, if another thread closes

  // Begins the signature of an exchange. A composite first states its facts with `set_facts`.
  Signature sign(uint64_t what) const { return Signature(signature_).add(what); }
  void set_facts(nb::object facts);
  void also_sign(uint64_t what) { extra_ = what, signature_.add(what); }
  // If set, it gives the facts for the report of a mismatch.
  FunctionRef<nb::object()> explain{};
  int shown_root = -1;  // for that report too, of a composite whose exchanges sign it

  // Returns false if `settle` declined. `like` has the dtype and the place of the data, if the data
  // is of arrays. `targets` is read only once the exchange is settled.
  bool exchange(Collective collective, Exchange& exchange, const Pieces& sources,
                const Pieces& targets, const Layout* like = nullptr);
  // An exchange of no data. A rank that has raised since the last one meets it with a refusal.
  void agree(Signature signature);
  // Gathers as many bytes from every rank.
  void share(Signature signature, const void* own, void* all, size_t bytes, uint64_t expects = 0,
             FunctionRef<bool(const Headers&)> settle = {});

  // Raises MismatchError. All ranks must have reached this verdict.
  [[noreturn]] void disagree();
  // The last exchange has been made. Inside a composite, only the composite can know that.
  void finish(bool is_composites_own = false) {
    if (is_composites_own || !is_composite_) peers_wait_ = false;
  }

  // While it lives, exchanges that succeed do not take the GIL back, which a busy thread would make
  // cost milliseconds each.
  class WithoutGil {
   public:
    WithoutGil(Call& call, size_t bytes_of_work) : call_(call) {
      call.needs_gil_ = false;
      if (bytes_of_work > kLongWorkBytes) call.caller.before_long_work();
    }
    ~WithoutGil() { call_.needs_gil_ = true, call_.caller.hold_gil(); }
    WithoutGil(const WithoutGil&) = delete;

   private:
    Call& call_;
  };

  // For long work between exchanges, without the GIL. What a handler raises breaks the transport,
  // as it does in a wait.
  void check_signals();

  void become_composite() { is_composite_ = true; }

  // GPU work goes on the device and the streams of the arrays noted, from `place` to `leave_gpu`.
  // With no array, the device is that of `hint`.
  void note_gpu_array(const Buffer& buffer, Label label);
  void place(Kind kind);
  void leave_gpu(bool has_succeeded);
  nb::handle hint;

 private:
  bool transport(Collective collective, Exchange& exchange);
  void exchange_on_gpu(Collective collective, Exchange& exchange, const Pieces& sources,
                       const Pieces& targets, const Layout& like);
  // See transport/gpu/launch_order.py.
  void take_launch_turn(nb::handle channel, Signature signature);
  [[noreturn]] void raise_interruption();  // what a signal's handler has raised
  void refuse(nb::handle error);
  nb::list describe_calls(nb::handle error);
  void abort();

  const Method& method_;
  PyObject* const* const arguments_;
  Link* const link_;
  bool is_composite_;
  const uint64_t number_;
  uint64_t extra_ = 0;
  bool peers_wait_ = true, needs_gil_ = true;
  Signature signature_;
  nb::object facts_;

  nb::object gpu_arrays_, placement_;
  std::string first_gpu_array_;
  int device_ = -1;
  Kind gpu_kind_ = Kind::Cupy;
};

}  // namespace distops::python
