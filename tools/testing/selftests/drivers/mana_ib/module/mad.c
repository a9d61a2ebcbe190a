// SPDX-License-Identifier: GPL-2.0
/* Sends on the GSI QP, which belongs to the core's MAD layer. */

#include "kverbs.h"

/* No agent listens for this class, and nobody answers a response. */
#define UNCLAIMED_CLASS IB_MGMT_CLASS_VENDOR_RANGE2_END

static void count_sent(struct ib_mad_agent *agent, struct ib_mad_send_wc *wc)
{
	struct kverbs_object *object = agent->context;

	atomic_inc(wc->status == IB_WC_SUCCESS ? &object->completions : &object->errors);
	ib_free_send_mad(wc->send_buf);
}

int kverbs_create_mad_agent(struct kverbs_session *session, struct kverbs_object *object,
			    struct kverbs_mad_agent *arg)
{
	object->kind = KVERBS_MAD_AGENT;
	object->agent = ib_register_mad_agent(session->device, KVERBS_PORT, IB_QPT_GSI, NULL, 0,
					      count_sent, NULL, object, 0);
	if (IS_ERR(object->agent))
		return PTR_ERR(object->agent);

	object->ah = kverbs_route_ah(object->agent->qp->pd, &arg->route);
	if (IS_ERR(object->ah))
		ib_unregister_mad_agent(object->agent);
	return PTR_ERR_OR_ZERO(object->ah);
}

void kverbs_destroy_mad_agent(struct kverbs_object *object)
{
	/* Waits for every send, as the connection manager does. */
	ib_unregister_mad_agent(object->agent);
	kverbs_destroy_ah(object);
}

int kverbs_send_mad(struct kverbs_session *session, u32 handle)
{
	struct kverbs_object *object = kverbs_find(session, handle, KVERBS_MAD_AGENT);
	struct ib_mad_send_buf *mad;
	struct ib_mad_hdr *header;
	int err;

	if (!object)
		return -ENOENT;

	mad = ib_create_send_mad(object->agent, 1, 0, 0, IB_MGMT_MAD_HDR, IB_MGMT_MAD_DATA,
				 GFP_KERNEL, IB_MGMT_BASE_VERSION);
	if (IS_ERR(mad))
		return PTR_ERR(mad);

	mad->ah = object->ah;
	header = mad->mad;
	header->base_version = IB_MGMT_BASE_VERSION;
	header->mgmt_class = UNCLAIMED_CLASS;
	header->class_version = 1;
	header->method = IB_MGMT_METHOD_GET_RESP;

	err = ib_post_send_mad(mad, NULL);
	if (err)
		ib_free_send_mad(mad);
	return err;
}
