-- What relays keep. `scope` names a pipeline, and times are milliseconds since 1970.

CREATE TABLE commitpost_relays (
    scope      TEXT,
    owner      TEXT,
    expires_at INTEGER NOT NULL,
    -- How its sinks are doing, as JSON, for `status`.
    note       TEXT NOT NULL,
    PRIMARY KEY (scope, owner)
);

-- A lease lasts as long as its owner's row in `relays`.
CREATE TABLE commitpost_leases (
    scope  TEXT,
    bucket INTEGER,
    owner  TEXT,
    fence  INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, bucket)
);

-- Positions and routing epochs.
CREATE TABLE commitpost_state (
    scope TEXT,
    name  TEXT,
    value TEXT NOT NULL,
    PRIMARY KEY (scope, name)
);

-- The pipelines that read each outbox table. Pruning waits for all of them. A log reader has
-- settled every id up to `settled_id`; a polling one marks each row instead. The longest
-- `retention`, in milliseconds, counts.
CREATE TABLE commitpost_outbox_readers (
    outbox     TEXT,
    pipeline   TEXT,
    mode       TEXT NOT NULL,
    settled_id INTEGER NOT NULL DEFAULT 0,
    retention  INTEGER NOT NULL,
    PRIMARY KEY (outbox, pipeline)
);
CREATE UNIQUE INDEX commitpost_outbox_readers_one_poller ON commitpost_outbox_readers (outbox)
    WHERE mode = 'poll';

-- Dead letters, and the events held behind them, in order of `id`. The text columns that describe
-- the event are for people; `event` is what is delivered.
CREATE TABLE commitpost_parked (
    id             INTEGER PRIMARY KEY AUTOINCREMENT,
    scope          TEXT NOT NULL,
    sink           TEXT NOT NULL,
    key_hash       TEXT NOT NULL,
    fingerprint    TEXT NOT NULL,
    bucket         INTEGER NOT NULL,
    -- dead, held or skipped; retry or discard once requested; discarded once carried out
    state          TEXT NOT NULL,
    event_id       TEXT NOT NULL,
    event_type     TEXT NOT NULL,
    aggregate_type TEXT,
    aggregate_id   TEXT,
    event          BLOB NOT NULL,
    error          TEXT,
    attempts       INTEGER NOT NULL,
    parked_at      INTEGER NOT NULL,
    -- revision_3: when a letter is tried again by itself.
    retry_at       INTEGER,
    UNIQUE (fingerprint, sink, scope)
);
CREATE INDEX commitpost_parked_queue ON commitpost_parked (scope, sink, key_hash, id);
CREATE INDEX commitpost_parked_letters ON commitpost_parked (scope, state, sink, key_hash) WHERE state <> 'held';
-- revision_3
CREATE INDEX commitpost_parked_due ON commitpost_parked (scope, retry_at) WHERE retry_at IS NOT NULL;

-- Events that a sink has fallen behind on, in chunks that go in order of `id`. A chunk belongs to one
-- key's backlog, or with an empty `key_hash` to the whole sink's. `done` has a bit for each event that
-- has left it, and `events` counts the others. The times are those of its oldest and newest event.
-- revision_3
CREATE TABLE commitpost_spool (
    scope      TEXT,
    sink       TEXT,
    id         INTEGER,
    bucket     INTEGER NOT NULL,
    key_hash   TEXT NOT NULL,
    label      BLOB NOT NULL,
    events     INTEGER NOT NULL,
    bytes      INTEGER NOT NULL,
    done       BLOB NOT NULL,
    first_time INTEGER NOT NULL,
    last_time  INTEGER NOT NULL,
    PRIMARY KEY (scope, sink, id)
);
-- revision_3
CREATE INDEX commitpost_spool_queue ON commitpost_spool (scope, sink, key_hash, id);

-- The chunks' events, compressed and cut into rows that any server takes.
-- revision_3
CREATE TABLE commitpost_spool_parts (
    scope TEXT,
    sink  TEXT,
    id    INTEGER,
    part  INTEGER,
    data  BLOB NOT NULL,
    PRIMARY KEY (scope, sink, id, part)
);
