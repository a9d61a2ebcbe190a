// SPDX-License-Identifier: MIT OR Apache-2.0

//! The cache of roots, kernels and modules, shared by all of a user's checkouts.
//!
//! An entry is a directory named after a hash of its inputs. It counts only once its `.done`
//! file exists, so an interrupted build is never mistaken for a finished one.

use crate::files::{self, FileSet};
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// An entry that was unused for this long goes when another of its kind is made.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// The inputs of a cache entry.
#[derive(Default)]
pub struct Key(Sha256);

impl Key {
    pub fn text(mut self, text: impl AsRef<[u8]>) -> Self {
        self.0.update(text.as_ref().len().to_le_bytes());
        self.0.update(text);
        self
    }

    /// Depends on another entry.
    pub fn entry(self, entry: &Path) -> Self {
        self.text(files::name(entry))
    }

    pub fn files(self, set: &FileSet) -> Result<Self> {
        set.iter().try_fold(self, |key, (name, source)| {
            let name = name.as_os_str().as_encoded_bytes();
            Ok(key.text(name).text(files::read_bytes(source)?))
        })
    }
}

pub struct Cache(PathBuf);

impl Cache {
    pub fn open(directory: PathBuf) -> Result<Self> {
        fs::create_dir_all(&directory)
            .with_context(|| format!("cannot create the cache {}", directory.display()))?;
        Ok(Self(directory.canonicalize()?))
    }

    /// Returns an entry, first calling `build` on an empty directory if it is missing.
    pub fn entry(
        &self,
        kind: &str,
        key: Key,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.resumable_entry(kind, key, |directory| {
            files::empty(directory)?;
            build(directory)
        })
    }

    /// Like [`Self::entry`], but `build` finds what an interrupted call left.
    pub fn resumable_entry(
        &self,
        kind: &str,
        key: Key,
        build: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let hash = format!("{:x}", key.0.finalize());
        let directory = self.0.join(kind).join(&hash[..16]);
        let done = directory.with_extension("done");
        if !(done.exists() && directory.exists()) {
            fs::create_dir_all(self.0.join(kind))?;
            let _lock = lock(&directory)?;
            if !(done.exists() && directory.exists()) {
                files::remove(&done)?;
                self.prune(kind)?;
                fs::create_dir_all(&directory)?;
                build(&directory)?;
                File::create(&done)?;
            }
        }
        // Records the use, for `prune`.
        File::create(&done)?;
        Ok(directory)
    }

    /// Lends `work` an empty directory, from which hard links to entries work.
    pub fn with_scratch<T>(&self, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let directory = self.0.join("scratch");
        let _lock = lock(&directory)?;
        files::empty(&directory)?;
        let result = work(&directory);
        files::remove(&directory)?;
        result
    }

    fn prune(&self, kind: &str) -> Result<()> {
        for done in files::with_suffix(&self.0.join(kind), ".done")? {
            let age = done.metadata()?.modified()?.elapsed().unwrap_or_default();
            if age > KEPT_FOR {
                files::remove(&done)?;
                files::remove(&done.with_extension(""))?;
            }
        }
        Ok(())
    }
}

/// Keeps other processes and threads out of `directory` until the result is dropped.
pub fn lock(directory: &Path) -> Result<File> {
    let file = File::create(directory.with_extension("lock"))?;
    if file.try_lock().is_err() {
        eprintln!("Waiting for another build in {}", directory.display());
        file.lock()?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::bail;

    #[test]
    fn only_a_finished_build_of_the_same_inputs_is_reused() {
        let home = tempfile::tempdir().unwrap();
        let cache = Cache::open(home.path().into()).unwrap();
        let key = |text| Key::default().text(text);

        let broken = cache.entry("kind", key("a"), |directory| {
            files::write(&directory.join("partial"), "")?;
            bail!("interrupted")
        });
        assert!(broken.is_err());

        let finish = |directory: &Path| files::write(&directory.join("whole"), "");
        let first = cache.entry("kind", key("a"), finish).unwrap();
        assert!(first.join("whole").exists() && !first.join("partial").exists());

        let again = cache.entry("kind", key("a"), |_| bail!("built twice"));
        assert_eq!(again.unwrap(), first);
        assert_ne!(cache.entry("kind", key("b"), finish).unwrap(), first);
    }
}
