// SPDX-License-Identifier: MIT OR Apache-2.0

//! Pairs each request with its command and its response.

use zerocopy::{FromBytes, IntoBytes};

use super::abi::*;
use super::{Ioctl, Result, Uverbs};

const OBJECT_DEVICE: u16 = 0;
const OBJECT_MR: u16 = 7;
const OBJECT_DM: u16 = 14;
const OBJECT_ASYNC_EVENT: u16 = 16;

const METHOD_INVOKE_WRITE: u16 = 0;
const METHOD_GET_CONTEXT: u16 = 3;
const METHOD_QUERY_GID_ENTRY: u16 = 6;
const METHOD_DM_MR_REG: u16 = 0;
const METHOD_REG_DMABUF_MR: u16 = 4;
const METHOD_DM_ALLOC: u16 = 0;
const METHOD_DM_FREE: u16 = 1;
const METHOD_ASYNC_EVENT_ALLOC: u16 = 0;

/// Marks the number of an extended command.
const EXTENDED: u32 = 1 << 31;

/// Something that [`Uverbs::send`] and [`Uverbs::call`] can send.
pub trait Request {
    /// What the core answers.
    type Response;

    /// Completes `ioctl`, which holds the driver data, and sends it.
    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<Self::Response>;
}

fn invoke<T: FromBytes + IntoBytes + ?Sized>(
    ioctl: Ioctl<'_>,
    file: &Uverbs,
    command: u32,
    request: &[u8],
    response: &mut T,
) -> Result<()> {
    let ioctl = ioctl.method(OBJECT_DEVICE, METHOD_INVOKE_WRITE);
    let ioctl = ioctl.input(0, request).output(1, response);
    ioctl.constant(2, command.into()).send(file).map(drop)
}

macro_rules! commands {
    ($($request:ty => $response:ty = $command:expr;)*) => {$(
        impl Request for $request {
            type Response = $response;

            fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<$response> {
                let mut response = <$response>::default();
                invoke(ioctl, file, $command, self.as_bytes(), &mut response)?;
                Ok(response)
            }
        }
    )*};
}

commands! {
    QueryDevice => QueryDeviceResp = EXTENDED | 1;
    QueryPort => QueryPortResp = 2;
    AllocPd => AllocPdResp = 3;
    DeallocPd => () = 4;
    CreateAh => CreateAhResp = 5;
    RegMr => RegMrResp = 9;
    ReregMr => ReregMrResp = 11;
    DeregMr => () = 13;
    AllocMw => AllocMwResp = 14;
    DeallocMw => () = 16;
    CreateCompChannel => CreateCompChannelResp = 17;
    CreateCq => CreateCqResp = EXTENDED | 18;
    ResizeCq => ResizeCqResp = 19;
    DestroyCq => DestroyCqResp = 20;
    ReqNotifyCq => () = 23;
    CreateQp => CreateQpResp = EXTENDED | 24;
    QueryQp => QueryQpResp = 25;
    ModifyQp => ModifyQpResp = EXTENDED | 26;
    DestroyQp => DestroyResp = 27;
    PostSend => PostResp = 28;
    PostRecv => PostResp = 29;
    AttachMcast => () = 30;
    CreateSrq => CreateSrqResp = 32;
    OpenXrcd => OpenXrcdResp = 37;
    CreateFlow => CreateFlowResp = EXTENDED | 50;
    CreateWq => CreateWqResp = EXTENDED | 52;
    ModifyWq => () = EXTENDED | 53;
    DestroyWq => DestroyWqResp = EXTENDED | 54;
    DestroyRwqIndTable => () = EXTENDED | 56;
    ModifyCq => () = EXTENDED | 57;
}

impl Request for GetContext {
    type Response = GetContextResp;

    /// This takes two methods. The one command that does both cannot travel by ioctl: the kernel
    /// mistakes the attribute with its number for a list of file descriptors.
    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<GetContextResp> {
        let mut context = GetContextResp::default();
        let ioctl = ioctl.method(OBJECT_DEVICE, METHOD_GET_CONTEXT);
        ioctl.output(0, &mut context.num_comp_vectors).send(file)?;
        let events = Ioctl::new(OBJECT_ASYNC_EVENT, METHOD_ASYNC_EVENT_ALLOC);
        context.async_fd = events.handle(0, 0).send(file)? as i32;
        Ok(context)
    }
}

