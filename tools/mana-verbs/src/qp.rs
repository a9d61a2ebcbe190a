// SPDX-License-Identifier: MIT OR Apache-2.0

//! RC and UC queue pairs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::cq::{CqInner, QpShared};
use crate::error::{check_limit, failed};
use crate::hw::{self, Sge, WorkRing};
use crate::queue::{ReceiveQueue, SendQueue};
use crate::uverbs::{self, ModifyQp, mana, qp_attr, qp_state, qp_type};
use crate::{
    Access, Buffer, CompletionQueue, Connection, Context, Error, Mtu, ObjectId, PostError,
    ProtectionDomain, QpAttributes, QpState, ReceiveRequest, Refusal, Result, SendRequest, Slice,
};

/// The kind of connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Reliable: every message is acknowledged.
    #[default]
    Rc,
    /// Unreliable: messages may be lost, and there are no reads.
    Uc,
}

/// How send WQEs are sized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WqeLayout {
    /// Each is as long as its SGEs need.
    #[default]
    Variable,
    /// All have one size, a power of two. It needs RC and [`Context::has_fixed_wqes`].
    Fixed,
}

/// The shape of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpConfig {
    /// RC or UC.
    pub transport: Transport,
    /// Variable or fixed send WQEs.
    pub layout: WqeLayout,
    /// How many sends, writes and reads may be in flight.
    pub max_sends: u32,
    /// How many receives may be posted.
    pub max_receives: u32,
    /// The most buffers in a send request: up to 30, or 29 with fixed WQEs. Whatever this says, a
    /// write with an immediate takes at most 29, and a read at most 15.
    pub max_send_sges: u32,
    /// The most buffers in a receive: up to 15.
    pub max_receive_sges: u32,
}

impl Default for QpConfig {
    /// RC with variable WQEs, for 4 requests each way of one buffer each.
    fn default() -> Self {
        Self {
            transport: Transport::Rc,
            layout: WqeLayout::Variable,
            max_sends: 4,
            max_receives: 4,
            max_send_sges: 1,
            max_receive_sges: 1,
        }
    }
}

impl QpConfig {
    fn check(&self, context: &Context) -> Result<()> {
        let max_send_sges = match (self.layout, self.transport) {
            (WqeLayout::Variable, _) => hw::MAX_SEND_SGES,
            (_, Transport::Uc) => return Err(Error::Invalid("only RC has fixed-size WQEs")),
            _ if !context.has_fixed_wqes() => return Err(Error::NoFixedWqes),
            _ => hw::MAX_FIXED_SGES,
        };
        let max_requests = context.attributes().max_requests;
        check_limit("the number of sends", self.max_sends, max_requests)?;
        check_limit("the number of receives", self.max_receives, max_requests)?;
        check_limit("the number of send SGEs", self.max_send_sges, max_send_sges)?;
        check_limit(
            "the number of receive SGEs",
            self.max_receive_sges,
            hw::MAX_RECEIVE_SGES,
        )
    }
}

/// One end of a connection. It borrows its completion queues for `'cq`, and takes buffers that
/// live for `'pd`.
///
/// Dropping it drops its requests in flight and its unpolled completions, with their buffers.
#[derive(Debug)]
pub struct QueuePair<'cq, 'pd> {
    pd: &'cq ProtectionDomain<'cq>,
    send_cq: &'cq CompletionQueue<'pd>,
    receive_cq: &'cq CompletionQueue<'pd>,
    shared: Arc<QpShared>,
    id: ObjectId,
    transport: Transport,
    /// The state that it was last put in. A failure overrides it.
    state: QpState,
    port: u8,
    mtu: Mtu,
    /// The SQ that software never writes: the responder's for RC, memory management for UC.
    _adapter_ring: Buffer,
}

