// SPDX-License-Identifier: GPL-2.0
/* Completion queues: creation, notification and polling. */

#include <linux/percpu.h>
#include <linux/timekeeping.h>
#include <linux/uaccess.h>

#include "kverbs.h"

/* What a field of a completion reads as if the driver never set it. */
#define UNSET_BYTE 0xa5

static DEFINE_PER_CPU(bool, in_verb);

unsigned long kverbs_enter_atomic(void)
{
	unsigned long flags;

	local_irq_save(flags);
	__this_cpu_write(in_verb, true);
	return flags;
}

void kverbs_leave_atomic(unsigned long flags)
{
	__this_cpu_write(in_verb, false);
	local_irq_restore(flags);
}

static void count_notification(struct ib_cq *cq, void *context)
{
	struct kverbs_object *object = context;

	if (atomic_inc_return(&object->in_handler) > 1 || this_cpu_read(in_verb))
		atomic_inc(&object->misplaced);
	atomic_inc(&object->completions);
	atomic_dec(&object->in_handler);
}

static void count_error(struct ib_event *event, void *context)
{
	struct kverbs_object *object = context;

	atomic_inc(&object->errors);
}

static struct kverbs_wc describe(const struct ib_wc *wc, u64 id)
{
	return (struct kverbs_wc) {
		.id = id,
		.status = wc->status,
		.opcode = wc->opcode,
		.vendor_err = wc->vendor_err,
		.byte_len = wc->byte_len,
		.qp = wc->qp->qp_num,
		.src_qp = wc->src_qp,
		.flags = wc->wc_flags,
		.pkey_index = wc->pkey_index,
		.port = wc->port_num,
		.sl = wc->sl,
	};
}

static void keep_completion(struct ib_cq *cq, struct ib_wc *wc)
{
	struct kverbs_object *object = cq->cq_context;
	struct kverbs_wc entry = describe(wc, wc->wr_cqe - object->tokens);

	if (!kfifo_in_spinlocked(&object->done, &entry, 1, &object->done_lock))
		atomic_inc(&object->errors);
	atomic_inc(&object->completions);
}

static int create_core_polled(struct ib_device *device, struct kverbs_object *object,
			      u32 entries, enum ib_poll_context context)
{
	int err = -ENOMEM;

	if (entries > KVERBS_MAX_POLL)
		return -EINVAL;

	spin_lock_init(&object->done_lock);
	object->num_tokens = entries;
	object->tokens = kvmalloc_objs(*object->tokens, entries);
	if (!object->tokens)
		return -ENOMEM;
	for (u32 i = 0; i < entries; i++)
		object->tokens[i].done = keep_completion;
	/* Twice the size, so that a request which completes twice is seen. */
	if (kfifo_alloc(&object->done, 2 * entries, GFP_KERNEL))
		goto free_tokens;

	object->cq = ib_alloc_cq(device, object, entries, 0, context);
	err = PTR_ERR_OR_ZERO(object->cq);
	if (!err)
		return 0;

	kfifo_free(&object->done);
free_tokens:
	kvfree(object->tokens);
	return err;
}

int kverbs_create_cq(struct kverbs_session *session, struct kverbs_object *object,
		     struct kverbs_cq *arg)
{
	struct ib_cq_init_attr attr = { .cqe = arg->entries };
	struct ib_device *device = session->device;
	int err;

	/* The core warns about this one itself. */
	if (!arg->entries)
		return -EINVAL;

	object->kind = KVERBS_CQ;
	switch (arg->kind) {
	case KVERBS_CQ_POLLED:
		object->cq = ib_create_cq(device, count_notification, count_error, object, &attr);
		err = PTR_ERR_OR_ZERO(object->cq);
		break;
	case KVERBS_CQ_SOFTIRQ:
		err = create_core_polled(device, object, arg->entries, IB_POLL_SOFTIRQ);
		break;
	case KVERBS_CQ_WORKQUEUE:
		err = create_core_polled(device, object, arg->entries, IB_POLL_WORKQUEUE);
		break;
	default:
		return -EINVAL;
	}
	if (!err)
		arg->entries = object->cq->cqe;
	return err;
}

void kverbs_destroy_cq(struct kverbs_object *object)
{
	if (!object->tokens) {
		ib_destroy_cq(object->cq);
		return;
	}
	ib_free_cq(object->cq);
	kfifo_free(&object->done);
	kvfree(object->tokens);
}

static int poll_driver(struct ib_cq *cq, struct kverbs_poll *arg, struct kverbs_wc *out)
{
	struct ib_wc *wcs __free(kvfree) = kvmalloc_objs(*wcs, arg->count);
	unsigned long flags;
	int found = 0;
	u32 total = 0;
	u64 start;

	if (!wcs)
		return -ENOMEM;
	memset(wcs, UNSET_BYTE, arg->count * sizeof(*wcs));

	flags = kverbs_enter_atomic();
	start = ktime_get_ns();
	for (u32 call = 0; call < arg->calls && total < arg->count; call++) {
		found = ib_poll_cq(cq, min(arg->batch, arg->count - total), wcs + total);
		if (found < 0)
			break;
		total += found;
	}
	arg->elapsed_ns = ktime_get_ns() - start;
	kverbs_leave_atomic(flags);

	for (u32 i = 0; i < total; i++)
		out[i] = describe(&wcs[i], wcs[i].wr_id);
	return found < 0 && !total ? found : total;
}

int kverbs_poll(struct kverbs_session *session, struct kverbs_poll *arg)
{
	struct kverbs_object *object = kverbs_find(session, arg->cq, KVERBS_CQ);
	int found;

	if (!object)
		return -ENOENT;
	if (arg->count > KVERBS_MAX_POLL || arg->calls > KVERBS_MAX_POLL)
		return -EINVAL;

	struct kverbs_wc *out __free(kvfree) = kvmalloc_objs(*out, arg->count);

	if (!out)
		return -ENOMEM;
	if (object->tokens)
		found = kfifo_out_spinlocked(&object->done, out, arg->count, &object->done_lock);
	else
		found = poll_driver(object->cq, arg, out);
	if (found < 0)
		return found;

	arg->count = found;
	return copy_to_user(u64_to_user_ptr(arg->wcs), out, found * sizeof(*out)) ? -EFAULT : 0;
}

int kverbs_arm(struct kverbs_session *session, struct kverbs_arm *arg)
{
	struct kverbs_object *object = kverbs_find(session, arg->cq, KVERBS_CQ);
	unsigned long flags;

	if (!object || object->tokens)
		return -ENOENT;

	flags = kverbs_enter_atomic();
	arg->result = ib_req_notify_cq(object->cq, arg->flags);
	kverbs_leave_atomic(flags);
	return 0;
}
