// SPDX-License-Identifier: MIT OR Apache-2.0

//! Seeded property tests of the formats, against a reader that works as the adapter's would.

use std::cell::RefCell;

use fastrand::Rng;

use super::*;
use crate::{Buffer, CompletionKind, Operation, RemoteAddress, Status};

/// Runs `property` with many seeds, and names the one that fails. `MANA_VERBS_SEED` repeats one.
pub(crate) fn for_seeds(count: u64, property: impl Fn(&mut Rng)) {
    let seeds = match std::env::var("MANA_VERBS_SEED") {
        Ok(seed) => vec![seed.parse().unwrap()],
        Err(_) => (0..count).collect(),
    };
    for seed in seeds {
        let run = std::panic::AssertUnwindSafe(|| property(&mut Rng::with_seed(seed)));
        assert!(
            std::panic::catch_unwind(run).is_ok(),
            "fails with MANA_VERBS_SEED={seed}"
        );
    }
}

#[derive(Default)]
pub(crate) struct Rung(RefCell<Vec<Doorbell>>);

impl Doorbells for Rung {
    fn ring(&self, doorbell: Doorbell) {
        self.0.borrow_mut().push(doorbell);
    }
}

impl Rung {
    pub(crate) fn take(&self) -> Vec<Doorbell> {
        self.0.take()
    }
}

pub(crate) fn any_operation(rng: &mut Rng) -> Operation {
    let at = RemoteAddress {
        address: rng.u64(..),
        key: rng.u32(..),
    };
    match rng.u8(..5) {
        0 => Operation::Send,
        1 => Operation::SendWithImmediate(rng.u32(..)),
        2 => Operation::Write(at),
        3 => Operation::WriteWithImmediate(at, rng.u32(..)),
        _ => Operation::Read(at),
    }
}

pub(crate) fn any_sges(rng: &mut Rng, most: usize) -> Vec<Sge> {
    let count = if rng.bool() { most } else { rng.usize(..=most) };
    let sge = |_| Sge {
        address: rng.u64(2..),
        key: rng.u32(..),
        len: rng.u32(..5000),
    };
    (0..count).map(sge).collect()
}

/// A WQE as the adapter finds it.
pub(crate) struct Parsed {
    pub(crate) words: Vec<u32>,
    pub(crate) sges: Vec<Sge>,
}

impl Parsed {
    /// Reads the WQE at `position` of a ring, learning its length from its header.
    pub(crate) fn at(memory: &Buffer, position: u32) -> Self {
        let ring_size = 1 << memory.len().ilog2();
        let word = |index: usize| {
            let mut bytes = [0; 4];
            memory.read((position as usize + 4 * index) % ring_size, &mut bytes);
            u32::from_le_bytes(bytes)
        };
        let first = match word(1) >> 8 & 7 {
            2 => 4,
            6 => 8,
            7 => 12,
            code => panic!("OOB size code {code}"),
        };
        let (slots, padding) = (word(1) as usize & 0xff, word(0) as usize & 0x1f);
        let words: Vec<_> = (0..(first + 4 * slots).next_multiple_of(8))
            .map(word)
            .collect();
        let (used, unused) = words[first..].split_at(4 * (slots - padding));
        assert!(
            unused.iter().all(|&word| word == 0),
            "the padding is not zero"
        );
        let sge = |w: &[u32]| Sge {
            address: u64::from(w[1]) << 32 | u64::from(w[0]),
            key: w[2],
            len: w[3],
        };
        let mut sges: Vec<_> = used.chunks(4).map(sge).collect();
        assert!(!sges.is_empty());
        sges.retain(|sge| {
            *sge != Sge {
                address: 1,
                key: 0,
                len: 0,
            }
        });
        Self { words, sges }
    }

    pub(crate) fn size(&self) -> u32 {
        4 * self.words.len() as u32
    }

    pub(crate) fn operation(&self) -> Operation {
        let w = &self.words;
        let at = RemoteAddress {
            address: u64::from(w[4]) << 32 | u64::from(w[5]),
            key: w[6],
        };
        match w[2] & 0x1f {
            2 => Operation::Send,
            3 => Operation::SendWithImmediate(w[4]),
            5 => Operation::Write(at),
            6 => Operation::WriteWithImmediate(at, w[8]),
            7 => Operation::Read(at),
            opcode => panic!("opcode {opcode}"),
        }
    }
}

/// A ring that is about to wrap, both at its end and at 2^32.
fn ring_near_the_end(rng: &mut Rng) -> WorkRing {
    let mut ring = WorkRing::with_rollback(PAGE << rng.u8(..2)).unwrap();
    ring.restart((rng.u32(..300) * 32).wrapping_neg());
    ring
}