impl Request for PollCq {
    type Response = PollCqResp;

    /// The kernel writes up to `ne` completions whatever the response's length, so there is room
    /// for them all. Only the first is returned.
    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<PollCqResp> {
        let mut room = vec![PollCqResp::default(); self.ne.clamp(1, 1024) as usize];
        let request = PollCq {
            ne: self.ne.min(1024),
            ..*self
        };
        invoke(ioctl, file, 21, request.as_bytes(), &mut room[..])?;
        Ok(room[0])
    }
}

/// Creates an indirection table.
#[derive(Clone, Debug, Default)]
pub struct CreateRwqIndTable {
    /// Must be 0.
    pub comp_mask: u32,
    /// The base-2 logarithm of the number of slots.
    pub log_ind_tbl_size: u32,
    /// The work queue of each slot.
    pub wq_handles: Vec<u32>,
}

impl CreateRwqIndTable {
    /// A table of these work queues, whose number is a power of two.
    pub fn new(wq_handles: &[u32]) -> Self {
        Self {
            comp_mask: 0,
            log_ind_tbl_size: wq_handles.len().max(1).ilog2(),
            wq_handles: wq_handles.to_vec(),
        }
    }
}

impl Request for CreateRwqIndTable {
    type Response = CreateRwqIndTableResp;

    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<Self::Response> {
        let mut words = vec![self.comp_mask, self.log_ind_tbl_size];
        words.extend(&self.wq_handles);
        words.resize(words.len().next_multiple_of(2), 0);
        let mut response = CreateRwqIndTableResp::default();
        invoke(ioctl, file, EXTENDED | 55, words.as_bytes(), &mut response)?;
        Ok(response)
    }
}

impl Request for QueryGid {
    type Response = GidEntry;

    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<GidEntry> {
        let mut entry = GidEntry::default();
        ioctl
            .method(OBJECT_DEVICE, METHOD_QUERY_GID_ENTRY)
            .constant(0, self.port_num.into())
            .constant(1, self.gid_index.into())
            .input(2, &self.flags)
            .output(3, &mut entry)
            .send(file)?;
        Ok(entry)
    }
}

impl Request for RegDmabufMr {
    type Response = RegMrResp;

    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<RegMrResp> {
        let mut mr = RegMrResp::default();
        mr.mr_handle = ioctl
            .method(OBJECT_MR, METHOD_REG_DMABUF_MR)
            .handle(1, self.pd_handle)
            .input(2, &self.offset)
            .input(3, &self.length)
            .input(4, &self.iova)
            .input(5, &self.fd)
            .input(6, &self.access_flags)
            .output(7, &mut mr.lkey)
            .output(8, &mut mr.rkey)
            .handle(0, 0)
            .send(file)?;
        Ok(mr)
    }
}

impl Request for AllocDm {
    type Response = AllocDmResp;

    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<AllocDmResp> {
        let dm_handle = ioctl
            .method(OBJECT_DM, METHOD_DM_ALLOC)
            .input(1, &self.length)
            .input(2, &self.alignment)
            .handle(0, 0)
            .send(file)?;
        Ok(AllocDmResp { dm_handle })
    }
}

impl Request for FreeDm {
    type Response = ();

    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<()> {
        let ioctl = ioctl.method(OBJECT_DM, METHOD_DM_FREE);
        ioctl.handle(0, self.dm_handle).send(file).map(drop)
    }
}

impl Request for RegDmMr {
    type Response = RegMrResp;

    fn execute(&self, ioctl: Ioctl<'_>, file: &Uverbs) -> Result<RegMrResp> {
        let mut mr = RegMrResp::default();
        mr.mr_handle = ioctl
            .method(OBJECT_MR, METHOD_DM_MR_REG)
            .input(1, &self.offset)
            .input(2, &self.length)
            .handle(3, self.pd_handle)
            .input(4, &self.access_flags)
            .handle(5, self.dm_handle)
            .output(6, &mut mr.lkey)
            .output(7, &mut mr.rkey)
            .handle(0, 0)
            .send(file)?;
        Ok(mr)
    }
}
