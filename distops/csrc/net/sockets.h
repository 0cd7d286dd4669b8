// What must be done to libfabric's sockets, which it neither does nor hands out. They are found by
// their addresses.
#pragma once

#include <netinet/in.h>

#include <mutex>
#include <string>

namespace distops::net {

struct Address {
  Address() = default;
  Address(const std::string& ip, int port);  // numeric
  Address(const void* memory, size_t bytes);
  int port() const { return ntohs(either.v4.sin_port); }
  bool operator==(const Address& other) const;

  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } either{.v6 = {}};
  socklen_t bytes = sizeof(either);
};

namespace sockets {

// Hold it from a socket's making until it is adopted, and from its release until it is closed.
std::unique_lock<std::mutex> hold_forks();

// Keeps the socket from children, in which it would hide this process's death. Returns -1 if there
// is none with these ends. A listener has no `peer`, and a caller may not have reached its own.
int adopt(const Address& own, const Address* peer, bool is_calling = false);
void release(int socket);

// Has the kernel end a connection whose other host is silent. It would do the same to a live
// receiver that is slow, so this is only for those that are always read.
void watch_link(int socket);
// The kernel holds these until the peer has room, and gives them up soon after a close.
size_t unsent_bytes(int socket);
// Closing with unread input would discard what has yet to leave.
void discard_input(int socket);
// Hangs up on those that have reached a listener and said nothing: on all but the `spared` latest,
// and on any after `seconds`. Returns how many there were.
size_t dismiss_strangers(const Address& listener, size_t spared, double seconds);

}  // namespace sockets
}  // namespace distops::net
