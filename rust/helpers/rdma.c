// SPDX-License-Identifier: GPL-2.0

#include <linux/ethtool.h>
#include <linux/rtnetlink.h>
#include <net/net_namespace.h>
#include <net/netlink.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>
#include <rdma/iter.h>
#include <rdma/uverbs_ioctl.h>

/* Macros that bindgen cannot evaluate. */
enum rdma_rs_constants {
	RDMA_RS_PORT_ROCE_WITH_CM = RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP,
	RDMA_RS_PORT_ROCE = RDMA_CORE_CAP_PROT_ROCE_UDP_ENCAP | RDMA_CORE_CAP_ETH_AH,
	RDMA_RS_PORT_RAW_PACKET = RDMA_CORE_PORT_RAW_PACKET,
	RDMA_RS_MAD_SIZE = IB_MGMT_MAD_SIZE,
	RDMA_RS_QP1_QKEY = IB_QP1_QKEY,
	RDMA_RS_ROCE_UDP_PORT = ROCE_V2_UDP_DPORT,
};

struct rdma_rs_device {
	struct ib_device ibdev;
	const void *provider;
	const void *ports;
	int (*req_notify_cq)(struct ib_cq *cq, u32 flags);
};

struct rdma_rs_device *rdma_rs_device_alloc(struct device *parent)
{
	struct rdma_rs_device *dev = ib_alloc_device(rdma_rs_device, ibdev);

	if (dev)
		dev->ibdev.dev.parent = parent;
	return dev;
}

struct device *rdma_rs_device_dev(struct ib_device *ibdev)
{
	return &ibdev->dev;
}

struct ib_device *rdma_rs_device_from_dev(struct device *dev)
{
	return rdma_device_to_ibdev(dev);
}

/* These two take or return a C enum, which kCFI tells apart from an integer. */
int rdma_rs_req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return container_of(cq->device, struct rdma_rs_device, ibdev)->req_notify_cq(cq, flags);
}

enum rdma_link_layer rdma_rs_get_link_layer(struct ib_device *ibdev, u32 port)
{
	return IB_LINK_LAYER_ETHERNET;
}

void rdma_rs_wait_for_exiting_namespaces(void)
{
	net_ns_barrier();
}

void rdma_rs_attr_init(struct device_attribute *attr)
{
	sysfs_attr_init(&attr->attr);
}

ssize_t rdma_rs_attr_emit(char *buf, u64 value)
{
	return sysfs_emit(buf, "%llu\n", value);
}

int rdma_rs_udata_in_empty(struct ib_udata *udata)
{
	return ib_is_udata_in_empty(udata);
}

int rdma_rs_udata_both_empty(struct ib_udata *udata)
{
	return ib_is_udata_in_empty(udata) ?: ib_respond_empty_udata(udata);
}

struct ib_udata *rdma_rs_bundle_udata(struct uverbs_attr_bundle *attrs)
{
	return attrs ? &attrs->driver_udata : NULL;
}

struct ib_ucontext *rdma_rs_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct ib_ucontext *rdma_rs_ufile_context(struct ib_uverbs_file *ufile)
{
	return ufile->ucontext;
}

/* An object joins its file's list only once user space has been told of it. */
bool rdma_rs_uobject_committed(struct ib_uobject *uobj)
{
	return !list_empty(&uobj->list);
}

unsigned long rdma_rs_vma_pgoff(struct vm_area_struct *vma)
{
	return vma->vm_pgoff;
}

int rdma_rs_mmap_io_page(struct ib_ucontext *context, struct vm_area_struct *vma,
			 unsigned long pfn)
{
	return rdma_user_mmap_io(context, vma, pfn, PAGE_SIZE,
				 pgprot_writecombine(vma->vm_page_prot), NULL);
}

struct ib_umem *rdma_rs_umem_get_va(struct ib_device *ibdev, unsigned long addr,
				    size_t size, int access)
{
	return ib_umem_get_va(ibdev, addr, size, access);
}

/*
 * The search overwrites umem->iova, from which ib_umem_release() works out how
 * many pages to uncharge. Putting it back keeps the count equal to the charge.
 */
unsigned long rdma_rs_umem_best_page_size(struct ib_umem *umem, unsigned long sizes,
					  u64 iova, size_t *count)
{
	u64 charged_iova = umem->iova;
	unsigned long size = ib_umem_find_best_pgsz(umem, sizes, iova);

	*count = size ? ib_umem_num_dma_blocks(umem, size) : 0;
	umem->iova = charged_iova;
	return size;
}

unsigned long rdma_rs_umem_dma_offset(struct ib_umem *umem, unsigned long page_size)
{
	return ib_umem_dma_offset(umem, page_size);
}

void rdma_rs_umem_iter_start(struct ib_block_iter *iter, struct ib_umem *umem,
			     unsigned long page_size)
{
	__rdma_umem_block_iter_start(iter, umem, page_size);
}

enum rdma_network_type rdma_rs_gid_network_type(const struct ib_gid_attr *attr)
{
	return rdma_gid_attr_network_type(attr);
}

u16 rdma_rs_udp_source_port(u32 flow_label, u32 local_qpn, u32 remote_qpn)
{
	return rdma_get_udp_sport(flow_label, local_qpn, remote_qpn);
}

enum ib_mtu rdma_rs_roce_mtu(int netdev_mtu)
{
	return iboe_get_mtu(netdev_mtu);
}

struct nlattr *rdma_rs_details_start(struct sk_buff *msg)
{
	return nla_nest_start(msg, RDMA_NLDEV_ATTR_DRIVER);
}

void rdma_rs_details_end(struct sk_buff *msg, struct nlattr *table, bool keep)
{
	if (keep)
		nla_nest_end(msg, table);
	else
		nla_nest_cancel(msg, table);
}

void rdma_rs_work_init(struct work_struct *work, work_func_t func)
{
	INIT_WORK(work, func);
}

void rdma_rs_work_queue(struct work_struct *work)
{
	queue_work(system_dfl_wq, work);
}

u32 rdma_rs_netdev_mtu(const struct net_device *ndev)
{
	return READ_ONCE(ndev->mtu);
}

bool rdma_rs_netdev_is_up(const struct net_device *ndev)
{
	return netif_running(ndev) && netif_carrier_ok(ndev);
}

/* In Mb/s, or 0 if unknown. */
u32 rdma_rs_netdev_speed(struct net_device *ndev)
{
	struct ethtool_link_ksettings settings = {};
	int err = -ENODEV;

	rtnl_lock();
	if (ndev->reg_state == NETREG_REGISTERED)
		err = __ethtool_get_link_ksettings(ndev, &settings);
	rtnl_unlock();

	return err || settings.base.speed == (u32)SPEED_UNKNOWN ? 0 : settings.base.speed;
}

/* @args is a Rust fmt::Arguments. */
void rdma_rs_debug(struct device *dev, const void *args)
{
	dev_dbg(dev, "%pA\n", args);
}

void rdma_rs_warn_ratelimited(struct device *dev, const void *args)
{
	dev_warn_ratelimited(dev, "%pA\n", args);
}
