//! SQL text in forms that can be compared, whatever a server, a dump or an editor did to its
//! spacing, comments, case and quotes.

use std::ops::Range;

/// Where each word, quoted text and other character lies. Comments and spaces are left out.
pub(super) fn spans(sql: &str) -> Vec<Range<usize>> {
    let in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '$';
    let (mut spans, mut at) = (Vec::new(), 0);
    while let Some(first) = sql[at..].chars().next() {
        let rest = &sql[at..];
        let through = |end: &str| rest[1..].find(end).map(|n| 1 + n + end.len());
        let (length, counts) = match first {
            '-' if rest.starts_with("--") => (through("\n"), false),
            '/' if rest.starts_with("/*") => (through("*/"), false),
            '\'' | '"' | '`' => (through(&rest[..1]), true),
            _ if in_word(first) => (rest.find(|c| !in_word(c)), true),
            _ => (Some(first.len_utf8()), !first.is_whitespace()),
        };
        let end = at + length.unwrap_or(rest.len());
        spans.extend(counts.then_some(at..end));
        at = end;
    }
    spans
}

/// The text's tokens, with names in lower case and without their quotes.
pub(super) fn words(sql: &str) -> Vec<String> {
    let word = |span: Range<usize>| match &sql[span] {
        literal if literal.starts_with('\'') => literal.to_owned(),
        name => name.trim_matches(['"', '`']).to_lowercase(),
    };
    spans(sql).into_iter().map(word).collect()
}

/// For what a server prints in its own way: without parentheses, casts and our schema's name.
pub(super) fn loose(words: &[String]) -> String {
    let words = Vec::from_iter(words.iter().map(|word| word.trim_matches('\'')));
    let (mut kept, mut rest) = (Vec::new(), words.as_slice());
    while let Some(&first) = rest.first() {
        let (length, word) = match rest {
            [":", ":", _, ..] => (3, None),
            ["commitpost", ".", ..] | ["using", "btree", ..] => (2, None),
            ["=", "any", ..] => (2, Some("in")),
            ["(" | ")" | "[" | "]" | "array" | ";", ..] => (1, None),
            ["false", ..] => (1, Some("0")),
            ["true", ..] => (1, Some("1")),
            _ => (1, Some(first)),
        };
        kept.extend(word);
        rest = &rest[length..];
    }
    kept.join(" ")
}

/// The words after the first `word`.
pub(super) fn after<'a>(words: &'a [String], word: &str) -> &'a [String] {
    let at = words.iter().position(|each| each == word);
    at.map_or(&[], |at| &words[at + 1..])
}

/// What a `CREATE TRIGGER` says, apart from the name.
pub(super) fn trigger(sql: &str) -> String {
    let words = words(sql);
    let is_timing = |word: &String| ["before", "after"].contains(&word.as_str());
    let words = &words[words.iter().position(is_timing).unwrap_or(0)..];
    let body = words.iter().position(|word| word == "begin");
    let (head, body) = words.split_at(body.unwrap_or(words.len()));
    let body = body.join(" ");
    format!("{} {}", loose(head), body.trim_end_matches([' ', ';']))
}

/// The options that follow a function's language, in any order, and its body.
pub(super) fn function(sql: &str) -> String {
    let words = words(sql);
    let mut parts = after(&words, "language").split(|word| word == "$body$");
    let mut options = parts.next().unwrap_or_default().to_vec();
    options.sort();
    let body = parts.next().unwrap_or_default();
    format!("{} {}", options.join(" "), body.join(" "))
}

/// The highest `revision_N` in the text. What has no mark is of the first.
pub(super) fn revision(text: &str) -> u32 {
    let number = |rest: &str| {
        rest.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    let marks = text.split("revision_").skip(1);
    marks.filter_map(number).max().unwrap_or(1)
}
