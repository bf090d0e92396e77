-- What relays keep. `scope` names a pipeline, and times are milliseconds since 1970.

CREATE TABLE IF NOT EXISTS commitpost_relays (
    scope      VARBINARY(512),
    owner      VARBINARY(64),
    expires_at BIGINT NOT NULL,
    -- How its sinks are doing, as JSON, for `status`.
    note       MEDIUMTEXT NOT NULL,
    PRIMARY KEY (scope, owner)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4;

-- A lease lasts as long as its owner's row in `relays`.
CREATE TABLE IF NOT EXISTS commitpost_leases (
    scope  VARBINARY(512),
    bucket INT,
    owner  VARBINARY(64),
    fence  BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, bucket)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Positions and routing epochs.
CREATE TABLE IF NOT EXISTS commitpost_state (
    scope VARBINARY(512),
    name  VARBINARY(2560),
    value LONGBLOB NOT NULL,
    PRIMARY KEY (scope, name)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The pipelines that read each outbox table. Pruning waits for all of them. A log reader has
-- settled every id up to `settled_id`; a polling one marks each row instead. The longest
-- `retention`, in milliseconds, counts.
CREATE TABLE IF NOT EXISTS commitpost_outbox_readers (
    outbox     VARBINARY(1024) NOT NULL,
    pipeline   VARBINARY(512) NOT NULL,
    mode       VARBINARY(8) NOT NULL,
    settled_id BIGINT NOT NULL DEFAULT 0,
    retention  BIGINT NOT NULL,
    poller     TINYINT AS (IF(mode = 'poll', 1, NULL)) STORED,
    PRIMARY KEY (outbox, pipeline),
    UNIQUE KEY one_poller (outbox, poller)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Dead letters, and the events held behind them, in order of `id`. The text columns that describe
-- the event are for people; `event` is what is delivered.
CREATE TABLE IF NOT EXISTS commitpost_parked (
    id             BIGINT AUTO_INCREMENT PRIMARY KEY,
    scope          VARBINARY(512) NOT NULL,
    sink           VARBINARY(512) NOT NULL,
    key_hash       VARBINARY(32) NOT NULL,
    fingerprint    VARBINARY(32) NOT NULL,
    bucket         INT NOT NULL,
    -- dead, held or skipped; retry or discard once requested; discarded once carried out
    state          VARBINARY(16) NOT NULL,
    event_id       TEXT NOT NULL,
    event_type     TEXT NOT NULL,
    aggregate_type TEXT,
    aggregate_id   TEXT,
    event          LONGBLOB NOT NULL,
    error          TEXT,
    attempts       INT NOT NULL,
    parked_at      BIGINT NOT NULL,
    -- revision_2: when a letter is tried again by itself.
    retry_at       BIGINT,
    UNIQUE KEY once (fingerprint, sink, scope),
    KEY queue (scope, sink, key_hash, id),
    KEY letters (scope, state, sink, key_hash),
    -- revision_2
    KEY due (scope, retry_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4
  /*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

-- Events that a sink has fallen behind on, in chunks that go in order of `id`. A chunk belongs to one
-- key's backlog, or with an empty `key_hash` to the whole sink's. `done` has a bit for each event that
-- has left it, and `events` counts the others. The times are those of its oldest and newest event.
-- revision_2
CREATE TABLE IF NOT EXISTS commitpost_spool (
    scope      VARBINARY(512),
    sink       VARBINARY(512),
    id         BIGINT,
    bucket     INT NOT NULL,
    key_hash   VARBINARY(32) NOT NULL,
    label      VARBINARY(4096) NOT NULL,
    events     INT NOT NULL,
    bytes      BIGINT NOT NULL,
    done       VARBINARY(1024) NOT NULL,
    first_time BIGINT NOT NULL,
    last_time  BIGINT NOT NULL,
    PRIMARY KEY (scope, sink, id),
    KEY queue (scope, sink, key_hash, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The chunks' events, compressed and cut into rows that any server takes.
-- revision_2
CREATE TABLE IF NOT EXISTS commitpost_spool_parts (
    scope VARBINARY(512),
    sink  VARBINARY(512),
    id    BIGINT,
    part  INT,
    data  MEDIUMBLOB NOT NULL,
    PRIMARY KEY (scope, sink, id, part)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- A log pipeline writes here to find a known place in the binlog.
CREATE TABLE IF NOT EXISTS commitpost_watermarks (
    scope  VARBINARY(512) PRIMARY KEY,
    token  VARBINARY(255) NOT NULL,
    writes BIGINT NOT NULL
) ENGINE = InnoDB;
