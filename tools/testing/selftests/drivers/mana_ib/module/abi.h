/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The ioctls of /dev/mana_kverbs, mirrored by src/kverbs/abi.rs.
 *
 * The caller picks each object's handle, so it can destroy the object even
 * when the reply to its creation was lost to an injected fault.
 */
#ifndef KVERBS_ABI_H
#define KVERBS_ABI_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define KVERBS_MAX_SGE		32
#define KVERBS_MAX_LIST		1024
#define KVERBS_MAX_POLL		4096

/* Binds the file to a device. pread() and pwrite() then reach its DMA buffer. */
struct kverbs_attach {
	char device[64];
	__u32 buffer_size;
	/* How long the device's removal waits for this file to be closed. */
	__u32 hold_removal_ms;
};

struct kverbs_pd {
	__u32 handle;
	__u32 lkey;		/* out: the key of the PD's DMA MR */
};

enum kverbs_cq_kind {
	KVERBS_CQ_POLLED,	/* ib_create_cq(): the test polls and arms */
	KVERBS_CQ_SOFTIRQ,	/* ib_alloc_cq(): the core polls and arms */
	KVERBS_CQ_WORKQUEUE,
};

struct kverbs_cq {
	__u32 handle;
	__u32 kind;
	__u32 entries;		/* in and out */
};

struct kverbs_qp {
	__u32 handle;
	__u32 pd;
	__u32 send_cq;
	__u32 recv_cq;
	__u32 type;
	__u32 signal_all;
	__u32 send_depth;	/* this and the next three: in and out */
	__u32 recv_depth;
	__u32 send_sges;
	__u32 recv_sges;
	__u32 number;		/* out */
};

struct kverbs_qp_state {
	__u32 qp;
	__u32 mask;
	__u32 state;
	__u32 qkey;
	__u32 sq_psn;
};

struct kverbs_route {
	__u8 gid[16];
	__u8 mac[6];
	__u8 traffic_class;
	__u8 hop_limit;
	__u32 source_gid_index;
};

struct kverbs_ah {
	__u32 handle;
	__u32 pd;
	struct kverbs_route route;
};

struct kverbs_sge {
	__u32 offset;		/* into the DMA buffer */
	__u32 length;
	__u32 lkey;
};

struct kverbs_wr {
	__u32 id;
	__u32 num_sge;		/* takes this many from kverbs_post.sges */
	__u32 opcode;		/* this and the rest: sends only */
	__u32 flags;
	__u32 ah;
	__u32 remote_qp;
	__u32 remote_qkey;
};

struct kverbs_post {
	__u64 wrs;
	__u64 sges;
	__u64 elapsed_ns;	/* out */
	__u32 qp;
	__u32 num_wrs;
	__u32 num_sges;
	__u32 is_send;
	__s32 result;		/* out: what the verb returned */
	__s32 bad_wr;		/* out: an index, or -1 if the driver set none */
};

struct kverbs_wc {
	__u64 id;
	__u32 status;
	__u32 opcode;
	__u32 vendor_err;
	__u32 byte_len;
	__u32 qp;
	__u32 src_qp;
	__u32 flags;
	__u32 pkey_index;
	__u32 port;
	__u32 sl;
};

/* Calls ib_poll_cq() @calls times, for up to @batch entries each time. */
struct kverbs_poll {
	__u64 wcs;
	__u64 elapsed_ns;	/* out */
	__u32 cq;
	__u32 count;		/* in: room in @wcs; out: entries returned */
	__u32 batch;
	__u32 calls;
};

struct kverbs_arm {
	__u32 cq;
	__u32 flags;
	__s32 result;		/* out */
};

/* Counts of the callbacks that an object has had. */
struct kverbs_events {
	__u32 handle;
	__u32 completions;	/* out: CQ notifications, or MADs sent */
	__u32 errors;		/* out: asynchronous events, or MADs that failed */
	__u32 misplaced;	/* out: notifications inside a verb or one another */
};

/* An agent of the MAD layer, which sends on the port's GSI QP. */
struct kverbs_mad_agent {
	__u32 handle;
	struct kverbs_route route;
};

#define KVERBS_ATTACH		_IOW('k', 0, struct kverbs_attach)
#define KVERBS_CREATE_PD	_IOWR('k', 1, struct kverbs_pd)
#define KVERBS_CREATE_CQ	_IOWR('k', 2, struct kverbs_cq)
#define KVERBS_CREATE_QP	_IOWR('k', 3, struct kverbs_qp)
#define KVERBS_CREATE_AH	_IOW('k', 4, struct kverbs_ah)
#define KVERBS_CREATE_MAD_AGENT	_IOW('k', 5, struct kverbs_mad_agent)
#define KVERBS_MODIFY_QP	_IOW('k', 6, struct kverbs_qp_state)
#define KVERBS_QUERY_QP		_IOWR('k', 7, struct kverbs_qp_state)
#define KVERBS_POST		_IOWR('k', 8, struct kverbs_post)
#define KVERBS_POLL		_IOWR('k', 9, struct kverbs_poll)
#define KVERBS_ARM		_IOWR('k', 10, struct kverbs_arm)
#define KVERBS_EVENTS		_IOWR('k', 11, struct kverbs_events)
/* These take a handle by value. */
#define KVERBS_DESTROY		_IO('k', 12)
#define KVERBS_DRAIN_QP		_IO('k', 13)
#define KVERBS_SEND_MAD		_IO('k', 14)
/* Returns 1 once the device's removal is waiting for this file. */
#define KVERBS_IS_REMOVING	_IO('k', 15)

#endif /* KVERBS_ABI_H */
