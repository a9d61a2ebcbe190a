// SPDX-License-Identifier: GPL-2.0

//! Two connected queue pairs: on the model's two adapters, or both on a real one.

use std::time::{Duration, Instant};

use mana_selftests::stock::{Family, Host};
use mana_selftests::system::PATIENCE;
use mana_selftests::{ensure, kernel, skip, Model, Result};
use mana_verbs::*;

/// Close to the end of the PSN space, so that every longer test wraps it.
const FIRST_PSN: u32 = 0xff_fff0;

pub const FULL_ACCESS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_READ);

/// One end. Sends and receives have a completion queue each.
pub struct End<'cq, 'pd> {
    pub context: &'pd Context,
    pub pd: &'pd ProtectionDomain<'pd>,
    pub channel: &'pd CompletionChannel<'pd>,
    pub sends: &'cq CompletionQueue<'pd>,
    pub receives: &'cq CompletionQueue<'pd>,
    pub qp: QueuePair<'cq, 'pd>,
    pub transport: Transport,
    gid: Gid,
}

/// Runs `test` on two connected ends. The first is on adapter 0.
pub fn run(
    config: QpConfig,
    test: impl for<'cq, 'pd> FnOnce(End<'cq, 'pd>, End<'cq, 'pd>) -> Result<()>,
) -> Result<()> {
    let hosts = [
        Host::new(0, Family::Ipv4)?,
        Host::new(Model::is_present().into(), Family::Ipv4)?,
    ];
    let contexts = both(|i| Context::open(&hosts[i].device.name))?;
    if config.layout == WqeLayout::Fixed
        && !contexts[0].has_fixed_wqes()
        && !kernel::is_rust_driver()
    {
        skip!("the driver lacks fixed-size WQEs");
    }
    let pds = both(|i| contexts[i].alloc_pd())?;
    let channels = both(|i| contexts[i].create_channel())?;
    let cq = |i: usize, entries| contexts[i].create_cq(entries + 2, Some(&channels[i]));
    let sends = both(|i| cq(i, config.max_sends))?;
    let receives = both(|i| cq(i, config.max_receives))?;
    let [mut a, mut b] = both(|i| {
        Ok(End {
            context: &contexts[i],
            pd: &pds[i],
            channel: &channels[i],
            sends: &sends[i],
            receives: &receives[i],
            qp: pds[i].create_qp(&sends[i], &receives[i], &config)?,
            transport: config.transport,
            gid: contexts[i].gid(1, hosts[i].gid_index)?,
        })
    })?;
    connect(&mut a, &mut b)?;
    test(a, b)
}

fn both<T>(make: impl Fn(usize) -> mana_verbs::Result<T>) -> Result<[T; 2]> {
    Ok([make(0)?, make(1)?])
}

/// Connects two ends whose queue pairs are in the reset state.
pub fn connect(a: &mut End<'_, '_>, b: &mut End<'_, '_>) -> Result<()> {
    a.qp.init(1, FULL_ACCESS)?;
    b.qp.init(1, FULL_ACCESS)?;
    a.qp.connect(&a.connection_to(b))?;
    Ok(b.qp.connect(&b.connection_to(a))?)
}

impl<'pd> End<'_, 'pd> {
    pub fn connection_to(&self, other: &End<'_, '_>) -> Connection {
        let peer = Endpoint {
            gid: other.gid.address,
            qp_number: other.qp.number(),
            psn: FIRST_PSN,
        };
        Connection {
            max_reads_out: 4,
            max_reads_in: 4,
            ..Connection::new(self.gid.index, FIRST_PSN, peer)
        }
    }

    /// Registers `len` zero bytes with every right.
    pub fn memory(&self, len: usize) -> Result<Slice<'pd>> {
        Ok(self
            .pd
            .register(Buffer::new(len)?, FULL_ACCESS)?
            .into_slice())
    }

    pub fn send(&self, requests: impl Into<Vec<SendRequest<'pd>>>) -> Result<()> {
        Ok(self.qp.post_send(requests).map_err(Error::from)?)
    }

    pub fn receive(&self, requests: impl Into<Vec<ReceiveRequest<'pd>>>) -> Result<()> {
        Ok(self.qp.post_receive(requests).map_err(Error::from)?)
    }
}

/// Polls until there is a completion, which must have this id and status.
#[track_caller]
pub fn expect<'pd>(cq: &CompletionQueue<'pd>, id: u64, status: Status) -> Result<Completion<'pd>> {
    let start = Instant::now();
    loop {
        if let Some(completion) = cq.poll()? {
            assert_eq!(
                (completion.id, completion.status),
                (id, status),
                "{completion:?}"
            );
            return Ok(completion);
        }
        ensure!(start.elapsed() < PATIENCE, "request {id} did not complete");
        std::thread::sleep(Duration::from_millis(1));
    }
}
