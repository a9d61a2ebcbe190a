// SPDX-License-Identifier: MIT OR Apache-2.0

//! Commands of the RDMA device.

use super::Target::Rdma;
use super::{Command, Fields};

const ADAPTER: Fields = fields![adapter: 8 is adapter];
const QP: Fields = fields![adapter: 8 is adapter, qp_handle: 8 is qp];

#[rustfmt::skip]
pub static COMMANDS: &[Command] = &[
    Command::new(0x30001, "get_adapter_cap", Rdma,
        &[],
        fields![
            max_sq_id: 4, max_rq_id: 4, max_cq_id: 4, max_qp: 4, max_cq: 4, max_mr: 4, max_pd: 4,
            max_inbound_reads: 4, max_outbound_reads: 4, max_mw: 4, max_srq: 4,
            max_requester_sq_size: 4, max_responder_sq_size: 4, max_requester_rq_size: 4,
            max_responder_rq_size: 4, max_send_sge: 4, max_recv_sge: 4, max_inline: 4, features: 8,
        ]),
    Command::new(0x30002, "create_adapter", Rdma,
        fields![eq_id: 4 is eq_id, reserved: 4, features: 8],
        ADAPTER),
    Command::new(0x30003, "destroy_adapter", Rdma, ADAPTER, &[]),
    Command::new(0x30004, "config_ip_addr", Rdma,
        fields![adapter: 8 is adapter, op: 4, addr_type: 4, ip: 16 as Hex],
        &[]),
    Command::new(0x30005, "config_mac_addr", Rdma,
        fields![adapter: 8 is adapter, op: 4, mac: 6 as Hex, reserved: 6],
        &[]),
    Command::new(0x30006, "create_ud_qp", Rdma,
        fields![
            adapter: 8 is adapter, pd_handle: 8 is pd, send_cq: 8 is cq, recv_cq: 8 is cq,
            region0: 8 is region, region1: 8 is region, qp_type: 4, doorbell: 4 is doorbell,
            max_send_wr: 4, max_recv_wr: 4, max_send_sge: 4, max_recv_sge: 4,
        ],
        fields![qp_handle: 8 is qp, queue_id0: 4 is sq_id, queue_id1: 4 is rq_id]),
    Command::new(0x30007, "destroy_ud_qp", Rdma, QP, &[]),
    Command::new(0x30008, "create_cq", Rdma,
        fields![
            adapter: 8 is adapter, region: 8 is region, eq_id: 4 is eq_id, doorbell: 4 is doorbell,
        ],
        fields![cq_handle: 8 is cq, cq_id: 4 is cq_id, reserved: 4]),
    Command::new(0x30009, "destroy_cq", Rdma,
        fields![adapter: 8 is adapter, cq_handle: 8 is cq],
        &[]),
    Command::new(0x3000a, "create_rc_qp", Rdma,
        fields![
            adapter: 8 is adapter, pd_handle: 8 is pd, send_cq: 8 is cq, recv_cq: 8 is cq,
            region0: 8 is region, region1: 8 is region, region2: 8 is region,
            region3: 8 is region, region4: 8 is region, deprecated0: 8, deprecated1: 8, flags: 8,
            doorbell: 4 is doorbell, max_send_wr: 4, max_recv_wr: 4, max_send_sge: 4,
            max_recv_sge: 4, wqe_size_in_bu: 1, reserved: 3,
        ],
        fields![
            qp_handle: 8 is qp, queue_id0: 4 is sq_id, queue_id1: 4 is sq_id,
            queue_id2: 4 is sq_id, queue_id3: 4 is rq_id, queue_id4: 4 is rq_id, reserved: 4,
        ]),
    Command::new(0x3000b, "destroy_qp", Rdma, QP, &[]),
    Command::new(0x3000d, "set_qp_state", Rdma,
        fields![
            adapter: 8 is adapter, qp_handle: 8 is qp, attr_mask: 8, state: 4, path_mtu: 4,
            rq_psn: 4, sq_psn: 4, dest_qpn: 4 is rq_id, max_dest_rd_atomic: 4, retry_cnt: 4,
            rnr_retry: 4, min_rnr_timer: 4, rate_limit: 4,
            src_ip: 16 as Hex, dest_ip: 16 as Hex, src_mac: 6 as Hex, dest_mac: 6 as Hex,
            src_addr_type: 1, dest_addr_type: 1, hop_limit: 1, traffic_class: 1,
            src_port: 2 is volatile, dest_port: 2, flow_label: 4,
            reserved1: 8, qkey: 4, access: 4, ack_timeout: 1, max_rd_atomic: 1, reserved2: 2,
            reserved3: 4,
        ],
        &[]),
    Command::new(0x30020, "create_uc_qp", Rdma,
        fields![
            adapter: 8 is adapter, pd_handle: 8 is pd, send_cq: 8 is cq, recv_cq: 8 is cq,
            region0: 8 is region, region1: 8 is region, region2: 8 is region, flags: 8,
            doorbell: 4 is doorbell, max_send_wr: 4, max_recv_wr: 4, max_send_sge: 4,
            max_recv_sge: 4, reserved: 4,
        ],
        fields![
            qp_handle: 8 is qp, queue_id0: 4 is sq_id, queue_id1: 4 is rq_id,
            queue_id2: 4 is sq_id, reserved: 4,
        ]),
    Command::new(0x30022, "query_vf_counters", Rdma,
        ADAPTER,
        fields![
            requester_timeout: 8, requester_oos_nak: 8, requester_rnr_nak: 8, responder_rnr_nak: 8,
            responder_oos: 8, responder_dup_request: 8, requester_implicit_nak: 8,
            requester_readresp_psn_mismatch: 8, nak_inv_req: 8, nak_access_error: 8,
            nak_opp_error: 8, nak_inv_read: 8, responder_local_len_error: 8,
            requestor_local_prot_error: 8, responder_rem_access_error: 8,
            responder_local_qp_error: 8, responder_malformed_wqe: 8, general_hw_error: 8,
            requester_rnr_nak_retries_exceeded: 8, requester_retries_exceeded: 8,
            total_fatal_error: 8, received_cnps: 8, num_qps_congested: 8, rate_inc_events: 8,
            num_qps_recovered: 8, current_rate: 8, dup_rx_requests: 8, tx_bytes: 8, rx_bytes: 8,
            rx_send_requests: 8, rx_write_requests: 8, rx_read_requests: 8, tx_packets: 8,
            rx_packets: 8,
        ]),
    Command::new(0x30023, "query_device_counters", Rdma,
        ADAPTER,
        fields![
            sent_cnps: 4, received_ecns: 4, reserved1: 4, received_cnp_count: 4,
            qp_congested_events: 4, qp_recovered_events: 4, rate_inc_events: 4, reserved2: 4,
        ]),
];
