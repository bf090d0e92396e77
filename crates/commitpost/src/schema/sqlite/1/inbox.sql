-- What consumers keep. Times are milliseconds since 1970. A version is 39 decimal digits, so that
-- all 128 bits fit and text order is version order.

-- The events that `dedupe` and `ordered` have applied. `stamp` is the later of the event's time and
-- its arrival. An event with no time has no stamp and is never pruned.
CREATE TABLE commitpost_inbox_ids (
    event_id TEXT,
    source   TEXT,
    consumer TEXT,
    stamp    INTEGER,
    PRIMARY KEY (event_id, source, consumer)
) WITHOUT ROWID;
CREATE INDEX commitpost_inbox_ids_age ON commitpost_inbox_ids (consumer, stamp) WHERE stamp IS NOT NULL;

-- Where `ordered` and `latest` stand in each aggregate. Only a tombstone under `latest` has a
-- stamp, and so can be pruned.
CREATE TABLE commitpost_inbox_aggregates (
    consumer       TEXT,
    aggregate_type TEXT,
    aggregate_id   TEXT,
    version        TEXT,
    stamp          INTEGER,
    PRIMARY KEY (consumer, aggregate_type, aggregate_id)
) WITHOUT ROWID;
CREATE INDEX commitpost_inbox_aggregates_age ON commitpost_inbox_aggregates (consumer, stamp)
    WHERE stamp IS NOT NULL;

-- The highest stamp that was pruned. The inbox cannot tell whether it has seen an older event.
CREATE TABLE commitpost_inbox_horizons (
    consumer TEXT PRIMARY KEY,
    stamp    INTEGER NOT NULL
);

-- Events that were acknowledged and not applied.
CREATE TABLE commitpost_inbox_parked (
    id             INTEGER PRIMARY KEY AUTOINCREMENT,
    consumer       TEXT NOT NULL,
    fingerprint    TEXT NOT NULL,
    -- waiting for a predecessor, ready to be judged again, dead, or discarded
    state          TEXT NOT NULL,
    event_id       TEXT NOT NULL,
    event_type     TEXT NOT NULL,
    aggregate_type TEXT NOT NULL,
    aggregate_id   TEXT,
    -- Set only for a link of an `ordered` chain.
    version        TEXT,
    previous       TEXT,
    -- The schema version that the consumer must know before this dead letter revives.
    needs          INTEGER,
    error          TEXT,
    attempts       INTEGER NOT NULL DEFAULT 0,
    parked_at      INTEGER NOT NULL,
    bytes          INTEGER NOT NULL,
    -- A structured CloudEvent, and its payload if that form would change the payload's spacing.
    event          TEXT NOT NULL,
    payload        TEXT,
    UNIQUE (fingerprint, consumer)
);
CREATE INDEX commitpost_inbox_parked_chain
    ON commitpost_inbox_parked (consumer, aggregate_type, aggregate_id, previous)
    WHERE state IN ('waiting', 'ready');
CREATE INDEX commitpost_inbox_parked_ready ON commitpost_inbox_parked (consumer, id)
    WHERE state = 'ready';
CREATE INDEX commitpost_inbox_parked_dead ON commitpost_inbox_parked (consumer, id)
    WHERE state = 'dead';
