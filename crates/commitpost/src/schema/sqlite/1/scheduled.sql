-- Events that a relay moves into the outbox once they are due.
-- revision_3
CREATE TABLE commitpost_scheduled (
    id             INTEGER PRIMARY KEY AUTOINCREMENT,
    due_at         DATETIME,
    -- The trigger's reading of due_at, in milliseconds since 1970.
    due_ms         INTEGER,
    name           TEXT UNIQUE,
    event_id       TEXT UNIQUE DEFAULT (lower(
                       hex(randomblob(4)) || '-' || hex(randomblob(2))
                       || '-4' || substr(hex(randomblob(2)), 2)
                       || '-' || substr('89ab', 1 + (random() & 3), 1) || substr(hex(randomblob(2)), 2)
                       || '-' || hex(randomblob(6)))),
    aggregate_type TEXT,
    aggregate_id   TEXT,
    event_type     TEXT,
    schema_version INTEGER,
    tombstone      INTEGER NOT NULL DEFAULT 0,
    content_type   TEXT,
    headers        TEXT,
    payload        TEXT,
    payload_bytes  BLOB,
    -- Why the outbox did not take it when it was due.
    error          TEXT
);

-- revision_3
CREATE INDEX commitpost_scheduled_due ON commitpost_scheduled (due_ms, id);

-- Reads the time, and refuses what the outbox would refuse.
CREATE TRIGGER commitpost_scheduled_check_update
    AFTER UPDATE OF due_at, name, event_id, aggregate_type, aggregate_id, event_type, schema_version,
        tombstone, content_type, headers, payload, payload_bytes
    ON commitpost_scheduled
BEGIN
    -- revision_3
    -- The ranges of numbers lie far apart, and leave out dates written as digits, such as 20300131.
    UPDATE commitpost_scheduled SET error = NULL, due_ms = round(CASE
        WHEN NEW.due_at BETWEEN 1e12 AND 1e13 THEN NEW.due_at
        WHEN NEW.due_at BETWEEN 1e9 AND 1e10 THEN NEW.due_at * 1000
        WHEN NEW.due_at BETWEEN 2440587.5 AND 3e6
             OR typeof(NEW.due_at) = 'text' AND date(substr(NEW.due_at, 1, 10), '+0 days') = substr(NEW.due_at, 1, 10)
            THEN (julianday(NEW.due_at) - 2440587.5) * 86400000 END)
    WHERE id = NEW.id;

    SELECT CASE
        WHEN (SELECT due_ms FROM commitpost_scheduled WHERE id = NEW.id) IS NULL
            THEN RAISE(ABORT, 'commitpost: due_at must be a time: text such as 2030-01-31 09:30:00 in UTC or 2030-01-31T10:30:00+01:00, seconds or milliseconds since 1970, or a Julian day')
        WHEN length(CAST(NEW.name AS BLOB)) > 255 THEN RAISE(ABORT, 'commitpost: a name takes at most 255 bytes')
        WHEN NOT coalesce(length(CAST(NEW.aggregate_type AS BLOB)) BETWEEN 1 AND 255
                          AND length(CAST(NEW.aggregate_id AS BLOB)) <= 1024
                          AND length(CAST(NEW.event_type AS BLOB)) BETWEEN 1 AND 255, 0)
            THEN RAISE(ABORT, 'commitpost: an event needs an aggregate_type and an event_type of 1 to 255 bytes, and an aggregate_id of at most 1024')
        WHEN NEW.payload IS NOT NULL AND NEW.payload_bytes IS NOT NULL
            THEN RAISE(ABORT, 'commitpost: give payload or payload_bytes, not both')
        WHEN typeof(NEW.schema_version) NOT IN ('integer', 'null') OR NEW.schema_version < 0
            THEN RAISE(ABORT, 'commitpost: schema_version must be a whole number')
        WHEN NEW.event_id IS NULL THEN RAISE(ABORT, 'commitpost: leave event_id out or not NULL')
        WHEN EXISTS (SELECT 1 FROM commitpost_outbox WHERE event_id = NEW.event_id)
            THEN RAISE(ABORT, 'commitpost: the outbox has this event_id already')
    END;

    -- As in commitpost_outbox_check.
    SELECT CASE WHEN is_headers THEN RAISE(ABORT, 'commitpost: headers must be a JSON object')
                ELSE RAISE(ABORT, 'commitpost: payload must be JSON; put other data in payload_bytes') END
    FROM (SELECT 0 AS is_headers, trim(CAST(NEW.payload AS TEXT), char(32, 9, 10, 13)) AS given
          UNION ALL SELECT 1, trim(CAST(NEW.headers AS TEXT), char(32, 9, 10, 13)))
    WHERE CASE
        WHEN given IS NULL OR given = 'null' THEN 0
        WHEN NOT (given GLOB '{*}' OR NOT is_headers AND (
                 given GLOB '[[]*]' OR given GLOB '"*"' OR given IN ('true', 'false')
                 OR given GLOB '*[0-9]' AND given NOT GLOB '*[^0-9eE.+-]*')) THEN 1
        WHEN (SELECT count(*) FROM json_each(given)) >= 0 THEN (
            SELECT value <> '[' || given || ']'
               AND replace(value, ' ', '') <> '[' || replace(replace(replace(replace(
                       given, ' ', ''), char(9), ''), char(10), ''), char(13), '') || ']'
            FROM json_each('[[' || given || ']]'))
    END;
END;

-- Has the trigger above look at a new row.
CREATE TRIGGER commitpost_scheduled_check_insert AFTER INSERT ON commitpost_scheduled
BEGIN
    -- revision_3
    UPDATE commitpost_scheduled SET tombstone = tombstone WHERE id = NEW.id;
END;
