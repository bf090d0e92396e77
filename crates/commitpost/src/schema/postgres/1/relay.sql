-- What relays keep. `scope` names a pipeline, and times are milliseconds since 1970.

CREATE TABLE commitpost.relays (
    scope      text,
    owner      text,
    expires_at bigint NOT NULL,
    -- How its sinks are doing, as JSON, for `status`.
    note       text NOT NULL,
    PRIMARY KEY (scope, owner)
);

-- A lease lasts as long as its owner's row in `relays`.
CREATE TABLE commitpost.leases (
    scope  text,
    bucket integer,
    owner  text,
    fence  bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, bucket)
);

-- Positions and routing epochs.
CREATE TABLE commitpost.state (
    scope text,
    name  text COLLATE "C",
    value text NOT NULL,
    PRIMARY KEY (scope, name)
);

-- The pipelines that read each outbox table. Pruning waits for all of them. A log reader has
-- settled every id up to `settled_id`; a polling one marks each row instead. The longest
-- `retention`, in milliseconds, counts.
CREATE TABLE commitpost.outbox_readers (
    outbox     text,
    pipeline   text,
    mode       text NOT NULL,
    settled_id bigint NOT NULL DEFAULT 0,
    retention  bigint NOT NULL,
    PRIMARY KEY (outbox, pipeline)
);
CREATE UNIQUE INDEX outbox_readers_one_poller ON commitpost.outbox_readers (outbox)
    WHERE mode = 'poll';

-- Dead letters, and the events held behind them, in order of `id`. The text columns that describe
-- the event are for people; `event` is what is delivered.
CREATE TABLE commitpost.parked (
    id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    scope          text COLLATE "C" NOT NULL,
    sink           text COLLATE "C" NOT NULL,
    key_hash       text COLLATE "C" NOT NULL,
    fingerprint    text COLLATE "C" NOT NULL,
    bucket         integer NOT NULL,
    -- dead, held or skipped; retry or discard once requested; discarded once carried out
    state          text NOT NULL,
    event_id       text NOT NULL,
    event_type     text NOT NULL,
    aggregate_type text,
    aggregate_id   text,
    event          bytea NOT NULL,
    error          text,
    attempts       integer NOT NULL,
    parked_at      bigint NOT NULL,
    -- revision_3: when a letter is tried again by itself.
    retry_at       bigint,
    UNIQUE (fingerprint, sink, scope)
);
CREATE INDEX parked_queue ON commitpost.parked (scope, sink, key_hash, id);
CREATE INDEX parked_letters ON commitpost.parked (scope, state, sink, key_hash) WHERE state <> 'held';
-- revision_3
CREATE INDEX parked_due ON commitpost.parked (scope, retry_at) WHERE retry_at IS NOT NULL;

-- Events that a sink has fallen behind on, in chunks that go in order of `id`. A chunk belongs to one
-- key's backlog, or with an empty `key_hash` to the whole sink's. `done` has a bit for each event that
-- has left it, and `events` counts the others. The times are those of its oldest and newest event.
-- revision_3
CREATE TABLE commitpost.spool (
    scope      text COLLATE "C",
    sink       text COLLATE "C",
    id         bigint,
    bucket     integer NOT NULL,
    key_hash   text COLLATE "C" NOT NULL,
    label      bytea NOT NULL,
    events     integer NOT NULL,
    bytes      bigint NOT NULL,
    done       bytea NOT NULL,
    first_time bigint NOT NULL,
    last_time  bigint NOT NULL,
    PRIMARY KEY (scope, sink, id)
);
-- revision_3
CREATE INDEX spool_queue ON commitpost.spool (scope, sink, key_hash, id);

-- The chunks' events, compressed and cut into rows that any server takes.
-- revision_3
CREATE TABLE commitpost.spool_parts (
    scope text COLLATE "C",
    sink  text COLLATE "C",
    id    bigint,
    part  integer,
    data  bytea NOT NULL,
    PRIMARY KEY (scope, sink, id, part)
);
