// SPDX-License-Identifier: MIT OR Apache-2.0

//! Seeded property tests of the queues, with the test playing the adapter.

use std::collections::VecDeque;

use fastrand::Rng;

use super::*;
use crate::hw::tests::{Parsed, Rung, any_operation, any_sges, for_seeds};
use crate::hw::{Doorbell, SEQUENCE_MASK};
use crate::{Mtu, Operation, QpConfig, ReceiveRequest, SendRequest, Transport, WqeLayout};

fn any_config(rng: &mut Rng) -> QpConfig {
    QpConfig {
        transport: Transport::Rc,
        layout: if rng.bool() {
            WqeLayout::Fixed
        } else {
            WqeLayout::Variable
        },
        max_sends: rng.u32(1..70),
        max_receives: rng.u32(1..140),
        max_send_sges: rng.u32(..=29),
        max_receive_sges: rng.u32(..=15),
    }
}

fn request(id: u64, operation: Operation, signaled: bool) -> SendRequest<'static> {
    SendRequest {
        signaled,
        ..SendRequest::new(id, operation, [])
    }
}

fn started(config: &QpConfig, psn: u32) -> SendQueue<'static> {
    let mut queue = SendQueue::new(config).unwrap();
    queue.start(psn, Mtu::Bytes1024, &Rung::default());
    queue
}

fn outcomes(done: &mut Completions<'_>) -> Vec<(u64, Status)> {
    done.drain(..)
        .map(|completion| (completion.id, completion.status))
        .collect()
}

/// A request that the queue has accepted and not retired.
struct InFlight {
    id: u64,
    operation: Operation,
    signaled: bool,
    sges: Vec<Sge>,
    position: u32,
    read_position: u32,
    first_psn: u32,
    packets: u32,
}

impl InFlight {
    fn last_psn(&self) -> u32 {
        (self.first_psn + self.packets - 1) & SEQUENCE_MASK
    }

    /// Checks that its WQEs are still in the rings.
    fn check(&self, queue: &SendQueue<'_>) {
        let wqe = Parsed::at(queue.ring.memory(), self.position);
        assert_eq!(wqe.operation(), self.operation);
        assert_eq!(
            [wqe.words[2] >> 8, wqe.words[3]],
            [self.first_psn, self.id as u32]
        );
        if let Operation::Read(_) = self.operation {
            let target = Parsed::at(queue.reads.as_ref().unwrap().memory(), self.read_position);
            assert_eq!(
                (&target.sges, target.words[2]),
                (&self.sges, self.first_psn)
            );
            assert_eq!(wqe.sges, []);
        } else {
            assert_eq!(wqe.sges, self.sges);
        }
    }
}

#[test]
fn rc_requests_stay_intact_and_complete_in_order() {
    for_seeds(100, |rng| {
        let (config, rung) = (any_config(rng), Rung::default());
        let mut psn = SEQUENCE_MASK - rng.u32(..2000);
        let mut queue = started(&config, psn);
        let mut in_flight = VecDeque::<InFlight>::new();
        let mut id = 1;
        for _ in 0..30 {
            // Fill the queue. The last request is signaled, or nothing could ever retire.
            while in_flight.len() < config.max_sends as usize {
                let operation = any_operation(rng);
                let signaled = rng.bool() || in_flight.len() + 1 == config.max_sends as usize;
                let most = hw::max_sges(operation).min(config.max_send_sges as usize);
                let sges = any_sges(rng, most);
                let packets = sges
                    .iter()
                    .map(|sge| sge.len)
                    .sum::<u32>()
                    .div_ceil(1024)
                    .max(1);
                let position = queue.ring.position();
                let read_position = queue.reads.as_ref().unwrap().position();
                queue
                    .push(&mut request(id, operation, signaled), &sges, &rung)
                    .unwrap();
                in_flight.push_back(InFlight {
                    id,
                    operation,
                    signaled,
                    sges,
                    position,
                    read_position,
                    first_psn: psn,
                    packets,
                });
                (id, psn) = (id + 1, (psn + packets) & SEQUENCE_MASK);
            }
            let one_more = queue.push(&mut request(0, Operation::Send, true), &[], &rung);
            assert_eq!(one_more, Err(Refusal::QueueFull));
            in_flight.iter().for_each(|request| request.check(&queue));

            // Acknowledge some whole requests, and perhaps part of the next.
            let whole = rng.usize(..in_flight.len());
            let partial = rng.u32(..in_flight[whole].packets + 1);
            let acked = (in_flight[whole].first_psn + partial).wrapping_sub(1) & SEQUENCE_MASK;
            let whole = whole + usize::from(partial == in_flight[whole].packets);
            let mut done = Completions::new();
            queue.acknowledged(acked, &mut done, &rung);

            let retired = in_flight
                .range(..whole)
                .rposition(|request| request.signaled);
            let retired = in_flight.drain(..retired.map_or(0, |last| last + 1));
            let expected = retired
                .filter(|r| r.signaled)
                .map(|r| (r.id, Status::Success));
            assert_eq!(outcomes(&mut done), expected.collect::<Vec<_>>());
            let next = in_flight.iter().find(|request| request.signaled);
            let watched = next.map_or((acked + 1) & SEQUENCE_MASK, InFlight::last_psn);
            assert_eq!(
                rung.take().last(),
                Some(&Doorbell::WatchPsn {
                    id: 0,
                    psn: watched
                })
            );
        }
    });
}

