// SPDX-License-Identifier: GPL-2.0
/* Queue pairs: creation, state changes and posting. */

#include <linux/string.h>
#include <linux/timekeeping.h>

#include "kverbs.h"

static void count_event(struct ib_event *event, void *context)
{
	struct kverbs_object *object = context;

	atomic_inc(&object->errors);
}

int kverbs_create_qp(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_qp *arg)
{
	struct kverbs_object *send_cq = kverbs_find(session, arg->send_cq, KVERBS_CQ);
	struct kverbs_object *recv_cq = kverbs_find(session, arg->recv_cq, KVERBS_CQ);
	struct kverbs_object *pd = kverbs_find(session, arg->pd, KVERBS_PD);
	struct ib_qp_init_attr attr = {
		.event_handler = count_event,
		.qp_context = object,
		.cap.max_send_wr = arg->send_depth,
		.cap.max_recv_wr = arg->recv_depth,
		.cap.max_send_sge = arg->send_sges,
		.cap.max_recv_sge = arg->recv_sges,
		.sq_sig_type = arg->signal_all ? IB_SIGNAL_ALL_WR : IB_SIGNAL_REQ_WR,
		.qp_type = arg->type,
		.port_num = KVERBS_PORT,
	};

	if (!pd || !send_cq || !recv_cq)
		return -ENOENT;
	attr.send_cq = send_cq->cq;
	attr.recv_cq = recv_cq->cq;

	object->kind = KVERBS_QP;
	object->qp = ib_create_qp(pd->pd, &attr);
	if (IS_ERR(object->qp))
		return PTR_ERR(object->qp);

	arg->send_depth = attr.cap.max_send_wr;
	arg->recv_depth = attr.cap.max_recv_wr;
	arg->send_sges = attr.cap.max_send_sge;
	arg->recv_sges = attr.cap.max_recv_sge;
	arg->number = object->qp->qp_num;
	return 0;
}

int kverbs_modify_qp(struct kverbs_session *session, struct kverbs_qp_state *arg)
{
	const u32 known = IB_QP_STATE | IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY | IB_QP_SQ_PSN;
	struct kverbs_object *object = kverbs_find(session, arg->qp, KVERBS_QP);
	struct ib_qp_attr attr = {
		.qp_state = arg->state,
		.qkey = arg->qkey,
		.sq_psn = arg->sq_psn,
		.port_num = KVERBS_PORT,
	};

	if (!object)
		return -ENOENT;
	if (arg->mask & ~known)
		return -EINVAL;
	return ib_modify_qp(object->qp, &attr, arg->mask);
}

int kverbs_query_qp(struct kverbs_session *session, struct kverbs_qp_state *arg)
{
	struct kverbs_object *object = kverbs_find(session, arg->qp, KVERBS_QP);
	struct ib_qp_init_attr init_attr = {};
	struct ib_qp_attr attr = {};
	int err;

	if (!object)
		return -ENOENT;

	err = ib_query_qp(object->qp, &attr, arg->mask, &init_attr);
	arg->state = attr.qp_state;
	arg->qkey = attr.qkey;
	arg->sq_psn = attr.sq_psn;
	return err;
}

static struct kverbs_object *owner_of(struct ib_cq *cq)
{
	return cq->cq_context;
}

int kverbs_drain_qp(struct kverbs_session *session, u32 handle)
{
	struct kverbs_object *object = kverbs_find(session, handle, KVERBS_QP);

	if (!object)
		return -ENOENT;
	/* ib_drain_qp() relies on the core's polling. */
	if (!owner_of(object->qp->send_cq)->tokens || !owner_of(object->qp->recv_cq)->tokens)
		return -EINVAL;

	ib_drain_qp(object->qp);
	return 0;
}

union request {
	struct ib_ud_wr send;
	struct ib_recv_wr recv;
};

