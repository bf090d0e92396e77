-- Events that a relay moves into the outbox once they are due. The columns are wide and take NULL
-- for the same reason as the outbox's. A TIMESTAMP is one instant, whatever the session's time zone.
-- revision_2
CREATE TABLE IF NOT EXISTS commitpost_scheduled (
    id             BIGINT AUTO_INCREMENT PRIMARY KEY,
    due_at         TIMESTAMP(6) NULL,
    name           VARCHAR(256),
    event_id       VARCHAR(40),
    schema_version INT,
    tombstone      BOOLEAN NOT NULL DEFAULT false,
    aggregate_type TEXT,
    aggregate_id   TEXT,
    event_type     TEXT,
    content_type   TEXT,
    headers        LONGTEXT,
    payload        LONGTEXT,
    payload_bytes  LONGBLOB,
    -- Why the outbox did not take it when it was due.
    error          TEXT,
    UNIQUE KEY name (name),
    UNIQUE KEY event_id (event_id),
    KEY due (due_at, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4
  /*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */;

-- Refuses what the outbox would refuse. It locks no aggregate.
--
-- The row in commitpost_state tells a relay without rights on this table that it is in use. Open
-- connections get rows of their own there, so that none waits for another's first.
CREATE TRIGGER /*!80029 IF NOT EXISTS */ /*M! IF NOT EXISTS */
    commitpost_scheduled_check_insert BEFORE INSERT ON commitpost_scheduled FOR EACH ROW
BEGIN
revision_2: BEGIN
    DECLARE repeated INT DEFAULT 0;
    DECLARE refusal VARCHAR(128) DEFAULT CASE
        WHEN (unix_timestamp(NEW.due_at) > 0) IS NOT TRUE
            THEN 'commitpost: due_at must be a time that a TIMESTAMP can hold'
        WHEN length(NEW.name) > 255 THEN 'commitpost: a name takes at most 255 bytes'
        WHEN (length(NEW.aggregate_type) BETWEEN 1 AND 255 AND length(NEW.aggregate_id) <= 1024
              AND length(NEW.event_type) BETWEEN 1 AND 255) IS NOT TRUE
            THEN 'commitpost: an event needs an aggregate_type and an event_type of 1 to 255 bytes, and an aggregate_id of at most 1024'
        WHEN NEW.payload IS NOT NULL AND NEW.payload_bytes IS NOT NULL
            THEN 'commitpost: give payload or payload_bytes, not both'
        WHEN NEW.payload IS NOT NULL AND NOT json_valid(NEW.payload)
            THEN 'commitpost: payload must be JSON; put other data in payload_bytes'
        WHEN NEW.headers IS NOT NULL
             AND IF(json_valid(NEW.headers), json_type(NEW.headers) NOT IN ('OBJECT', 'NULL'), true)
            THEN 'commitpost: headers must be a JSON object'
        WHEN NEW.schema_version < 0 THEN 'commitpost: schema_version cannot be negative'
        WHEN NEW.event_id NOT REGEXP '^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$'
            THEN 'commitpost: event_id must be a UUID, as text' END;
    IF refusal IS NULL AND NEW.event_id IS NOT NULL THEN
        SELECT count(*) INTO repeated FROM commitpost_outbox WHERE event_id = lower(NEW.event_id);
    END IF;
    SET refusal = IF(repeated > 0, 'commitpost: the outbox has this event_id already', refusal);
    IF refusal IS NOT NULL THEN
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = refusal;
    END IF;
    SET NEW.event_id = lower(NEW.event_id), NEW.error = NULL;
    IF NEW.event_id IS NULL THEN
        SET NEW.event_id = uuid();
    END IF;
    INSERT IGNORE INTO commitpost_state (scope, name, value)
    VALUES ('commitpost.scheduled', connection_id() % 1024, '');
END revision_2;
END;

-- The same checks, except when a relay records an error.
CREATE TRIGGER /*!80029 IF NOT EXISTS */ /*M! IF NOT EXISTS */
    commitpost_scheduled_check_update BEFORE UPDATE ON commitpost_scheduled FOR EACH ROW
BEGIN
revision_2: BEGIN
    DECLARE repeated INT DEFAULT 0;
    DECLARE refusal VARCHAR(128) DEFAULT CASE
        WHEN (unix_timestamp(NEW.due_at) > 0) IS NOT TRUE
            THEN 'commitpost: due_at must be a time that a TIMESTAMP can hold'
        WHEN length(NEW.name) > 255 THEN 'commitpost: a name takes at most 255 bytes'
        WHEN (length(NEW.aggregate_type) BETWEEN 1 AND 255 AND length(NEW.aggregate_id) <= 1024
              AND length(NEW.event_type) BETWEEN 1 AND 255) IS NOT TRUE
            THEN 'commitpost: an event needs an aggregate_type and an event_type of 1 to 255 bytes, and an aggregate_id of at most 1024'
        WHEN NEW.payload IS NOT NULL AND NEW.payload_bytes IS NOT NULL
            THEN 'commitpost: give payload or payload_bytes, not both'
        WHEN NEW.payload IS NOT NULL AND NOT json_valid(NEW.payload)
            THEN 'commitpost: payload must be JSON; put other data in payload_bytes'
        WHEN NEW.headers IS NOT NULL
             AND IF(json_valid(NEW.headers), json_type(NEW.headers) NOT IN ('OBJECT', 'NULL'), true)
            THEN 'commitpost: headers must be a JSON object'
        WHEN NEW.schema_version < 0 THEN 'commitpost: schema_version cannot be negative'
        WHEN NEW.event_id NOT REGEXP '^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$'
            THEN 'commitpost: event_id must be a UUID, as text' END;
    IF NEW.error IS NOT NULL AND NOT NEW.error <=> OLD.error THEN
        LEAVE revision_2;
    END IF;
    IF refusal IS NULL AND NOT NEW.event_id <=> OLD.event_id THEN
        SELECT count(*) INTO repeated FROM commitpost_outbox WHERE event_id = lower(NEW.event_id);
    END IF;
    SET refusal = IF(repeated > 0, 'commitpost: the outbox has this event_id already', refusal);
    IF refusal IS NOT NULL THEN
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = refusal;
    END IF;
    SET NEW.event_id = lower(NEW.event_id), NEW.error = NULL;
    IF NEW.event_id IS NULL THEN
        SET NEW.event_id = uuid();
    END IF;
END revision_2;
END;
