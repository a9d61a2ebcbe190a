// SPDX-License-Identifier: GPL-2.0

//! Datagrams between kernel users, compared byte for byte.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use mana_selftests::ktap::Test;
use mana_selftests::kverbs::{self, ib, Endpoint, Peer, Poller, Route, Session, Shape};
use mana_selftests::model::mr_type;
use mana_selftests::stock::Frames;
use mana_selftests::{tests, Device, Model, Result, Snapshot};

use crate::link::{Link, SHORT};

pub fn tests() -> Vec<Test> {
    tests![
        pd_gets_a_dma_mr,
        datagrams_cross_the_wire_over_ipv4,
        datagrams_cross_the_wire_over_ipv6,
        datagrams_loop_back,
        rings_wrap,
        wrong_qkey_is_dropped,
        each_address_handle_keeps_its_route,
        core_polls_in_a_soft_interrupt,
        core_polls_in_a_work_item,
        objects_leave_nothing_behind,
    ]
}

/// The fields of the IP header that precedes a received datagram.
#[derive(Debug, PartialEq)]
struct Header {
    source: IpAddr,
    destination: IpAddr,
    traffic_class: u8,
    hop_limit: u8,
}

impl Header {
    fn parse(bytes: &[u8], ipv4: bool) -> Result<Self> {
        let v4 = |at: usize| <[u8; 4]>::try_from(&bytes[at..at + 4]).map(Ipv4Addr::from);
        let v6 = |at: usize| <[u8; 16]>::try_from(&bytes[at..at + 16]).map(Ipv6Addr::from);
        Ok(match ipv4 {
            true => Self {
                source: v4(32)?.into(),
                destination: v4(36)?.into(),
                traffic_class: bytes[21],
                hop_limit: bytes[28],
            },
            false => Self {
                source: v6(8)?.into(),
                destination: v6(24)?.into(),
                traffic_class: bytes[0] << 4 | bytes[1] >> 4,
                hop_limit: bytes[7],
            },
        })
    }
}

fn pd_gets_a_dma_mr() -> Result<()> {
    let device = Device::roce(0)?;
    let session = Session::open(&device, 4096)?;
    let (pd, trace) = device.model()?.watch(|| session.create_pd())?;
    assert_eq!(trace.names(), ["create_pd", "create_mr"]);
    let mr = trace.only("create_mr");
    assert_eq!(mr.request("mr_type"), mr_type::PHYSICAL);
    assert_eq!(mr.reply("lkey"), u64::from(pd?.lkey));
    Ok(())
}

fn exchange_every_size(from: &Endpoint, to: &Endpoint, ipv4: bool) -> Result<()> {
    let peer = from.reach(to, ipv4)?;
    for (id, length) in (0..).zip([1, 2, 3, 255, 256, 257, 1023, 1024]) {
        let completion = from.transfer(to, &peer, id..id + 1, length)?[0];
        assert_eq!(completion.src_qp, from.qp.number);
        assert_eq!(completion.qp, to.qp.number);
        let header = Header::parse(&to.received(&completion)?.0, ipv4)?;
        assert_eq!(header.source, from.device.gid(ipv4)?.1);
        assert_eq!(header.destination, to.device.gid(ipv4)?.1);
    }
    Ok(())
}

fn full_size() -> Shape {
    Shape {
        slot: 2048,
        ..Shape::of(8)
    }
}

fn cross_the_wire(ipv4: bool) -> Result<()> {
    let Link {
        from, to, model, ..
    } = Link::new(full_size())?;
    let frames = Frames::during(&model, || {
        exchange_every_size(&from, &to, ipv4)?;
        exchange_every_size(&to, &from, ipv4)
    })?;
    assert_eq!((frames.sent, frames.received), (8, 8));
    Ok(())
}

fn datagrams_cross_the_wire_over_ipv4() -> Result<()> {
    cross_the_wire(true)
}

fn datagrams_cross_the_wire_over_ipv6() -> Result<()> {
    cross_the_wire(false)
}

fn datagrams_loop_back() -> Result<()> {
    let (from, to) = (
        Endpoint::new(0, full_size())?,
        Endpoint::new(0, full_size())?,
    );
    exchange_every_size(&from, &to, true)
}

/// Two SGEs and the address vector make a send of 96 bytes, so some straddle the ring's end.
fn rings_wrap() -> Result<()> {
    let link = Link::new(Shape::of(32))?;
    (0..20).try_for_each(|round| link.transfer(29 * round..29 * (round + 1)))
}

fn wrong_qkey_is_dropped() -> Result<()> {
    let link = Link::new(Shape::of(4))?;
    let mut sends = link.from.sends(0..2, SHORT, &link.peer)?;
    sends[0].to.qkey += 1;
    link.to.post_receives(1..3)?;
    link.from.qp.post_send(&sends)?;
    link.from.send_cq.expect(0..2, ib::WC_SUCCESS)?;
    link.to.expect_messages(1..2, SHORT)?;
    link.to.recv_cq.expect_empty()
}

/// Enough handles to need several pages, all made while interrupts are off.
fn each_address_handle_keeps_its_route() -> Result<()> {
    const COUNT: u8 = 160;
    let Link { from, to, peer, .. } = Link::new(Shape::of(256))?;
    let is_ipv4 = |id: u8| id.is_multiple_of(2);
    let routes = [true, false].map(|ipv4| kverbs::route(&from.device, &to.device, ipv4));
    let routes: Vec<Route> = routes.into_iter().collect::<Result<_>>()?;

    let mut sends = from.sends(0..COUNT.into(), SHORT, &peer)?;
    for (id, send) in (0..).zip(&mut sends) {
        let ah = from.pd.create_ah(Route {
            traffic_class: id,
            hop_limit: id + 1,
            ..routes[usize::from(!is_ipv4(id))]
        })?;
        send.to = Peer { ah, ..peer.clone() };
    }
    to.post_receives(0..COUNT.into())?;
    from.qp.post_send(&sends)?;
    from.send_cq.expect(0..COUNT.into(), ib::WC_SUCCESS)?;

    for (id, completion) in (0..).zip(to.expect_messages(0..COUNT.into(), SHORT)?) {
        let header = Header::parse(&to.received(&completion)?.0, is_ipv4(id))?;
        // The low two bits are the device's, for congestion control.
        assert_eq!(header.traffic_class >> 2, id >> 2);
        assert_eq!(header.hop_limit, id + 1);
    }
    Ok(())
}

fn core_polls(poller: Poller) -> Result<()> {
    let link = Link::new(Shape {
        poller,
        ..Shape::of(64)
    })?;
    [1, 40, 2, 17].iter().try_for_each(|&n| link.transfer(0..n))
}

fn core_polls_in_a_soft_interrupt() -> Result<()> {
    core_polls(Poller::SoftIrq)
}

fn core_polls_in_a_work_item() -> Result<()> {
    core_polls(Poller::WorkQueue)
}

fn objects_leave_nothing_behind() -> Result<()> {
    let model = Model::adapter(0)?;
    let before = Snapshot::take(&model)?;
    let link = Link::new(Shape::of(16))?;
    link.transfer(0..4)?;
    link.from.post_receives(0..16)?;
    assert_ne!(Snapshot::take(&model)?, before);
    drop(link);
    before.expect_again(&model)
}
