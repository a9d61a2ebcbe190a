// SPDX-License-Identifier: GPL-2.0

//! Objects that any thread may use while another destroys them.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use mana_selftests::session::{Made, Object, Session};
use mana_selftests::{bail, Result};
use mana_verbs::uverbs::{self, Errno};

/// What the core answers when a handle is being destroyed, has gone or names something else now.
const STALE: [Errno; 3] = [Errno::EBUSY, Errno::ENOENT, Errno::EINVAL];

struct Entry<T> {
    object: T,
    /// Odd while a destroy is under way, and for ever after one that succeeded.
    epoch: AtomicU64,
}

type Entries<T> = Vec<Arc<Entry<T>>>;

/// An object as one thread picked it.
pub struct Picked<T> {
    entry: Arc<Entry<T>>,
    epoch: u64,
}

impl<T> std::ops::Deref for Picked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.entry.object
    }
}

/// An object that a request names.
pub trait Parent {
    /// Whether no thread has tried to destroy it since it was picked.
    fn is_undisturbed(&self) -> bool;
}

impl<T> Parent for Picked<T> {
    fn is_undisturbed(&self) -> bool {
        self.entry.epoch.load(SeqCst) == self.epoch
    }
}

/// Checks a result against the `expected` ones, which bind only while the `parents` stay put.
pub fn judge<T>(
    result: &uverbs::Result<T>,
    expected: &[uverbs::Result<()>],
    parents: &[&dyn Parent],
) -> Result<()> {
    let outcome = result.as_ref().map(drop).map_err(|errno| *errno);
    let is_stale = outcome.is_err_and(|errno| STALE.contains(&errno))
        && !parents.iter().all(|parent| parent.is_undisturbed());
    if !expected.contains(&outcome) && !is_stale {
        bail!("gave {outcome:?}, not one of {expected:?}");
    }
    Ok(())
}

/// Objects of one kind.
pub struct Pool<T> {
    entries: Mutex<Entries<T>>,
    capacity: usize,
}

impl<C: Object, O> Pool<Made<C, O>> {
    pub fn new(capacity: usize) -> Self {
        let entries = Mutex::default();
        Self { entries, capacity }
    }

    fn entries(&self) -> MutexGuard<'_, Entries<Made<C, O>>> {
        self.entries.lock().expect("a panic")
    }

    /// Whether to destroy an object rather than to create one: the fuller, the likelier.
    pub fn wants_fewer(&self, rng: &mut Rng) -> bool {
        rng.usize(..self.capacity) < self.entries().len()
    }

    pub fn add(&self, object: Made<C, O>) {
        let epoch = AtomicU64::new(0);
        self.entries().push(Arc::new(Entry { object, epoch }));
    }

    pub fn pick(&self, rng: &mut Rng) -> Option<Picked<Made<C, O>>> {
        let entries = self.entries();
        let entry = Arc::clone(rng.choice(entries.iter())?);
        let epoch = entry.epoch.load(SeqCst);
        Some(Picked { entry, epoch })
    }

    /// Tries to destroy an object, which stays in the pool if it is in use.
    pub fn destroy(&self, session: &Session, rng: &mut Rng) -> Result<Option<bool>> {
        let entry = {
            let mut entries = self.entries();
            let Some(index) = rng.choice(0..entries.len()) else {
                return Ok(None);
            };
            entries.swap_remove(index)
        };
        entry.epoch.fetch_add(1, SeqCst);
        let result = session.destroy(&entry.object);
        judge(&result, &[Ok(()), Err(Errno::EBUSY)], &[])?;
        if result.is_err() {
            entry.epoch.fetch_add(1, SeqCst);
            self.entries().push(entry);
        }
        Ok(Some(result.is_ok()))
    }
}