#[test]
fn receives_stay_intact_and_complete_by_position() {
    for_seeds(100, |rng| {
        let (config, rung) = (any_config(rng), Rung::default());
        let mut queue = ReceiveQueue::new(&config).unwrap();
        queue.ring.restart((rng.u32(..300) * 32).wrapping_neg());
        let (mut in_flight, mut id) = (VecDeque::new(), 0);
        for _ in 0..20 {
            while in_flight.len() < config.max_receives as usize {
                let sges = any_sges(rng, config.max_receive_sges as usize);
                let position = queue.ring.position();
                queue
                    .push(&mut ReceiveRequest::new(id, []), &sges, &rung)
                    .unwrap();
                in_flight.push_back((id, position, sges));
                id += 1;
            }
            let one_more = queue.push(&mut ReceiveRequest::new(0, []), &[], &rung);
            assert_eq!(one_more, Err(Refusal::QueueFull));
            for (id, position, sges) in in_flight.drain(..rng.usize(1..=in_flight.len())) {
                assert_eq!(Parsed::at(queue.ring.memory(), position).sges, sges);
                assert_eq!(queue.received(position ^ 1 << 20, 9).err(), Some(Stray));
                let completion = queue.received(position, 9).unwrap();
                assert_eq!((completion.id, completion.byte_len), (id, 9));
            }
        }
    });
}

/// A queue whose requests 1 to 4 have one packet each, across the wrap of the PSN.
fn four_requests(transport: Transport, signaled: [bool; 4]) -> SendQueue<'static> {
    let mut queue = started(
        &QpConfig {
            transport,
            ..QpConfig::default()
        },
        SEQUENCE_MASK - 1,
    );
    for (id, signaled) in (1..).zip(signaled) {
        queue
            .push(
                &mut request(id, Operation::Send, signaled),
                &[],
                &Rung::default(),
            )
            .unwrap();
    }
    queue
}

#[test]
fn an_error_spares_earlier_requests_and_flushes_later_ones() {
    let mut done = Completions::new();
    four_requests(Transport::Rc, [true, false, false, false]).fail(Some((0, 0x162)), &mut done);
    let expected = [
        (1, Status::Success),
        (3, Status::RemoteAccess),
        (4, Status::Flushed),
    ];
    assert_eq!(outcomes(&mut done), expected);
}

#[test]
fn an_acknowledgement_of_nothing_in_flight_completes_nothing() {
    let (mut queue, mut done) = (four_requests(Transport::Rc, [true; 4]), Completions::new());
    for psn in [SEQUENCE_MASK - 2, SEQUENCE_MASK - 9, 2, 5000] {
        queue.acknowledged(psn, &mut done, &Rung::default());
        assert_eq!(outcomes(&mut done), []);
    }
}

#[test]
fn a_uc_entry_completes_up_to_the_next_signaled_request() {
    let mut queue = four_requests(Transport::Uc, [false, true, true, false]);
    let mut done = Completions::new();
    let results = [(); 3].map(|()| queue.sent(&mut done));
    assert_eq!(results, [Ok(()), Ok(()), Err(Stray)]);
    assert_eq!(
        outcomes(&mut done),
        [(2, Status::Success), (3, Status::Success)]
    );
}

#[test]
fn no_more_packets_are_in_flight_than_psns_can_tell_apart() {
    let mut queue = started(
        &QpConfig {
            max_sends: 8,
            ..QpConfig::default()
        },
        0,
    );
    let mut push = |len| {
        let sge = Sge {
            len,
            ..Sge::default()
        };
        queue.push(
            &mut request(0, Operation::Send, true),
            &[sge],
            &Rung::default(),
        )
    };
    assert_eq!(push((1 << 31) + 1), Err(Refusal::TooLong));
    assert_eq!([1 << 31; 4].map(&mut push), [Ok(()); 4]);
    assert_eq!(push(1), Err(Refusal::QueueFull));
}
