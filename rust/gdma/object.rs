// SPDX-License-Identifier: GPL-2.0

//! Objects in firmware, and the one rule for what happens to their memory.

use crate::{
    channel::Channel,
    command::{
        Envelope,
        Progress,
        Purpose, //
    },
    Command,
    Device,
    Failure,
    Kind,
    Region,
    Ring, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Full,
            Relaxed, //
        },
        Arc, //
    },
};

/// A command that makes an object.
pub trait Create: Command {
    /// The command that destroys it.
    type Destroy: Command<Reply = ()>;

    /// The new object's handle. Fields that firmware did not send have all bits set.
    fn handle(reply: &Self::Reply) -> u64;

    /// The command that destroys the object with `handle`.
    fn undo(&self, handle: u64) -> Self::Destroy;
}

/// What a [`Create`] command refers to.
#[derive(Default)]
pub struct Uses<'a> {
    /// Regions that firmware hands over to the new object. A refusal leaves them as they were.
    pub regions: &'a [Option<&'a Region>],
    /// Memory that the object's work requests will name by bus address.
    pub ring: Option<&'a Arc<Ring>>,
    /// Objects that must be destroyed after the new one.
    pub parents: &'a [Option<&'a Arc<Object>>],
}

/// Memory that a device may use.
pub(crate) trait Memory: Send + Sync {
    fn bytes(&self) -> usize;
}

/// The most pieces of memory, and the most parents, that one object has. An RC QP has five of each.
const MAX_USES: usize = 5;
const MAX_DESTROY_BODY: usize = 16;

/// A destroy command, kept as bytes so that it can outlive the driver's data.
struct Undo {
    envelope: Envelope,
    body: [u8; MAX_DESTROY_BODY],
    length: u8,
    /// For an object of the RDMA device, the channel's count of servicings when it was made.
    servicings: Option<u32>,
}

struct Parent(Arc<Object>);

impl Parent {
    #[inline]
    fn new(parent: &Arc<Object>) -> Self {
        parent.children.add(1, Relaxed);
        Self(parent.clone())
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.0.children.fetch_sub(1, Relaxed);
    }
}

/// All that must be kept while firmware may have an object.
///
/// It is allocated before the object is created, so that quarantining it cannot fail.
#[derive(Default)]
pub(crate) struct Record {
    /// Absent if the handle is unknown, or may have been freed and given to another object.
    undo: Option<Undo>,
    memory: [Option<Arc<dyn Memory>>; MAX_USES],
    parents: [Option<Parent>; MAX_USES],
    /// The link in the quarantine.
    pub(crate) next: Option<KBox<Record>>,
}

/// Puts `value` in the first empty slot.
fn append<T>(slots: &mut [Option<T>], value: T) -> Result {
    *slots.iter_mut().find(|slot| slot.is_none()).ok_or(E2BIG)? = Some(value);
    Ok(())
}

impl Record {
    #[inline]
    pub(crate) fn new() -> Result<KBox<Self>> {
        // Allocating first lets the record be written in place.
        Ok(KBox::new_uninit(GFP_KERNEL)?.write(Self::default()))
    }

    #[inline]
    pub(crate) fn hold(&mut self, memory: Arc<dyn Memory>) -> Result {
        append(&mut self.memory, memory)
    }

    pub(crate) fn bytes(&self) -> u64 {
        let memory = self.memory.iter().flatten();
        memory.map(|memory| memory.bytes() as u64).sum()
    }

    /// Asks firmware to destroy the object.
    #[inline]
    pub(crate) fn destroy(&self, channel: &Channel) -> Result<(), Failure> {
        // Firmware may have freed the handle along with a parent.
        let mut parents = self.parents.iter().flatten();
        let orphaned = parents.any(|parent| parent.0.state.load(Relaxed) != LIVE);
        // Or in servicing the RDMA device.
        let now = channel.rdma_servicings.load(Relaxed);
        let is_current = |undo: &&Undo| !orphaned && undo.servicings.is_none_or(|then| then == now);
        let undo = self.undo.as_ref().filter(is_current);
        let undo = undo.ok_or(Failure::Unknown(EPROTO))?;
        let fill = |buffer: &mut [u8]| {
            *buffer.first_chunk_mut().ok_or(EMSGSIZE)? = undo.body;
            Ok(undo.length.into())
        };
        match channel.mailbox.send_with(undo.envelope, fill)? {
            (Progress::Done, ()) => Ok(()),
            (Progress::MoreEntries, ()) => Err(Failure::Unknown(EPROTO)),
        }
    }

    /// Notes that a destroy has failed, and so whether it may be tried again.
    pub(crate) fn note(&mut self, failure: Failure) {
        if matches!(failure, Failure::Unknown(_)) {
            self.undo = None;
        }
    }
}

/// Firmware has the object.
const LIVE: u32 = 0;
/// Firmware has destroyed it, or merged it into another.
const GONE: u32 = 1;
/// Firmware may have it, but it must not be named again.
const UNKNOWN: u32 = 2;

/// An object in firmware. Dropping it destroys it, and may sleep.
pub struct Object {
    channel: Arc<Channel>,
    handle: u64,
    state: Atomic<u32>,
    children: Atomic<usize>,
    /// Present until `drop` gives it to the quarantine.
    record: Option<KBox<Record>>,
}

