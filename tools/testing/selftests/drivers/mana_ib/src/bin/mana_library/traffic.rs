// SPDX-License-Identifier: GPL-2.0

//! Every operation carries the right bytes, lap after lap of the send ring.

use fastrand::Rng;
use mana_selftests::ktap::Test;
use mana_selftests::stock::Frames;
use mana_selftests::{tests, Device, Model, Result};
use mana_verbs::{CompletionKind as Kind, *};

use crate::link::{self, expect, End};

/// Every send ring here is one page.
const RING_BYTES: u32 = 4096;
const LAPS: u32 = 3;
const MAX_SCATTER: u32 = 15;
/// The longest message, which takes three packets.
const MAX_MESSAGE: usize = 2900;
/// What one request may take of a region: its message, and a gap before each buffer.
const ROOM: usize = MAX_MESSAGE + 64;

pub fn tests() -> Vec<Test> {
    let fixed =
        [(1, 2), (2, 4), (5, 4), (6, 8), (13, 8), (14, 16), (29, 16)].map(|(sges, units)| {
            Test::new(format!("fixed_wqes_carry_{sges}_sges"), move || {
                fixed_laps(sges, units)
            })
        });
    let mut tests = tests![
        fixed_wqes_carry_mixed_requests,
        fixed_wqes_carry_data_with_sequence_numbers,
        variable_wqes_carry_mixed_requests,
        uc_carries_mixed_requests,
    ];
    tests.splice(..0, fixed);
    tests
}

fn config(layout: WqeLayout, depth: u32, sges: u32) -> QpConfig {
    QpConfig {
        transport: Transport::Rc,
        layout,
        max_sends: depth,
        max_receives: depth,
        max_send_sges: sges,
        max_receive_sges: sges.min(MAX_SCATTER),
    }
}

/// Takes each operation, with exactly `sges` buffers, three times round the ring and a bit more.
fn fixed_laps(sges: u32, units: u32) -> Result<()> {
    let depth = RING_BYTES / (units * 32);
    let laps = || {
        link::run(config(WqeLayout::Fixed, depth, sges), |a, b| {
            let mut rng = Rng::with_seed(sges.into());
            for kind in [Kind::Send, Kind::Write, Kind::Read] {
                // The odd request makes the lists straddle the ring's end.
                for len in [1].into_iter().chain([depth; LAPS as usize]) {
                    carry(&a, &b, &vec![(kind, sges); len as usize], &mut rng)?;
                }
            }
            Ok(())
        })
    };
    if !Model::is_present() {
        return laps();
    }
    let model = Model::adapter(0)?;
    let (frames, trace) = model.watch(|| Frames::during(&model, laps))?;
    let requests = u64::from(3 * LAPS * depth);
    frames?.expect_at_least(Frames {
        sent: requests,
        received: requests / 3,
    })?;
    let create = trace.only("create_rc_qp");
    assert_eq!(create.request("wqe_size_in_bu"), u64::from(units));
    assert_eq!(
        create.request("flags"),
        0xa,
        "no MMQ, fixed WQEs, no sequence numbers"
    );
    let regions = trace.named("create_dma_region");
    let ring = regions
        .iter()
        .find(|region| region.reply("region") == create.request("region0"));
    assert_eq!(ring.unwrap().request("length"), u64::from(RING_BYTES) + 16);
    Ok(())
}

/// Posts lists of any length, whose requests have any of `kinds` and any number of buffers.
fn mixed(config: QpConfig, kinds: &[Kind]) -> Result<()> {
    link::run(config, |a, b| {
        let mut rng = Rng::with_seed(1);
        for _ in 0..24 {
            let len = rng.u32(1..=config.max_sends);
            let any = |_| {
                (
                    *rng.choice(kinds).unwrap(),
                    rng.u32(..=config.max_send_sges),
                )
            };
            let list: Vec<_> = (0..len).map(any).collect();
            carry(&a, &b, &list, &mut rng)?;
        }
        Ok(())
    })
}

fn fixed_wqes_carry_mixed_requests() -> Result<()> {
    mixed(
        config(WqeLayout::Fixed, 8, 29),
        &[Kind::Send, Kind::Write, Kind::Read],
    )
}

fn fixed_wqes_carry_data_with_sequence_numbers() -> Result<()> {
    let device = Device::roce(0)?;
    let model = device.model()?;
    // Skips before the rebind if the driver lacks fixed-size WQEs.
    link::run(config(WqeLayout::Fixed, 1, 1), |_, _| Ok(()))?;
    // The usual features and sequence numbers in WQEs. The driver reads them when it probes.
    let setting = model.set("features", "0xb0")?;
    device.rebind(|| Ok(()))?;
    let watched = model.watch(fixed_wqes_carry_mixed_requests);
    drop(setting);
    device.rebind(|| Ok(()))?;
    let (result, trace) = watched?;
    result?;
    let flags = trace.only("create_rc_qp").request("flags");
    assert_eq!(flags, 0x1a, "no MMQ, fixed WQEs, sequence numbers");
    Ok(())
}

fn variable_wqes_carry_mixed_requests() -> Result<()> {
    mixed(
        config(WqeLayout::Variable, 8, 30),
        &[Kind::Send, Kind::Write, Kind::Read],
    )
}