#[test]
fn fixed_sizes_are_the_published_ones() {
    for sges in 0..=MAX_FIXED_SGES as usize {
        let expected = match sges {
            0..=1 => 64,
            2..=5 => 128,
            6..=13 => 256,
            _ => 512,
        };
        assert_eq!(fixed_size(sges), expected, "{sges} SGEs");
    }
}

#[test]
fn a_write_with_immediate_has_these_bytes() {
    let at = RemoteAddress {
        address: 0x1122_3344_5566_7788,
        key: 0xabcd,
    };
    let send = SendWqe {
        operation: Operation::WriteWithImmediate(at, 0xfeed),
        signaled: true,
        fence: false,
        solicited: false,
        len: 9,
        mtu: 1024,
        psn: 0x12_3456,
        msn: 1,
    };
    let sge = Sge {
        address: 0xa_0000_000b,
        key: 0xc,
        len: 9,
    };
    let mut words = vec![
        4,
        0x4400_0705,
        0x1234_5646,
        1,
        0x1122_3344,
        0x5566_7788,
        0xabcd,
        9,
    ];
    words.extend([0xfeed, 0, 0, 0, 0xb, 0xa, 0xc, 9]);
    words.resize(32, 0);
    let bytes: Vec<_> = words.into_iter().flat_map(u32::to_le_bytes).collect();
    assert_eq!(Wqe::send(&send, &[sge], Some(128)).bytes(), bytes);
}

#[test]
fn send_wqes_read_back_from_anywhere_in_a_ring() {
    for_seeds(200, |rng| {
        let mut ring = ring_near_the_end(rng);
        let fixed = rng.bool();
        let most = rng.usize(..=if fixed { MAX_FIXED_SGES } else { MAX_SEND_SGES } as usize);
        for _ in 0..200 {
            let send = SendWqe {
                operation: any_operation(rng),
                signaled: rng.bool(),
                fence: rng.bool(),
                solicited: rng.bool(),
                len: rng.u32(..),
                mtu: 256 << rng.u8(..5),
                psn: rng.u32(..=SEQUENCE_MASK),
                msn: rng.u32(..=SEQUENCE_MASK),
            };
            let sges = any_sges(rng, most.min(max_sges(send.operation)));
            let start = ring.position();
            ring.push(&Wqe::send(&send, &sges, fixed.then(|| fixed_size(most))));

            let wqe = Parsed::at(ring.memory(), start);
            let w = &wqe.words;
            assert_eq!(start.wrapping_add(wqe.size()), ring.position());
            if fixed {
                assert_eq!(wqe.size() as usize, fixed_size(most));
            } else {
                assert!(w[0] <= 1 && wqe.size() as usize <= send_size(most));
            }
            assert_eq!((wqe.operation(), &wqe.sges), (send.operation, &sges));
            let options = [5, 6, 7].map(|bit| w[2] >> bit & 1 == 1);
            assert_eq!(options, [send.fence, send.signaled, send.solicited]);
            assert_eq!(
                [w[1] >> 16 & 0x3fff, w[2] >> 8, w[3]],
                [send.mtu, send.psn, send.msn]
            );
            let one_sided = matches!(send.operation, Operation::Write(_) | Operation::Read(_));
            assert_eq!(w[1] >> 30, u32::from(!one_sided));
            if send.operation.completion_kind() != CompletionKind::Send {
                assert_eq!(w[7], send.len);
            }

            let rollback = &ring.memory().to_vec()[ring.memory().len() - 16..];
            assert_eq!(rollback[..8], *b"RLBK\x10\0\0\0");
            assert_eq!(rollback[12..], (start / 32).to_le_bytes());
        }
    });
}

#[test]
fn receive_wqes_read_back_from_anywhere_in_a_ring() {
    for_seeds(100, |rng| {
        let mut ring = ring_near_the_end(rng);
        for _ in 0..200 {
            let sges = any_sges(rng, MAX_RECEIVE_SGES as usize);
            let (for_read, psn, msn) = (rng.bool(), rng.u32(..1 << 24), rng.u32(..1 << 24));
            let start = ring.position();
            ring.push(&if for_read {
                Wqe::read_target(&sges, psn, msn)
            } else {
                Wqe::receive(&sges)
            });

            let wqe = Parsed::at(ring.memory(), start);
            assert_eq!(wqe.sges, sges);
            assert!(wqe.size() <= 256);
            assert_eq!(start.wrapping_add(wqe.size()), ring.position());
            let expected = if for_read { [1, psn, msn] } else { [0; 3] };
            assert_eq!([wqe.words[1] >> 30, wqe.words[2], wqe.words[3]], expected);
        }
    });
}

