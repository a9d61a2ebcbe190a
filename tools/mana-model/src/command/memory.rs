// SPDX-License-Identifier: MIT OR Apache-2.0

//! DMA regions, PDs, MRs, windows and device memory.

use super::*;
use crate::adapter::Pd;
use crate::keys::{Backing, KNOWN_ACCESS, LOCAL_READ, Mr, REMOTE_KEY_BIT};
use crate::memory::{GuestMemory, PAGE_SHIFT};

const MAX_REGIONS: u64 = 1 << 18;
const MAX_DM_BLOCKS: u64 = 4096;

const PD_ALLOWS_PHYSICAL: u32 = 1 << 0;
const PD_SHORT_ID: u32 = 1 << 2;
/// Set in the number of a PD that did not ask for a short one.
const LONG_PD_ID: u32 = 1 << 16;

const MR_PHYSICAL: u32 = 1;
const MR_VIRTUAL: u32 = 2;
const MR_ZERO_BASED: u32 = 4;
const MR_DEVICE: u32 = 5;
const WINDOW_1: u32 = 6;
const WINDOW_2: u32 = 7;

/// Appends the request's page list, or leaves the region as it was.
fn add_pages(region: &mut Region, request: &Request, memory: &GuestMemory) -> Outcome {
    let count = request.u64("list_len");
    let pages: Vec<u64> = request.list("pages").take(count as usize).collect();
    well_formed(count > 0 && pages.len() as u64 == count, "bad list length")?;
    well_formed(count <= region.missing_pages(), "too many pages")?;
    let aligned = pages.iter().all(|at| at.is_multiple_of(region.page_size()));
    well_formed(aligned, "a page is not aligned")?;

    let known = region.pages.len();
    let start = ((known as u64) << region.page_shift).saturating_sub(region.offset);
    region.pages.extend(pages);
    let outside = region
        .spans(start, u64::MAX)
        .find(|(at, len)| !memory.contains(*at, *len));
    if let Some((address, _)) = outside {
        region.pages.truncate(known);
        let why = format!("{address:#x} is outside guest memory");
        return Err(blamed(Kind::BadDma, why));
    }
    let more = u64::from(region.missing_pages() > 0);
    Ok(vec![("status", MORE_ENTRIES * more)])
}

impl Adapter {
    pub(super) fn create_dma_region(&mut self, request: &Request) -> Outcome {
        let (length, offset) = (request.u64("length"), request.u64("offset"));
        let (page_type, count) = (request.u32("page_type"), request.u64("page_count"));
        let large = self.engine.settings.large_pages && matches!(page_type, 10 | 18 | 19);
        well_formed(page_type <= 9 || large, "unknown page type")?;
        let page_shift = PAGE_SHIFT + page_type;
        allowed(length > 0, "empty region")?;
        well_formed(offset < 1 << page_shift, "the offset is past the page")?;
        let needed = length.saturating_add(offset).div_ceil(1 << page_shift);
        well_formed(count == needed, "the page count does not fit the length")?;
        below(self.objects.regions.len(), MAX_REGIONS, "regions")?;
        let claim = self.page_budget.claim(count);
        allowed(claim.is_some(), "too many pages are registered")?;
        let mut region = Region {
            pages: Vec::new(),
            page_shift,
            offset,
            length,
            seq: self.trace.next_seq,
            claim,
        };
        let mut reply = add_pages(&mut region, request, &self.engine.memory)?;
        let handle = self.new_handle();
        self.objects.regions.insert(handle, region);
        reply.push(("region", handle));
        Ok(reply)
    }

    pub(super) fn dma_region_add_pages(&mut self, request: &Request) -> Outcome {
        let region = find(
            &mut self.objects.regions,
            "DMA region",
            request.u64("region"),
        )?;
        add_pages(region, request, &self.engine.memory)
    }

    pub(super) fn destroy_dma_region(&mut self, request: &Request) -> Outcome {
        self.take_region(request.u64("region")).map(|_| vec![])
    }

    pub(super) fn create_pd(&mut self, request: &Request) -> Outcome {
        let (flags, settings) = (request.u32("flags"), &self.engine.settings);
        let known = flags & !(PD_ALLOWS_PHYSICAL | PD_SHORT_ID) == 0;
        well_formed(known, "unknown flags")?;
        below(self.objects.pds.len(), settings.max_pd, "PDs")?;
        let id = self
            .objects
            .ids
            .pd
            .take(settings.lowest_ids)
            .ok_or_else(exhausted)?;
        let id = if flags & PD_SHORT_ID == 0 {
            id | LONG_PD_ID
        } else {
            id
        };
        let pd = Pd {
            id,
            allows_physical: flags & PD_ALLOWS_PHYSICAL != 0,
            users: 0,
        };
        let handle = self.new_handle();
        self.objects.pds.insert(handle, pd);
        Ok(vec![("pd_handle", handle), ("pd_id", id.into())])
    }

    pub(super) fn destroy_pd(&mut self, request: &Request) -> Outcome {
        let handle = request.u64("pd_handle");
        let pd = find(&mut self.objects.pds, "PD", handle)?;
        let wqs = self.objects.wqs.values().filter(|wq| wq.pd_id == pd.id);
        unused(pd.users + wqs.count(), "PD")?;
        self.objects.ids.pd.release(pd.id & !LONG_PD_ID);
        self.objects.pds.remove(&handle);
        Ok(vec![])
    }

