#include "loops/loops.h"

namespace distops::DISTOPS_ISA {

extern const Loops kLoops{.find_fold = find_fold,
                          .find_partial_sum = find_partial_sum,
                          .copy = copy,
                          .stream = stream,
                          .fold_and_stream = fold_and_stream};

}  // namespace distops::DISTOPS_ISA
