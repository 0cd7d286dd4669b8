// The part of libfabric's binary interface that distops uses, so that it builds without the
// headers. The library allocates its structures, and they only grow at their ends. Names are the
// headers', and tests/fabric/abi.cpp holds every offset and number to them.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace distops::net::ofi {

constexpr uint32_t kVersion = 1 << 16 | 17;
constexpr uint64_t kMsg = 1 << 1, kRecv = 1 << 10, kSend = 1 << 11, kSource = uint64_t{1} << 57;
constexpr int kEpMsg = 1, kThreadDomain = 3, kWaitFd = 3, kCqFormatContext = 1;
constexpr int kGetWait = 5, kEnable = 6;
constexpr uint32_t kConnreq = 1, kConnected = 2, kShutdown = 3;
constexpr int kEavail = 259;

using Unused = void (*)();
struct fid;
struct fid_fabric;
struct fid_domain;
struct fid_ep;
struct fid_pep;
struct fid_eq;
struct fid_cq;

struct fi_ep_attr {
  int type;
};
struct fi_domain_attr {
  void* domain;
  char* name;
  int threading;
};
struct fi_fabric_attr {
  void* fabric;
  char *name, *prov_name;
};
struct fi_info {
  fi_info* next;
  uint64_t caps, mode;
  uint32_t addr_format;
  size_t src_addrlen, dest_addrlen;
  void *src_addr, *dest_addr;
  fid* handle;
  void *tx_attr, *rx_attr;
  fi_ep_attr* ep_attr;
  fi_domain_attr* domain_attr;
  fi_fabric_attr* fabric_attr;
};

struct fi_eq_attr {
  size_t size = 0;
  uint64_t flags = 0;
  int wait_obj = 0, signaling_vector = 0;
  void* wait_set = nullptr;
};
struct fi_cq_attr {
  size_t size = 0;
  uint64_t flags = 0;
  int format = 0, wait_obj = 0, signaling_vector = 0, wait_cond = 0;
  void* wait_set = nullptr;
};
struct fi_eq_cm_entry {
  ofi::fid* fid;
  fi_info* info;
  char data[256];
};
struct fi_eq_err_entry {
  ofi::fid* fid;
  void* context;
  uint64_t data;
  int err, prov_errno;
  void* err_data;
  size_t err_data_size;
};
struct fi_cq_entry {
  void* op_context;
};
struct fi_cq_err_entry {
  void* op_context;
  uint64_t flags;
  size_t len;
  void* buf;
  uint64_t data, tag;
  size_t olen;
  int err, prov_errno;
  void* err_data;
  size_t err_data_size;
  uint64_t src_addr;  // from 1.20 on
};

struct fi_ops {
  size_t size;
  int (*close)(fid*);
  int (*bind)(fid*, fid* to, uint64_t flags);
  int (*control)(fid*, int command, void* argument);
};
struct fi_ops_fabric {
  size_t size;
  int (*domain)(fid_fabric*, fi_info*, fid_domain**, void* context);
  int (*passive_ep)(fid_fabric*, fi_info*, fid_pep**, void* context);
  int (*eq_open)(fid_fabric*, fi_eq_attr*, fid_eq**, void* context);
  Unused wait_open;
  int (*trywait)(fid_fabric*, fid**, int count);
};
struct fi_ops_domain {
  size_t size;
  Unused av_open;
  int (*cq_open)(fid_domain*, fi_cq_attr*, fid_cq**, void* context);
  int (*endpoint)(fid_domain*, fi_info*, fid_ep**, void* context);
};
struct fi_ops_cm {
  size_t size;
  Unused setname;
  int (*getname)(fid*, void* address, size_t* length);
  Unused getpeer;
  int (*connect)(fid_ep*, const void* address, const void* data, size_t bytes);
  int (*listen)(fid_pep*);
  int (*accept)(fid_ep*, const void* data, size_t bytes);
  int (*reject)(fid_pep*, fid* handle, const void* data, size_t bytes);
};
struct fi_ops_msg {
  size_t size;
  ssize_t (*recv)(fid_ep*, void* data, size_t bytes, void* key, uint64_t from, void* context);
  Unused recvv, recvmsg;
  ssize_t (*send)(fid_ep*, const void* data, size_t bytes, void* key, uint64_t to, void* context);
};
struct fi_ops_eq {
  size_t size;
  ssize_t (*read)(fid_eq*, uint32_t* event, void* entry, size_t bytes, uint64_t flags);
  ssize_t (*readerr)(fid_eq*, fi_eq_err_entry*, uint64_t flags);
};
struct fi_ops_cq {
  size_t size;
  ssize_t (*read)(fid_cq*, void* entries, size_t count);
  Unused readfrom;
  ssize_t (*readerr)(fid_cq*, fi_cq_err_entry*, uint64_t flags);
};

struct fid {
  size_t fclass;
  void* context;
  fi_ops* ops;
};
struct fid_fabric {
  ofi::fid fid;
  fi_ops_fabric* ops;
};
struct fid_domain {
  ofi::fid fid;
  fi_ops_domain* ops;
};
struct fid_ep {
  ofi::fid fid;
  void* ops;
  fi_ops_cm* cm;
  fi_ops_msg* msg;
};
struct fid_pep {
  ofi::fid fid;
  void* ops;
  fi_ops_cm* cm;
};
struct fid_eq {
  ofi::fid fid;
  fi_ops_eq* ops;
};
struct fid_cq {
  ofi::fid fid;
  fi_ops_cq* ops;
};

}  // namespace distops::net::ofi
