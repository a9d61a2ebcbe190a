// SPDX-License-Identifier: MIT OR Apache-2.0

//! Disturbances that go on until they are cleared: event storms and repeated scribbling.

use std::time::{Duration, Instant};

use super::reach::Selection;
use super::{Answer, done};
use crate::adapter::Adapter;
use crate::args::Args;
use crate::queue::Event;

const STORM_PERIOD: Duration = Duration::from_millis(1);
const SCRIBBLE_PERIOD: Duration = Duration::from_millis(10);

pub struct Repeating<T> {
    task: T,
    next: Instant,
}

impl<T> Repeating<T> {
    pub fn new(task: T, next: Instant) -> Self {
        Self { task, next }
    }

    fn due(&mut self, now: Instant, period: Duration) -> Option<&mut T> {
        (self.next <= now).then(|| {
            self.next = now + period;
            &mut self.task
        })
    }
}

#[derive(Clone, Copy)]
struct Storm {
    left: u64,
    burst: u64,
    cq: Option<u32>,
    qpn: Option<u32>,
    /// Where the last event went, so that CQs take turns and a dead one keeps its EQ.
    last_cq: u32,
    last_eq: Option<u32>,
}

#[derive(Default)]
pub struct Background {
    storm: Option<Repeating<Storm>>,
    pub(super) scribble: Option<Repeating<Selection>>,
}

impl Background {
    pub fn next_deadline(&self) -> Option<Instant> {
        let storm = self.storm.as_ref().map(|storm| storm.next);
        let scribble = self.scribble.as_ref().map(|scribble| scribble.next);
        storm.into_iter().chain(scribble).min()
    }
}

impl Adapter {
    pub(super) fn start_storm(&mut self, mut args: Args) -> Answer {
        let storm = Storm {
            left: args.count("count")?.unwrap_or(1000),
            burst: args.within("burst", 1..=1024)?.unwrap_or(8),
            cq: args.number("cq")?,
            qpn: args.number("qpn")?,
            last_cq: 0,
            last_eq: None,
        };
        args.finish()?;
        self.background.storm = Some(Repeating::new(storm, self.engine.now));
        done()
    }

    pub fn run_background(&mut self) {
        let now = self.engine.now;
        let scribble = self.background.scribble.as_mut();
        if let Some(&mut selection) = scribble.and_then(|it| it.due(now, SCRIBBLE_PERIOD)) {
            self.fill(selection);
        }
        if let Some(mut storm) = self.background.storm.take() {
            if let Some(storm) = storm.due(now, STORM_PERIOD).filter(|_| !self.resetting) {
                (0..storm.burst.min(storm.left)).for_each(|_| _ = self.storm_once(storm));
            }
            self.background.storm = (storm.task.left > 0).then_some(storm);
        }
    }

    /// The first CQ of a verbs user whose id is above `last`, going round.
    fn next_storm_cq(&self, last: u32) -> Option<u32> {
        let cqs = self
            .engine
            .cqs
            .range(last + 1..)
            .chain(self.engine.cqs.range(..=last));
        let mut of_verbs = cqs.filter(|(_, cq)| cq.doorbell > crate::command::ETHERNET_DEVICE);
        of_verbs.next().map(|(id, _)| *id)
    }

    /// An EQ that is a burst behind gets no more, so that a slow guest can still make progress.
    fn storm_once(&mut self, storm: &mut Storm) -> Option<()> {
        let (eq, event) = match storm.qpn {
            Some(qpn) => (self.fatal_eq()?, Event::QpFatal { qpn }),
            None => {
                let cq = storm.cq.or_else(|| self.next_storm_cq(storm.last_cq))?;
                let own = self.engine.cqs.get(&cq).and_then(|cq| cq.eq);
                storm.last_cq = cq;
                storm.last_eq = own.or(storm.last_eq).or(self.fatal_eq());
                (storm.last_eq?, Event::Completion { cq })
            }
        };
        if self.engine.eqs.get(&eq)?.outstanding() < storm.burst {
            storm.left -= 1;
            self.engine.post_event(eq, event);
        }
        Some(())
    }
}