impl ProtectionDomain<'_> {
    /// Creates a queue pair, in the reset state. The two completion queues may be the same.
    pub fn create_qp<'cq, 'pd>(
        &'cq self,
        send_cq: &'cq CompletionQueue<'pd>,
        receive_cq: &'cq CompletionQueue<'pd>,
        config: &QpConfig,
    ) -> Result<QueuePair<'cq, 'pd>> {
        let context = self.context;
        if [send_cq, receive_cq]
            .iter()
            .any(|cq| !std::ptr::eq(cq.context, context))
        {
            return Err(Error::Invalid("the CQ belongs to another context"));
        }
        config.check(context)?;
        let mut send = SendQueue::new(config)?;
        let mut receive = ReceiveQueue::new(config)?;
        let adapter_ring = Buffer::new(hw::PAGE)?;
        let id = context.new_id();
        let request = uverbs::CreateQp {
            user_handle: id.0,
            pd_handle: self.handle,
            send_cq_handle: send_cq.handle,
            recv_cq_handle: receive_cq.handle,
            max_send_wr: config.max_sends,
            max_recv_wr: config.max_receives,
            max_send_sge: config.max_send_sges,
            max_recv_sge: config.max_receive_sges,
            ..Default::default()
        };
        let rings = Rings {
            send: &mut send.ring,
            receive: &mut receive.ring,
            own: &adapter_ring,
        };
        let created = match &mut send.reads {
            Some(reads) => rings.create_rc(context, request, reads, config.layout),
            None => rings.create_uc(context, request),
        };
        let shared = Arc::new(QpShared {
            handle: created.map_err(failed("create a QP"))?.qp_handle,
            number: receive.ring.id,
            sq_id: send.ring.id,
            failed: AtomicBool::new(false),
        });
        send.qp_number = shared.number;
        send_cq.lock().member(&shared).send = Some(send);
        receive_cq.lock().member(&shared).receive = Some(receive);
        Ok(QueuePair {
            pd: self,
            send_cq,
            receive_cq,
            shared,
            id,
            transport: config.transport,
            state: QpState::Reset,
            port: 0,
            mtu: Mtu::default(),
            _adapter_ring: adapter_ring,
        })
    }
}

/// The rings that both transports have. Creating the queue pair fills in their ids.
struct Rings<'a> {
    send: &'a mut WorkRing,
    receive: &'a mut WorkRing,
    own: &'a Buffer,
}

impl Rings<'_> {
    fn create_rc(
        self,
        context: &Context,
        request: uverbs::CreateQp,
        reads: &mut WorkRing,
        layout: WqeLayout,
    ) -> uverbs::Result<uverbs::CreateQpResp> {
        let request = uverbs::CreateQp {
            qp_type: qp_type::RC,
            ..request
        };
        let rings = [
            self.send.memory(),
            self.own,
            reads.memory(),
            self.receive.memory(),
        ];
        let queue_buf = rings.map(Buffer::addr);
        let queue_size = rings.map(|ring| ring.len() as u32);
        let call = context.file.call(&request);
        let (response, ids) = match layout {
            WqeLayout::Variable => {
                let mut output = mana::CreateRcQpResp::default();
                let input = mana::CreateRcQp {
                    queue_buf,
                    queue_size,
                };
                (
                    call.input(&input).output(&mut output).send()?,
                    output.queue_id,
                )
            }
            WqeLayout::Fixed => {
                let mut output = mana::CreateRcQpExResp::default();
                let input = mana::CreateRcQpEx {
                    queue_buf,
                    queue_size,
                    comp_mask: mana::RC_QP_FIXED_WQE,
                    ..Default::default()
                };
                (
                    call.input(&input).output(&mut output).send()?,
                    output.queue_id,
                )
            }
        };
        [self.send.id, _, reads.id, self.receive.id] = ids;
        Ok(response)
    }

    fn create_uc(
        self,
        context: &Context,
        request: uverbs::CreateQp,
    ) -> uverbs::Result<uverbs::CreateQpResp> {
        let request = uverbs::CreateQp {
            qp_type: qp_type::UC,
            ..request
        };
        let rings = [self.send.memory(), self.receive.memory(), self.own];
        let input = mana::CreateUcQp {
            queue_buf: rings.map(Buffer::addr),
            queue_size: rings.map(|ring| ring.len() as u32),
            comp_mask: 0,
        };
        let mut output = mana::CreateUcQpResp::default();
        let response = context
            .file
            .call(&request)
            .input(&input)
            .output(&mut output)
            .send()?;
        [self.send.id, self.receive.id, _] = output.queue_id;
        Ok(response)
    }
}

