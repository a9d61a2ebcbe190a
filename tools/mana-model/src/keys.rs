// SPDX-License-Identifier: MIT OR Apache-2.0

//! Memory keys: the protection checks and address translation of every data access.

use std::collections::BTreeMap;

use crate::bytes;
use crate::engine::Engine;
use crate::findings::Kind;
use crate::memory::{BadAddress, Region};
use crate::queue::Sge;

pub const LOCAL_READ: u32 = 1 << 0;
pub const LOCAL_WRITE: u32 = 1 << 1;
pub const REMOTE_READ: u32 = 1 << 2;
pub const REMOTE_WRITE: u32 = 1 << 3;
/// The above, atomics and window binding.
pub const KNOWN_ACCESS: u32 = 0x3f;

/// Sets an MR's remote key apart from its local key, so that swapping them fails.
pub const REMOTE_KEY_BIT: u32 = 0x80;

/// The channel and each registered device own the PD and the doorbell page whose number is their
/// device type, and a key for bus addresses.
pub const LAST_DEVICE_PD: u32 = 3;

pub fn device_key(pd_id: u32) -> u32 {
    pd_id << 8 | 0x10
}

pub enum Backing {
    Physical,
    Region(Region),
    Device { handle: u64, offset: u64 },
    Window,
}

pub struct Mr {
    pub pd_id: u32,
    pub access: u32,
    pub start: u64,
    pub length: u64,
    pub backing: Backing,
}

static DEVICE_MR: Mr = Mr::physical(0);

impl Mr {
    pub const fn physical(pd_id: u32) -> Self {
        Self {
            pd_id,
            access: LOCAL_READ | LOCAL_WRITE,
            start: 0,
            length: u64::MAX,
            backing: Backing::Physical,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum KeyError {
    Unknown,
    Rights,
    Range,
}

#[derive(Default)]
pub struct Keys {
    /// Every MR and window, by local key.
    pub mrs: BTreeMap<u32, Mr>,
}

impl Keys {
    /// Finds the MR that grants `right` over `sge`, and the offset of `sge` in it.
    fn resolve(&self, pd_id: u32, sge: Sge, right: u32) -> Result<(&Mr, u64), KeyError> {
        let remote = right & (REMOTE_READ | REMOTE_WRITE) != 0;
        let key = sge.key ^ if remote { REMOTE_KEY_BIT } else { 0 };
        let mr = if pd_id <= LAST_DEVICE_PD && key == device_key(pd_id) {
            &DEVICE_MR
        } else {
            let mr = self.mrs.get(&key).filter(|mr| mr.pd_id == pd_id);
            mr.ok_or(KeyError::Unknown)?
        };
        if mr.access & right == 0 {
            return Err(KeyError::Rights);
        }
        let offset = sge.address.checked_sub(mr.start).ok_or(KeyError::Range)?;
        match offset.checked_add(sge.length.into()) {
            Some(end) if end <= mr.length => Ok((mr, offset)),
            _ => Err(KeyError::Range),
        }
    }

    pub fn check(&self, pd_id: u32, sges: &[Sge], right: u32) -> Result<(), KeyError> {
        let mut used = sges.iter().filter(|sge| sge.length > 0);
        used.try_for_each(|sge| self.resolve(pd_id, *sge, right).map(drop))
    }
}

/// The non-empty pieces of `sges` that hold `len` bytes from `skip` on.
fn pieces(sges: &[Sge], mut skip: u64, len: usize) -> impl Iterator<Item = Sge> {
    let mut left = len as u64;
    sges.iter().filter_map(move |sge| {
        let skipped = skip.min(sge.length.into());
        let length = left.min(u64::from(sge.length) - skipped);
        skip -= skipped;
        left -= length;
        (length > 0).then_some(Sge {
            address: sge.address.wrapping_add(skipped),
            key: sge.key,
            length: length as u32,
        })
    })
}

impl Engine {
    /// Reads `len` bytes of the buffer that `sges` describe, from `skip` on.
    pub fn gather(
        &mut self,
        pd_id: u32,
        sges: &[Sge],
        skip: u64,
        len: usize,
        right: u32,
    ) -> Result<Vec<u8>, KeyError> {
        let mut data = vec![0; len];
        let mut done = 0;
        for piece in pieces(sges, skip, len) {
            let buf = &mut data[done..][..piece.length as usize];
            done += buf.len();
            let (mr, at) = self.keys.resolve(pd_id, piece, right)?;
            let result = match &mr.backing {
                Backing::Physical => self.memory.read(at, buf),
                Backing::Region(region) => region.read(&self.memory, at, buf),
                Backing::Device { handle, offset } => {
                    let block = self.device_memory.get(handle).ok_or(KeyError::Unknown)?;
                    bytes::put(
                        buf,
                        0,
                        bytes::slice(block, (offset + at) as usize, buf.len()),
                    );
                    Ok(())
                }
                Backing::Window => return Err(KeyError::Rights),
            };
            self.checked(result).ok_or(KeyError::Range)?;
        }
        (done == len).then_some(data).ok_or(KeyError::Range)
    }

    /// Writes `data` to the buffer that `sges` describe, from `skip` on.
    pub fn scatter(
        &mut self,
        pd_id: u32,
        sges: &[Sge],
        skip: u64,
        data: &[u8],
        right: u32,
    ) -> Result<(), KeyError> {
        let mut done = 0;
        for piece in pieces(sges, skip, data.len()) {
            let part = &data[done..][..piece.length as usize];
            done += part.len();
            let (mr, at) = self.keys.resolve(pd_id, piece, right)?;
            let result = match &mr.backing {
                Backing::Physical => self.memory.write(at, part),
                Backing::Region(region) => region.write(&self.memory, at, part),
                Backing::Device { handle, offset } => {
                    let block = self.device_memory.get_mut(handle);
                    bytes::put(
                        block.ok_or(KeyError::Unknown)?,
                        (offset + at) as usize,
                        part,
                    );
                    Ok(())
                }
                Backing::Window => return Err(KeyError::Rights),
            };
            self.checked(result).ok_or(KeyError::Range)?;
        }
        (done == data.len()).then_some(()).ok_or(KeyError::Range)
    }

    /// Turns a failed access into a finding.
    pub fn checked(&mut self, access: Result<(), BadAddress>) -> Option<()> {
        if let Err(BadAddress(address)) = access {
            let message = format!("{address:#x} is outside guest memory");
            self.findings.report(Kind::BadDma, message);
        }
        access.ok()
    }
}
