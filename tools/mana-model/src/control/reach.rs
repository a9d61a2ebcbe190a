// SPDX-License-Identifier: MIT OR Apache-2.0

//! Showing which guest memory the device can still reach.

use serde_json::{Value, json};

use super::Answer;
use super::background::Repeating;
use crate::adapter::Adapter;
use crate::args::{Args, required};
use crate::memory::{PAGE_SHIFT, Region};

const CHUNK: usize = 1 << PAGE_SHIFT;
const MAX_LISTED_PAGES: usize = 1 << 16;

/// Which regions a verb acts on, and the byte that marks them.
#[derive(Clone, Copy)]
pub struct Selection {
    since: u64,
    kind: Option<&'static str>,
    byte: u8,
}

impl Selection {
    fn parse(args: &mut Args) -> Result<Self, String> {
        let kinds = ["mr", "cq", "qp", "wq", "region"].map(|kind| (kind, kind));
        Ok(Self {
            since: required("since", args.number("since")?)?,
            kind: args.choice("kind", &kinds)?,
            byte: args.number("byte")?.unwrap_or(0xa5),
        })
    }
}

impl Adapter {
    fn selected(&self, selection: Selection) -> impl Iterator<Item = &Region> {
        self.reachable()
            .filter(move |(kind, _)| selection.kind.is_none_or(|wanted| wanted == *kind))
            .map(|(_, region)| region)
            .filter(move |region| region.seq >= selection.since)
    }

    /// The selected memory, as addresses and lengths of at most a small page.
    fn chunks(&self, selection: Selection) -> impl Iterator<Item = (u64, usize)> {
        let spans = self
            .selected(selection)
            .flat_map(|region| region.spans(0, u64::MAX));
        spans.flat_map(|(start, len)| {
            let end = start + len;
            let pages = start >> PAGE_SHIFT..end.div_ceil(CHUNK as u64);
            pages.map(move |page| {
                let from = start.max(page << PAGE_SHIFT);
                (from, (end.min((page + 1) << PAGE_SHIFT) - from) as usize)
            })
        })
    }

    fn summary(&self, selection: Selection) -> Value {
        let bytes: usize = self.chunks(selection).map(|(_, len)| len).sum();
        json!({"regions": self.selected(selection).count(), "bytes": bytes})
    }

    pub(super) fn fill(&mut self, selection: Selection) {
        let pattern = [selection.byte; CHUNK];
        let written = self
            .chunks(selection)
            .try_for_each(|(address, len)| self.engine.memory.write(address, &pattern[..len]));
        self.engine.checked(written);
    }

    pub(super) fn scribble(&mut self, mut args: Args) -> Answer {
        let selection = Selection::parse(&mut args)?;
        let repeat = args.switch("repeat")?.unwrap_or(false);
        args.finish()?;
        self.fill(selection);
        self.background.scribble = repeat.then(|| Repeating::new(selection, self.engine.now));
        Ok(self.summary(selection))
    }

    pub(super) fn checksum(&self, mut args: Args) -> Answer {
        let selection = Selection::parse(&mut args)?;
        args.finish()?;
        let (mut crc, mut foreign, mut buf) = (crc32fast::Hasher::new(), 0, [0; CHUNK]);
        for (address, len) in self.chunks(selection) {
            let buf = &mut buf[..len];
            self.engine
                .memory
                .read(address, buf)
                .or(Err("guest memory has gone"))?;
            crc.update(buf);
            foreign += buf.iter().filter(|byte| **byte != selection.byte).count();
        }
        let mut answer = self.summary(selection);
        answer["crc"] = crc.finalize().into();
        answer["foreign"] = foreign.into();
        Ok(answer)
    }

    pub(super) fn show_reachable(&self, mut args: Args) -> Answer {
        let selection = Selection::parse(&mut args)?;
        args.finish()?;
        let pages = self
            .chunks(selection)
            .map(|(address, _)| address >> PAGE_SHIFT);
        let mut answer = self.summary(selection);
        answer["pages"] = pages.take(MAX_LISTED_PAGES).collect();
        Ok(answer)
    }
}
