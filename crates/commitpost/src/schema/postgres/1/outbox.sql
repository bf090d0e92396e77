-- Each aggregate's last version. Its row lock lines up that aggregate's writers. Never pruned.
CREATE TABLE commitpost.aggregates (
    aggregate_type text COLLATE "C",
    aggregate_id   text COLLATE "C",
    version        bigint NOT NULL,
    writer         xid8 NOT NULL,
    PRIMARY KEY (aggregate_type, aggregate_id)
) WITH (fillfactor = 70);

CREATE TABLE commitpost.outbox (
    id                bigint PRIMARY KEY,
    aggregate_version bigint NOT NULL,
    previous_version  bigint NOT NULL,
    created_at        timestamptz NOT NULL DEFAULT clock_timestamp(),
    delivered_at      timestamptz,
    event_id          uuid NOT NULL UNIQUE,
    schema_version    integer,
    bucket            smallint NOT NULL,
    tombstone         boolean NOT NULL DEFAULT false,
    -- Whether the aggregate's version advanced after the insert and not before it.
    late              boolean NOT NULL DEFAULT false,
    aggregate_type    text COLLATE "C" NOT NULL,
    aggregate_id      text COLLATE "C" NOT NULL,
    event_type        text NOT NULL,
    content_type      text,
    headers           json,
    payload           json,
    payload_bytes     bytea
) WITH (autovacuum_vacuum_scale_factor = 0.02);

-- CACHE 1 makes ids rise in the order in which they are drawn, across sessions.
CREATE SEQUENCE commitpost.outbox_id_seq CACHE 1 OWNED BY commitpost.outbox.id;

-- On an expression, so that the planner cannot walk the whole archive by primary key instead.
CREATE INDEX outbox_pending ON commitpost.outbox ((id + 0)) WHERE delivered_at IS NULL;
CREATE INDEX outbox_late ON commitpost.outbox (aggregate_type, aggregate_id, aggregate_version)
    WHERE late;

-- Locks the aggregate, gives the event its version, and only then draws its id. So one aggregate's
-- ids, versions and commits are all in the same order.
CREATE FUNCTION commitpost.outbox_stamp() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
AS $body$
DECLARE
    last bigint;
