// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: the verbs, which hand each kind of QP to its module.

mod completer;
mod connected;
mod datagram;
mod datagram_queue;
mod kernel_qps;
mod modify;
mod raw;
mod roce;
mod rss;
mod table;

pub(crate) use completer::Completer;
pub(crate) use datagram_queue::{
    DatagramQueue,
    Mode, //
};
pub(crate) use kernel_qps::KernelQps;
pub(crate) use table::QpTable;

use crate::ManaIb;
use connected::ConnectedQp;
use datagram::DatagramQp;
use kernel::{
    prelude::*,
    sync::{
        new_mutex,
        Mutex, //
    },
};
use pin_init::pin_init_scope;
use raw::RawQp;
use rdma::{
    details::Details,
    qp::{
        Attributes,
        Change,
        Receives,
        Request,
        Sends,
        State,
        Type, //
    },
    udata::User, //
};
use roce::RoceQp;
use rss::RssQp;

/// A queue pair.
#[pin_data]
pub(crate) struct Qp {
    kind: Kind,
    /// Firmware cannot be asked for these. The lock also orders changes to them.
    #[pin]
    attributes: Mutex<Attributes>,
}

enum Kind {
    Connected(ConnectedQp),
    Datagram(DatagramQp),
    Raw(RawQp),
    Rss(RssQp),
}

impl Kind {
    fn new(
        device: &ManaIb,
        request: &Request<'_, ManaIb>,
        user: Option<User<'_, ManaIb>>,
    ) -> Result<Self> {
        let limits = &device.limits;
        let capacity = &request.capacity;
        let check_send_queue = || {
            device.check_limit("max_send_wr", capacity.send_wr, limits.max_qp_wr)?;
            device.check_limit("max_send_sge", capacity.send_sge, limits.max_send_sge)
        };
        let check_both_queues = || {
            check_send_queue()?;
            device.check_limit("max_recv_wr", capacity.recv_wr, limits.max_qp_wr)?;
            device.check_limit("max_recv_sge", capacity.recv_sge, limits.max_recv_sge)
        };
        match (request.kind, &device.adapter, &request.table, user) {
            (Type::Rc, Some(adapter), None, Some(user)) => {
                check_both_queues()?;
                ConnectedQp::reliable(device, adapter, request, user).map(Self::Connected)
            }
            (Type::Uc, Some(adapter), None, Some(user)) => {
                check_both_queues()?;
                ConnectedQp::unreliable(device, adapter, request, user).map(Self::Connected)
            }
            (Type::Ud | Type::Gsi, Some(adapter), None, None) => {
                check_both_queues()?;
                DatagramQp::new(device, adapter, request).map(Self::Datagram)
            }
            (Type::RawPacket, None, None, Some(user)) => {
                check_send_queue()?;
                RawQp::new(device, request, user).map(Self::Raw)
            }
            (Type::RawPacket, None, Some(table), Some(user)) => {
                RssQp::new(device, request.pd, table, user).map(Self::Rss)
            }
            (kind, ..) => Err(device.refuse(
                EOPNOTSUPP,
                fmt!("no {kind:?} QP for this caller on this device"),
            )),
        }
    }

    fn roce(&self) -> Option<&RoceQp> {
        match self {
            Self::Connected(qp) => Some(&qp.roce),
            Self::Datagram(qp) => Some(&qp.roce),
            Self::Raw(_) | Self::Rss(_) => None,
        }
    }

    #[inline]
    fn datagram(&self) -> Result<&DatagramQp> {
        match self {
            Self::Datagram(qp) => Ok(qp),
            _ => Err(EINVAL),
        }
    }
}

impl Qp {
    /// The state that the QP was last put in, unless it has failed since.
    fn state(&self, attributes: &Attributes) -> State {
        match attributes.state {
            None | Some(State::Reset) => State::Reset,
            Some(_) if self.kind.roce().is_some_and(|qp| qp.listing.has_failed()) => State::Error,
            Some(state) => state,
        }
    }
}

impl rdma::qp::Verbs for ManaIb {
    type Qp = Qp;

    fn create_qp(
        &self,
        request: Request<'_, Self>,
        user: Option<User<'_, Self>>,
    ) -> impl PinInit<Qp, Error> {
        pin_init_scope(move || {
            let kind = Kind::new(self, &request, user)?;
            // The other kinds get their port when they are modified.
            let port = match &kind {
                Kind::Raw(qp) => Some(qp.port),
                Kind::Rss(qp) => Some(qp.port),
                _ => (request.kind == Type::Gsi).then_some(request.port),
            };
            let attributes = Attributes {
                port,
                ..Default::default()
            };
            Ok(try_pin_init!(Qp {
                kind,
                attributes <- new_mutex!(attributes),
            }))
        })
    }

    fn qp_number(&self, qp: &Qp) -> u32 {
        qp.kind.roce().map_or(0, |qp| qp.number)
    }

    fn modify_qp(&self, qp: &Qp, change: &Change) -> Result {
        let roce = qp.kind.roce().ok_or(EOPNOTSUPP)?;
        let mut attributes = qp.attributes.lock();
        let current = qp.state(&attributes);
        let next = change.check(current).map_err(|error| {
            let mask = change.mask();
            self.refuse(
                error,
                fmt!("a QP in {current:?} cannot take the mask {mask:#x}"),
            )
        })?;
        let port = change.attributes.port.or(attributes.port);
        let command = modify::command(self, roce.target(), port, change)?;

        if let Err(failure) = self.gdma.request(&command) {
            // Kernel consumers drain their QPs when the device goes, and wait for the flush.
            let must_flush = qp.kind.datagram().is_ok_and(DatagramQp::is_leaving);
            if !(must_flush && next == State::Error) {
                return Err(failure.into());
            }
        }

        attributes.update(&change.attributes);
        if next == State::Reset {
            roce.listing.forget_failure();
        }
        if let Kind::Datagram(qp) = &qp.kind {
            qp.modified(next, &attributes, change.attributes.send_psn);
        }
        Ok(())
    }

    fn query_qp(&self, qp: &Qp) -> Attributes {
        let mut attributes = *qp.attributes.lock();
        attributes.state = Some(qp.state(&attributes));
        attributes
    }

    #[inline]
    fn post_send(&self, qp: &Qp, requests: &mut Sends<'_, Self>) -> Result {
        qp.kind.datagram()?.post_send(self, requests)
    }

    #[inline]
    fn post_recv(&self, qp: &Qp, requests: &mut Receives<'_>) -> Result {
        qp.kind.datagram()?.post_recv(requests)
    }

    fn describe_qp(&self, qp: &Qp, details: &mut Details) -> Result {
        match &qp.kind {
            Kind::Connected(qp) => qp.describe(details),
            Kind::Datagram(qp) => qp.roce.describe(details),
            Kind::Raw(qp) => qp.describe(details),
            Kind::Rss(qp) => qp.describe(details),
        }
    }
}
