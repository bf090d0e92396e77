//! What a database should hold, read from the schema's files.
//!
//! This reads only the forms of SQL that those files use. A form that it misreads makes a new
//! database look damaged, which fails every test.

use std::sync::LazyLock;

use commitpost::{
    schema::{self, Part},
    sql::Dialect,
};

use super::{
    object::{AUTOMATIC, ColumnDefinition, ObjectKind, ObjectName, shape, type_name},
    text::{self, after},
};

#[derive(Clone, Debug)]
pub(super) struct Wanted {
    pub part: Part,
    pub name: ObjectName,
    /// Its statement, or its clause of a `CREATE TABLE`. For a key, the clause that adds it.
    pub sql: String,
    pub shape: String,
    pub column: ColumnDefinition,
    pub revision: u32,
    /// The revision that brought it.
    pub since: u32,
    /// The shapes that earlier releases gave it.
    pub earlier: Vec<String>,
}

impl Wanted {
    fn new(part: Part, name: ObjectName, sql: &str, revision: u32) -> Self {
        Self {
            part,
            shape: shape(name.kind, sql),
            name,
            sql: sql.to_owned(),
            column: ColumnDefinition::default(),
            revision,
            since: revision,
            earlier: Vec::new(),
        }
    }

    pub fn says(&self, word: &str) -> bool {
        text::words(&self.sql).iter().any(|each| each == word)
    }

    /// What follows a table's columns.
    pub fn table_options(&self) -> &str {
        self.sql.rsplit_once("\n)").map_or("", |(_, rest)| rest)
    }
}

/// In the order in which they are made.
pub(super) fn wanted(dialect: Dialect) -> &'static [Wanted] {
    fn load(dialect: Dialect) -> Vec<Wanted> {
        let record = schema::record(dialect);
        let files = [schema::files(dialect), &[(Part::Base, &record)]].concat();
        read(dialect, &files, schema::earlier(dialect))
    }
    static MYSQL: LazyLock<Vec<Wanted>> = LazyLock::new(|| load(Dialect::Mysql));
    static POSTGRES: LazyLock<Vec<Wanted>> = LazyLock::new(|| load(Dialect::Postgres));
    static SQLITE: LazyLock<Vec<Wanted>> = LazyLock::new(|| load(Dialect::Sqlite));
    match dialect {
        Dialect::Mysql => &MYSQL,
        Dialect::Postgres => &POSTGRES,
        Dialect::Sqlite => &SQLITE,
    }
}

pub(super) fn read(dialect: Dialect, files: &[(Part, &str)], earlier: &str) -> Vec<Wanted> {
    let objects = |&(part, file): &(Part, &str)| {
        let each = statements(file).into_iter();
        Vec::from_iter(each.flat_map(|statement| objects(dialect, part, statement)))
    };
    let mut all: Vec<_> = files.iter().flat_map(objects).collect();
    for old in objects(&(Part::Base, earlier)) {
        for object in all.iter_mut().filter(|object| object.name.is(&old.name)) {
            object.since = object.since.min(old.revision);
            object.earlier.push(old.shape.clone());
        }
    }
    all
}

/// Each with the comments above it. One ends with a line that ends in `;`, outside of a body.
fn statements(file: &str) -> Vec<&str> {
    let (mut all, mut start, mut end, mut in_body) = (Vec::new(), 0, 0, false);
    for line in file.split_inclusive('\n') {
        end += line.len();
        let line = line.trim_end();
        let is_quoted = file[start..end].matches("$body$").count() == 1;
        let opens = line == "BEGIN";
        in_body = (in_body || opens && !is_quoted) && line != "END;";
        if line.ends_with(';') && !line.trim_start().starts_with("--") && !in_body && !is_quoted {
            all.push(&file[start..end]);
            start = end;
        }
    }
    all
}

/// Without the comments above it and the `;`.
fn code(text: &str) -> &str {
    let start = text::spans(text).first().map_or(0, |span| span.start);
    text[start..].trim_end().trim_end_matches(';')
}

fn objects(dialect: Dialect, part: Part, statement: &str) -> Vec<Wanted> {
    let (sql, words) = (code(statement), text::words(statement));
    let named = |keyword: &str| {
        let filler = ["if", "not", "exists", "commitpost", "."];
        let mut rest = after(&words, keyword).iter().map(String::as_str);
        rest.find(|word| !filler.contains(word)).unwrap_or_default()
    };
    let name = match (words[0].as_str(), words[1].as_str()) {
        ("create", "table") => return table(dialect, part, statement, named("table")),
        ("create", "index" | "unique") => {
            ObjectName::new(ObjectKind::Index, named("on"), named("index"))
        }
        ("create", "sequence") => {
            ObjectName::new(ObjectKind::Sequence, named("by"), named("sequence"))
        }
        ("create", "function") => ObjectName::new(ObjectKind::Function, "", named("function")),
        ("create", "trigger") => {
            ObjectName::new(ObjectKind::Trigger, named("on"), named("trigger"))
        }
        ("create", "schema") => return Vec::new(),
        ("insert", _) => ObjectName::new(ObjectKind::Seed, named("into"), ""),
        ("grant" | "revoke", _) => ObjectName::new(ObjectKind::Right, "", ""),
        _ => panic!("init cannot check or repair what this makes: {sql}"),
    };
    vec![Wanted::new(part, name, sql, text::revision(statement))]
}

