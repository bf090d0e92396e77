-- Functions as earlier releases installed them.

CREATE FUNCTION commitpost.inbox_accept(
    consumer text, policy text, event json, max_release integer DEFAULT 100,
    start text DEFAULT 'beginning', schema_versions json DEFAULT NULL)
RETURNS SETOF json LANGUAGE plpgsql AS $body$
BEGIN
    IF (max_release >= 1 AND start IN ('beginning', 'first-seen')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'commitpost: max_release must be at least 1, and start ''beginning'' or ''first-seen''';
    END IF;
    RETURN QUERY SELECT * FROM commitpost.inbox_judge(
        consumer, policy, event, NULL, max_release, start, schema_versions);
END
$body$;

CREATE FUNCTION commitpost.inbox_ready(
    consumer text, policy text, max_release integer DEFAULT 100, schema_versions json DEFAULT NULL)
RETURNS SETOF json LANGUAGE plpgsql SET enable_seqscan = off AS $body$
DECLARE
    head     bigint;
    given    json;
    returned integer;
BEGIN
    PERFORM commitpost.inbox_read(consumer, policy, '{}');
    IF (max_release >= 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'commitpost: max_release must be at least 1';
    END IF;
    UPDATE commitpost.inbox_parked p SET state = 'ready'
    WHERE p.consumer = inbox_ready.consumer AND p.state = 'dead'
      AND p.needs <= coalesce((schema_versions->>p.event_type)::bigint, p.needs);
    FOR head, given IN
        SELECT oldest.id, oldest.event::json FROM (
            SELECT p.* FROM commitpost.inbox_parked p
            WHERE p.consumer = inbox_ready.consumer AND p.state = 'ready'
            ORDER BY p.id LIMIT max_release) oldest
        ORDER BY oldest.aggregate_type, oldest.aggregate_id, oldest.id
    LOOP
        RETURN QUERY SELECT * FROM commitpost.inbox_judge(
            consumer, policy, given, head, max_release, 'beginning', schema_versions);
        GET DIAGNOSTICS returned = ROW_COUNT;
        max_release := max_release - returned;
        EXIT WHEN max_release < 1;
    END LOOP;
END
$body$;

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
