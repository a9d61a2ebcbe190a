// SPDX-License-Identifier: MIT OR Apache-2.0

//! Creating, changing and destroying QPs.

use super::*;
use crate::adapter::Owner;
use crate::bytes::reversed;
use crate::ids::BLOCK_MASK;
use crate::queue::{Source, WQE_UNIT, WorkQueue};
use crate::roce::{Attributes, GSI_QPN, Parents, Path, Qp, State, Transport, UDP_PORT};
use crate::settings::FEATURE_MSN_IN_WQE;

const NO_MMQ: u64 = 0x2;
const FIXED_SIZE_WQE: u64 = 0x8;
const MSN_IN_WQE: u64 = 0x10;

const QP_TYPE_GSI: u32 = 1;
const QP_TYPE_UD: u32 = 4;

// The low bits of queue ids.
const RESPONDER_SQ: u32 = 1;
const MMQ: u32 = 2;
const REQUESTER_RQ: u32 = 1;

// The attribute mask is that of the verbs.
const STATE: u64 = 1 << 0;
const ACCESS: u64 = 1 << 3;
const QKEY: u64 = 1 << 6;
const PATH: u64 = 1 << 7;
const PATH_MTU: u64 = 1 << 8;
const TIMEOUT: u64 = 1 << 9;
const RETRY_COUNT: u64 = 1 << 10;
const RNR_RETRY: u64 = 1 << 11;
const RQ_PSN: u64 = 1 << 12;
const MAX_READS: u64 = 1 << 13;
const MIN_RNR_TIMER: u64 = 1 << 15;
const SQ_PSN: u64 = 1 << 16;
const MAX_DEST_READS: u64 = 1 << 17;
const DEST_QPN: u64 = 1 << 20;

/// The regions of a new QP, by role.
struct Rings {
    send: u64,
    receive: u64,
    read: Option<u64>,
    /// Rings that the model owns but never touches.
    idle: Vec<u64>,
}

fn parse_path(request: &Request) -> Result<Path, Refusal> {
    let source = rdma::gid(request.from("src_ip"), request.u32("src_addr_type"))?;
    let dest = rdma::gid(request.from("dest_ip"), request.u32("dest_addr_type"))?;
    well_formed(source.is_ipv4() == dest.is_ipv4(), "mixed address types")?;
    well_formed(
        request.u32("dest_port") == u32::from(UDP_PORT),
        "not RoCE v2",
    )?;
    well_formed(request.u32("traffic_class") < 64, "not a DSCP")?;
    Ok(Path {
        source_mac: reversed(request.from("src_mac"), 0),
        dest_mac: reversed(request.from("dest_mac"), 0),
        source,
        dest,
        source_port: request.u32("src_port") as u16,
        dscp: request.u32("traffic_class") as u8,
        hop_limit: request.u32("hop_limit") as u8,
        flow_label: request.u32("flow_label") & 0xf_ffff,
    })
}

/// `old`, with the attributes that the request's mask selects.
fn parse_attributes(request: &Request, old: &Attributes) -> Result<Attributes, Refusal> {
    let mask = request.u64("attr_mask");
    let field = |bit: u64, name: &str, max: u32, old: u32| match request.u32(name) {
        _ if mask & bit == 0 => Ok(old),
        value if value <= max => Ok(value),
        value => Err(refused(format!("{name} {value} is above {max}"))),
    };
    let max_reads = rdma::MAX_READS as u32;
    field(MAX_DEST_READS, "max_dest_rd_atomic", max_reads, 0)?;
    let mtu_code = field(PATH_MTU, "path_mtu", 5, old.mtu.ilog2() - 7)?;
    allowed(mtu_code > 0, "path_mtu 0")?;
    Ok(Attributes {
        path: match mask & PATH {
            0 => old.path,
            _ => Some(parse_path(request)?),
        },
        mtu: 128 << mtu_code,
        dest_qpn: field(DEST_QPN, "dest_qpn", 0xff_ffff, old.dest_qpn)?,
        access: field(ACCESS, "access", u32::MAX, old.access)?,
        qkey: field(QKEY, "qkey", u32::MAX, old.qkey)?,
        ack_timeout: field(TIMEOUT, "ack_timeout", 31, old.ack_timeout)?,
        retries: field(RETRY_COUNT, "retry_cnt", 7, old.retries)?,
        rnr_retries: field(RNR_RETRY, "rnr_retry", 7, old.rnr_retries)?,
        rnr_timer: field(MIN_RNR_TIMER, "min_rnr_timer", 31, old.rnr_timer)?,
        max_reads: field(MAX_READS, "max_rd_atomic", max_reads, old.max_reads)?,
    })
}

