-- What consumers keep. Times are milliseconds since 1970. A version is 39 decimal digits, so that
-- all 128 bits fit and text order is version order.

-- The events that `dedupe` and `ordered` have applied. `stamp` is the later of the event's time and
-- its arrival. An event with no time has no stamp and is never pruned.
CREATE TABLE IF NOT EXISTS commitpost_inbox_ids (
    event_id VARBINARY(1024),
    source   VARBINARY(1024),
    consumer VARBINARY(255),
    stamp    BIGINT,
    PRIMARY KEY (event_id, source, consumer),
    KEY age (consumer, stamp)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- Where `ordered` and `latest` stand in each aggregate. Its row lock lines up that aggregate's
-- consumers. Only a tombstone under `latest` has a stamp, and so can be pruned.
CREATE TABLE IF NOT EXISTS commitpost_inbox_aggregates (
    consumer       VARBINARY(255),
    aggregate_type VARBINARY(255),
    aggregate_id   VARBINARY(2048),
    version        VARBINARY(39),
    stamp          BIGINT,
    PRIMARY KEY (consumer, aggregate_type, aggregate_id),
    KEY age (consumer, stamp)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The highest stamp that was pruned. The inbox cannot tell whether it has seen an older event.
CREATE TABLE IF NOT EXISTS commitpost_inbox_horizons (
    consumer VARBINARY(255) PRIMARY KEY,
    stamp    BIGINT NOT NULL
) ENGINE = InnoDB;

-- Events that were acknowledged and not applied.
CREATE TABLE IF NOT EXISTS commitpost_inbox_parked (
    id             BIGINT AUTO_INCREMENT PRIMARY KEY,
    consumer       VARBINARY(255) NOT NULL,
    fingerprint    VARBINARY(32) NOT NULL,
    -- waiting for a predecessor, ready to be judged again, dead, or discarded
    state          VARBINARY(16) NOT NULL,
    event_id       VARBINARY(1024) NOT NULL,
    event_type     VARBINARY(1024) NOT NULL,
    aggregate_type VARBINARY(255) NOT NULL,
    aggregate_id   VARBINARY(2048),
    -- Set only for a link of an `ordered` chain.
    version        VARBINARY(39),
    previous       VARBINARY(39),
    -- The schema version that the consumer must know before this dead letter revives.
    needs          BIGINT,
    error          TEXT,
    attempts       INT NOT NULL DEFAULT 0,
    parked_at      BIGINT NOT NULL,
    bytes          BIGINT NOT NULL,
    -- A structured CloudEvent, and its payload if that form would change the payload's spacing.
    event          LONGTEXT NOT NULL,
    payload        LONGTEXT,
    UNIQUE KEY once (fingerprint, consumer),
    KEY links (consumer, aggregate_type, aggregate_id, previous),
    KEY states (consumer, state, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4;
