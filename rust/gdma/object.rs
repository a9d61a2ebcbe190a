// SPDX-License-Identifier: GPL-2.0

//! Objects in firmware, and the one rule for what happens to their memory.

use crate::{
    channel::Channel,
    command::{
        Progress,
        Purpose, //
    },
    record::Record,
    Command,
    Device,
    Failure,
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
        Arc,
        UniqueArc, //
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

/// A child's hold on an object.
pub(crate) struct Parent(Arc<Object>);

impl Parent {
    #[inline]
    fn new(parent: &Arc<Object>) -> Self {
        parent.children.add(1, Relaxed);
        Self(parent.clone())
    }

    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.0.is_live()
    }
}

impl Drop for Parent {
    #[inline]
    fn drop(&mut self) {
        self.0.children.fetch_sub(1, Relaxed);
    }
}

/// Firmware has the object.
const LIVE: u32 = 0;
/// There is nothing to destroy: not yet, or no longer.
const GONE: u32 = 1;
/// Firmware may have it, but it must not be named again.
const UNKNOWN: u32 = 2;

/// An object in firmware. Dropping it destroys it, and may sleep.
pub struct Object {
    channel: Arc<Channel>,
    handle: u64,
    state: Atomic<u32>,
    children: Atomic<usize>,
    record: Record,
}

impl Object {
    #[inline]
    fn blank(device: &Device) -> Self {
        Self {
            channel: device.channel.clone(),
            handle: 0,
            state: Atomic::new(GONE),
            children: Atomic::new(0),
            record: Record::default(),
        }
    }

    /// Makes a blank object what `command` creates. After an error it must be dropped.
    #[inline]
    fn create<C: Create>(
        &mut self,
        device: &Device,
        command: &C,
        uses: Uses<'_>,
    ) -> Result<C::Reply> {
        let regions = uses.regions.iter().flatten();
        for region in regions.clone() {
            if region.is_consumed() {
                return Err(EINVAL);
            }
            self.record.hold(region.memory.clone())?;
        }
        if let Some(ring) = uses.ring {
            self.record.hold(ring.clone())?;
        }
        for parent in uses.parents.iter().flatten() {
            // The handle of a parent whose destruction was never confirmed may be another's by now.
            if !parent.is_live() {
                return Err(EINVAL);
            }
            self.record.hold_parent(Parent::new(parent))?;
        }

        let envelope = device.envelope::<C>(Purpose::Create);
        let sent = self.channel.mailbox.send(envelope, command);
        if let Err(Failure::Refused(error)) = sent {
            return Err(error);
        }
        regions.for_each(|region| region.consume());
        let created = sent.and_then(|(progress, reply)| match C::handle(&reply) {
            u64::MAX => Err(Failure::Unknown(EPROTO)),
            _ => Ok((progress, reply)),
        });
        let (progress, reply) =
            created.inspect_err(|&failure| self.record.quarantine(&self.channel, failure))?;

        self.handle = C::handle(&reply);
        self.record
            .set_undo(device.origin, &command.undo(self.handle));
        *self.state.get_mut() = LIVE;
        match progress {
            Progress::Done => Ok(reply),
            Progress::MoreEntries => Err(EPROTO),
        }
    }

    /// The number by which commands name the object.
    #[inline]
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// Whether firmware has the object under its handle.
    #[inline]
    fn is_live(&self) -> bool {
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
        match self.state.cmpxchg(LIVE, UNKNOWN, Full) {
            Ok(_) => {}
            Err(GONE) => return Ok(()),
            Err(_) => return Err(self.why_unknown()),
        }
        let result = self.record.destroy(&self.channel);
        match result {
            Ok(()) => self.state.store(GONE, Relaxed),
            Err(Failure::Refused(_)) => self.state.store(LIVE, Relaxed),
            Err(Failure::Unknown(_)) => {}
        }
        Ok(result?)
    }

    /// Gives up on destroying the object. When dropped, it stays in quarantine until the device is
    /// quiet.
    pub fn abandon(&self) {
        let _ = self.state.cmpxchg(LIVE, UNKNOWN, Full);
    }

    #[cold]
    fn why_unknown(&self) -> Error {
        if self.channel.mailbox.has_timed_out() {
            ETIMEDOUT
        } else {
            EPROTO
        }
    }
}

impl Drop for Object {
    #[inline]
    fn drop(&mut self) {
        match *self.state.get_mut() {
            GONE => {}
            LIVE => self.record.destroy_or_quarantine(&self.channel),
            _ => {
                let failure = Failure::Unknown(self.why_unknown());
                self.record.quarantine(&self.channel, failure);
            }
        }
    }
}

impl Device {
    /// Creates an object in firmware.
    ///
    /// The rest of the reply is unchecked. Dropping the object undoes the command.
    #[inline]
    pub fn create<C: Create>(&self, command: &C, uses: Uses<'_>) -> Result<(Object, C::Reply)> {
        let mut object = Object::blank(self);
        let reply = object.create(self, command, uses)?;
        Ok((object, reply))
    }

    /// The same, for an object that may become a parent.
    #[inline]
    pub fn create_shared<C: Create>(
        &self,
        command: &C,
        uses: Uses<'_>,
    ) -> Result<(Arc<Object>, C::Reply)> {
        // Allocating first lets the object be made in place.
        let mut object = UniqueArc::new_uninit(GFP_KERNEL)?.write(Object::blank(self));
        let reply = object.create(self, command, uses)?;
        Ok((object.into(), reply))
    }
}
