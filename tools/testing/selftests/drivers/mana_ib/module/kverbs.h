/* SPDX-License-Identifier: GPL-2.0 */
#ifndef KVERBS_H
#define KVERBS_H

#include <linux/kfifo.h>
#include <linux/rwsem.h>
#include <linux/xarray.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

#include "abi.h"

#define KVERBS_PORT 1

/* One open file. */
struct kverbs_session {
	struct list_head link;
	/* Written to attach, create and destroy; read for every other call. */
	struct rw_semaphore lock;
	struct ib_device *device;
	struct xarray objects;
	void *buffer;
	dma_addr_t buffer_dma;
	u32 buffer_size;
	u32 hold_removal_ms;
	bool removing;
};

/* In the order of teardown. */
enum kverbs_kind {
	KVERBS_MAD_AGENT,
	KVERBS_QP,
	KVERBS_AH,
	KVERBS_CQ,
	KVERBS_PD,
	KVERBS_KINDS,
};

struct kverbs_object {
	enum kverbs_kind kind;
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_qp *qp;
	struct ib_ah *ah;
	struct ib_mad_agent *agent;

	atomic_t completions;
	atomic_t errors;
	atomic_t misplaced;
	atomic_t in_handler;

	/*
	 * Only for a CQ that the core polls: a request's id is an index into
	 * @tokens, and its completion waits in @done for the test.
	 */
	struct ib_cqe *tokens;
	u32 num_tokens;
	DECLARE_KFIFO_PTR(done, struct kverbs_wc);
	spinlock_t done_lock;	/* protects @done */
};

struct kverbs_object *kverbs_find(struct kverbs_session *session, u32 handle,
				  enum kverbs_kind kind);

/* Brackets a verb that must not sleep, so that a debug kernel sees it if it does. */
unsigned long kverbs_enter_atomic(void);
void kverbs_leave_atomic(unsigned long flags);

struct ib_ah *kverbs_route_ah(struct ib_pd *pd, const struct kverbs_route *route);
int kverbs_create_ah(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_ah *arg);
void kverbs_destroy_ah(struct kverbs_object *object);

int kverbs_create_cq(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_cq *arg);
void kverbs_destroy_cq(struct kverbs_object *object);
int kverbs_poll(struct kverbs_session *session, struct kverbs_poll *arg);
int kverbs_arm(struct kverbs_session *session, struct kverbs_arm *arg);

int kverbs_create_qp(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_qp *arg);
int kverbs_modify_qp(struct kverbs_session *session, struct kverbs_qp_state *arg);
int kverbs_query_qp(struct kverbs_session *session, struct kverbs_qp_state *arg);
int kverbs_drain_qp(struct kverbs_session *session, u32 handle);
int kverbs_post(struct kverbs_session *session, struct kverbs_post *arg);

int kverbs_create_mad_agent(struct kverbs_session *session, struct kverbs_object *object,
			    struct kverbs_mad_agent *arg);
void kverbs_destroy_mad_agent(struct kverbs_object *object);
int kverbs_send_mad(struct kverbs_session *session, u32 handle);

#endif /* KVERBS_H */
