// SPDX-License-Identifier: GPL-2.0

//! An open context, and the objects made through it.
//!
//! Objects are not destroyed when they are dropped, since the tests decide when and whether that
//! happens. Dropping the session destroys what is left.

use std::ops::Deref;
use std::time::Duration;

use anyhow::{Context, Result};
use mana_verbs::uverbs::{self, *};
use zerocopy::Immutable;

use crate::system::PATIENCE;
use crate::Device;

/// An open uverbs file with its context. It dereferences to the file, for plain requests.
pub struct Session {
    /// The device that it was opened on.
    pub device: Device,
    /// What creating the context returned.
    pub info: ContextInfo,
    file: Uverbs,
}

/// Opens a device without creating a context.
pub fn open_file(device: &Device) -> uverbs::Result<Uverbs> {
    // SAFETY: The tests give the device only `Buffer`s and unmapped addresses.
    unsafe { Uverbs::open(&device.name) }
}

impl Session {
    /// Opens `device`.
    pub fn open(device: &Device) -> uverbs::Result<Self> {
        let file = open_file(device)?;
        Ok(Self {
            device: device.clone(),
            info: file.get_context()?,
            file,
        })
    }

    /// Opens the first adapter's RoCE device.
    pub fn roce() -> Result<Self> {
        Ok(Self::open(&Device::roce(0)?)?)
    }

    /// Opens the first adapter's Ethernet device.
    pub fn ethernet() -> Result<Self> {
        Ok(Self::open(&Device::ethernet(0)?)?)
    }

    /// Carries out a plan from [`plan`](crate::plan).
    pub fn create<R, I, O>(&self, plan: Plan<R, I, O>) -> uverbs::Result<Made<R::Response, O>>
    where
        R: Request,
        I: IntoBytes + Immutable,
        O: IntoBytes + FromBytes,
    {
        let mut driver = plan.output;
        let call = self.call(&plan.request).input(&plan.input);
        let core = call.output(&mut driver).fault(plan.fault).send()?;
        let rings = plan.rings;
        Ok(Made {
            core,
            driver,
            rings,
        })
    }

    /// Destroys an object.
    pub fn destroy<C: Object, O>(&self, object: &Made<C, O>) -> uverbs::Result<()> {
        self.send(&object.core.destroyer()).map(drop)
    }

    /// The device's attributes.
    pub fn query_device(&self) -> uverbs::Result<QueryDeviceResp> {
        self.send(&QueryDevice::default())
    }

    /// A port's attributes.
    pub fn query_port(&self, port_num: u8) -> uverbs::Result<QueryPortResp> {
        self.send(&QueryPort {
            port_num,
            ..Default::default()
        })
    }

    /// A queue pair's attributes.
    pub fn query_qp<O>(&self, qp: &Qp<O>) -> uverbs::Result<QueryQpResp> {
        self.send(&QueryQp {
            qp_handle: qp.handle(),
            ..Default::default()
        })
    }

    /// Waits for an asynchronous event of one of `types`, and discards those before it.
    pub fn wait_for_event(&self, types: &[u32]) -> Result<AsyncEvent> {
        loop {
            let event = self.info.events.next(PATIENCE)?;
            let event = event.with_context(|| format!("no event of type {types:?}"))?;
            if types.contains(&event.event_type) {
                return Ok(event);
            }
        }
    }

    /// Takes the asynchronous events that have arrived.
    pub fn take_events(&self) -> Vec<AsyncEvent> {
        std::iter::from_fn(|| self.info.events.next(Duration::ZERO).ok()?).collect()
    }
}

impl Deref for Session {
    type Target = Uverbs;

    fn deref(&self) -> &Uverbs {
        &self.file
    }
}

/// A request that creates an object, with its driver data and rings. Tests may change any part.
pub struct Plan<R, I = (), O = ()> {
    /// The core's request.
    pub request: R,
    /// The driver's input.
    pub input: I,
    /// Room for the driver's output.
    pub output: O,
    /// The memory that the request points to.
    pub rings: Vec<Buffer>,
    /// The buffer of the request that is to be unmapped, if any.
    pub fault: Option<Fault>,
}

impl<R, I, O: Default> Plan<R, I, O> {
    /// A plan with zeroed output and no fault.
    pub fn new(request: R, input: I, rings: Vec<Buffer>) -> Self {
        Self {
            request,
            input,
            output: O::default(),
            rings,
            fault: None,
        }
    }
}

impl<R, I, O> Plan<R, I, O> {
    /// Changes the plan.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

/// An object that was created.
#[derive(Debug)]
pub struct Made<C, O = ()> {
    /// The core's response.
    pub core: C,
    /// The driver's output.
    pub driver: O,
    /// The memory of its plan.
    pub rings: Vec<Buffer>,
}

impl<C: Object, O> Made<C, O> {
    /// The handle by which requests name it.
    pub fn handle(&self) -> u32 {
        self.core.handle()
    }
}

/// A protection domain.
pub type Pd = Made<AllocPdResp, mana::AllocPdResp>;
/// A completion queue.
pub type Cq = Made<CreateCqResp, mana::CreateCqResp>;
/// A queue pair, whose type decides the driver's output.
pub type Qp<O> = Made<CreateQpResp, O>;
/// A work queue.
pub type Wq = Made<CreateWqResp>;
/// An indirection table.
pub type Table = Made<CreateRwqIndTableResp>;
/// A device memory allocation.
pub type Dm = Made<AllocDmResp>;

/// The core's response to a creation.
pub trait Object {
    /// The request that destroys such an object.
    type Destroy: Request;

    /// The new object's handle.
    fn handle(&self) -> u32;

    /// The request that destroys it.
    fn destroyer(&self) -> Self::Destroy;
}

macro_rules! objects {
    ($($response:ident.$handle:ident => $destroy:ident;)*) => {$(
        impl Object for $response {
            type Destroy = $destroy;

            fn handle(&self) -> u32 {
                self.$handle
            }

            #[allow(clippy::needless_update, reason = "some requests have other fields")]
            fn destroyer(&self) -> $destroy {
                $destroy { $handle: self.$handle, ..Default::default() }
            }
        }
    )*};
}

objects! {
    AllocPdResp.pd_handle => DeallocPd;
    RegMrResp.mr_handle => DeregMr;
    AllocMwResp.mw_handle => DeallocMw;
    AllocDmResp.dm_handle => FreeDm;
    CreateCqResp.cq_handle => DestroyCq;
    CreateQpResp.qp_handle => DestroyQp;
    CreateWqResp.wq_handle => DestroyWq;
    CreateRwqIndTableResp.ind_tbl_handle => DestroyRwqIndTable;
}
