#include "net/sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <stdexcept>
#include <vector>

namespace distops::net {

Address::Address(const std::string& ip, int port) {
  addrinfo hints{}, *found;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, hints.ai_socktype = SOCK_STREAM;
  if (const int code = getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw std::runtime_error(ip + ": " + gai_strerror(code));
  }
  *this = Address(found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
}

Address::Address(const void* memory, size_t length) : bytes(std::min(length, sizeof(either))) {
  std::memcpy(&either, memory, bytes);
}

bool Address::operator==(const Address& other) const {
  if (either.any.sa_family != other.either.any.sa_family || port() != other.port()) return false;
  return either.any.sa_family == AF_INET
             ? either.v4.sin_addr.s_addr == other.either.v4.sin_addr.s_addr
             : !std::memcmp(&either.v6.sin6_addr, &other.either.v6.sin6_addr, sizeof(in6_addr));
}

namespace sockets {
namespace {

// A link may be quiet for 3 s before it is probed, and silent for 10 s before it counts as cut.
constexpr int kIdleSeconds = 3, kProbeSeconds = 1, kSilentMilliseconds = 10'000;

struct Adopted {
  std::mutex mutex;
  std::set<int> sockets;
};

Adopted& adopted();

// The numbers stay taken, since the child's copy of libfabric still knows them.
void after_fork_in_child() {
  if (const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC); nothing >= 0) {
    for (int socket : adopted().sockets) dup3(nothing, socket, O_CLOEXEC);
    close(nothing);
  }
  adopted().mutex.unlock();
}

// Never destroyed, since a thread may use it while the process ends.
Adopted& adopted() {
  static Adopted* const only =
      (pthread_atfork([] { adopted().mutex.lock(); }, [] { adopted().mutex.unlock(); },
                      after_fork_in_child),
       new Adopted);
  return *only;
}

std::vector<int> unadopted_at(const Address& own) {
  std::vector<int> found;
  DIR* const folder = opendir("/proc/self/fd");
  while (const dirent* const entry = folder ? readdir(folder) : nullptr) {
    const int socket = std::atoi(entry->d_name);
    Address its;
    if (entry->d_name[0] == '.' || adopted().sockets.contains(socket)) continue;
    if (getsockname(socket, &its.either.any, &its.bytes) == 0 && its == own)
      found.push_back(socket);
  }
  if (folder) closedir(folder);
  return found;
}

template <class Value>
void set(int socket, int level, int option, Value value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

// BBR takes the pauses between a job's bursts for a slow link, which tripled the time of 1 MiB.
// Reno is the one that any user may choose.
void avoid_pacing(int socket) {
  char name[16] = {};
  socklen_t bytes = sizeof(name);
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name, &bytes);
  if (std::strncmp(name, "bbr", 3) == 0) setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

}  // namespace

std::unique_lock<std::mutex> hold_forks() { return std::unique_lock(adopted().mutex); }

int adopt(const Address& own, const Address* peer, bool is_calling) {
  for (int socket : unadopted_at(own)) {
    Address its;
    const bool has_peer = getpeername(socket, &its.either.any, &its.bytes) == 0;
    if (peer && !(has_peer ? its == *peer : is_calling)) continue;
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    // Callers inherit this. libfabric would wait for ever for the rest of half a greeting.
    if (!peer) set(socket, SOL_SOCKET, SO_RCVTIMEO, timeval{0, 1000});
    avoid_pacing(socket);
    adopted().sockets.insert(socket);
    return socket;
  }
  return -1;
}

void release(int socket) { adopted().sockets.erase(socket); }

void watch_link(int socket) {
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, kIdleSeconds);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, kProbeSeconds);
  set(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, kSilentMilliseconds);
}

size_t unsent_bytes(int socket) {
  int bytes = 0;
  ioctl(socket, SIOCOUTQNSD, &bytes);
  return bytes;
}

void discard_input(int socket) { recv(socket, nullptr, INT32_MAX, MSG_DONTWAIT | MSG_TRUNC); }

size_t dismiss_strangers(const Address& listener, size_t spared, double seconds) {
  const auto lock = hold_forks();
  std::vector<std::pair<uint32_t, int>> strangers;  // by the milliseconds of their silence
  for (int socket : unadopted_at(listener)) {
    tcp_info facts{};
    socklen_t bytes = sizeof(facts);
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &facts, &bytes);
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    strangers.emplace_back(facts.tcpi_last_data_recv, socket);
  }
  std::ranges::sort(strangers);
  for (size_t at = 0; at < strangers.size(); ++at) {
    if (at >= spared || strangers[at].first > seconds * 1000)
      shutdown(strangers[at].second, SHUT_RDWR);
  }
  return strangers.size();
}

}  // namespace sockets
}  // namespace distops::net
