// SPDX-License-Identifier: MIT OR Apache-2.0

//! The manual's list of differences, which is the only copy.

use super::Difference;
use anyhow::{Context, Result, bail};
use regex::Regex;

const HEADING: &str = "The list";

/// A line `step | field | C | Rust`, in which `*` is any text and `{a,b}` is either.
pub struct Rule {
    pub text: String,
    patterns: [Regex; 4],
}

impl Rule {
    fn parse(text: &str) -> Result<Self> {
        let patterns = text.split('|').map(pattern).collect::<Result<Vec<_>>>()?;
        let Ok(patterns) = patterns.try_into() else {
            bail!("expected four parts");
        };
        Ok(Self {
            text: text.into(),
            patterns,
        })
    }

    pub(super) fn allows(&self, difference: &Difference) -> bool {
        let Difference {
            step,
            field,
            c,
            rust,
        } = difference;
        let mut pairs = self.patterns.iter().zip([step, field, c, rust]);
        pairs.all(|(pattern, text)| pattern.is_match(text))
    }
}

fn pattern(glob: &str) -> Result<Regex> {
    let translate = |character: char| match character {
        '*' => ".*".into(),
        '{' => "(".into(),
        ',' => "|".into(),
        '}' => ")".into(),
        other => regex::escape(&other.to_string()),
    };
    let body: String = glob.trim().chars().map(translate).collect();
    Ok(Regex::new(&format!("^({body})$"))?)
}

/// Reads the rules: the lines with a `|` from the list's heading to the end of the page.
pub fn parse(page: &str) -> Result<Vec<Rule>> {
    let lines = page
        .lines()
        .map(str::trim)
        .skip_while(|line| *line != HEADING);
    let rules = lines.filter(|line| line.contains('|'));
    rules
        .map(|line| Rule::parse(line).with_context(|| format!("in the manual's list: {line}")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_allows_only_what_it_names() {
        let page = "a | b\n\nThe list\n--------\n\nWhy::\n\n    *: query | R.{x,y} | 0 | *\n";
        let [rule] = &parse(page).unwrap()[..] else {
            panic!("expected one rule");
        };
        let allows = |parts: [&str; 4]| {
            let [step, field, c, rust] = parts.map(String::from);
            rule.allows(&Difference {
                step,
                field,
                c,
                rust,
            })
        };
        assert!(allows(["eth: query", "R.y", "0", "7"]));
        assert!(!allows(["eth: query", "R.xy", "0", "7"]));
        assert!(!allows(["eth: query", "R.y", "10", "7"]));
        assert!(!allows(["eth: query port", "R.y", "0", "7"]));
        assert!(parse("The list\n a | b | c\n").is_err());
    }
}