BEGIN
    IF (octet_length(NEW.aggregate_type) BETWEEN 1 AND 255
        AND octet_length(NEW.aggregate_id) <= 1024
        AND octet_length(NEW.event_type) BETWEEN 1 AND 255
        AND (NEW.payload_bytes IS NULL OR NEW.payload IS NULL)
        AND (NEW.headers IS NULL OR json_typeof(NEW.headers) IN ('object', 'null'))
        AND (NEW.schema_version IS NULL OR NEW.schema_version >= 0)) IS NOT TRUE
    THEN
        RAISE check_violation USING MESSAGE = 'commitpost: ' || CASE
            WHEN NEW.payload_bytes IS NOT NULL AND NEW.payload IS NOT NULL
                THEN 'give payload or payload_bytes, not both'
            WHEN json_typeof(NEW.headers) NOT IN ('object', 'null') THEN 'headers must be a JSON object'
            WHEN NEW.schema_version < 0 THEN 'schema_version cannot be negative'
            ELSE 'an event needs an aggregate_type and an event_type of 1 to 255 bytes, '
                 'and an aggregate_id of at most 1024' END;
    END IF;

    -- With an id of our own the insert cannot be skipped, so one statement can lock and advance.
    -- Only a transaction's first event of an aggregate does so: updating one row again and again
    -- would make a bulk insert quadratic.
    IF NEW.event_id IS NULL AND NEW.aggregate_version IS NULL THEN
        INSERT INTO commitpost.aggregates AS a
        VALUES (NEW.aggregate_type, NEW.aggregate_id, 1, pg_current_xact_id())
        ON CONFLICT (aggregate_type, aggregate_id) DO UPDATE
            SET version = a.version + 1, writer = excluded.writer WHERE a.writer <> excluded.writer
        RETURNING a.version - 1 INTO last;
    ELSE
        INSERT INTO commitpost.aggregates AS a
        VALUES (NEW.aggregate_type, NEW.aggregate_id, 0, pg_current_xact_id())
        ON CONFLICT (aggregate_type, aggregate_id) DO UPDATE
            SET writer = excluded.writer WHERE a.writer <> excluded.writer;
    END IF;

    -- Otherwise the version advances after the insert, so that ON CONFLICT DO NOTHING burns none.
    NEW.late := last IS NULL;
    IF NEW.late THEN
        -- Not max(): planned while the table is small, that reads all of the aggregate's events.
        SELECT greatest(a.version, (
                   SELECT o.aggregate_version FROM commitpost.outbox o
                   WHERE o.late AND o.aggregate_type = NEW.aggregate_type
                     AND o.aggregate_id = NEW.aggregate_id
                   ORDER BY o.aggregate_version DESC LIMIT 1))
        INTO last FROM commitpost.aggregates a
        WHERE a.aggregate_type = NEW.aggregate_type AND a.aggregate_id = NEW.aggregate_id;

        IF NEW.aggregate_version <= last THEN
            -- A repeat of a stored event is left to the unique index and the caller's ON CONFLICT.
            PERFORM FROM commitpost.outbox o WHERE o.event_id = NEW.event_id FOR KEY SHARE;
            IF NOT FOUND THEN
                RAISE SQLSTATE 'CP409' USING MESSAGE = format(
                    'commitpost: version conflict: aggregate_version %s is not above the last, %s',
                    NEW.aggregate_version, last);
            END IF;
        END IF;
    END IF;

    NEW.previous_version := last;
    NEW.aggregate_version := coalesce(NEW.aggregate_version, last + 1);
    -- A UUID of version 7 starts with the time, which keeps the busy part of its index small.
    NEW.event_id := coalesce(NEW.event_id, (
        lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
        || '7' || substr(gen_random_uuid()::text, 16))::uuid);
    NEW.bucket := get_byte(sha256(convert_to(NEW.aggregate_id, 'UTF8')), 0) % 32;
    NEW.delivered_at := NULL;
    NEW.id := nextval('commitpost.outbox_id_seq');
    RETURN NEW;
END
$body$;

CREATE FUNCTION commitpost.outbox_advance() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
AS $body$
BEGIN
    UPDATE commitpost.aggregates a
    SET version = greatest(NEW.aggregate_version, (
            SELECT o.aggregate_version FROM commitpost.outbox o
            WHERE o.late AND o.aggregate_type = NEW.aggregate_type
              AND o.aggregate_id = NEW.aggregate_id
            ORDER BY o.aggregate_version DESC LIMIT 1))
    WHERE a.aggregate_type = NEW.aggregate_type AND a.aggregate_id = NEW.aggregate_id
      AND a.version < NEW.aggregate_version;
    RETURN NULL;
END
$body$;

CREATE FUNCTION commitpost.outbox_refuse_update() RETURNS trigger LANGUAGE plpgsql AS $body$
BEGIN
    RAISE check_violation USING MESSAGE = 'commitpost: an event cannot be changed; insert a new one';
END
$body$;

REVOKE ALL ON FUNCTION commitpost.outbox_stamp(), commitpost.outbox_advance() FROM PUBLIC;

CREATE TRIGGER stamp BEFORE INSERT ON commitpost.outbox
    FOR EACH ROW EXECUTE FUNCTION commitpost.outbox_stamp();
CREATE TRIGGER advance AFTER INSERT ON commitpost.outbox
    FOR EACH ROW WHEN (NEW.late) EXECUTE FUNCTION commitpost.outbox_advance();
CREATE TRIGGER refuse_update
    BEFORE UPDATE OF id, aggregate_version, previous_version, created_at, event_id, schema_version,
        bucket, tombstone, late, aggregate_type, aggregate_id, event_type, content_type, headers,
        payload, payload_bytes
    ON commitpost.outbox FOR EACH STATEMENT EXECUTE FUNCTION commitpost.outbox_refuse_update();