impl Object {
    /// Takes ownership of what a create command has made, if anything.
    ///
    /// `created` is the handle, or why there is none. An unknown outcome quarantines `record`.
    pub(crate) fn adopt<D: Command<Reply = ()>>(
        device: &Device,
        mut record: KBox<Record>,
        created: Result<u64, Failure>,
        undo: impl FnOnce(u64) -> D,
    ) -> Result<Self, Failure> {
        const_assert!(size_of::<D>() <= MAX_DESTROY_BODY);
        let channel = &device.channel;
        let handle = match created {
            Ok(handle) => handle,
            Err(failure) => {
                if matches!(failure, Failure::Unknown(_)) {
                    channel.quarantine.admit(channel, record, failure);
                }
                return Err(failure);
            }
        };
        let mut body = [0; MAX_DESTROY_BODY];
        body[..size_of::<D>()].copy_from_slice(undo(handle).as_bytes());
        record.undo = Some(Undo {
            envelope: device.envelope::<D>(Purpose::Destroy),
            body,
            length: size_of::<D>() as u8,
            servicings: (device.kind() == Kind::Rdma)
                .then(|| channel.rdma_servicings.load(Relaxed)),
        });
        Ok(Self {
            channel: channel.clone(),
            handle,
            state: Atomic::new(LIVE),
            children: Atomic::new(0),
            record: Some(record),
        })
    }

    /// The number by which commands name the object.
    #[inline]
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Whether firmware has the object under its handle.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.state.load(Relaxed) == LIVE
    }

    /// Destroys the object now, to learn whether that works. After a refusal it may be tried again.
    ///
    /// If it still has children, which means that they are in quarantine, this succeeds and leaves
    /// the destruction to follow theirs.
    #[inline]
    pub fn destroy(&self) -> Result {
        if self.children.load(Relaxed) != 0 {
            return Ok(());
        }
        self.destroy_despite_children()
    }

    /// Destroys the object now even if it has children. They then stay in quarantine until the
    /// device is quiet.
    #[inline]
    pub fn destroy_despite_children(&self) -> Result {
        Ok(self.send_destroy()?)
    }

    /// Gives up on destroying the object. When dropped, it stays in quarantine until the device is
    /// quiet.
    pub fn abandon(&self) {
        let _ = self.state.cmpxchg(LIVE, UNKNOWN, Full);
    }

    fn send_destroy(&self) -> Result<(), Failure> {
        let record = match (self.state.cmpxchg(LIVE, UNKNOWN, Full), &self.record) {
            (Ok(_), Some(record)) => record,
            (Err(GONE), _) => return Ok(()),
            _ if self.channel.mailbox.has_timed_out() => return Err(Failure::Unknown(ETIMEDOUT)),
            _ => return Err(Failure::Unknown(EPROTO)),
        };
        let result = record.destroy(&self.channel);
        match result {
            Ok(()) => self.state.store(GONE, Relaxed),
            Err(Failure::Refused(_)) => self.state.store(LIVE, Relaxed),
            Err(Failure::Unknown(_)) => {}
        }
        result
    }

    fn destroy_or_quarantine(&mut self) {
        if let Err(failure) = self.send_destroy() {
            if let Some(record) = self.record.take() {
                let channel = &self.channel;
                channel.quarantine.admit(channel, record, failure);
            }
        }
    }
}

impl Drop for Object {
    #[inline]
    fn drop(&mut self) {
        if *self.state.get_mut() != GONE {
            self.destroy_or_quarantine();
        }
    }
}

impl Device {
    /// Creates an object in firmware.
    ///
    /// The rest of the reply is unchecked. Dropping the object undoes the command.
    pub fn create<C: Create>(&self, command: &C, uses: Uses<'_>) -> Result<(Object, C::Reply)> {
        let regions = uses.regions.iter().flatten();
        let mut record = Record::new()?;
        for region in regions.clone() {
            if region.is_consumed() {
                return Err(EINVAL);
            }
            record.hold(region.memory.clone())?;
        }
        if let Some(ring) = uses.ring {
            record.hold(ring.clone())?;
        }
        for parent in uses.parents.iter().flatten() {
            // The handle of a parent whose destruction was never confirmed may be another's by now.
            if !parent.is_live() {
                return Err(EINVAL);
            }
            append(&mut record.parents, Parent::new(parent))?;
        }

        let envelope = self.envelope::<C>(Purpose::Create);
        let sent = self.channel.mailbox.send(envelope, command);
        if !matches!(sent, Err(Failure::Refused(_))) {
            regions.for_each(|region| region.object.state.store(GONE, Relaxed));
        }
        let created = match sent.as_ref().map(|(_, reply)| C::handle(reply)) {
            Ok(u64::MAX) => Err(Failure::Unknown(EPROTO)),
            result => result.map_err(|&failure| failure),
        };
        let object = Object::adopt(self, record, created, |handle| command.undo(handle))?;
        match sent? {
            (Progress::Done, reply) => Ok((object, reply)),
            (Progress::MoreEntries, _) => Err(EPROTO),
        }
    }
}
