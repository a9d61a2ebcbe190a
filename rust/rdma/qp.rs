// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod attributes;
mod handle;
mod post;

pub use attributes::{
    Attributes,
    Change,
    State, //
};
pub(crate) use handle::Owner;
pub use handle::{
    Handle,
    RequestId,
    Side, //
};
pub use post::{
    Datagram,
    Receive,
    Receives,
    Send as SendRequest,
    Sends,
    Sge, //
};

use crate::{
    ah,
    c_enum,
    cq,
    details::Details,
    device::provider,
    object::{
        status,
        Object, //
    },
    pd,
    sys,
    udata::{
        self,
        User, //
    },
    wq::Table, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};

/// The Q_Key of every management datagram.
pub const GSI_QKEY: u32 = sys::RDMA_RS_QP1_QKEY;

c_enum! {
    /// The service that a QP gives.
    pub enum Type else EOPNOTSUPP {
        /// The core's management datagrams.
        Gsi = IB_QPT_GSI,
        /// A reliable connection.
        Rc = IB_QPT_RC,
        /// An unreliable connection.
        Uc = IB_QPT_UC,
        /// Unreliable datagrams.
        Ud = IB_QPT_UD,
        /// Ethernet frames.
        RawPacket = IB_QPT_RAW_PACKET,
    }
}

/// The sizes of a QP's queues. Inline data is not offered.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// The most outstanding sends.
    pub send_wr: u32,
    /// The most outstanding receives.
    pub recv_wr: u32,
    /// The most SGEs in a send.
    pub send_sge: u32,
    /// The most SGEs in a receive.
    pub recv_sge: u32,
}

/// What a new QP should be like.
pub struct Request<'a, T: Verbs> {
    /// Its service.
    pub kind: Type,
    /// Its protection domain.
    pub pd: &'a T::Pd,
    /// Where send completions go. A QP with a table may have neither CQ.
    pub send_cq: Option<&'a T::Cq>,
    /// Where receive completions go.
    pub recv_cq: Option<&'a T::Cq>,
    /// The work queues that it receives into, in place of a queue of its own.
    pub table: Option<Table<'a, T>>,
    /// The sizes of its queues.
    pub capacity: Capacity,
    /// Whether every send gets a completion.
    pub signal_all: bool,
    /// The port of a GSI QP.
    pub port: u32,
    /// The way to its consumer.
    pub handle: &'a Arc<Handle>,
}

/// The verbs of queue pairs.
pub trait Verbs: pd::Verbs + cq::Verbs + ah::Verbs {
    /// The driver's data for a queue pair.
    type Qp: Send + Sync + 'static;

    /// Creates a QP of exactly the capacity asked for; for the kernel if there is no `user`.
    fn create_qp(
        &self,
        request: Request<'_, Self>,
        user: Option<User<'_, Self>>,
    ) -> impl PinInit<Self::Qp, Error>;

    /// The number by which peers address a QP.
    fn qp_number(&self, qp: &Self::Qp) -> u32;

    /// Changes a QP. Calls may race; use [`Change::check`] under a lock.
    fn modify_qp(&self, qp: &Self::Qp, change: &Change) -> Result;

    /// The attributes that a QP has been given.
    fn query_qp(&self, qp: &Self::Qp) -> Attributes;

