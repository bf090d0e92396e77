-- What consumers keep. Times are milliseconds since 1970. A version is 39 decimal digits, so that
-- all 128 bits fit and text order is version order.

-- The events that `dedupe` and `ordered` have applied. `stamp` is the later of the event's time and
-- its arrival. An event with no time has no stamp and is never pruned.
CREATE TABLE commitpost.inbox_ids (
    event_id text COLLATE "C",
    source   text COLLATE "C",
    consumer text COLLATE "C",
    stamp    bigint,
    PRIMARY KEY (event_id, source, consumer)
);
CREATE INDEX inbox_ids_age ON commitpost.inbox_ids (consumer, stamp) WHERE stamp IS NOT NULL;

-- Where `ordered` and `latest` stand in each aggregate. Its row lock lines up that aggregate's
-- consumers. Only a tombstone under `latest` has a stamp, and so can be pruned.
CREATE TABLE commitpost.inbox_aggregates (
    consumer       text COLLATE "C",
    aggregate_type text COLLATE "C",
    aggregate_id   text COLLATE "C",
    version        text COLLATE "C",
    stamp          bigint,
    PRIMARY KEY (consumer, aggregate_type, aggregate_id)
) WITH (fillfactor = 60);
CREATE INDEX inbox_aggregates_age ON commitpost.inbox_aggregates (consumer, stamp)
    WHERE stamp IS NOT NULL;

-- The highest stamp that was pruned. The inbox cannot tell whether it has seen an older event.
CREATE TABLE commitpost.inbox_horizons (
    consumer text COLLATE "C" PRIMARY KEY,
    stamp    bigint NOT NULL
);

-- Events that were acknowledged and not applied.
CREATE TABLE commitpost.inbox_parked (
    id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    consumer       text COLLATE "C" NOT NULL,
    fingerprint    text COLLATE "C" NOT NULL,
    -- waiting for a predecessor, ready to be judged again, dead, or discarded
    state          text NOT NULL,
    event_id       text NOT NULL,
    event_type     text NOT NULL,
    aggregate_type text COLLATE "C" NOT NULL,
    aggregate_id   text COLLATE "C",
    -- Set only for a link of an `ordered` chain.
    version        text COLLATE "C",
    previous       text COLLATE "C",
    -- The schema version that the consumer must know before this dead letter revives.
    needs          bigint,
    error          text,
    attempts       integer NOT NULL DEFAULT 0,
    parked_at      bigint NOT NULL,
    bytes          bigint NOT NULL,
    -- A structured CloudEvent, and its payload if that form would change the payload's spacing.
    event          text NOT NULL,
    payload        text,
    UNIQUE (fingerprint, consumer)
);
CREATE INDEX inbox_parked_chain
    ON commitpost.inbox_parked (consumer, aggregate_type, aggregate_id, previous)
    WHERE state IN ('waiting', 'ready');
CREATE INDEX inbox_parked_ready ON commitpost.inbox_parked (consumer, id) WHERE state = 'ready';
CREATE INDEX inbox_parked_dead ON commitpost.inbox_parked (consumer, id) WHERE state = 'dead';

-- So that a relay can tell when a sequence has fallen behind its table.
GRANT SELECT ON ALL SEQUENCES IN SCHEMA commitpost TO PUBLIC;
