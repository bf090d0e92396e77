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
    UNIQUE (fingerprint, sink, scope)
);
CREATE INDEX commitpost_parked_queue ON commitpost_parked (scope, sink, key_hash, id);
CREATE INDEX commitpost_parked_letters ON commitpost_parked (scope, state, sink, key_hash) WHERE state <> 'held';
