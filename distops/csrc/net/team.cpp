#include "net/team.h"

#include <bit>
#include <initializer_list>

namespace distops::net {
namespace {

Steps joined(std::initializer_list<Steps> parts) {
  Steps all;
  for (const Steps& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

int reversed_bits(int number, int bits) {
  int result = 0;
  for (int bit = 0; bit < bits; ++bit) result = result << 1 | (number >> bit & 1);
  return result;
}

}  // namespace

Team::Team(std::vector<int> ranks, int me, bool is_direct)
    : is_direct(is_direct), ranks_(std::move(ranks)), me_(me) {
  is_direct ? plan_direct() : plan_halving();
}

void Team::plan_direct() {
  Step whole{{}, {}, me_}, scatter{{}, {}, me_}, gather;
  for (int at = 0; at < size(); ++at) {
    layout.push_back(at);
    if (at == me_) continue;
    // Each begins with another peer, so that no link takes all at once.
    const int to = (me_ + 1 + at - (at > me_)) % size();
    whole.sends.push_back({ranks_[to], 0, size()});
    whole.receives.push_back({ranks_[at], 0, size()});
    scatter.sends.push_back({ranks_[to], to, to + 1});
    scatter.receives.push_back({ranks_[at], me_, me_ + 1});
    gather.sends.push_back({ranks_[to], me_, me_ + 1});
    gather.receives.push_back({ranks_[at], at, at + 1});
  }
  exchange = {whole}, reduce_scatter = {scatter}, allgather = {gather};
  // Between two, shares would save no byte.
  allreduce = size() <= 2 ? exchange : Steps{scatter, gather};
}

// Workers are numbered apart. Halving begins with the lowest bit, so that it adds in the same order
// as the exchange. That leaves a worker the blocks at its number's mirror image.
void Team::plan_halving() {
  const int workers = static_cast<int>(std::bit_floor(ranks_.size())), extra = size() - workers;
  const int bits = std::countr_zero(static_cast<unsigned>(workers));
  const auto member_of = [&](int worker) { return worker < extra ? 2 * worker : worker + extra; };
  std::vector<int> starts;
  for (int place = 0; place < workers; ++place) {
    const int worker = reversed_bits(place, bits);
    starts.push_back(static_cast<int>(layout.size()));
    layout.push_back(member_of(worker));
    if (worker < extra) layout.push_back(member_of(worker) + 1);
  }
  starts.push_back(size());

  const bool has_partner = me_ < 2 * extra, works = !has_partner || me_ % 2 == 0;
  const int worker = has_partner ? me_ / 2 : me_ - extra;
  Steps hand_in, hand_back, block_in, block_back, swapping, halving, doubling;
  if (has_partner) {
    const int partner = ranks_[me_ ^ 1], block = starts[reversed_bits(worker, bits)] + 1;
    const Move all{partner, 0, size()}, own{partner, block, block + 1};
    const auto going = [](Move move, bool out) {
      return Steps{out ? Step{{move}, {}} : Step{{}, {move}}};
    };
    hand_in = going(all, !works), hand_back = going(all, works);
    block_in = going(own, !works), block_back = going(own, works);
    if (works) hand_in[0].own_at = 0;
  }
  for (int bit = 0, low = 0, high = workers; bit < bits; ++bit) {
    // One that does not work waits as many turns, since a pipeline's stages must keep in step.
    Step whole, half, back;
    if (works) {
      const int side = worker >> bit & 1, middle = (low + high) / 2;
      const int peer = ranks_[member_of(worker ^ 1 << bit)];
      const Move halves[] = {{peer, starts[low], starts[middle]},
                             {peer, starts[middle], starts[high]}};
      whole = {{{peer, 0, size()}}, {{peer, 0, size()}}, side};
      half = {{halves[1 - side]}, {halves[side]}, side};
      back = {{halves[side]}, {halves[1 - side]}};
      (side ? low : high) = middle;
    }
    swapping.push_back(whole), halving.push_back(half), doubling.insert(doubling.begin(), back);
  }
  if (extra && !has_partner) hand_in = hand_back = block_in = block_back = Steps(1);
  exchange = joined({hand_in, swapping, hand_back});
  reduce_scatter = joined({hand_in, halving, block_back});
  allgather = joined({block_in, doubling, hand_back});
  allreduce = joined({hand_in, halving, doubling, hand_back});
}

// A binary tree, so that no link carries the data more than twice.
Steps Team::broadcast(int root) const {
  const int place = (me_ - root + size()) % size();
  const auto all_with = [&](int at) { return Move{ranks_[(root + at) % size()], 0, size()}; };
  Steps steps;
  if (place) steps.push_back({{}, {all_with((place - 1) / 2)}});
  Step onward;
  for (int child : {2 * place + 1, 2 * place + 2}) {
    if (child < size()) onward.sends.push_back(all_with(child));
  }
  if (!onward.sends.empty()) steps.push_back(onward);
  return steps;
}

}  // namespace distops::net
