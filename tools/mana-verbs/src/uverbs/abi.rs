// SPDX-License-Identifier: MIT OR Apache-2.0

//! The structures of `ib_user_verbs.h`.
//!
//! Requests travel by ioctl, which has its own pointer to the response, so the kernel ignores
//! their `response` fields.

structs! {
    /// Creates the file's context.
    GetContext[8] { response: u64 }
    /// The answer to [`GetContext`]. The caller owns `async_fd`.
    GetContextResp[8] { async_fd: i32, num_comp_vectors: u32 }

    /// Asks for the device's attributes (the extended command).
    QueryDevice[8] { comp_mask: u32, reserved: u32 }
    /// The answer to [`QueryDevice`], with the nested structures flattened. GUIDs are big-endian.
    QueryDeviceResp[304] {
        fw_ver: u64, node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32,
        max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32, max_raw_ethy_qp: u32, max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: u32,
        max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8, reserved: u32,
        comp_mask: u32, response_length: u32, odp_caps: [u32; 6], timestamp_mask: u64,
        hca_core_clock: u64, device_cap_flags_ex: u64, rss_supported_qpts: u32,
        max_rwq_indirection_tables: u32, max_rwq_indirection_table_size: u32, rss_reserved: u32,
        max_wq_type_rq: u32, raw_packet_caps: u32, tm_caps: [u32; 6], cq_moderation_caps: [u16; 4],
        max_dm_size: u64, xrc_odp_caps: u32, reserved_ex: u32,
    }

    /// Asks for a port's attributes.
    QueryPort[16] { response: u64, port_num: u8, reserved: [u8; 7] }
    /// The answer to [`QueryPort`].
    QueryPortResp[40] {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8,
        init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, reserved: u8,
    }

    /// Allocates a protection domain.
    AllocPd[8] { response: u64 }
    /// The answer to [`AllocPd`].
    AllocPdResp[4] { pd_handle: u32 }
    /// Frees a protection domain.
    DeallocPd[4] { pd_handle: u32 }

    /// Registers `length` bytes at `start`, which the device then knows as `hca_va`.
    RegMr[40] {
        response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32,
    }
    /// The answer to every kind of registration.
    RegMrResp[12] { mr_handle: u32, lkey: u32, rkey: u32 }
    /// Changes a memory region.
    ReregMr[48] {
        response: u64, mr_handle: u32, flags: u32, start: u64, length: u64, hca_va: u64,
        pd_handle: u32, access_flags: u32,
    }
    /// The answer to [`ReregMr`].
    ReregMrResp[8] { lkey: u32, rkey: u32 }
    /// Deregisters a memory region of any kind.
    DeregMr[4] { mr_handle: u32 }

    /// Allocates a memory window of type 1 or 2.
    AllocMw[16] { response: u64, pd_handle: u32, mw_type: u8, reserved: [u8; 3] }
    /// The answer to [`AllocMw`].
    AllocMwResp[8] { mw_handle: u32, rkey: u32 }
    /// Frees a memory window.
    DeallocMw[4] { mw_handle: u32 }

    /// Creates a completion channel.
    CreateCompChannel[8] { response: u64 }
    /// The answer to [`CreateCompChannel`]. The caller owns `fd`.
    CreateCompChannelResp[4] { fd: i32 }

    /// Creates a completion queue (the extended command). By default it has no channel.
    CreateCq[32] {
        user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32 = -1, comp_mask: u32,
        flags: u32, reserved: u32,
    }
    /// The answer to [`CreateCq`].
    CreateCqResp[16] { cq_handle: u32, cqe: u32, comp_mask: u32, response_length: u32 }
    /// Resizes a completion queue.
    ResizeCq[16] { response: u64, cq_handle: u32, cqe: u32 }
    /// The answer to [`ResizeCq`].
    ResizeCqResp[8] { cqe: u32, reserved: u32 }
    /// Sets a completion queue's moderation.
    ModifyCq[16] { cq_handle: u32, attr_mask: u32, cq_count: u16, cq_period: u16, reserved: u32 }
    /// Polls a completion queue in the kernel.
    PollCq[16] { response: u64, cq_handle: u32, ne: u32 }
    /// The answer to [`PollCq`], with room for one completion.
    PollCqResp[56] { count: u32, reserved: u32, wc: [u8; 48] }
    /// Arms a completion queue in the kernel.
    ReqNotifyCq[8] { cq_handle: u32, solicited_only: u32 }
    /// Destroys a completion queue.
    DestroyCq[16] { response: u64, cq_handle: u32, reserved: u32 }
    /// The answer to [`DestroyCq`].
    DestroyCqResp[8] { comp_events_reported: u32, async_events_reported: u32 }

    /// Creates a queue pair of any type (the extended command). An RSS QP sets `comp_mask` to
    /// [`CREATE_QP_MASK_IND_TABLE`](super::CREATE_QP_MASK_IND_TABLE).
    CreateQp[64] {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, sq_sig_all: u8, qp_type: u8, is_srq: u8, reserved: u8,
        comp_mask: u32, create_flags: u32, rwq_ind_tbl_handle: u32, source_qpn: u32,
    }
    /// The answer to [`CreateQp`].
    CreateQpResp[40] {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, reserved: u32, comp_mask: u32,
        response_length: u32,
    }
    /// The path to a queue pair's peer.
    QpDest[32] {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    /// Sets the attributes in `attr_mask` (the extended command).
    ModifyQp[120] {
        dest: QpDest, alt_dest: QpDest, qp_handle: u32, attr_mask: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16,
        qp_state: u8, cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, en_sqd_async_notify: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, reserved: [u8; 2],
        rate_limit: u32, reserved_ex: u32,
    }
    /// The answer to [`ModifyQp`].
    ModifyQpResp[8] { comp_mask: u32, response_length: u32 }
    /// Asks for a queue pair's attributes.
    QueryQp[16] { response: u64, qp_handle: u32, attr_mask: u32 }
    /// The answer to [`QueryQp`].
    QueryQpResp[128] {
        dest: QpDest, alt_dest: QpDest, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16, qp_state: u8,
        cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, sq_sig_all: u8, reserved: [u8; 5],
    }
    /// Destroys a queue pair.
    DestroyQp[16] { response: u64, qp_handle: u32, reserved: u32 }
    /// The answer to [`DestroyQp`].
    DestroyResp[4] { events_reported: u32 }

    /// A scatter/gather element.
    Sge[16] { addr: u64, length: u32, lkey: u32 }
    /// A send request. `wr` is the union of the RDMA, atomic and UD arguments.
    SendWr[56] { wr_id: u64, num_sge: u32, opcode: u32, send_flags: u32, ex: u32, wr: [u64; 4] }
    /// Posts a send in the kernel. By default it carries one request with one element.
    PostSend[96] {
        response: u64, qp_handle: u32, wr_count: u32 = 1, sge_count: u32 = 1, wqe_size: u32 = 56,
        wr: SendWr = SendWr { num_sge: 1, ..SendWr::default() }, sge: Sge,
    }
    /// A receive request.
    RecvWr[16] { wr_id: u64, num_sge: u32, reserved: u32 }
    /// Posts a receive in the kernel. By default it carries one request with one element.
    PostRecv[56] {
        response: u64, qp_handle: u32, wr_count: u32 = 1, sge_count: u32 = 1, wqe_size: u32 = 16,
        wr: RecvWr = RecvWr { num_sge: 1, ..RecvWr::default() }, sge: Sge,
    }
    /// The answer to [`PostSend`] and [`PostRecv`].
    PostResp[4] { bad_wr: u32 }

    /// Creates an address handle, with `ib_uverbs_ah_attr` flattened.
    CreateAh[56] {
        response: u64, user_handle: u64, pd_handle: u32, reserved: u32, dgid: [u8; 16],
        flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, grh_reserved: u8,
        dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
        attr_reserved: u8,
    }
    /// The answer to [`CreateAh`].
    CreateAhResp[4] { ah_handle: u32 }

    /// Attaches a queue pair to a multicast group.
    AttachMcast[24] { gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16 }
    /// Creates a steering rule that has no specifications.
    CreateFlow[24] {
        comp_mask: u32, qp_handle: u32, flow_type: u32, size: u16, priority: u16, num_of_specs: u8,
        reserved: [u8; 2], port: u8, flags: u32,
    }
    /// The answer to [`CreateFlow`].
    CreateFlowResp[8] { comp_mask: u32, flow_handle: u32 }
    /// Opens an XRC domain. By default it belongs to no file.
    OpenXrcd[16] { response: u64, fd: i32 = -1, oflags: u32 }
    /// The answer to [`OpenXrcd`].
    OpenXrcdResp[4] { xrcd_handle: u32 }
    /// Creates a shared receive queue.
    CreateSrq[32] {
        response: u64, user_handle: u64, pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32,
    }
    /// The answer to [`CreateSrq`].
    CreateSrqResp[16] { srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32 }

    /// Creates a work queue.
    CreateWq[40] {
        comp_mask: u32, wq_type: u32, user_handle: u64, pd_handle: u32, cq_handle: u32,
        max_wr: u32, max_sge: u32, create_flags: u32, reserved: u32,
    }
    /// The answer to [`CreateWq`].
    CreateWqResp[24] {
        comp_mask: u32, response_length: u32, wq_handle: u32, max_wr: u32, max_sge: u32, wqn: u32,
    }
    /// Changes a work queue's state or flags.
    ModifyWq[24] {
        attr_mask: u32, wq_handle: u32, wq_state: u32, curr_wq_state: u32, flags: u32,
        flags_mask: u32,
    }
    /// Destroys a work queue.
    DestroyWq[8] { comp_mask: u32, wq_handle: u32 }
    /// The answer to [`DestroyWq`].
    DestroyWqResp[16] { comp_mask: u32, response_length: u32, events_reported: u32, reserved: u32 }

    /// The answer to [`CreateRwqIndTable`](super::CreateRwqIndTable).
    CreateRwqIndTableResp[16] {
        comp_mask: u32, response_length: u32, ind_tbl_handle: u32, ind_tbl_num: u32,
    }
    /// Destroys an indirection table.
    DestroyRwqIndTable[8] { comp_mask: u32, ind_tbl_handle: u32 }

    /// Asks for one entry of a port's GID table. An empty entry gives `ENODATA`.
    QueryGid[12] { port_num: u32, gid_index: u32, flags: u32 }
    /// The answer to [`QueryGid`].
    GidEntry[32] { gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, netdev_ifindex: u32 }

    /// Registers part of a dma-buf.
    RegDmabufMr[40] {
        offset: u64, length: u64, iova: u64, pd_handle: u32, fd: i32, access_flags: u32,
        reserved: u32,
    }
    /// Allocates device memory.
    AllocDm[16] { length: u64, alignment: u32, reserved: u32 }
    /// The answer to [`AllocDm`].
    AllocDmResp[4] { dm_handle: u32 }
    /// Frees device memory.
    FreeDm[4] { dm_handle: u32 }
    /// Registers part of a device memory allocation.
    RegDmMr[32] {
        offset: u64, length: u64, pd_handle: u32, dm_handle: u32, access_flags: u32, reserved: u32,
    }

    /// An asynchronous event. `element` is the object's `user_handle`, or the port number.
    AsyncEvent[16] { element: u64, event_type: u32, reserved: u32 }
    /// A completion event. `cq_handle` is the queue's `user_handle`.
    CompEvent[8] { cq_handle: u64 }
}
