// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `key=value` lists of the command line and of control requests.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Arguments that have not been taken yet.
pub struct Args<'a>(BTreeMap<&'a str, &'a str>);

pub fn parse_number(key: &str, text: &str) -> Result<u64, String> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    }
    .map_err(|_| format!("{key}: expected a number, not '{text}'"))
}

pub fn required<T>(key: &str, value: Option<T>) -> Result<T, String> {
    value.ok_or_else(|| format!("{key}= is required"))
}

impl<'a> Args<'a> {
    pub fn parse(words: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let mut pairs = BTreeMap::new();
        for word in words.map(str::trim).filter(|word| !word.is_empty()) {
            let (key, value) = word
                .split_once('=')
                .ok_or_else(|| format!("expected key=value, not '{word}'"))?;
            if pairs.insert(key.trim(), value.trim()).is_some() {
                return Err(format!("{key} is given twice"));
            }
        }
        Ok(Self(pairs))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        self.0.remove(key)
    }

    pub fn number<T: TryFrom<u64>>(&mut self, key: &str) -> Result<Option<T>, String> {
        self.within(key, 0..=u64::MAX)
    }

    pub fn within<T: TryFrom<u64>>(
        &mut self,
        key: &str,
        range: RangeInclusive<u64>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.text(key) else {
            return Ok(None);
        };
        let value = parse_number(key, text)?;
        if !range.contains(&value) {
            let (low, high) = range.into_inner();
            return Err(format!("{key}: {text} is not between {low} and {high}"));
        }
        let value = T::try_from(value).map_err(|_| format!("{key}: {text} is too large"))?;
        Ok(Some(value))
    }

    /// A positive number, or `all`.
    pub fn count(&mut self, key: &str) -> Result<Option<u64>, String> {
        if self.0.get(key) == Some(&"all") {
            return Ok(self.text(key).map(|_| u64::MAX));
        }
        self.within(key, 1..=u64::MAX)
    }

    pub fn choice<T: Clone>(
        &mut self,
        key: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, String> {
        let Some(text) = self.text(key) else {
            return Ok(None);
        };
        match choices.iter().find(|(name, _)| *name == text) {
            Some((_, value)) => Ok(Some(value.clone())),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                let names = names.join(", ");
                Err(format!("{key}: expected one of {names}, not '{text}'"))
            }
        }
    }

    pub fn switch(&mut self, key: &str) -> Result<Option<bool>, String> {
        self.choice(key, &[("on", true), ("off", false)])
    }

    /// Fails if anything is left, so that a misspelt key is not ignored.
    pub fn finish(self) -> Result<(), String> {
        match self.0.keys().next() {
            Some(key) => Err(format!("unknown key '{key}'")),
            None => Ok(()),
        }
    }
}