    pub(super) fn create_mr(&mut self, request: &Request) -> Outcome {
        let (pd_handle, mr_type) = (request.u64("pd_handle"), request.u32("mr_type"));
        well_formed(request.u32("access") & !KNOWN_ACCESS == 0, "unknown access")?;
        let pd = find(&mut self.objects.pds, "PD", pd_handle)?;
        let (pd_id, allows_physical) = (pd.id, pd.allows_physical);
        let (objects, settings) = (&self.objects, &self.engine.settings);
        let is_window = matches!(mr_type, WINDOW_1 | WINDOW_2);
        match is_window {
            true => below(objects.windows, settings.max_mw, "windows")?,
            false => below(objects.mrs.len() - objects.windows, settings.max_mr, "MRs")?,
        }
        let mr = match mr_type {
            MR_PHYSICAL => {
                well_formed(allows_physical, "the PD allows no physical MR")?;
                Mr::physical(pd_id)
            }
            MR_VIRTUAL => self.region_mr(request, pd_id, request.u64("address"))?,
            MR_ZERO_BASED => self.region_mr(request, pd_id, 0)?,
            MR_DEVICE => self.device_mr(request, pd_id)?,
            WINDOW_1 | WINDOW_2 => Mr {
                access: 0,
                backing: Backing::Window,
                ..Mr::physical(pd_id)
            },
            _ => return Err(blamed(Kind::BadRequest, "unknown MR type")),
        };
        let index = self.objects.ids.key.take(self.engine.settings.lowest_ids);
        let key = index.ok_or_else(exhausted)? << 8;
        let handle = self.new_handle();
        self.engine.keys.mrs.insert(key, mr);
        self.objects.mrs.insert(handle, (key, pd_handle));
        self.objects.windows += usize::from(is_window);
        find(&mut self.objects.pds, "PD", pd_handle)?.users += 1;
        Ok(vec![
            ("mr_handle", handle),
            ("lkey", key.into()),
            ("rkey", (key | REMOTE_KEY_BIT).into()),
        ])
    }

    fn region_mr(&mut self, request: &Request, pd_id: u32, start: u64) -> Result<Mr, Refusal> {
        let region = self.complete_region(request.u64("region"))?;
        let length = region.length;
        let zero_based = request.u32("mr_type") == MR_ZERO_BASED;
        let congruent = zero_based || start % region.page_size() == region.offset;
        well_formed(congruent, "the address and the region's offset differ")?;
        allowed(start.checked_add(length - 1).is_some(), "the MR wraps")?;
        Ok(Mr {
            pd_id,
            access: request.u32("access") | LOCAL_READ,
            start,
            length,
            backing: Backing::Region(self.take_region(request.u64("region"))?),
        })
    }

    fn device_mr(&mut self, request: &Request, pd_id: u32) -> Result<Mr, Refusal> {
        let handle = request.u64("dm_handle");
        let (offset, length) = (request.u64("offset"), request.u64("length"));
        let size = find(&mut self.engine.device_memory, "device memory", handle)?.len();
        let inside = length > 0 && offset.saturating_add(length) <= size as u64;
        allowed(inside, "the MR is outside the device memory")?;
        Ok(Mr {
            pd_id,
            access: request.u32("access") | LOCAL_READ,
            start: 0,
            length,
            backing: Backing::Device { handle, offset },
        })
    }

    pub(super) fn destroy_mr(&mut self, request: &Request) -> Outcome {
        let (objects, handle) = (&mut self.objects, request.u64("mr_handle"));
        let (key, pd) = objects
            .mrs
            .remove(&handle)
            .ok_or_else(|| unknown("MR", handle))?;
        let mr = self.engine.keys.mrs.remove(&key);
        objects.windows -= usize::from(mr.is_some_and(|mr| matches!(mr.backing, Backing::Window)));
        objects.ids.key.release(key >> 8);
        find(&mut objects.pds, "PD", pd)?.users -= 1;
        Ok(vec![])
    }

    pub(super) fn alloc_dm(&mut self, request: &Request) -> Outcome {
        let (blocks, length) = (&self.engine.device_memory, request.u64("length"));
        let used: usize = blocks.values().map(Vec::len).sum();
        let free = self
            .engine
            .settings
            .max_dm_bytes
            .saturating_sub(used as u64);
        allowed((1..=free).contains(&length), "not that much device memory")?;
        below(blocks.len(), MAX_DM_BLOCKS, "device memory blocks")?;
        let handle = self.new_handle();
        self.engine
            .device_memory
            .insert(handle, vec![0; length as usize]);
        Ok(vec![("dm_handle", handle)])
    }

    pub(super) fn destroy_dm(&mut self, request: &Request) -> Outcome {
        let block = request.u64("dm_handle");
        find(&mut self.engine.device_memory, "device memory", block)?;
        let mrs = self.engine.keys.mrs.values();
        let users = mrs
            .filter(|mr| matches!(mr.backing, Backing::Device { handle, .. } if handle == block));
        unused(users.count(), "device memory")?;
        self.engine.device_memory.remove(&block);
        Ok(vec![])
    }
}