fn uc_carries_mixed_requests() -> Result<()> {
    let config = QpConfig {
        transport: Transport::Uc,
        ..config(WqeLayout::Variable, 8, 30)
    };
    mixed(config, &[Kind::Send, Kind::Write])
}

/// Takes `count` buffers that add up to `len` from `memory`, with gaps between them.
fn scatter<'pd>(memory: &mut Slice<'pd>, len: usize, count: u32, rng: &mut Rng) -> Vec<Slice<'pd>> {
    let mut left = len;
    let piece = |later: u32| {
        let len = if later == 0 {
            left
        } else {
            rng.usize(1..=left / (later as usize + 1))
        };
        left -= len;
        memory.split_to(1);
        memory.split_to(len)
    };
    (0..count).rev().map(piece).collect()
}

fn fill(buffers: &mut [Slice<'_>], mut bytes: &[u8]) {
    for buffer in buffers {
        buffer.write(0, bytes.split_off(..buffer.len()).unwrap());
    }
}

fn gather(buffers: &[Slice<'_>]) -> Vec<u8> {
    buffers.iter().flat_map(Slice::to_vec).collect()
}

/// A message in flight.
struct Message<'pd> {
    kind: Kind,
    bytes: Vec<u8>,
    immediate: Option<u32>,
    /// The peer's memory, for a write or a read.
    remote: Vec<Slice<'pd>>,
}

/// Posts one list from `a` to `b`, with a request of each kind and buffer count in `list`, and
/// compares every byte where it lands.
fn carry<'pd>(
    a: &End<'_, 'pd>,
    b: &End<'_, 'pd>,
    list: &[(Kind, u32)],
    rng: &mut Rng,
) -> Result<()> {
    let (mut here, mut there) = (a.memory(ROOM * list.len())?, b.memory(ROOM * list.len())?);
    let (mut requests, mut messages) = (Vec::new(), Vec::new());
    for (id, &(kind, sges)) in (0..).zip(list) {
        let sges = match kind {
            Kind::Read => sges.min(MAX_SCATTER),
            _ => sges,
        };
        let len = match sges {
            0 => 0,
            _ => rng.usize(30..=MAX_MESSAGE),
        };
        let mut bytes = vec![0; len];
        rng.fill(&mut bytes);
        let mut local = scatter(&mut here, len, sges, rng);
        let remote_sges = match kind {
            Kind::Send => sges.min(MAX_SCATTER),
            _ => 1,
        };
        let mut remote = scatter(&mut there, len, remote_sges, rng);
        match kind {
            Kind::Read => fill(&mut remote, &bytes),
            _ => fill(&mut local, &bytes),
        }

        let immediate = (kind != Kind::Read && sges < 30 && rng.bool()).then(|| rng.u32(..));
        let operation = match (kind, immediate) {
            (Kind::Send, None) => Operation::Send,
            (Kind::Send, Some(value)) => Operation::SendWithImmediate(value),
            (Kind::Write, None) => Operation::Write(remote[0].remote()),
            (Kind::Write, Some(value)) => Operation::WriteWithImmediate(remote[0].remote(), value),
            _ => Operation::Read(remote[0].remote()),
        };
        if kind == Kind::Send {
            b.receive([ReceiveRequest::new(id, std::mem::take(&mut remote))])?;
        } else if immediate.is_some() {
            b.receive([ReceiveRequest::new(id, [])])?;
        }
        requests.push(SendRequest::new(id, operation, local));
        messages.push(Message {
            kind,
            bytes,
            immediate,
            remote,
        });
    }
    if b.transport == Transport::Uc && Model::is_present() {
        // UC drops a message that overtakes the doorbell of its receive. This flushes doorbells.
        Model::adapter(1)?.stats()?;
    }
    a.send(requests)?;
    (0..)
        .zip(messages)
        .try_for_each(|(id, message)| check(a, b, id, message))
}

fn check(a: &End<'_, '_>, b: &End<'_, '_>, id: u64, message: Message<'_>) -> Result<()> {
    let Message {
        kind,
        bytes,
        immediate,
        remote,
    } = message;
    let sent = expect(a.sends, id, Status::Success)?;
    assert_eq!((sent.kind, sent.qp_number), (kind, a.qp.number()));
    assert!(
        gather(&sent.buffers) == bytes,
        "{kind:?} {id} has the wrong bytes here"
    );
    if kind == Kind::Send || immediate.is_some() {
        let received = expect(b.receives, id, Status::Success)?;
        let expected = if kind == Kind::Send {
            Kind::Receive
        } else {
            Kind::ReceiveWrite
        };
        assert_eq!((received.kind, received.immediate), (expected, immediate));
        assert_eq!(received.byte_len as usize, bytes.len());
        if kind == Kind::Send {
            assert!(
                gather(&received.buffers) == bytes,
                "send {id} has the wrong bytes there"
            );
            return Ok(());
        }
    }
    // A UC write completes when it has left, which may be before it lands.
    mana_selftests::system::wait_for(&format!("the right bytes of {kind:?} {id} there"), || {
        Ok(gather(&remote) == bytes)
    })
}