#[test]
fn receive_doorbells_count_every_wqe() {
    for (list, expected) in [(0, 0), (1, 1), (255, 1), (256, 2), (510, 2), (511, 3)] {
        let (mut ring, rung) = (WorkRing::new(32 * 512).unwrap(), Rung::default());
        (0..list).for_each(|_| ring.push_receive(&Wqe::receive(&[]), &rung));
        ring.announce_receives(&rung);
        let (doorbells, mut total) = (rung.take(), 0);
        assert_eq!(doorbells.len(), expected);
        for doorbell in doorbells {
            let Doorbell::Receive {
                position, count, ..
            } = doorbell
            else {
                panic!()
            };
            total += u32::from(count);
            assert_eq!(position, 32 * total);
        }
        assert_eq!(total, list);
    }
}

#[test]
fn doorbells_have_these_bits() {
    let id = 0x12_3456;
    let cases = [
        (
            Doorbell::Send {
                id,
                position: 0xffff_ffe0,
            },
            0,
            0xffff_ffe0_0012_3456,
        ),
        (
            Doorbell::Receive {
                id,
                position: 0x40,
                count: 2,
            },
            0x400,
            0x40_0212_3456,
        ),
        (
            Doorbell::WatchPsn { id, psn: 0xab_cdef },
            0x408,
            0xab_cdef_0112_3456,
        ),
        (
            Doorbell::Completion {
                id,
                index: 65,
                arm: false,
            },
            0x800,
            0x41_0012_3456,
        ),
        (
            Doorbell::Completion {
                id,
                index: 65,
                arm: true,
            },
            0x800,
            0x8000_0041_0012_3456,
        ),
    ];
    for (doorbell, offset, value) in cases {
        assert_eq!(doorbell.encode(), (offset, value));
    }
}

/// Writes the adapter's entry number `serial`, which acknowledges that PSN.
fn produce(ring: &mut CompletionRing, serial: u32) {
    let entries = ring.entries();
    let mut words = [0; 16];
    (words[0], words[2], words[15]) = (7, serial, ((serial / entries + 1) % 8) << 29);
    let bytes: Vec<_> = words.into_iter().flat_map(u32::to_le_bytes).collect();
    ring.memory.write((serial % entries) as usize * 64, &bytes);
}

#[test]
fn a_cq_yields_each_entry_once_and_rings_as_hardware_wants() {
    for_seeds(50, |rng| {
        let (mut ring, rung) = (
            CompletionRing::new(rng.u32(..300)).unwrap(),
            Rung::default(),
        );
        let entries = ring.entries();
        let arm_rate = rng.choice([0.0, 0.5]).unwrap();
        let (mut produced, mut last_ring, mut last) = (0, 0, None);
        while produced < 20 * entries {
            let burst = produced..produced + rng.choice([0, 1, 7, entries]).unwrap();
            produced = burst.end;
            burst.clone().for_each(|serial| produce(&mut ring, serial));
            for psn in burst {
                assert_eq!(
                    ring.pop(&rung).unwrap().unwrap().report,
                    Report::Acknowledged { psn }
                );
            }
            assert_eq!(ring.pop(&rung), Ok(None));
            let arming = rng.f32() < arm_rate;
            if arming {
                ring.arm(&rung);
            }
            for doorbell in rung.take() {
                let Doorbell::Completion { index, arm, .. } = doorbell else {
                    panic!()
                };
                assert_ne!(
                    last.map(|(index, _)| index),
                    Some(index),
                    "an index is repeated"
                );
                (last_ring, last) = (produced, Some((index, arm)));
            }
            assert!(
                produced - last_ring < 6 * entries,
                "too long without a doorbell"
            );
            if arming {
                assert_eq!(last, Some(((produced + entries) % (8 * entries), true)));
            }
        }
    });
}

#[test]
fn an_overwritten_cq_is_an_overrun() {
    let mut ring = CompletionRing::new(64).unwrap();
    (0..=64).for_each(|serial| produce(&mut ring, serial));
    assert_eq!(ring.pop(&Rung::default()), Err(Overrun));
}

#[test]
fn an_error_entry_names_its_side_and_status() {
    let sq = 1 << 24;
    for (queue, side) in [
        (sq | 8, Side::Send),
        (sq | 9, Side::Receive),
        (8, Side::Receive),
        (9, Side::Send),
    ] {
        let mut words = [0; 16];
        (words[0], words[2], words[15]) = (34 | 0x208 << 8, 0x0500_0011, queue);
        let report = Report::Failed {
            side,
            code: 0x208,
            psn: 0x11,
        };
        assert_eq!(
            Cqe::decode(words),
            Cqe {
                is_sq: queue > sq,
                block: 8,
                report
            }
        );
    }
    assert_eq!(status_of(0x208), Status::LocalProtection);
    assert_eq!(status_of(0), Status::General);
}
