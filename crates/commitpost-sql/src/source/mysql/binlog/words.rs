//! Walks through a logged statement word by word.

use std::fmt;

use commitpost::sql::mysql::token;

use crate::db::mysql::names;

/// Of a table, a view or a routine.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QualifiedName {
    pub database: String,
    pub name: String,
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.name)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub rest: &'a [&'a str],
    /// Where a name without a database is.
    pub database: &'a str,
}

impl<'a> Words<'a> {
    pub fn take(&mut self) -> Option<&'a str> {
        self.rest.split_off_first().copied()
    }

    /// Passes these words, in any case, if they come next.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut after = *self;
        let is_next = |word: &str| after.take().is_some_and(|w| w.eq_ignore_ascii_case(word));
        let found = phrase.split(' ').all(is_next);
        if found {
            *self = after;
        }
        found
    }

    pub fn eat_any(&mut self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.eat(phrase))
    }

    pub fn is_at(mut self, phrases: &[&str]) -> bool {
        self.eat_any(phrases)
    }

    /// Passes everything up to and including a phrase.
    pub fn pass(&mut self, phrase: &str) {
        while !self.eat(phrase) && self.take().is_some() {}
    }

    /// Passes one word, or a pair of brackets with all that is in them.
    pub fn skip(&mut self) {
        let mut depth = 0;
        while let Some(word) = self.take() {
            depth += i32::from(word == "(") - i32::from(word == ")");
            if depth <= 0 {
                break;
            }
        }
    }

    pub fn name(&mut self) -> Option<QualifiedName> {
        let (mut database, mut name) = (self.database.to_owned(), self.part()?);
        if self.eat(".") {
            database = std::mem::replace(&mut name, self.part()?);
        }
        Some(QualifiedName { database, name })
    }

    fn part(&mut self) -> Option<String> {
        let starts = |c: char| c.is_alphanumeric() || "`\"_$".contains(c) || !c.is_ascii();
        self.rest.first().filter(|word| word.starts_with(starts))?;
        self.take().map(|word| names::split(word).concat())
    }
}

/// Without spaces and comments. What stands in `/*!80000 ... */` is code.
pub(super) fn tokens(mut sql: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        loop {
            sql = sql.trim_start();
            let mut marks = ["/*!", "/*M!", "*/"].iter();
            if let Some(rest) = marks.find_map(|mark| sql.strip_prefix(mark)) {
                sql = rest.trim_start_matches(|c: char| c.is_ascii_digit());
                continue;
            }
            let length = |text: &str| token(text).unwrap_or(text.len()).min(text.len());
            let mut end = length(sql);
            // A doubled quote reads as two quoted names side by side.
            while sql.starts_with(['`', '"']) && sql[end..].starts_with(&sql[..1]) {
                end += length(&sql[end..]);
            }
            let (first, rest) = sql.split_at(end);
            sql = rest;
            if !["#", "--", "/*"]
                .iter()
                .any(|start| first.starts_with(start))
            {
                return Some(first).filter(|first| !first.is_empty());
            }
        }
    })
}
