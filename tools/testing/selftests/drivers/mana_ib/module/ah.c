// SPDX-License-Identifier: GPL-2.0
/* Address handles, made and destroyed in atomic context. */

#include "kverbs.h"

struct ib_ah *kverbs_route_ah(struct ib_pd *pd, const struct kverbs_route *route)
{
	struct rdma_ah_attr attr = { .type = RDMA_AH_ATTR_TYPE_ROCE };
	unsigned long flags;
	struct ib_ah *ah;

	rdma_ah_set_port_num(&attr, KVERBS_PORT);
	rdma_ah_set_grh(&attr, NULL, 0, route->source_gid_index, route->hop_limit,
			route->traffic_class);
	rdma_ah_set_dgid_raw(&attr, (void *)route->gid);
	memcpy(attr.roce.dmac, route->mac, ETH_ALEN);

	flags = kverbs_enter_atomic();
	ah = rdma_create_ah(pd, &attr, 0);
	kverbs_leave_atomic(flags);
	return ah;
}

int kverbs_create_ah(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_ah *arg)
{
	struct kverbs_object *pd = kverbs_find(session, arg->pd, KVERBS_PD);

	if (!pd)
		return -ENOENT;

	object->kind = KVERBS_AH;
	object->ah = kverbs_route_ah(pd->pd, &arg->route);
	return PTR_ERR_OR_ZERO(object->ah);
}

void kverbs_destroy_ah(struct kverbs_object *object)
{
	unsigned long flags = kverbs_enter_atomic();

	rdma_destroy_ah(object->ah, 0);
	kverbs_leave_atomic(flags);
}
