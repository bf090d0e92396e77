//! The effect that the config gives as SQL.
//!
//! Parameters go to PostgreSQL as text of unknown type, so each is read as a literal in its place
//! would be. Two cases need more, and the server is asked about them once: a `bytea` parameter is
//! sent as bytes, and one whose place suggests no type is given its attribute's own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use commitpost::sql::{Dialect, Error, ErrorKind, Executor, Value};
use commitpost_core::{Event, Fault, Finding, Settings};
use commitpost_formats::cloudevents;
use tokio_postgres::types::{Kind, Type};

use super::{Effect, Trial, TrialResult, attribute, rehearsal, template::Template};
use crate::db::{Call, Calls, Conn, Database};

pub(super) struct Handler {
    written: Program,
    /// What the server made of it. A failure clears it, as the tables may have changed.
    checked: Mutex<Option<Arc<Program>>>,
}

#[derive(Clone, Default)]
struct Program {
    statements: Vec<Template>,
    /// By event type and the schema version that each takes.
    upcasts: BTreeMap<(String, u32), Template>,
    builtin_types: bool,
}

impl Handler {
    pub fn read(dialect: Dialect, settings: &mut Settings) -> Result<Self, Fault> {
        let example = r#"handler = "INSERT INTO seen (id, body) VALUES (:id, :data)""#;
        let sql = settings.text("handler")?;
        let sql = sql.ok_or_else(|| settings.missing("handler", example))?;
        let extensions = settings.list("extensions")?.unwrap_or_default();
        let parse = |key: &str, sql: &str| {
            let wrong = |cause| Fault::fatal(format!("`{key}`: {cause}"));
            let templates = Template::parse(dialect, sql).map_err(wrong)?;
            for slot in templates.iter().flat_map(|template| &template.slots) {
                attribute::check(&slot.name, &extensions).map_err(wrong)?;
            }
            Ok(templates)
        };
        let mut written = Program {
            statements: parse("handler", &sql)?,
            ..Program::default()
        };
        for (name, expression) in settings.pairs("upcast")?.unwrap_or_default() {
            let step = name.rsplit_once('.');
            let step = step.and_then(|(kind, from)| Some((kind.to_owned(), from.parse().ok()?)));
            let query = match dialect {
                Dialect::Mysql => format!("SELECT CAST(({expression}\n) AS CHAR)"),
                Dialect::Postgres | Dialect::Sqlite => {
                    format!("SELECT CAST(({expression}\n) AS text)")
                }
            };
            let (Some(step), Ok([query])) = (step, <[_; 1]>::try_from(parse("upcast", &query)?))
            else {
                return Err(Fault::fatal(format!(
                    "`upcast.{name}`: write upcast.EVENT_TYPE.VERSION = \"an SQL expression\", \
                     which gives the payload of the next version"
                )));
            };
            written.upcasts.insert(step, query);
        }
        let checked = Mutex::default();
        Ok(Self { written, checked })
    }

    fn checked(&self) -> std::sync::MutexGuard<'_, Option<Arc<Program>>> {
        self.checked.lock().expect("no holder panics")
    }

    fn program(&self) -> Result<Arc<Program>, Error> {
        let again = || Error::new(ErrorKind::Contention, "the handler is being checked again");
        self.checked().clone().ok_or_else(again)
    }

    fn note(&self, error: &Error) {
        if matches!(error.kind, ErrorKind::Missing | ErrorKind::Statement) {
            *self.checked() = None;
        }
    }
}

#[async_trait]
impl Effect for Handler {
    async fn prepare(&self, database: &Database) -> Result<(), Error> {
        if self.checked().is_some() {
            return Ok(());
        }
        let mut program = self.written.clone();
        program.builtin_types = true;
        let upcasts = program.upcasts.values_mut();
        for template in program.statements.iter_mut().chain(upcasts) {
            let silent = |_| Error::new(ErrorKind::Unavailable, "no answer about the handler");
            let described =
                tokio::time::timeout(Duration::from_secs(30), describe(database, template));
            program.builtin_types &= described.await.map_err(silent)?.map_err(|error| {
                // No event is involved yet, so none is at fault.
                let blameless = error.kind == ErrorKind::Data;
                let kind = if blameless {
                    ErrorKind::Statement
                } else {
                    error.kind
                };
                Error { kind, ..error }
            })?;
        }
        *self.checked() = Some(Arc::new(program));
        Ok(())
    }

    async fn rehearse(&self, conn: &mut Conn) -> Result<Vec<Finding>, Error> {
        let program = self.checked().clone().unwrap_or_default();
        for template in program.statements.iter().chain(program.upcasts.values()) {
            let sql = template.render(conn.dialect());
            rehearsal::handler(conn, &sql, template.slots.len()).await?;
        }
        rehearsal::guarded_tables(conn).await
    }

    async fn apply(&self, conn: &mut Conn, events: &[Arc<Event>]) -> Result<(), Error> {
        let program = self.program()?;
        let work = async {
            let mut list = Vec::new();
            for own in program.calls(conn, events).await? {
                list.extend(own?);
            }
            let plan_once = program.plans_once(events);
            conn.call_all(Calls { list, plan_once }).await
        };
        work.await.inspect_err(|error| self.note(error))
    }

