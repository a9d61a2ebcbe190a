// SPDX-License-Identifier: GPL-2.0

//! The attributes of a QP, and changes to them.

use super::Type;
use crate::{
    ah::Address,
    c_enum,
    mr::Access,
    port::Mtu,
    sys, //
};
use kernel::prelude::*;

c_enum! {
    /// The state of a QP.
    pub enum State else EINVAL {
        /// As created: nothing may be posted.
        Reset = IB_QPS_RESET,
        /// Receives may be posted.
        Init = IB_QPS_INIT,
        /// Ready to receive.
        Rtr = IB_QPS_RTR,
        /// Ready to send.
        Rts = IB_QPS_RTS,
        /// The send queue is paused.
        Sqd = IB_QPS_SQD,
        /// The send queue has failed.
        Sqe = IB_QPS_SQE,
        /// Every request is flushed.
        Error = IB_QPS_ERR,
    }
}

/// Declares [`Attributes`]. A row gives a field, the C field that it is copied from and to, its bit
/// in the mask, and its largest value.
macro_rules! attributes {
    ($($(#[$meta:meta])* $name:ident: $type:ty = $field:ident, $bit:ident, $max:expr;)+) => {
        /// Attributes of a QP, each within the range that the InfiniBand specification gives it.
        #[derive(Clone, Copy, Default)]
        pub struct Attributes {
            /// The state.
            pub state: Option<State>,
            /// The payload of a full packet.
            pub path_mtu: Option<Mtu>,
            /// What peers may do.
            pub access: Option<Access>,
            /// The path to the peer.
            pub address: Option<Address>,
            $($(#[$meta])* pub $name: Option<$type>,)+
        }

        impl Attributes {
            /// # Safety
            ///
            /// The fields of `attr` that `mask` names must be initialised, and the caller must hold
            /// the source GID entry of its address.
            unsafe fn from_raw(attr: *const sys::ib_qp_attr, mask: u32) -> Result<Self> {
                let has = |bit| mask & bit != 0;
                // SAFETY: Each field is read only if the mask names it.
                unsafe {
                    Ok(Self {
                        state: has(sys::IB_QP_STATE)
                            .then(|| (*attr).qp_state.try_into())
                            .transpose()?,
                        path_mtu: has(sys::IB_QP_PATH_MTU)
                            .then(|| (*attr).path_mtu.try_into())
                            .transpose()?,
                        access: has(sys::IB_QP_ACCESS_FLAGS)
                            .then(|| Access((*attr).qp_access_flags as u32)),
                        address: has(sys::IB_QP_AV)
                            .then(|| Address::from_raw(&(*attr).ah_attr))
                            .transpose()?,
                        $($name: has(sys::$bit)
                            .then(|| at_most((*attr).$field, $max))
                            .transpose()?,)+
                    })
                }
            }

            /// Takes on the attributes that `newer` has.
            pub fn update(&mut self, newer: &Self) {
                self.state = newer.state.or(self.state);
                self.path_mtu = newer.path_mtu.or(self.path_mtu);
                self.access = newer.access.or(self.access);
                self.address = newer.address.or(self.address);
                $(self.$name = newer.$name.or(self.$name);)+
            }

            /// Fills in a zeroed `attr`.
            pub(super) fn report(&self, attr: &mut sys::ib_qp_attr) {
                attr.qp_state = self.state.unwrap_or(State::Reset) as u32;
                attr.cur_qp_state = attr.qp_state;
                attr.path_mtu = self.path_mtu.map_or(0, |mtu| mtu as u32);
                attr.qp_access_flags = self.access.unwrap_or_default().bits() as c_int;
                if let Some(address) = &self.address {
                    address.report(&mut attr.ah_attr);
                }
                $(attr.$field = self.$name.unwrap_or(0);)+
            }
        }
    };
}

attributes! {
    /// The local port, which may not exist.
    port: u32 = port_num, IB_QP_PORT, u32::MAX;
    /// The index of the partition key. RoCE has only one.
    pkey_index: u16 = pkey_index, IB_QP_PKEY_INDEX, 0;
    /// The key that incoming datagrams must carry.
    qkey: u32 = qkey, IB_QP_QKEY, u32::MAX;
    /// The first sequence number to expect.
    receive_psn: u32 = rq_psn, IB_QP_RQ_PSN, 0xff_ffff;
    /// The first sequence number to send.
    send_psn: u32 = sq_psn, IB_QP_SQ_PSN, 0xff_ffff;
    /// The peer's QP number.
    remote_qp: u32 = dest_qp_num, IB_QP_DEST_QPN, 0xff_ffff;
    /// The most reads to have outstanding.
    outbound_reads: u8 = max_rd_atomic, IB_QP_MAX_QP_RD_ATOMIC, u8::MAX;
    /// The most reads to serve at a time.
    inbound_reads: u8 = max_dest_rd_atomic, IB_QP_MAX_DEST_RD_ATOMIC, u8::MAX;
    /// The code for how long the peer should wait after an RNR NAK.
    min_rnr_timer: u8 = min_rnr_timer, IB_QP_MIN_RNR_TIMER, 31;
    /// The code for how long to wait for an acknowledgement.
    timeout: u8 = timeout, IB_QP_TIMEOUT, 31;
    /// How often to send again after a time-out.
    retry_count: u8 = retry_cnt, IB_QP_RETRY_CNT, 7;
    /// How often to send again after an RNR NAK; 7 is for ever.
    rnr_retry: u8 = rnr_retry, IB_QP_RNR_RETRY, 7;
    /// The highest rate in kb/s, or zero for no limit.
    rate_limit: u32 = rate_limit, IB_QP_RATE_LIMIT, u32::MAX;
}

fn at_most<T: Ord>(value: T, max: T) -> Result<T> {
    (value <= max).then_some(value).ok_or(EINVAL)
}

/// A request to modify a QP.
pub struct Change {
    /// The attributes to set.
    pub attributes: Attributes,
    kind: Type,
    mask: u32,
    assumed_state: Option<State>,
}

impl Change {
    /// # Safety
    ///
    /// As for [`Attributes::from_raw`].
    pub(super) unsafe fn new(kind: Type, attr: *const sys::ib_qp_attr, mask: u32) -> Result<Self> {
        // SAFETY: By the caller's promise; the assumed state is read only if the mask names it.
        unsafe {
            Ok(Self {
                attributes: Attributes::from_raw(attr, mask)?,
                kind,
                mask,
                assumed_state: (mask & sys::IB_QP_CUR_STATE != 0)
                    .then(|| (*attr).cur_qp_state.try_into())
                    .transpose()?,
            })
        }
    }

    /// A move to the error state, which every state allows.
    pub fn to_error(kind: Type) -> Self {
        Self {
            attributes: Attributes {
                state: Some(State::Error),
                ..Default::default()
            },
            kind,
            mask: sys::IB_QP_STATE,
            assumed_state: None,
        }
    }

    /// The attributes that the caller named, as `enum ib_qp_attr_mask`.
    pub fn mask(&self) -> u32 {
        self.mask
    }

    /// Checks the change for a QP that was last put in `current`, and returns its next state.
    pub fn check(&self, current: State) -> Result<State> {
        let current = match (self.assumed_state, current) {
            // A failed send moves a QP there without the driver's doing.
            (Some(State::Sqe), State::Rts | State::Sqd) => State::Sqe,
            (Some(assumed), _) if assumed != current => return Err(EINVAL),
            _ => current,
        };
        let next = self.attributes.state.unwrap_or(current);
        // The core's table lacks this one step, which programs take when they give up on a QP.
        let current = match (current, next) {
            (State::Reset, State::Error) => State::Init,
            _ => current,
        };
        // SAFETY: The core indexes tables with both states and the type, which are valid values.
        let allowed = unsafe {
            sys::ib_modify_qp_is_ok(current as u32, next as u32, self.kind as u32, self.mask)
        };
        allowed.then_some(next).ok_or(EINVAL)
    }
}