impl<'pd> QueuePair<'_, 'pd> {
    /// The number by which the peer names it.
    pub fn number(&self) -> u32 {
        self.shared.number
    }

    /// The id by which an [`Event`](crate::Event) names it.
    pub fn id(&self) -> ObjectId {
        self.id
    }

    /// Its state, as far as polling has shown. It does not enter the kernel.
    pub fn state(&self) -> QpState {
        if self.shared.has_failed() {
            QpState::Error
        } else {
            self.state
        }
    }

    /// Asks the kernel for its attributes. The C driver answers `EOPNOTSUPP`.
    pub fn query(&self) -> Result<QpAttributes> {
        let request = uverbs::QueryQp {
            qp_handle: self.shared.handle,
            attr_mask: (qp_attr::DEST_QPN << 1) - 1,
            ..Default::default()
        };
        self.pd
            .context
            .send("query the QP", &request)
            .map(Into::into)
    }

    /// Binds a reset queue pair to `port`, and says what its peer may do.
    pub fn init(&mut self, port: u8, access: Access) -> Result<()> {
        self.expect(QpState::Reset, "only a reset QP can be initialised")?;
        let request = ModifyQp {
            attr_mask: qp_attr::PKEY_INDEX | qp_attr::PORT | qp_attr::ACCESS_FLAGS,
            qp_state: qp_state::INIT,
            port_num: port,
            qp_access_flags: access.bits(),
            ..Default::default()
        };
        self.modify("initialise the QP", request)?;
        (self.state, self.port) = (QpState::Init, port);
        Ok(())
    }

    /// Takes an initialised queue pair through both of the next two steps.
    pub fn connect(&mut self, connection: &Connection) -> Result<()> {
        self.ready_to_receive(connection)?;
        self.ready_to_send(connection)
    }

    /// Lets an initialised queue pair serve its peer.
    pub fn ready_to_receive(&mut self, connection: &Connection) -> Result<()> {
        self.expect(
            QpState::Init,
            "only an initialised QP can get ready to receive",
        )?;
        connection.check()?;
        let request = connection.ready_to_receive(self.transport, self.port);
        self.modify("get the QP ready to receive", request)?;
        (self.state, self.mtu) = (QpState::ReadyToReceive, connection.mtu);
        Ok(())
    }

    /// Lets a queue pair that is ready to receive send too.
    pub fn ready_to_send(&mut self, connection: &Connection) -> Result<()> {
        self.expect(
            QpState::ReadyToReceive,
            "a QP must be ready to receive before it can send",
        )?;
        connection.check()?;
        self.modify(
            "get the QP ready to send",
            connection.ready_to_send(self.transport),
        )?;
        self.state = QpState::ReadyToSend;
        let doorbells = &self.pd.context.doorbells;
        self.sends(&mut self.send_cq.lock())
            .start(connection.psn, self.mtu, doorbells);
        Ok(())
    }

    /// Moves it to the error state. Its requests then complete as flushed.
    pub fn fail(&self) -> Result<()> {
        self.shared.stop(self.pd.context)
    }

    /// Moves it to the reset state, from any other. Its requests and unpolled completions vanish,
    /// and their buffers are returned.
    pub fn reset(&mut self) -> Result<Vec<Slice<'pd>>> {
        // No poll may act on an old entry once the adapter has forgotten the connection. Two locks
        // are always taken in order of address.
        let mut cqs = vec![self.send_cq, self.receive_cq];
        cqs.sort_by_key(|&cq| std::ptr::from_ref(cq));
        cqs.dedup_by_key(|cq| std::ptr::from_ref(*cq));
        let mut cqs: Vec<_> = cqs.into_iter().map(CompletionQueue::lock).collect();
        self.modify("reset the QP", ModifyQp::default())?;
        self.state = QpState::Reset;
        self.shared.failed.store(false, Ordering::SeqCst);

        let mut buffers = Vec::new();
        for cq in &mut cqs {
            if let Some(mut member) = cq.remove(&self.shared, &mut buffers) {
                buffers.extend(member.send.iter_mut().flat_map(SendQueue::reset));
                buffers.extend(member.receive.iter_mut().flat_map(ReceiveQueue::reset));
                *cq.member(&self.shared) = member;
            }
        }
        Ok(buffers)
    }

    /// Posts sends, writes and reads in order, with one doorbell. A list with reads also rings the
    /// queue of their buffers, once for every 255.
    pub fn post_send(
        &self,
        requests: impl Into<Vec<SendRequest<'pd>>>,
    ) -> Result<(), PostError<SendRequest<'pd>>> {
        let requests = requests.into();
        let doorbells = &self.pd.context.doorbells;
        let mut cq = self.send_cq.lock();
        let ready = self.state() == QpState::ReadyToSend;
        let queue = self.sends(&mut cq);
        let result = post_list(requests, |request, sges| {
            self.describe(ready, &request.buffers, sges)
                .and_then(|()| queue.push(request, sges, doorbells))
                .map_err(|reason| (request.id, reason))
        });
        queue.announce(doorbells);
        result
    }

    /// Posts receives in order, with one doorbell for every 255, which is the most it can count.
    pub fn post_receive(
        &self,
        requests: impl Into<Vec<ReceiveRequest<'pd>>>,
    ) -> Result<(), PostError<ReceiveRequest<'pd>>> {
        let requests = requests.into();
        let doorbells = &self.pd.context.doorbells;
        let mut cq = self.receive_cq.lock();
        let ready = !matches!(self.state(), QpState::Reset | QpState::Error);
        let queue = cq
            .member(&self.shared)
            .receive
            .as_mut()
            .expect("a QP's halves stay in its CQs");
        let result = post_list(requests, |request, sges| {
            self.describe(ready, &request.buffers, sges)
                .and_then(|()| queue.push(request, sges, doorbells))
                .map_err(|reason| (request.id, reason))
        });
        queue.ring.announce_receives(doorbells);
        result
    }

    /// Fills `sges` from the buffers of a request, if the queue is `ready` for one.
    fn describe(
        &self,
        ready: bool,
        buffers: &[Slice<'_>],
        sges: &mut Vec<Sge>,
    ) -> Result<(), Refusal> {
        if !ready {
            return Err(Refusal::WrongState);
        }
        sges.clear();
        for buffer in buffers {
            sges.push(buffer.sge(self.pd).ok_or(Refusal::ForeignBuffer)?);
        }
        Ok(())
    }

    fn sends<'a>(&self, cq: &'a mut CqInner<'pd>) -> &'a mut SendQueue<'pd> {
        cq.member(&self.shared)
            .send
            .as_mut()
            .expect("a QP's halves stay in its CQs")
    }

    fn expect(&self, state: QpState, otherwise: &'static str) -> Result<()> {
        if self.state() == state {
            Ok(())
        } else {
            Err(Error::Invalid(otherwise))
        }
    }

    fn modify(&self, verb: &'static str, mut request: ModifyQp) -> Result<()> {
        request.qp_handle = self.shared.handle;
        request.attr_mask |= qp_attr::STATE;
        self.pd.context.send(verb, &request).map(drop)
    }
}

/// Pushes requests until one is refused, and hands back that one and the rest.
fn post_list<R>(
    mut requests: Vec<R>,
    mut push: impl FnMut(&mut R, &mut Vec<Sge>) -> Result<(), (u64, Refusal)>,
) -> Result<(), PostError<R>> {
    let mut sges = Vec::new();
    for index in 0..requests.len() {
        if let Err((id, reason)) = push(&mut requests[index], &mut sges) {
            let unposted = requests.split_off(index);
            return Err(PostError {
                index,
                id,
                reason,
                unposted,
            });
        }
    }
    Ok(())
}

impl Drop for QueuePair<'_, '_> {
    fn drop(&mut self) {
        // It leaves its CQs first, since its ids and handle may be reused as soon as it is gone.
        // Its rings and buffers go last, when the adapter has finished with them.
        let mut buffers = Vec::new();
        let cqs = [self.send_cq, self.receive_cq];
        let _halves = cqs.map(|cq| cq.lock().remove(&self.shared, &mut buffers));
        let request = uverbs::DestroyQp {
            qp_handle: self.shared.handle,
            ..Default::default()
        };
        self.pd.context.destroy(&request);
    }
}