    fn has_trial(&self) -> bool {
        true
    }

    async fn try_each(
        &self,
        conn: &mut Conn,
        events: &[Arc<Event>],
        trial: Trial,
    ) -> Result<Vec<TrialResult>, Error> {
        let program = self.program()?;
        let work = async {
            let calls = program.calls(conn, events).await?;
            trial.run(conn, calls, program.plans_once(events)).await
        };
        work.await.inspect_err(|error| self.note(error))
    }
}

impl Program {
    fn plans_once(&self, events: &[Arc<Event>]) -> bool {
        self.builtin_types && events.len() > 2
    }

    /// Each event's statements, or why it does not fit them.
    async fn calls(
        &self,
        conn: &mut Conn,
        events: &[Arc<Event>],
    ) -> Result<Vec<Result<Vec<Call>, Error>>, Error> {
        let dialect = conn.dialect();
        let texts = self.statements.iter().map(|it| it.render(dialect).into());
        let (texts, mut all) = (Vec::<Arc<str>>::from_iter(texts), Vec::new());
        for event in events {
            let event = self.upcast(conn, event.clone()).await?;
            let call = |(template, sql): (&Template, &Arc<str>)| {
                Ok(Call::execute(sql.clone(), bind(dialect, template, &event)?))
            };
            all.push(self.statements.iter().zip(&texts).map(call).collect());
        }
        Ok(all)
    }

    async fn upcast(&self, conn: &mut Conn, mut event: Arc<Event>) -> Result<Arc<Event>, Error> {
        while !self.upcasts.is_empty()
            && !event.data.is_empty()
            && let from = event.schema_version.unwrap_or(1)
            && let Some(query) = self.upcasts.get(&(event.event_type.clone(), from))
            && let Some(to) = from.checked_add(1)
        {
            let params = bind(conn.dialect(), query, &event)?;
            let rows = conn.query(&query.render(conn.dialect()), &params).await?;
            let Some(data) = rows.first().and_then(|row| row.bytes(0).ok()) else {
                let text = format!("upcasting from schema version {from} gave NULL");
                return Err(Error::new(ErrorKind::Data, text));
            };
            let event = Arc::make_mut(&mut event);
            (event.data, event.schema_version) = (data.to_vec(), Some(to));
            event.content_type = Some(cloudevents::JSON.to_owned());
        }
        Ok(event)
    }
}

fn bind(dialect: Dialect, template: &Template, event: &Event) -> Result<Vec<Value>, Error> {
    let slots = template.slots.iter();
    slots
        .map(|slot| attribute::value(dialect, event, &slot.name, slot.bytes))
        .collect()
}

/// Has the server parse a statement without running it, and settles its parameters' types.
/// Says whether all the types involved are built in.
async fn describe(database: &Database, template: &mut Template) -> Result<bool, Error> {
    loop {
        let mut conn = database.connect().await?;
        let sql = template.render(conn.dialect());
        if conn.dialect() == Dialect::Sqlite {
            let nulls = vec![Value::Null; template.slots.len()];
            conn.execute(&format!("EXPLAIN {sql}"), &nulls).await?;
        }
        if conn.mysql().is_some() {
            // In a transaction, so that the connection is not used again if this is cut short.
            conn.begin().await?;
            let session = conn.mysql().expect("seen above");
            session.check(&sql, template.slots.len()).await?;
            conn.rollback().await?;
        }
        if conn.postgres().is_none() {
            return Ok(true);
        }
        // To look up a type that is not built in, the driver prepares statements of its own. We then
        // close the connection in its transaction, so that a pool discards them with its server end.
        conn.begin().await?;
        let client = conn.postgres().expect("seen above");
        let error: Error = match client.prepare(&sql).await {
            Ok(statement) => {
                for (slot, kind) in template.slots.iter_mut().zip(statement.params()) {
                    slot.bytes = is_bytes(kind);
                }
                let builtin = |kind: &Type| Type::from_oid(kind.oid()).is_some();
                let results = statement.columns().iter().map(|column| column.type_());
                if !statement.params().iter().chain(results).all(builtin) {
                    return Ok(false);
                }
                drop(statement);
                return conn.rollback().await.map(|()| true);
            }
            Err(error) => error.into(),
        };
        match untyped(&error).and_then(|index| template.slots.get_mut(index)) {
            Some(slot) if slot.cast.is_none() => {
                slot.cast = Some(attribute::natural_type(&slot.name));
            }
            Some(_) | None => return Err(error),
        }
        conn.rollback().await?;
    }
}

/// The parameter that "could not determine data type of parameter $2" is about, in any language.
fn untyped(error: &Error) -> Option<usize> {
    error.code.as_deref().filter(|&code| code == "42P18")?;
    let digits = error.message.split_once('$')?.1;
    let digits = digits.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse::<usize>().ok()?.checked_sub(1)
}

fn is_bytes(kind: &Type) -> bool {
    *kind == Type::BYTEA || matches!(kind.kind(), Kind::Domain(base) if is_bytes(base))
}