/// The table, then its columns, keys and indexes.
fn table(dialect: Dialect, part: Part, statement: &str, table: &str) -> Vec<Wanted> {
    let (head, clauses) = clauses(statement);
    let name = ObjectName::new(ObjectKind::Table, table, "");
    let whole = Wanted::new(part, name, code(statement), text::revision(head));
    let (mut columns, mut keys) = (Vec::new(), Vec::new());
    for clause in clauses {
        let (sql, words) = (code(clause), text::words(clause));
        let revision = text::revision(clause).max(whole.revision);
        let has = |word: &str| words.iter().any(|each| each == word);
        let is_key = ["primary", "unique", "key"].contains(&words[0].as_str());
        if !is_key {
            let name = ObjectName::new(ObjectKind::Column, table, &words[0]);
            let bare = sql.replace(" PRIMARY KEY", " NOT NULL");
            columns.push(Wanted {
                column: column(dialect, &words, whole.table_options()),
                ..Wanted::new(part, name, &bare.replace(" UNIQUE", ""), revision)
            });
        }
        if !(has("key") || has("unique")) {
            continue;
        }
        let listed = match is_key {
            true => text::loose(after(&words, "(")).replace(" ,", ","),
            false => words[0].clone(),
        };
        let (own, sql) = match (has("primary"), is_key) {
            (true, _) => ("primary", format!("PRIMARY KEY ({listed})")),
            (false, true) => (
                after(&words, "key").first().map_or("", |name| name),
                sql.to_owned(),
            ),
            (false, false) => (&*listed, format!("UNIQUE ({listed})")),
        };
        for column in columns.iter_mut().filter(|_| has("primary")) {
            column.column.required |= listed.split(", ").any(|name| name == column.name.own);
        }
        // Our statements for MySQL ask for indexes by name.
        keys.push(if dialect == Dialect::Mysql {
            let unique = if words[0] == "key" { "" } else { "UNIQUE" };
            Wanted {
                shape: shape(ObjectKind::Index, &format!("{unique} ON {listed}")),
                ..Wanted::new(
                    part,
                    ObjectName::new(ObjectKind::Index, table, own),
                    &sql,
                    revision,
                )
            }
        } else {
            Wanted::new(
                part,
                ObjectName::new(ObjectKind::Key, table, &listed),
                &sql,
                revision,
            )
        });
    }
    [vec![whole], columns, keys].concat()
}

/// What comes before a table's parenthesis, and what its commas separate.
fn clauses(statement: &str) -> (&str, Vec<&str>) {
    let (mut pieces, mut start, mut depth) = (Vec::new(), 0, 0);
    for span in text::spans(statement) {
        let token = &statement[span.clone()];
        if matches!((token, depth), ("(", 0) | ("," | ")", 1)) {
            pieces.push(&statement[start..span.start]);
            start = span.end;
        }
        depth += i32::from(token == "(") - i32::from(token == ")");
        if (token, depth) == (")", 0) {
            break;
        }
    }
    (pieces.remove(0), pieces)
}

fn column(dialect: Dialect, words: &[String], table_options: &str) -> ColumnDefinition {
    let has = |word: &str| words.iter().any(|each| each == word);
    let length = match words.get(2).is_some_and(|word| word == "(") {
        true => words.len() - after(words, ")").len(),
        false => 2,
    };
    let mut type_name = type_name(&words[1..length]);
    if dialect == Dialect::Mysql && (type_name.contains("char") || type_name.contains("text")) {
        let sets = [words, &text::words(table_options)].concat();
        type_name += &format!(" character set {}", after(&sets, "set")[0]);
    }
    let ends = |word: &String| ["primary", "check", "not", "unique"].contains(&word.as_str());
    let default = after(words, "default").split(ends).next();
    let automatic = ["auto_increment", "autoincrement", "identity", "stored"];
    ColumnDefinition {
        type_name,
        required: words.windows(2).any(|pair| pair == ["not", "null"]),
        default: match automatic.into_iter().any(has) {
            true => AUTOMATIC.to_owned(),
            false => text::loose(default.unwrap_or_default()),
        },
    }
}
