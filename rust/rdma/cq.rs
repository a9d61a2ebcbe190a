// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

mod completion;
mod notifier;

pub use completion::{
    Completion,
    Completions,
    Outcome,
    Status, //
};
pub use notifier::Notifier;

use crate::{
    context,
    details::Details,
    device::provider,
    object::{
        status,
        Object, //
    },
    sys,
    udata::{
        self,
        User, //
    },
};
use kernel::{
    error::from_result,
    prelude::*,
    sync::{
        barrier::{
            smp_mb,
            Write, //
        },
        Arc, //
    },
};

/// The verbs of completion queues.
pub trait Verbs: context::Verbs {
    /// The driver's data for a completion queue.
    type Cq: Send + Sync + 'static;

    /// Creates a queue, for the kernel if there is no `user`.
    fn create_cq(
        &self,
        request: Request<'_>,
        user: Option<User<'_, Self>>,
    ) -> impl PinInit<Self::Cq, Error>;

    /// How many completions a queue holds.
    fn cq_capacity(&self, cq: &Self::Cq) -> u32;

    /// Moves completions to `out` until either runs out. Must not sleep.
    ///
    /// An error is reported only if `out` is empty, so it should be returned again next time.
    fn poll_cq(&self, cq: &Self::Cq, out: &mut Completions<'_>) -> Result;

    /// Asks for one notification of the next completion. Must not sleep.
    ///
    /// Returns whether completions are waiting already.
    fn arm_cq(&self, cq: &Self::Cq) -> Result<bool>;

    /// Describes a queue to an operator.
    fn describe_cq(&self, cq: &Self::Cq, details: &mut Details) -> Result;
}

/// What a new queue should be like.
pub struct Request<'a> {
    /// The least number of completions that it must hold.
    pub entries: u32,
    /// The completion vector. A kernel caller's may be out of range.
    pub vector: u32,
    /// The way to its consumer.
    pub notifier: &'a Arc<Notifier>,
}

#[pin_data]
struct State<C> {
    notifier: Arc<Notifier>,
    #[pin]
    data: C,
}

type Cq<T> = Object<sys::ib_cq, State<<T as Verbs>::Cq>>;

/// Borrows the driver's data.
///
/// # Safety
///
/// `cq` must be a queue on a device of `T` that is not destroyed during `'a`.
pub(crate) unsafe fn data<'a, T: Verbs>(cq: *mut sys::ib_cq) -> &'a T::Cq {
    // SAFETY: `create_cq` initialised it, or the core would not have published it.
    &unsafe { Cq::<T>::data(cq) }.data
}

pub(crate) fn install<T: Verbs>(ops: &mut sys::ib_device_ops) {
    ops.size_ib_cq = Cq::<T>::SIZE;
    ops.create_cq = Some(create_cq::<T>);
    ops.pre_destroy_cq = Some(pre_destroy_cq::<T>);
    ops.destroy_cq = Some(destroy_cq::<T>);
    ops.poll_cq = Some(poll_cq::<T>);
    ops.req_notify_cq = Some(sys::rdma_rs_req_notify_cq);
    ops.fill_res_cq_entry = Some(fill_res_cq_entry::<T>);
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn create_cq<T: Verbs>(
    cq: *mut sys::ib_cq,
    attr: *const sys::ib_cq_init_attr,
    bundle: *mut sys::uverbs_attr_bundle,
) -> c_int {
    status(|| {
        // SAFETY: The core has set the device, and passes the verb's bundle or null.
        let (provider, attr, user) = unsafe {
            let device = (*cq).device;
            let user = User::new(device, sys::rdma_rs_bundle_udata(bundle));
            (provider::<T>(device), *attr, user)
        };
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        let notifier = &Notifier::new()?;
        let request = Request {
            entries: attr.cqe,
            vector: attr.comp_vector,
            notifier,
        };
        let state = try_pin_init!(State::<T::Cq> {
            notifier: Arc::clone(notifier),
            data <- provider.create_cq(request, user),
        });
        // SAFETY: The core allocated `size_ib_cq` bytes, publishes them only after success, and
        // then calls `destroy_cq`, which disconnects the notifier, before it frees them.
        unsafe {
            Cq::<T>::init(cq, state)?;
            (*cq).cqe = c_int::try_from(provider.cq_capacity(data::<T>(cq))).unwrap_or(c_int::MAX);
            Notifier::connect(notifier, cq);
        }
        Ok(())
    })
}

/// `ib_free_cq` stops its polling before `destroy_cq`, and an event in between would restart it.
///
/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn pre_destroy_cq<T: Verbs>(cq: *mut sys::ib_cq) -> c_int {
    // SAFETY: `ib_free_cq` destroys the queue only after this returns.
    unsafe { Cq::<T>::data(cq) }.notifier.disconnect();
    0
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn destroy_cq<T: Verbs>(cq: *mut sys::ib_cq, udata: *mut sys::ib_udata) -> c_int {
    // SAFETY: Uverbs locks the queue exclusively, and a kernel owner has stopped using it, except
    // from its completion handler, for which `disconnect` waits. Callers that ignore an error pass
    // a udata that is null or empty.
    status(|| unsafe {
        udata::expect_none(udata)?;
        Cq::<T>::data(cq).notifier.disconnect();
        Cq::<T>::drop_data(cq);
        Ok(())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn poll_cq<T: Verbs>(
    cq: *mut sys::ib_cq,
    capacity: c_int,
    array: *mut sys::ib_wc,
) -> c_int {
    // SAFETY: The caller of `ib_poll_cq` keeps the queue alive, and lends an array of that length.
    let (provider, data, mut out) = unsafe {
        let out = Completions::new(cq, array, capacity.try_into().unwrap_or(0));
        (provider::<T>((*cq).device), data::<T>(cq), out)
    };
    match (provider.poll_cq(data, &mut out), out.len()) {
        (Err(error), 0) => error.to_errno(),
        (_, 0) => 0,
        (_, count) => {
            // Pairs with `fifo::Producer::free_slot`. The consumer may tell another CPU that there
            // is room through a plain counter.
            smp_mb(Write);
            count as c_int
        }
    }
}

/// A request for solicited events gets every event, which consumers must allow for anyway.
///
/// # Safety
///
/// Only for the core to call, on a device of `T`.
pub(crate) unsafe extern "C" fn req_notify_cq<T: Verbs>(cq: *mut sys::ib_cq, flags: u32) -> c_int {
    // SAFETY: The caller of `ib_req_notify_cq` keeps the queue alive.
    let (provider, data) = unsafe { (provider::<T>((*cq).device), data::<T>(cq)) };
    from_result(|| {
        let waiting = provider.arm_cq(data)?;
        Ok((waiting && flags & sys::IB_CQ_REPORT_MISSED_EVENTS != 0).into())
    })
}

/// # Safety
///
/// Only for the core to call, on a device of `T`.
unsafe extern "C" fn fill_res_cq_entry<T: Verbs>(
    message: *mut sys::sk_buff,
    cq: *mut sys::ib_cq,
) -> c_int {
    // SAFETY: The core holds a restrack reference, for which destroying the queue waits.
    unsafe {
        let (provider, data) = (provider::<T>((*cq).device), data::<T>(cq));
        Details::add(message, |details| provider.describe_cq(data, details))
    }
}
