/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * What Linux 7.4 adds to <rdma/mana-abi.h> for RC QPs, bit for bit. There the
 * two structures grow in place; the suffix lets both versions be included.
 */

#ifndef MANA_ABI_RC_EXT_USER_H
#define MANA_ABI_RC_EXT_USER_H

#include <linux/types.h>

/* In mana_ib_alloc_ucontext_resp.comp_mask */
enum mana_ib_ucontext_support_ext {
	MANA_IB_UCNTX_RC_EXT_SUPPORT = 1 << 1,
};

/* In mana_ib_create_rc_qp_ext.comp_mask */
enum mana_ib_create_rc_qp_flags {
	MANA_IB_RC_QP_FIXED_WQE = 1 << 0,
	MANA_IB_RC_MMQ_CREATE = 1 << 1,
};

struct mana_ib_create_rc_qp_ext {
	__aligned_u64 queue_buf[4];
	__u32 queue_size[4];
	__aligned_u64 mmq_buf;
	__u32 mmq_size;
	__u32 comp_mask;
};

struct mana_ib_create_rc_qp_ext_resp {
	__u32 queue_id[4];
	__u32 mmq_id;
	__u32 reserved;
};

#endif
