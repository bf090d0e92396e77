-- Events that a relay moves into the outbox once they are due.
-- revision_3
CREATE TABLE commitpost.scheduled (
    id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    due_at         timestamptz NOT NULL,
    event_id       uuid NOT NULL UNIQUE,
    schema_version integer,
    tombstone      boolean NOT NULL DEFAULT false,
    name           text COLLATE "C" UNIQUE,
    aggregate_type text COLLATE "C" NOT NULL,
    aggregate_id   text COLLATE "C" NOT NULL,
    event_type     text NOT NULL,
    content_type   text,
    headers        json,
    payload        json,
    payload_bytes  bytea,
    -- Why the outbox did not take it when it was due.
    error          text
) WITH (autovacuum_vacuum_scale_factor = 0.02);

-- revision_3
CREATE INDEX scheduled_due ON commitpost.scheduled (due_at, id);

-- Refuses what the outbox would refuse. It locks no aggregate.
CREATE FUNCTION commitpost.scheduled_check() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off
AS $body$
DECLARE
    -- revision_3
    refusal text := CASE
        WHEN isfinite(NEW.due_at) IS NOT TRUE THEN 'due_at must be a time'
        WHEN octet_length(NEW.name) > 255 THEN 'a name takes at most 255 bytes'
        WHEN (octet_length(NEW.aggregate_type) BETWEEN 1 AND 255
              AND octet_length(NEW.aggregate_id) <= 1024
              AND octet_length(NEW.event_type) BETWEEN 1 AND 255) IS NOT TRUE
            THEN 'an event needs an aggregate_type and an event_type of 1 to 255 bytes, '
                 'and an aggregate_id of at most 1024'
        WHEN NEW.payload_bytes IS NOT NULL AND NEW.payload IS NOT NULL
            THEN 'give payload or payload_bytes, not both'
        WHEN json_typeof(NEW.headers) NOT IN ('object', 'null') THEN 'headers must be a JSON object'
        WHEN NEW.schema_version < 0 THEN 'schema_version cannot be negative' END;
BEGIN
    IF refusal IS NOT NULL THEN
        RAISE check_violation USING MESSAGE = 'commitpost: ' || refusal;
    END IF;
    -- The outbox hashes the key in this form, which fails on bytes that are no text.
    PERFORM convert_to(NEW.aggregate_id, 'UTF8');
    IF NEW.event_id IS NULL THEN
        NEW.event_id := gen_random_uuid();
    ELSIF EXISTS (SELECT FROM commitpost.outbox o WHERE o.event_id = NEW.event_id) THEN
        RAISE unique_violation USING MESSAGE = 'commitpost: the outbox has this event_id already';
    END IF;
    NEW.error := NULL;
    RETURN NEW;
END
$body$;

REVOKE ALL ON FUNCTION commitpost.scheduled_check() FROM PUBLIC;

-- revision_3
CREATE TRIGGER check_insert BEFORE INSERT ON commitpost.scheduled
    FOR EACH ROW EXECUTE FUNCTION commitpost.scheduled_check();
-- revision_3
CREATE TRIGGER check_update
    BEFORE UPDATE OF due_at, event_id, schema_version, tombstone, name, aggregate_type, aggregate_id,
        event_type, content_type, headers, payload, payload_bytes
    ON commitpost.scheduled FOR EACH ROW EXECUTE FUNCTION commitpost.scheduled_check();
