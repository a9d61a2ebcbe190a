// SPDX-License-Identifier: MIT OR Apache-2.0

//! Listing, reading and mirroring files, with errors that name the path.

use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// Source files, by the relative path that each has in a copy.
pub type FileSet = BTreeMap<PathBuf, PathBuf>;

/// Lists what [`mirror`] put in a directory.
const MANIFEST: &str = ".mirrored";

/// The source files at or under `from`, placed at `to`. Build products are left out.
pub fn collect(from: &Path, to: impl AsRef<Path>) -> Result<FileSet> {
    let mut set = FileSet::new();
    let walk = WalkDir::new(from).into_iter().filter_entry(|entry| {
        entry.depth() == 0 || !is_build_product(&entry.file_name().to_string_lossy())
    });
    for entry in walk {
        let entry = entry?;
        if !entry.file_type().is_dir() {
            let place = to.as_ref().join(entry.path().strip_prefix(from)?);
            set.insert(place.components().collect(), entry.into_path());
        }
    }
    Ok(set)
}

fn is_build_product(name: &str) -> bool {
    const SUFFIXES: [&str; 8] = [
        ".o",
        ".ko",
        ".mod",
        ".mod.c",
        ".rmeta",
        ".cmd",
        ".d",
        "_generated.rs",
    ];
    ["target", ".git", "Module.symvers", "modules.order"].contains(&name)
        || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// The entries of `directory` whose names end in `suffix`, sorted.
pub fn with_suffix(directory: &Path, suffix: &str) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).with_context(|| directory.display().to_string())? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().ends_with(suffix) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// Makes `directory` hold `set`, and drops what an earlier call put there that is now gone.
/// Files that are already right keep their times, so that make rebuilds only what changed.
pub fn mirror(set: &FileSet, directory: &Path) -> Result<()> {
    let manifest = directory.join(MANIFEST);
    if manifest.exists() {
        for old in read(&manifest)?.lines() {
            if !set.contains_key(Path::new(old)) {
                remove(&directory.join(old))?;
            }
        }
    }
    let names: Vec<_> = set.keys().map(|name| name.to_string_lossy()).collect();
    write(&manifest, names.join("\n"))?;
    for (name, source) in set {
        let target = directory.join(name);
        if fs::read(&target).ok() != Some(read_bytes(source)?) {
            copy(source, &target)?;
        }
    }
    Ok(())
}

/// Whether [`mirror`] made `directory`.
pub fn is_mirror(directory: &Path) -> bool {
    directory.join(MANIFEST).exists()
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path)?).into_owned())
}

/// Replaces `path` rather than writing through it, since kernel trees share hard links.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace(path, |new| fs::write(new, contents))
}

/// Like [`write`], with the contents and the mode of `source`.
pub fn copy(source: &Path, target: &Path) -> Result<()> {
    replace(target, |new| fs::copy(source, new).map(drop))
        .with_context(|| format!("cannot copy {}", source.display()))
}

fn replace(path: &Path, fill: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let mut new = path.as_os_str().to_owned();
    new.push(".new");
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fill(new.as_ref()))
        .and_then(|()| fs::rename(&new, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a directory, if it exists.
pub fn remove(path: &Path) -> Result<()> {
    let result = if path.is_dir() {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Leaves `path` an empty directory.
pub fn empty(path: &Path) -> Result<()> {
    remove(path)?;
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

/// The last component of `path`.
pub fn name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirror_follows_its_source_and_spares_other_files() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (from, to) = (from.path(), to.path());
        for name in ["same.rs", "sub/changed.rs", "gone.rs", "built.o"] {
            write(&from.join(name), "old").unwrap();
        }
        mirror(&collect(from, "").unwrap(), to).unwrap();
        let modified = || to.join("same.rs").metadata().unwrap().modified().unwrap();
        let before = modified();

        write(&to.join("foreign"), "kept").unwrap();
        write(&from.join("sub/changed.rs"), "new").unwrap();
        remove(&from.join("gone.rs")).unwrap();
        mirror(&collect(from, "").unwrap(), to).unwrap();

        assert_eq!(modified(), before);
        assert_eq!(read(&to.join("sub/changed.rs")).unwrap(), "new");
        assert!(to.join("foreign").exists());
        assert!(!to.join("gone.rs").exists() && !to.join("built.o").exists());
    }
}