    /// Accepts sends until none is left or one is in error. Must not sleep.
    fn post_send(&self, qp: &Self::Qp, requests: &mut Sends<'_, Self>) -> Result;

    /// Accepts receives until none is left or one is in error. Must not sleep.
    fn post_recv(&self, qp: &Self::Qp, requests: &mut Receives<'_>) -> Result;

    /// Describes a QP to an operator.
    fn describe_qp(&self, qp: &Self::Qp, details: &mut Details) -> Result;
}

#[pin_data]
struct Inner<Q> {
    handle: Arc<Handle>,
    kind: Type,
    capacity: sys::ib_qp_cap,
    signalling: sys::ib_sig_type,
    #[pin]
    data: Q,
}

type Qp<T> = Object<sys::ib_qp, Inner<<T as Verbs>::Qp>>;

/// # Safety
///
/// `qp` must be a QP on a device of `T` that the running verb holds for `'a`.
#[inline]
unsafe fn resolve<'a, T: Verbs>(qp: *mut sys::ib_qp) -> (&'a T, &'a Inner<T::Qp>) {
    // SAFETY: `create_qp` initialised it, or the core would not have published it.
    unsafe { (provider::<T>((*qp).device), Qp::<T>::data(qp)) }
}

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.size_ib_qp = Qp::<T>::SIZE;
    ops.create_qp = Some(create_qp::<T>);
    ops.modify_qp = Some(modify_qp::<T>);
    ops.query_qp = Some(query_qp::<T>);
    ops.destroy_qp = Some(destroy_qp::<T>);
    ops.post_send = Some(post::post_send::<T>);
    ops.post_recv = Some(post::post_recv::<T>);
    ops.fill_res_qp_entry = Some(fill_res_qp_entry::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn create_qp<T: Verbs>(
    qp: *mut sys::ib_qp,
    raw_attr: *mut sys::ib_qp_init_attr,
    udata: *mut sys::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: The core passes its caller's attributes, and a QP with its domain set or null.
        let (attr, pd) = unsafe { (*raw_attr, (*qp).pd) };
        let kind = Type::try_from(attr.qp_type)?;
        if attr.create_flags != 0 || !attr.srq.is_null() || pd.is_null() {
            return Err(EOPNOTSUPP);
        }
        let handle = &Handle::new(qp, &attr)?;
        // SAFETY: Uverbs holds every parent for reading until the verb returns, as a kernel caller
        // must too, and they are all on this device.
        let (provider, request, user) = unsafe {
            let cq = |cq: *mut sys::ib_cq| (!cq.is_null()).then(|| cq::data::<T>(cq));
            let (provider, pd) = pd::parent::<T>(pd);
            let request = Request {
                kind,
                pd,
                send_cq: cq(attr.send_cq),
                recv_cq: cq(attr.recv_cq),
                table: Table::new(attr.rwq_ind_tbl),
                capacity: Capacity {
                    send_wr: attr.cap.max_send_wr,
                    recv_wr: attr.cap.max_recv_wr,
                    send_sge: attr.cap.max_send_sge,
                    recv_sge: attr.cap.max_recv_sge,
                },
                signal_all: attr.sq_sig_type == sys::IB_SIGNAL_ALL_WR,
                port: attr.port_num,
                handle,
            };
            (provider, request, User::new((*qp).device, udata))
        };
        // Programs ask for inline data as a matter of course and cope with less, so the request is
        // cut rather than refused.
        let granted = sys::ib_qp_cap {
            max_inline_data: 0,
            ..attr.cap
        };
        let inner = try_pin_init!(Inner::<T::Qp> {
            handle: Arc::clone(handle),
            kind,
            capacity: granted,
            signalling: attr.sq_sig_type,
            data <- provider.create_qp(request, user),
        });
        // SAFETY: The core allocated `size_ib_qp` bytes, publishes them only after success, and
        // then calls `destroy_qp`, which disconnects the handle, before it frees them. It reads the
        // granted capacity back from the attributes.
        unsafe {
            Qp::<T>::init(qp, inner)?;
            (*qp).qp_num = provider.qp_number(&Qp::<T>::data(qp).data);
            (*raw_attr).cap = granted;
            Handle::connect(handle);
        }
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn modify_qp<T: Verbs>(
    qp: *mut sys::ib_qp,
    attr: *mut sys::ib_qp_attr,
    mask: c_int,
    udata: *mut sys::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: The caller holds the QP, and `_ib_modify_qp` the source GID entry. The fields
        // that the mask names are initialised.
        let (provider, inner, change) = unsafe {
            udata::expect_none(udata)?;
            let (provider, inner) = resolve::<T>(qp);
            (provider, inner, Change::new(inner.kind, attr, mask as u32)?)
        };
        provider.modify_qp(&inner.data, &change)?;
        if change.attributes.state == Some(State::Reset) {
            inner.handle.reset();
        }
        if let Some(port) = change.attributes.port {
            inner.handle.set_port(port);
        }
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn query_qp<T: Verbs>(
    qp: *mut sys::ib_qp,
    attr: *mut sys::ib_qp_attr,
    _mask: c_int,
    init: *mut sys::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The caller holds the QP and lends both structures. They arrive uninitialised and go
    // to user space, and zero is valid for all their fields.
    unsafe {
        let (provider, inner) = resolve::<T>(qp);
        attr.write_bytes(0, 1);
        init.write_bytes(0, 1);
        let (attr, init) = (&mut *attr, &mut *init);
        provider.query_qp(&inner.data).report(attr);
        attr.cap = inner.capacity;
        init.cap = inner.capacity;
        init.sq_sig_type = inner.signalling;
        init.qp_type = inner.kind as u32;
        init.port_num = attr.port_num;
        init.qp_context = (*qp).qp_context;
        init.event_handler = (*qp).registered_event_handler;
        init.send_cq = (*qp).send_cq;
        init.recv_cq = (*qp).recv_cq;
    }
    0
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn destroy_qp<T: Verbs>(qp: *mut sys::ib_qp, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: Uverbs locks the QP exclusively, and a kernel owner has stopped using it, except from
    // its event handler, for which `disconnect` waits. The caller that ignores an error, the
    // unwinding in `create_qp`, passes a udata that is null or empty.
    status(|| unsafe {
        udata::expect_none(udata)?;
        Qp::<T>::data(qp).handle.disconnect();
        Qp::<T>::drop_data(qp);
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn fill_res_qp_entry<T: Verbs>(
    message: *mut sys::sk_buff,
    qp: *mut sys::ib_qp,
) -> c_int {
    // SAFETY: The core holds a restrack reference, for which destroying the QP waits.
    unsafe {
        let (provider, inner) = resolve::<T>(qp);
        Details::add(message, |details| {
            provider.describe_qp(&inner.data, details)
        })
    }
}