/// The attributes without which the transition cannot work, or none if it is not allowed.
fn required_attributes(from: State, to: State, connected: bool) -> Option<u64> {
    use State::*;
    match (from, to) {
        (Init, Rtr) if connected => Some(PATH | PATH_MTU | DEST_QPN | RQ_PSN),
        (Rtr, Rts) => Some(SQ_PSN),
        (_, Reset | Error) | (Reset | Init, Init) | (Init, Rtr) | (Rts | Sqd, Rts | Sqd) => Some(0),
        _ => None,
    }
}

impl Adapter {
    pub(super) fn create_rc_qp(&mut self, request: &Request) -> Outcome {
        let (flags, units) = (request.u64("flags"), request.u32("wqe_size_in_bu"));
        let known = flags & !(NO_MMQ | FIXED_SIZE_WQE | MSN_IN_WQE) == 0;
        well_formed(known, "unknown flags")?;
        let fixed = flags & FIXED_SIZE_WQE != 0;
        let valid = if fixed {
            matches!(units, 2 | 4 | 8 | 16)
        } else {
            units == 0
        };
        well_formed(valid, "bad WQE size")?;
        let has_msn = self.engine.settings.features & FEATURE_MSN_IN_WQE != 0;
        let msn_allowed = flags & MSN_IN_WQE == 0 || fixed && has_msn;
        well_formed(
            msn_allowed,
            "sequence numbers need fixed WQEs and the feature",
        )?;
        let mmq = Some(request.u64("region2")).filter(|region| *region != 0);
        let agrees = mmq.is_none() == (flags & NO_MMQ != 0);
        well_formed(agrees, "the MMQ's flag and region disagree")?;
        let rings = Rings {
            send: request.u64("region0"),
            receive: request.u64("region4"),
            read: Some(request.u64("region3")),
            idle: mmq.into_iter().chain([request.u64("region1")]).collect(),
        };
        let (handle, qp) = self.create_qp(request, Transport::Rc, rings)?;
        qp.fixed_wqe_size = fixed.then_some(units * WQE_UNIT);
        let sq = qp.sq.source.id();
        Ok(vec![
            ("qp_handle", handle),
            ("queue_id0", sq.into()),
            ("queue_id1", (sq | RESPONDER_SQ).into()),
            ("queue_id2", mmq.map_or(0, |_| sq | MMQ).into()),
            ("queue_id3", (qp.qpn | REQUESTER_RQ).into()),
            ("queue_id4", qp.qpn.into()),
        ])
    }

    pub(super) fn create_uc_qp(&mut self, request: &Request) -> Outcome {
        well_formed(request.u64("flags") == 0, "unknown flags")?;
        let rings = Rings {
            send: request.u64("region0"),
            receive: request.u64("region1"),
            read: None,
            idle: vec![request.u64("region2")],
        };
        let (handle, qp) = self.create_qp(request, Transport::Uc, rings)?;
        Ok(vec![
            ("qp_handle", handle),
            ("queue_id0", qp.sq.source.id().into()),
            ("queue_id1", qp.qpn.into()),
            ("queue_id2", (qp.sq.source.id() | MMQ).into()),
        ])
    }

    pub(super) fn create_ud_qp(&mut self, request: &Request) -> Outcome {
        let transport = match request.u32("qp_type") {
            QP_TYPE_GSI => Transport::Gsi,
            QP_TYPE_UD => Transport::Ud,
            _ => return Err(blamed(Kind::BadRequest, "unknown QP type")),
        };
        let taken = transport == Transport::Gsi && self.objects.qps.contains_key(&GSI_QPN);
        allowed(!taken, "there is a GSI QP already")?;
        let rings = Rings {
            send: request.u64("region0"),
            receive: request.u64("region1"),
            read: None,
            idle: Vec::new(),
        };
        let (handle, qp) = self.create_qp(request, transport, rings)?;
        Ok(vec![
            ("qp_handle", handle),
            ("queue_id0", qp.sq.source.id().into()),
            ("queue_id1", qp.qpn.into()),
        ])
    }

    fn check_qp_limits(&self, request: &Request) -> Result<(), Refusal> {
        let settings = &self.engine.settings;
        for (name, limit) in [
            ("max_send_wr", settings.max_qp_wr),
            ("max_recv_wr", settings.max_qp_wr),
            ("max_send_sge", settings.max_send_sge),
            ("max_recv_sge", settings.max_recv_sge),
        ] {
            if request.u64(name) > limit {
                return Err(refused(format!("{name} is above {limit}")));
            }
        }
        below(self.objects.qps.len(), settings.max_qp, "QPs")
    }

