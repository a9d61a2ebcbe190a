// SPDX-License-Identifier: GPL-2.0

//! The RoCE adapter's counters. Their names are user ABI, and their order is firmware's.

use crate::{
    fw::adapter::{
        QueryDeviceCounters,
        QueryPortCounters, //
    },
    ManaIb, //
};
use kernel::prelude::*;
use rdma::counters::Counter;

fn copy(values: &mut [u64], counters: impl IntoIterator<Item = impl Into<u64>>) {
    for (value, counter) in values.iter_mut().zip(counters) {
        *value = counter.into();
    }
}

impl rdma::counters::Verbs for ManaIb {
    const PORT_COUNTERS: &'static [Counter] = &[
        Counter::new(c"requester_timeout"),
        Counter::new(c"requester_oos_nak"),
        Counter::new(c"requester_rnr_nak"),
        Counter::new(c"responder_rnr_nak"),
        Counter::new(c"responder_oos"),
        Counter::new(c"responder_dup_request"),
        Counter::new(c"requester_implicit_nak"),
        Counter::new(c"requester_readresp_psn_mismatch"),
        Counter::new(c"nak_inv_req"),
        Counter::new(c"nak_access_error"),
        Counter::new(c"nak_opp_error"),
        Counter::new(c"nak_inv_read"),
        Counter::new(c"responder_local_len_error"),
        Counter::new(c"requestor_local_prot_error"),
        Counter::new(c"responder_rem_access_error"),
        Counter::new(c"responder_local_qp_error"),
        Counter::new(c"responder_malformed_wqe"),
        Counter::new(c"general_hw_error"),
        Counter::new(c"requester_rnr_nak_retries_exceeded"),
        Counter::new(c"requester_retries_exceeded"),
        Counter::new(c"total_fatal_error"),
        Counter::new(c"received_cnps"),
        Counter::new(c"num_qps_congested"),
        Counter::new(c"rate_inc_events"),
        Counter::new(c"num_qps_recovered"),
        Counter::new(c"current_rate"),
        Counter::new(c"dup_rx_requests"),
        Counter::new(c"tx_bytes"),
        Counter::new(c"rx_bytes"),
        Counter::new(c"rx_send_requests"),
        Counter::new(c"rx_write_requests"),
        Counter::new(c"rx_read_requests"),
        Counter::new(c"tx_packets"),
        Counter::new(c"rx_packets"),
    ];

    const DEVICE_COUNTERS: &'static [Counter] = &[
        Counter::new(c"sent_cnps"),
        Counter::new(c"received_ecns"),
        Counter::new(c"received_cnp_count"),
        Counter::new(c"qp_congested_events"),
        Counter::new(c"qp_recovered_events"),
        Counter::new(c"rate_inc_events"),
    ];

    /// Firmware counts for the whole function, so every port shows the same values.
    fn read_port_counters(&self, _port: u32, values: &mut [u64]) -> Result {
        let adapter = self.adapter()?.handle();
        copy(values, self.gdma.request(&QueryPortCounters { adapter })?);
        Ok(())
    }

    fn read_device_counters(&self, values: &mut [u64]) -> Result {
        let adapter = self.adapter()?.handle();
        let counters = self.gdma.request(&QueryDeviceCounters { adapter })?;
        copy(
            values,
            Iterator::chain(counters.first.into_iter(), counters.rest),
        );
        Ok(())
    }
}