static int map_sges(struct kverbs_session *session, struct kverbs_post *arg, struct ib_sge *out)
{
	struct kverbs_sge *sges __free(kvfree) =
		vmemdup_array_user(u64_to_user_ptr(arg->sges), arg->num_sges, sizeof(*sges));

	if (IS_ERR(sges))
		return PTR_ERR(sges);

	for (u32 i = 0; i < arg->num_sges; i++) {
		if ((u64)sges[i].offset + sges[i].length > session->buffer_size)
			return -ERANGE;
		out[i].addr = session->buffer_dma + sges[i].offset;
		out[i].length = sges[i].length;
		out[i].lkey = sges[i].lkey;
	}
	return 0;
}

static int link_requests(struct kverbs_session *session, struct kverbs_post *arg,
			 struct kverbs_object *cq, struct ib_sge *sges, union request *out)
{
	struct kverbs_wr *wrs __free(kvfree) =
		vmemdup_array_user(u64_to_user_ptr(arg->wrs), arg->num_wrs, sizeof(*wrs));
	u32 sges_left = arg->num_sges;

	if (IS_ERR(wrs))
		return PTR_ERR(wrs);

	for (u32 i = 0; i < arg->num_wrs; i++) {
		union request *next = i + 1 < arg->num_wrs ? &out[i + 1] : NULL;
		const struct kverbs_wr *wr = &wrs[i];
		struct kverbs_object *ah;
		u64 id = wr->id;

		if (wr->num_sge > sges_left || (cq->tokens && id >= cq->num_tokens))
			return -ERANGE;
		if (cq->tokens)
			id = (uintptr_t)&cq->tokens[id];

		if (arg->is_send) {
			ah = kverbs_find(session, wr->ah, KVERBS_AH);
			if (!ah)
				return -ENOENT;
			out[i].send = (struct ib_ud_wr) {
				.wr.next = next ? &next->send.wr : NULL,
				.wr.wr_id = id,
				.wr.sg_list = sges,
				.wr.num_sge = wr->num_sge,
				.wr.opcode = wr->opcode,
				.wr.send_flags = wr->flags,
				.ah = ah->ah,
				.remote_qpn = wr->remote_qp,
				.remote_qkey = wr->remote_qkey,
				.port_num = KVERBS_PORT,
			};
		} else {
			out[i].recv = (struct ib_recv_wr) {
				.next = next ? &next->recv : NULL,
				.wr_id = id,
				.sg_list = sges,
				.num_sge = wr->num_sge,
			};
		}
		sges += wr->num_sge;
		sges_left -= wr->num_sge;
	}
	return 0;
}

static void post_requests(struct ib_qp *qp, struct kverbs_post *arg, union request *list)
{
	const struct ib_send_wr *bad_send = NULL;
	const struct ib_recv_wr *bad_recv = NULL;
	unsigned long flags = kverbs_enter_atomic();
	u64 start = ktime_get_ns();
	const union request *bad;

	if (arg->is_send)
		arg->result = ib_post_send(qp, arg->num_wrs ? &list->send.wr : NULL, &bad_send);
	else
		arg->result = ib_post_recv(qp, arg->num_wrs ? &list->recv : NULL, &bad_recv);
	arg->elapsed_ns = ktime_get_ns() - start;
	kverbs_leave_atomic(flags);

	bad = arg->is_send ? (const void *)bad_send : (const void *)bad_recv;
	arg->bad_wr = bad ? bad - list : -1;
}

int kverbs_post(struct kverbs_session *session, struct kverbs_post *arg)
{
	struct kverbs_object *object = kverbs_find(session, arg->qp, KVERBS_QP);
	struct ib_cq *cq;
	int err;

	if (!object)
		return -ENOENT;
	if (arg->num_wrs > KVERBS_MAX_LIST || arg->num_sges > KVERBS_MAX_LIST * KVERBS_MAX_SGE)
		return -E2BIG;

	union request *list __free(kvfree) = kvmalloc_objs(*list, arg->num_wrs);
	struct ib_sge *sges __free(kvfree) = kvmalloc_objs(*sges, arg->num_sges);

	if (!list || !sges)
		return -ENOMEM;

	cq = arg->is_send ? object->qp->send_cq : object->qp->recv_cq;
	err = map_sges(session, arg, sges) ?: link_requests(session, arg, owner_of(cq), sges, list);
	if (!err)
		post_requests(object->qp, arg, list);
	return err;
}
