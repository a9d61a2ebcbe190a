// SPDX-License-Identifier: GPL-2.0

//! What must be kept while firmware may have an object, and the command that ends the need.

use crate::{
    channel::Channel,
    command::{
        Envelope,
        Progress,
        Purpose, //
    },
    object::Parent,
    Command,
    Failure, //
};
use core::mem;
use kernel::{
    prelude::*,
    sync::{
        atomic::Relaxed,
        Arc, //
    },
};

/// The most pieces of memory, and the most parents, that one object has. An RC QP has five of each.
const MAX_USES: usize = 5;
const MAX_DESTROY_BODY: usize = 16;

/// Memory that a device may use.
pub(crate) trait Memory: Send + Sync {
    fn bytes(&self) -> usize;
}

/// The device that made an object.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) device: u32,
    /// For the RDMA device, the channel's count of servicings when it was bound.
    pub(crate) servicings: Option<u32>,
}

/// A destroy command, kept as bytes so that it can outlive the driver's data.
struct Undo {
    envelope: Envelope,
    body: [u8; MAX_DESTROY_BODY],
    length: u8,
    servicings: Option<u32>,
}

/// All that must be kept while firmware may have an object.
#[derive(Default)]
pub(crate) struct Record {
    /// Absent if the handle is unknown, or may have been freed and given to another object.
    undo: Option<Undo>,
    memory: [Option<Arc<dyn Memory>>; MAX_USES],
    parents: [Option<Parent>; MAX_USES],
}

/// Puts `value` in the first empty slot.
#[inline]
fn append<T>(slots: &mut [Option<T>], value: T) -> Result {
    *slots.iter_mut().find(|slot| slot.is_none()).ok_or(E2BIG)? = Some(value);
    Ok(())
}

impl Record {
    pub(crate) fn of_memory(memory: Arc<dyn Memory>) -> Self {
        let mut record = Self::default();
        record.memory[0] = Some(memory);
        record
    }

    #[inline]
    pub(crate) fn hold(&mut self, memory: Arc<dyn Memory>) -> Result {
        append(&mut self.memory, memory)
    }

    #[inline]
    pub(crate) fn hold_parent(&mut self, parent: Parent) -> Result {
        append(&mut self.parents, parent)
    }

    /// Sets the command that destroys the object.
    #[inline]
    pub(crate) fn set_undo<D: Command<Reply = ()>>(&mut self, origin: Origin, command: &D) {
        const_assert!(size_of::<D>() <= MAX_DESTROY_BODY);
        let mut body = [0; MAX_DESTROY_BODY];
        body[..size_of::<D>()].copy_from_slice(command.as_bytes());
        self.undo = Some(Undo {
            envelope: Envelope::new::<D>(origin.device, Purpose::Destroy),
            body,
            length: size_of::<D>() as u8,
            servicings: origin.servicings,
        });
    }

    pub(crate) fn bytes(&self) -> u64 {
        let memory = self.memory.iter().flatten();
        memory.map(|memory| memory.bytes() as u64).sum()
    }

    /// Asks firmware to destroy the object.
    pub(crate) fn destroy(&self, channel: &Channel) -> Result<(), Failure> {
        // Firmware may have freed the handle along with a parent, or in servicing the RDMA device.
        let mut parents = self.parents.iter().map_while(Option::as_ref);
        let parents_live = parents.all(Parent::is_live);
        let is_current = |then| then == channel.rdma_servicings.load(Relaxed);
        let is_valid = |undo: &&Undo| parents_live && undo.servicings.is_none_or(is_current);
        let undo = self.undo.as_ref().filter(is_valid);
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

    /// Leaves the record fit to be dropped, whatever firmware says.
    #[inline]
    pub(crate) fn destroy_or_quarantine(&mut self, channel: &Channel) {
        if let Err(failure) = self.destroy(channel) {
            self.quarantine(channel, failure);
        }
    }

    /// Moves all that the record holds to the quarantine, because a command ended in `failure`.
    #[cold]
    #[inline(never)]
    pub(crate) fn quarantine(&mut self, channel: &Channel, failure: Failure) {
        channel.quarantine.admit(channel, mem::take(self), failure);
    }

    /// Notes that a destroy has failed, and so whether it may be tried again.
    pub(crate) fn note(&mut self, failure: Failure) {
        if matches!(failure, Failure::Unknown(_)) {
            self.undo = None;
        }
    }
}
