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
    UNIQUE (fingerprint, sink, scope)
);
CREATE INDEX parked_queue ON commitpost.parked (scope, sink, key_hash, id);
CREATE INDEX parked_letters ON commitpost.parked (scope, state, sink, key_hash) WHERE state <> 'held';
