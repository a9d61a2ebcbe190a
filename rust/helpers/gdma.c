// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>
#include <linux/pci.h>
#include <linux/slab.h>
#include <net/mana/mana_auxiliary.h>
/* This one does not include the GDMA definitions that it uses. */
#include <net/mana/hw_channel.h>

/* What stays the same for as long as an auxiliary device of mana.ko exists. */
struct gdma_rs_info {
	struct gdma_context *gc;
	struct gdma_dev *gd;
	struct device *parent;
	struct device *ethernet;
	u32 dev_id;
	u32 doorbell;
	u32 max_request;
	u32 max_cqs;
	u32 queues;
	u32 vectors;
	u32 ports;
	u32 vendor;
	u64 capabilities;
	u64 doorbell_base;
	u64 doorbell_stride;
	u64 doorbell_span;
	void __iomem *doorbells;
	struct gdma_queue **cq_table;
	const u32 *timeout_ms;
};

void gdma_rs_get_info(struct auxiliary_device *adev, struct gdma_rs_info *info)
{
	struct gdma_dev *gd = container_of(adev, struct mana_adev, adev)->mdev;
	struct gdma_context *gc = gd->gdma_context;
	struct hw_channel_context *hwc = gc->hwc.driver_data;
	struct mana_context *mc = gc->mana.driver_data;

	*info = (struct gdma_rs_info) {
		.gc = gc,
		.gd = gd,
		.parent = gc->dev,
		/* gc->mana.adev is set only after that device has been probed. */
		.ethernet = gd == &gc->mana ? &adev->dev : &gc->mana.adev->dev,
		.dev_id = gd->dev_id.as_uint32,
		.doorbell = gd->doorbell,
		.max_request = hwc->max_req_msg_size,
		.max_cqs = gc->max_num_cqs,
		.queues = gc->max_num_queues,
		.vectors = gc->num_msix_usable,
		.ports = mc->num_ports,
		.vendor = dev_is_pci(gc->dev) ? to_pci_dev(gc->dev)->vendor : 0,
		.capabilities = gc->pf_cap_flags1,
		.doorbell_base = gc->phys_db_page_base,
		.doorbell_stride = gc->db_page_size,
		.doorbell_span = gc->bar0_size - gc->db_page_off,
		.doorbells = gc->db_page_base,
		.cq_table = gc->cq_table,
		.timeout_ms = &hwc->hwc_timeout,
	};
}

void gdma_rs_ring_doorbell(void __iomem *doorbell, u64 value)
{
	/* The device must find the queue entries that the doorbell announces. */
	wmb();
	writeq(value, doorbell);
}

/* On success the caller owes mana_gd_destroy_queue() and mana_gd_put_gic(). */
struct gdma_queue *gdma_rs_eq_create(struct gdma_dev *gd, int *msi,
				     gdma_eq_callback *callback, void *context)
{
	struct gdma_queue_spec spec = {
		.type = GDMA_EQ,
		.queue_size = EQ_SIZE,
		.eq.callback = callback,
		.eq.context = context,
		.eq.log2_throttle_limit = LOG2_EQ_THROTTLE,
	};
	struct gdma_irq_context *irq;
	struct gdma_queue *eq;
	int err;

	irq = mana_gd_get_gic(gd->gdma_context, false, msi);
	if (IS_ERR(irq))
		return ERR_CAST(irq);

	spec.eq.msix_index = *msi;
	err = mana_gd_create_mana_eq(gd, &spec, &eq);
	if (err) {
		mana_gd_put_gic(gd->gdma_context, false, *msi);
		return ERR_PTR(err);
	}

	eq->eq.irq = irq->irq;
	return eq;
}

u32 gdma_rs_queue_id(const struct gdma_queue *queue)
{
	return queue->id;
}

/* Sets what the interrupt handler reads from an entry of the CQ table. */
void gdma_rs_cq_entry_init(struct gdma_queue *entry, u32 id,
			   gdma_cq_callback *callback, void *context)
{
	*entry = (struct gdma_queue) {
		.type = GDMA_CQ,
		.id = id,
		.cq.callback = callback,
		.cq.context = context,
	};
}

struct net_device *gdma_rs_port_netdev(struct gdma_context *gc, u32 index)
{
	struct mana_context *mc = gc->mana.driver_data;

	return index < mc->num_ports ? mc->ports[index] : NULL;
}

struct mana_port_context *gdma_rs_port_context(struct net_device *ndev)
{
	return netdev_priv(ndev);
}

void gdma_rs_port_mac(const struct mana_port_context *port, u8 *mac)
{
	memcpy(mac, port->mac_addr, ETH_ALEN);
}

u64 gdma_rs_port_handle(const struct mana_port_context *port)
{
	return port->port_handle;
}

u16 gdma_rs_port_tx_offset(const struct mana_port_context *port)
{
	return port->tx_vp_offset;
}

/* A port may have fewer EQs than the device has completion vectors. */
u32 gdma_rs_port_eq_id(const struct mana_port_context *port, u32 vector)
{
	return port->eqs[vector % port->num_queues].eq->id;
}

/* The device that holds the port's addresses, with a reference. */
struct net_device *gdma_rs_upper_get(struct net_device *ndev)
{
	struct net_device *upper;

	rcu_read_lock();
	upper = netdev_master_upper_dev_get_rcu(ndev) ?: ndev;
	dev_hold(upper);
	rcu_read_unlock();
	return upper;
}

void gdma_rs_upper_put(struct net_device *upper)
{
	dev_put(upper);
}

struct net_device *gdma_rs_event_netdev(void *info)
{
	return netdev_notifier_info_to_dev(info);
}

int gdma_rs_devm_add(struct device *dev, void (*action)(void *))
{
	return devm_add_action(dev, action, dev);
}

/* Unbinding holds the lock, so afterwards the action is neither due nor running. */
void gdma_rs_devm_cancel(struct device *dev, void (*action)(void *))
{
	device_lock(dev);
	devm_remove_action_nowarn(dev, action, dev);
	device_unlock(dev);
}

bool gdma_rs_device_is_idle(struct device *dev)
{
	if (!device_trylock(dev))
		return false;
	device_unlock(dev);
	return true;
}

/* The kernel crate does not offer this flag. */
void *gdma_rs_kmalloc_nofail(size_t size)
{
	return kmalloc(size, GFP_KERNEL | __GFP_NOFAIL);
}

bool gdma_rs_module_get(void)
{
	return try_module_get(THIS_MODULE);
}

void gdma_rs_module_put(void)
{
	module_put(THIS_MODULE);
}