    fn create_qp(
        &mut self,
        request: &Request,
        transport: Transport,
        rings: Rings,
    ) -> Result<(u64, &mut Qp), Refusal> {
        let adapter = self.rdma_adapter(request)?;
        let (fatal_eq, error_completions) = (adapter.eq, adapter.error_completions);
        let parents = Parents {
            adapter: request.u64("adapter"),
            pd: request.u64("pd_handle"),
            cqs: [request.u64("send_cq"), request.u64("recv_cq")],
            pd_id: find(&mut self.objects.pds, "PD", request.u64("pd_handle"))?.id,
            send_cq: self.rdma_cq(request, "send_cq")?.id,
            recv_cq: self.rdma_cq(request, "recv_cq")?.id,
            fatal_eq,
            error_completions,
        };
        self.check_doorbell(request.u32("doorbell"))?;
        let all = [
            &[rings.send, rings.receive],
            rings.read.as_slice(),
            &rings.idle,
        ]
        .concat();
        self.check_rings(&all, WQE_UNIT.into())?;
        self.check_qp_limits(request)?;

        let (ids, lowest) = (&mut self.objects.ids, self.engine.settings.lowest_ids);
        let sq_id = 4 * ids.sq_block.take(lowest).ok_or_else(exhausted)?;
        let qpn = match transport {
            Transport::Gsi => GSI_QPN,
            _ => 4 * ids.rq_block.take(lowest).ok_or_else(exhausted)?,
        };
        let sq = self.take_queue(Source::Sq(sq_id), rings.send)?;
        let rq = self.take_queue(Source::Rq(qpn), rings.receive)?;
        let mut qp = Qp::new(transport, parents, sq, rq, request.u32("doorbell"));
        if let Some(region) = rings.read {
            qp.read_queue = Some(self.take_queue(Source::Rq(qpn | REQUESTER_RQ), region)?);
        }
        for region in rings.idle {
            qp.idle_rings.push(self.take_region(region)?);
        }
        qp.port_mac = self.ports[0].mac;
        self.count_users(&parents, |users| *users += 1)?;
        let handle = self.new_handle();
        let objects = &mut self.objects;
        objects.qpns.insert(handle, qpn);
        for block in [Source::Sq(sq_id), Source::Rq(qpn & BLOCK_MASK)] {
            objects.owners.insert(block, Owner::Qp(qpn));
        }
        Ok((handle, objects.qps.entry(qpn).or_insert(qp)))
    }

    fn take_queue(&mut self, source: Source, region: u64) -> Result<WorkQueue, Refusal> {
        let ring = self.take_region(region)?;
        let size = ring.length;
        Ok(WorkQueue::new(source, ring, size))
    }

    fn count_users(&mut self, parents: &Parents, change: fn(&mut usize)) -> Result<(), Refusal> {
        change(&mut find(&mut self.objects.pds, "PD", parents.pd)?.users);
        for cq in parents.cqs {
            change(&mut find(&mut self.objects.cqs, "CQ", cq)?.users);
        }
        Ok(())
    }

    fn find_qp(&self, request: &Request) -> Result<&Qp, Refusal> {
        let handle = request.u64("qp_handle");
        let qp = self
            .objects
            .qpns
            .get(&handle)
            .and_then(|qpn| self.objects.qps.get(qpn));
        let qp = qp.filter(|qp| qp.parents.adapter == request.u64("adapter"));
        qp.ok_or_else(|| unknown("QP", handle))
    }

    pub(super) fn destroy_qp(&mut self, request: &Request) -> Outcome {
        let qp = self.find_qp(request)?;
        let matches = qp.transport.is_connected() == (request.command.name == "destroy_qp");
        well_formed(matches, "the wrong command for this QP's type")?;
        let (qpn, sq, parents) = (qp.qpn, qp.sq.source, qp.parents);
        let objects = &mut self.objects;
        objects.qpns.remove(&request.u64("qp_handle"));
        objects.qps.remove(&qpn);
        objects.timed.remove(&qpn);
        objects.owners.remove(&sq);
        objects.owners.remove(&Source::Rq(qpn & BLOCK_MASK));
        objects.ids.sq_block.release(sq.id() / 4);
        objects.ids.rq_block.release(qpn / 4);
        self.count_users(&parents, |users| *users -= 1)?;
        Ok(vec![])
    }

    pub(super) fn set_qp_state(&mut self, request: &Request) -> Outcome {
        let (qp, mask) = (self.find_qp(request)?, request.u64("attr_mask"));
        let state = match mask & STATE {
            0 => qp.state,
            _ => State::from_verbs(request.u32("state")).ok_or_else(|| refused("no such state"))?,
        };
        let required = required_attributes(qp.state, state, qp.transport.is_connected());
        let required = required.ok_or_else(|| refused("the transition is not allowed"))?;
        allowed(mask & required == required, "an attribute is missing")?;
        let (qpn, attributes) = (qp.qpn, parse_attributes(request, &qp.attributes)?);
        let resized = qp.attributes.mtu != attributes.mtu && qp.state.is_receiving();
        allowed(!resized, "the MTU of a live QP cannot change")?;
        self.with_qp(qpn, |qp, engine| {
            qp.attributes = attributes;
            qp.enter(engine, state, request.u32("rq_psn"), request.u32("sq_psn"));
        });
        self.objects.runnable.insert(Owner::Qp(qpn));
        Ok(vec![])
    }
}
