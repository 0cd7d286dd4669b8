// Holds csrc/net/ofi.h to libfabric's own headers. It only has to compile.

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>
#include <rdma/fi_errno.h>

#include "net/ofi.h"

namespace ours = distops::net::ofi;

#define FIELD(type, field)                                                \
  static_assert(offsetof(ours::type, field) == offsetof(::type, field) && \
                sizeof(ours::type::field) == sizeof(static_cast<::type*>(0)->field))
#define HOLDS(type) static_assert(sizeof(ours::type) >= sizeof(::type))

static_assert(ours::kVersion == FI_VERSION(1, 17));
static_assert(ours::kMsg == FI_MSG && ours::kRecv == FI_RECV && ours::kSend == FI_SEND);
static_assert(ours::kSource == FI_SOURCE && ours::kEpMsg == FI_EP_MSG);
static_assert(ours::kThreadDomain == FI_THREAD_DOMAIN && ours::kWaitFd == FI_WAIT_FD);
static_assert(ours::kCqFormatContext == FI_CQ_FORMAT_CONTEXT && ours::kEavail == FI_EAVAIL);
static_assert(ours::kGetWait == FI_GETWAIT && ours::kEnable == FI_ENABLE);
static_assert(ours::kConnreq == FI_CONNREQ && ours::kConnected == FI_CONNECTED);
static_assert(ours::kShutdown == FI_SHUTDOWN);
static_assert(offsetof(ours::fi_eq_cm_entry, data) == offsetof(::fi_eq_cm_entry, data));

// The library reads or fills these whole.
HOLDS(fi_eq_attr);
HOLDS(fi_cq_attr);
HOLDS(fi_eq_err_entry);
HOLDS(fi_cq_err_entry);
HOLDS(fi_cq_entry);

FIELD(fi_ep_attr, type);
FIELD(fi_domain_attr, threading);
FIELD(fi_fabric_attr, prov_name);
FIELD(fi_info, caps);
FIELD(fi_info, dest_addrlen);
FIELD(fi_info, dest_addr);
FIELD(fi_info, handle);
FIELD(fi_info, ep_attr);
FIELD(fi_info, domain_attr);
FIELD(fi_info, fabric_attr);
FIELD(fi_eq_attr, wait_obj);
FIELD(fi_cq_attr, format);
FIELD(fi_cq_attr, wait_obj);
FIELD(fi_eq_cm_entry, fid);
FIELD(fi_eq_cm_entry, info);
FIELD(fi_eq_err_entry, fid);
FIELD(fi_eq_err_entry, err);
FIELD(fi_eq_err_entry, err_data);
FIELD(fi_eq_err_entry, err_data_size);
FIELD(fi_cq_entry, op_context);
FIELD(fi_cq_err_entry, op_context);
FIELD(fi_ops, close);
FIELD(fi_ops, bind);
FIELD(fi_ops, control);
FIELD(fi_ops_fabric, domain);
FIELD(fi_ops_fabric, passive_ep);
FIELD(fi_ops_fabric, eq_open);
FIELD(fi_ops_fabric, trywait);
FIELD(fi_ops_domain, cq_open);
FIELD(fi_ops_domain, endpoint);
FIELD(fi_ops_cm, getname);
FIELD(fi_ops_cm, connect);
FIELD(fi_ops_cm, listen);
FIELD(fi_ops_cm, accept);
FIELD(fi_ops_cm, reject);
FIELD(fi_ops_msg, recv);
FIELD(fi_ops_msg, send);
FIELD(fi_ops_eq, read);
FIELD(fi_ops_eq, readerr);
FIELD(fi_ops_cq, read);
FIELD(fi_ops_cq, readerr);
FIELD(fid, ops);
FIELD(fid_fabric, ops);
FIELD(fid_domain, ops);
FIELD(fid_ep, cm);
FIELD(fid_ep, msg);
FIELD(fid_pep, cm);
FIELD(fid_eq, ops);
FIELD(fid_cq, ops);
