--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: commitpost; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA commitpost;


--
-- Name: inbox_accept(text, text, json, integer, text, json); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_accept(consumer text, policy text, event json, max_release integer DEFAULT 100, start text DEFAULT 'beginning'::text, schema_versions json DEFAULT NULL::json) RETURNS SETOF json
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF (max_release >= 1 AND start IN ('beginning', 'first-seen')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'commitpost: max_release must be at least 1, and start ''beginning'' or ''first-seen''';
    END IF;
    RETURN QUERY SELECT * FROM commitpost.inbox_judge(
        consumer, policy, event, NULL, max_release, start, schema_versions);
END
$$;


--
-- Name: inbox_judge(text, text, json, bigint, integer, text, json); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_judge(who text, policy text, given json, parked bigint, room integer, start text, knows json) RETURNS SETOF json
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    now_ms    bigint := extract(epoch FROM clock_timestamp()) * 1000;
    e         record;
    was       text;
    reached   text;
    lowest    text;
    horizon   bigint;
    seen      boolean;
    forgotten boolean;
    verdict   text;
    cause     text;
    wanted    bigint;
BEGIN
    LOOP
        e := commitpost.inbox_read(who, policy, given);
        was := NULL;
        seen := false;
        wanted := NULL;
        lowest := NULL;
        -- A table's floor and its schema are aggregates of their own.
        IF e.flaw IS NULL AND policy = 'latest' AND e.type LIKE 'commitpost.table.%' THEN
            e.subject := e.kind;
            e.kind := CASE WHEN e.type IN ('commitpost.table.truncate', 'commitpost.table.rebuild')
                           THEN 'commitpost.floor' ELSE 'commitpost.schema' END;
        END IF;
        IF e.flaw IS NULL AND policy <> 'dedupe' THEN
            -- A real update: under REPEATABLE READ a bare lock would not notice an event parked
            -- meanwhile. And there a tombstone pruned since the snapshot shows beside our new row.
            INSERT INTO commitpost.inbox_aggregates AS a VALUES (who, e.kind, e.subject)
            ON CONFLICT (consumer, aggregate_type, aggregate_id) DO UPDATE SET version = a.version;
            was := (SELECT max(a.version) FROM commitpost.inbox_aggregates a
                    WHERE (a.consumer, a.aggregate_type, a.aggregate_id) = (who, e.kind, e.subject));
        END IF;
        IF e.flaw IS NULL AND policy = 'latest' AND e.type LIKE 'commitpost.row.%' THEN
            INSERT INTO commitpost.inbox_aggregates AS a VALUES (who, 'commitpost.floor', e.kind)
            ON CONFLICT (consumer, aggregate_type, aggregate_id) DO UPDATE SET version = a.version
            RETURNING a.version INTO lowest;
        END IF;
        IF parked IS NOT NULL THEN
            -- The || keeps the planner to the primary key, and off the indexes by state.
            PERFORM FROM commitpost.inbox_parked p
            WHERE p.id = parked AND p.state || '' IN ('waiting', 'ready') FOR UPDATE;
            EXIT WHEN NOT FOUND;
        END IF;
        IF e.flaw IS NULL AND (policy = 'dedupe' OR (policy = 'ordered' AND e.version <= was)) THEN
            seen := EXISTS (SELECT FROM commitpost.inbox_ids i
                            WHERE (i.event_id, i.source, i.consumer) = (e.id, e.source, who));
        END IF;
        -- Read last, so that it covers whatever pruning hid from the reads above.
        horizon := (SELECT h.stamp FROM commitpost.inbox_horizons h WHERE h.consumer = who);
        forgotten := coalesce(e.stamp <= horizon, policy = 'latest' AND horizon IS NOT NULL);

        reached := was;
        IF e.flaw IS NULL AND policy = 'ordered' THEN
            reached := coalesce(was, CASE start WHEN 'first-seen' THEN e.previous ELSE repeat('0', 39) END);
        END IF;
        verdict := CASE
            WHEN e.flaw IS NOT NULL THEN 'flawed'
            WHEN seen OR (policy = 'latest' AND e.version <= reached) OR e.version < lowest THEN 'drop'
            WHEN policy = 'ordered' AND e.previous > reached THEN 'wait'
            WHEN forgotten AND (reached IS NULL OR e.version <= reached) THEN 'forgotten'
            WHEN policy = 'ordered' AND e.previous < reached THEN 'stray'
            WHEN e.schema_version > (knows->>e.type)::bigint THEN 'newer'
            ELSE 'apply' END;
        cause := CASE verdict
            WHEN 'flawed' THEN e.flaw
            WHEN 'forgotten' THEN 'the event is older than the inbox''s horizon, so the inbox no '
                'longer knows whether it was applied or its aggregate deleted'
            WHEN 'stray' THEN format('the aggregate is at version %s, and this unknown event would '
                'take it from %s to %s. It was skipped, or its source reused a version',
                reached::numeric, e.previous::numeric, e.version::numeric)
            WHEN 'newer' THEN format('the event has schema version %s and the consumer knows up to '
                '%s. It is applied once the consumer is upgraded', e.schema_version, knows->>e.type)
            END;
        wanted := CASE verdict WHEN 'newer' THEN e.schema_version END;

        IF verdict = 'apply' AND policy <> 'latest' THEN
            INSERT INTO commitpost.inbox_ids
            VALUES (e.id, e.source, who, CASE WHEN e.stamp IS NOT NULL THEN greatest(e.stamp, now_ms) END)
            ON CONFLICT DO NOTHING;
            IF NOT FOUND AND policy = 'dedupe' THEN
                verdict := 'drop';
            END IF;
        END IF;
        IF verdict IN ('apply', 'drop') THEN
            DELETE FROM commitpost.inbox_parked p WHERE p.id = parked;
        ELSIF parked IS NULL THEN
            PERFORM commitpost.inbox_park(who, policy, given, e, cause, wanted);
        ELSE
            UPDATE commitpost.inbox_parked p
            SET state = CASE verdict WHEN 'wait' THEN 'waiting' ELSE 'dead' END,
                error = cause, needs = wanted,
                version = CASE WHEN policy = 'ordered' AND e.flaw IS NULL THEN e.version END,
                previous = CASE WHEN policy = 'ordered' AND e.flaw IS NULL THEN e.previous END
            WHERE p.id = parked;
        END IF;
        IF verdict = 'apply' AND policy <> 'dedupe' THEN
            reached := e.version;
        END IF;
        IF reached IS DISTINCT FROM was THEN
            UPDATE commitpost.inbox_aggregates a
            SET version = reached,
                stamp = CASE WHEN policy = 'latest' AND e.tombstone AND e.stamp IS NOT NULL
                             THEN greatest(e.stamp, now_ms) END
            WHERE (a.consumer, a.aggregate_type, a.aggregate_id) = (who, e.kind, e.subject);
        END IF;
        EXIT WHEN verdict <> 'apply';
        RETURN NEXT given;

        EXIT WHEN policy <> 'ordered';
        UPDATE commitpost.inbox_parked p SET state = 'ready'
        WHERE (p.consumer, p.aggregate_type, p.aggregate_id) = (who, e.kind, e.subject)
          AND p.previous > e.previous AND p.previous <= reached AND p.state = 'waiting';
        room := room - 1;
        EXIT WHEN NOT FOUND OR room < 1;
        SELECT p.id, p.event::json INTO parked, given FROM commitpost.inbox_parked p
        WHERE (p.consumer, p.aggregate_type, p.aggregate_id) = (who, e.kind, e.subject)
          AND p.previous = reached AND p.state IN ('waiting', 'ready') LIMIT 1;
        EXIT WHEN NOT FOUND;
    END LOOP;
END
$$;


--
-- Name: inbox_park(text, text, json, record, text, bigint); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_park(consumer text, policy text, event json, e record, error text, needs bigint) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    linked boolean := policy = 'ordered' AND e.flaw IS NULL;
    stored text := coalesce(event::text, 'null');
    print  text;
BEGIN
    SELECT left(encode(sha256(string_agg(
               convert_to(octet_length(convert_to(part, 'UTF8')) || ':' || part, 'UTF8'), '' ORDER BY n)),
           'hex'), 32)
    INTO print FROM unnest(ARRAY[e.source, e.id, e.kind, coalesce(e.subject, ''), coalesce(e.version, '')])
        WITH ORDINALITY parts (part, n);
    INSERT INTO commitpost.inbox_parked (
        consumer, fingerprint, state, event_id, event_type, aggregate_type, aggregate_id,
        version, previous, needs, error, parked_at, bytes, event)
    VALUES (
        consumer, print, CASE WHEN error IS NULL THEN 'waiting' ELSE 'dead' END,
        left(e.id, 1024), left(e.type, 1024),
        CASE WHEN octet_length(e.kind) > 255 THEN left(e.kind, 63) ELSE e.kind END,
        CASE WHEN octet_length(e.subject) > 2048 THEN left(e.subject, 512) ELSE e.subject END,
        CASE WHEN linked THEN e.version END, CASE WHEN linked THEN e.previous END,
        needs, left(error, 4096), extract(epoch FROM clock_timestamp()) * 1000,
        octet_length(stored), stored)
    ON CONFLICT DO NOTHING;
    RETURN print;
END
$$;


--
-- Name: inbox_prune(text, interval); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_prune(consumer text, horizon interval DEFAULT '30 days'::interval) RETURNS bigint
    LANGUAGE sql
    AS $_$
    WITH ids AS (
        DELETE FROM commitpost.inbox_ids i
        WHERE i.consumer = $1 AND i.stamp < (extract(epoch FROM now() - $2) * 1000)::bigint
        RETURNING i.stamp
    ), tombstones AS (
        DELETE FROM commitpost.inbox_aggregates a
        WHERE a.consumer = $1 AND a.stamp < (extract(epoch FROM now() - $2) * 1000)::bigint
        RETURNING a.stamp
    ), pruned AS (
        SELECT count(*) AS total, max(stamp) AS stamp FROM (TABLE ids UNION ALL TABLE tombstones) gone
    ), raised AS (
        INSERT INTO commitpost.inbox_horizons AS h SELECT $1, stamp FROM pruned WHERE total > 0
        ON CONFLICT (consumer) DO UPDATE SET stamp = greatest(h.stamp, excluded.stamp)
    )
    SELECT total FROM pruned;
$_$;


--
-- Name: inbox_read(text, text, json); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_read(consumer text, policy text, event json, OUT id text, OUT source text, OUT type text, OUT kind text, OUT subject text, OUT version text, OUT previous text, OUT stamp bigint, OUT schema_version bigint, OUT tombstone boolean, OUT flaw text) RETURNS record
    LANGUAGE plpgsql STABLE
    AS $_$
DECLARE
    given  text := coalesce(event::text, 'null');
    safe   text := given;
    masked boolean := false;
    a      jsonb;
    name   text;
    most   integer;
BEGIN
    IF (octet_length(consumer) BETWEEN 1 AND 255 AND policy IN ('dedupe', 'ordered', 'latest'))
       IS NOT TRUE
    THEN
        RAISE invalid_parameter_value USING MESSAGE = 'commitpost: give a consumer''s name of 1 '
            'to 255 bytes, then the policy ''dedupe'', ''ordered'' or ''latest''';
    END IF;

    -- PostgreSQL reads no member of a document that has a NUL or half a surrogate pair anywhere.
    IF strpos(given, E'\\u') > 0 THEN
        safe := replace(given, E'\\\\', E'\\u005c');
        name := E'\\\\u0000|\\\\ud[89ab]..(?!\\\\ud[c-f])|(?<!\\\\ud[89ab]..)\\\\ud[c-f]..';
        masked := safe ~* name;
        safe := regexp_replace(safe, name, E'\\\\u0001', 'gi');
    END IF;

    BEGIN
        SELECT jsonb_object_agg(e.key, e.value),
               min(e.key) FILTER (WHERE e.key !~ '^[a-z0-9]+$' OR length(e.key) > 64)
        INTO a, name FROM json_each_text(safe::json) e
        WHERE e.key NOT IN ('data', 'data_base64') AND e.value IS NOT NULL;
        flaw := CASE
            WHEN name IS NOT NULL THEN format('%s is not a valid CloudEvents attribute name', to_json(name))
            WHEN a->>'specversion' IS DISTINCT FROM '1.0'
                THEN 'it is not a CloudEvent: `specversion` is missing or is not 1.0'
            WHEN a->>'time' !~* '^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]+(Z|[+-][0-9:]+)$'
                THEN 'the attribute `time` is not an RFC 3339 time'
            WHEN a->>'tombstone' NOT IN ('true', 'false')
                THEN 'the attribute `tombstone` is not true or false' END;
        FOREACH name IN ARRAY '{aggregateversion, previousversion, schemaversion}'::text[] LOOP
            IF (CASE WHEN a->>name !~ '^[+]?[0-9]+$' THEN true
                     WHEN name = 'schemaversion' THEN (a->>name)::numeric > 4294967295
                     ELSE (a->>name)::numeric > 340282366920938463463374607431768211455 END)
            THEN
                flaw := coalesce(flaw, format('the attribute `%s` is not a whole number', name));
            END IF;
        END LOOP;
        FOREACH name IN ARRAY '{id, source, type}'::text[] LOOP
            IF coalesce(a->>name, '') = '' THEN
                flaw := coalesce(flaw, format('the attribute `%s` is missing or empty', name));
            END IF;
        END LOOP;
        IF flaw IS NULL THEN
            stamp := floor(extract(epoch FROM (a->>'time')::timestamptz) * 1000);
        END IF;
    EXCEPTION WHEN data_exception THEN
        flaw := CASE WHEN a IS NULL THEN 'it is not a JSON object: '
                     ELSE 'the attribute `time` is not an RFC 3339 time: ' END || SQLERRM;
    END;
    IF flaw IS NOT NULL THEN
        id := 'malformed-' || left(encode(sha256(convert_to(given, 'UTF8')), 'hex'), 32);
        source := 'urn:commitpost:unknown';
        type := 'commitpost.malformed';
        kind := '';
        RETURN;
    END IF;

    id := a->>'id';
    source := a->>'source';
    type := a->>'type';
    kind := coalesce(a->>'aggregatetype', '');
    subject := coalesce(a->>'subject', a->>'partitionkey');
    version := lpad((a->>'aggregateversion')::numeric::text, 39, '0');
    previous := lpad((a->>'previousversion')::numeric::text, 39, '0');
    schema_version := coalesce((a->>'schemaversion')::bigint, 1);
    tombstone := coalesce(a->>'tombstone' = 'true', false);

    a := a || jsonb_build_object('subject', subject);
    FOREACH name IN ARRAY '{id, source, type, aggregatetype, subject}'::text[] LOOP
        EXIT WHEN policy = 'dedupe' AND name = 'aggregatetype';
        most := CASE name WHEN 'aggregatetype' THEN 255 WHEN 'subject' THEN 2048 ELSE 1024 END;
        IF octet_length(a->>name) > most OR (masked AND strpos(a->>name, chr(1)) > 0) THEN
            flaw := format('the attribute `%s` must be text of at most %s bytes, with no NUL', name, most);
            RETURN;
        END IF;
    END LOOP;
    name := CASE
        WHEN policy = 'dedupe' THEN NULL
        WHEN policy = 'latest' AND type LIKE 'commitpost.table.%' AND version IS NOT NULL THEN NULL
        WHEN subject IS NULL THEN 'subject'
        WHEN version IS NULL THEN 'aggregateversion'
        WHEN previous IS NULL AND policy = 'ordered' THEN 'previousversion' END;
    flaw := CASE
        WHEN type = 'commitpost.malformed' THEN 'the message was not a CloudEvent'
        WHEN name IS NOT NULL
            THEN format('the policy `%s` needs the attribute `%s`, which the event lacks', policy, name)
        WHEN policy = 'ordered' AND previous >= version
            THEN '`previousversion` is not below `aggregateversion`' END;
END
$_$;


--
-- Name: inbox_ready(text, text, integer, json); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_ready(consumer text, policy text, max_release integer DEFAULT 100, schema_versions json DEFAULT NULL::json) RETURNS SETOF json
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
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
$$;


--
-- Name: inbox_reject(text, text, json, text); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.inbox_reject(consumer text, policy text, event json, cause text) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    e     record := commitpost.inbox_read(consumer, policy, event);
    print text := commitpost.inbox_park(consumer, policy, event, e, '', NULL);
BEGIN
    UPDATE commitpost.inbox_parked p
    SET state = 'dead', error = left(cause, 4096), needs = NULL, attempts = p.attempts + 1
    WHERE p.fingerprint = print AND p.consumer = inbox_reject.consumer AND p.state <> 'discarded';
END
$$;


--
-- Name: outbox_advance(); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.outbox_advance() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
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
$$;


--
-- Name: outbox_refuse_update(); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.outbox_refuse_update() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE check_violation USING MESSAGE = 'commitpost: an event cannot be changed; insert a new one';
END
$$;


--
-- Name: outbox_stamp(); Type: FUNCTION; Schema: commitpost; Owner: -
--

CREATE FUNCTION commitpost.outbox_stamp() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    AS $$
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
$$;


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: aggregates; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.aggregates (
    aggregate_type text NOT NULL COLLATE pg_catalog."C",
    aggregate_id text NOT NULL COLLATE pg_catalog."C",
    version bigint NOT NULL,
    writer xid8 NOT NULL
)
WITH (fillfactor='70');


--
-- Name: identity; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.identity (
    one boolean DEFAULT true NOT NULL,
    source text NOT NULL,
    CONSTRAINT identity_one_check CHECK (one)
);


--
-- Name: inbox_aggregates; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.inbox_aggregates (
    consumer text NOT NULL COLLATE pg_catalog."C",
    aggregate_type text NOT NULL COLLATE pg_catalog."C",
    aggregate_id text NOT NULL COLLATE pg_catalog."C",
    version text COLLATE pg_catalog."C",
    stamp bigint
)
WITH (fillfactor='60');


--
-- Name: inbox_horizons; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.inbox_horizons (
    consumer text NOT NULL COLLATE pg_catalog."C",
    stamp bigint NOT NULL
);


--
-- Name: inbox_ids; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.inbox_ids (
    event_id text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    consumer text NOT NULL COLLATE pg_catalog."C",
    stamp bigint
);


--
-- Name: inbox_parked; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.inbox_parked (
    id bigint NOT NULL,
    consumer text NOT NULL COLLATE pg_catalog."C",
    fingerprint text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL,
    event_id text NOT NULL,
    event_type text NOT NULL,
    aggregate_type text NOT NULL COLLATE pg_catalog."C",
    aggregate_id text COLLATE pg_catalog."C",
    version text COLLATE pg_catalog."C",
    previous text COLLATE pg_catalog."C",
    needs bigint,
    error text,
    attempts integer DEFAULT 0 NOT NULL,
    parked_at bigint NOT NULL,
    bytes bigint NOT NULL,
    event text NOT NULL,
    payload text
);


--
-- Name: inbox_parked_id_seq; Type: SEQUENCE; Schema: commitpost; Owner: -
--

ALTER TABLE commitpost.inbox_parked ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME commitpost.inbox_parked_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: leases; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.leases (
    scope text NOT NULL,
    bucket integer NOT NULL,
    owner text,
    fence bigint DEFAULT 0 NOT NULL
);


--
-- Name: migrations; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.migrations (
    version integer NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: outbox; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.outbox (
    id bigint NOT NULL,
    aggregate_version bigint NOT NULL,
    previous_version bigint NOT NULL,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    delivered_at timestamp with time zone,
    event_id uuid NOT NULL,
    schema_version integer,
    bucket smallint NOT NULL,
    tombstone boolean DEFAULT false NOT NULL,
    late boolean DEFAULT false NOT NULL,
    aggregate_type text NOT NULL COLLATE pg_catalog."C",
    aggregate_id text NOT NULL COLLATE pg_catalog."C",
    event_type text NOT NULL,
    content_type text,
    headers json,
    payload json,
    payload_bytes bytea
)
WITH (autovacuum_vacuum_scale_factor='0.02');


--
-- Name: outbox_id_seq; Type: SEQUENCE; Schema: commitpost; Owner: -
--

CREATE SEQUENCE commitpost.outbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


--
-- Name: outbox_id_seq; Type: SEQUENCE OWNED BY; Schema: commitpost; Owner: -
--

ALTER SEQUENCE commitpost.outbox_id_seq OWNED BY commitpost.outbox.id;


--
-- Name: outbox_readers; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.outbox_readers (
    outbox text NOT NULL,
    pipeline text NOT NULL,
    mode text NOT NULL,
    settled_id bigint DEFAULT 0 NOT NULL,
    retention bigint NOT NULL
);


--
-- Name: parked; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.parked (
    id bigint NOT NULL,
    scope text NOT NULL COLLATE pg_catalog."C",
    sink text NOT NULL COLLATE pg_catalog."C",
    key_hash text NOT NULL COLLATE pg_catalog."C",
    fingerprint text NOT NULL COLLATE pg_catalog."C",
    bucket integer NOT NULL,
    state text NOT NULL,
    event_id text NOT NULL,
    event_type text NOT NULL,
    aggregate_type text,
    aggregate_id text,
    event bytea NOT NULL,
    error text,
    attempts integer NOT NULL,
    parked_at bigint NOT NULL
);


--
-- Name: parked_id_seq; Type: SEQUENCE; Schema: commitpost; Owner: -
--

ALTER TABLE commitpost.parked ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME commitpost.parked_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: relays; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.relays (
    scope text NOT NULL,
    owner text NOT NULL,
    expires_at bigint NOT NULL,
    note text NOT NULL
);


--
-- Name: state; Type: TABLE; Schema: commitpost; Owner: -
--

CREATE TABLE commitpost.state (
    scope text NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL
);


--
-- Name: effects; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.effects (
    subject character varying(9),
    version bigint,
    data text
);


--
-- Data for Name: aggregates; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.aggregates VALUES ('order', 'a', 3, '728');
INSERT INTO commitpost.aggregates VALUES ('order', 'b', 2, '747');


--
-- Data for Name: identity; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.identity VALUES (true, 'urn:uuid:84cef885-47b8-47ce-b302-4c0c949bbea0');


--
-- Data for Name: inbox_aggregates; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.inbox_aggregates VALUES ('late', 'order', 'c', '000000000000000000000000000000000000000', NULL);
INSERT INTO commitpost.inbox_aggregates VALUES ('orders', 'order', 'a', '000000000000000000000000000000000000001', NULL);
INSERT INTO commitpost.inbox_aggregates VALUES ('orders', 'order', 'b', '000000000000000000000000000000000000001', NULL);


--
-- Data for Name: inbox_horizons; Type: TABLE DATA; Schema: commitpost; Owner: -
--



--
-- Data for Name: inbox_ids; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.inbox_ids VALUES ('01a2af1d-68f3-7b89-b2c8-7c957d650643', 'urn:uuid:84cef885-47b8-47ce-b302-4c0c949bbea0', 'orders', 1798234270326);
INSERT INTO commitpost.inbox_ids VALUES ('01a2af1d-691b-7177-9434-ed0a6d9a9647', 'urn:uuid:84cef885-47b8-47ce-b302-4c0c949bbea0', 'orders', 1798234270326);


--
-- Data for Name: inbox_parked; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.inbox_parked OVERRIDING SYSTEM VALUE VALUES (1, 'late', '9525735e6a733ce015046d60221423dc', 'waiting', 'c2', 'T', 'order', 'c', '000000000000000000000000000000000000002', '000000000000000000000000000000000000001', NULL, NULL, 0, 1798234270200, 203, '{"specversion":"1.0","id":"c2","source":"s","type":"T","subject":"c","aggregatetype":"order","aggregateversion":"2","previousversion":"1","partitionkey":"c","datacontenttype":"application/json","data":2}', NULL);


--
-- Data for Name: leases; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.leases VALUES ('late/consumer', 0, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 1, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 2, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 3, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 4, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 5, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 6, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 7, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 8, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 9, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 10, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 11, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 12, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 13, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 14, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 15, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 16, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 17, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 18, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 19, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 20, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 21, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 22, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 23, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 24, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 25, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 26, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 27, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 28, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 29, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 30, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('late/consumer', 31, '18d747c7-8a88-4533-b9b7-73ae4b2e96f6', 1798234270080);
INSERT INTO commitpost.leases VALUES ('orders', 0, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 1, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 2, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 3, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 4, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 5, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 6, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 7, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 8, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 9, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 10, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 11, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 12, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 13, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 14, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 15, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 16, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 17, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 18, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 19, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 20, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 21, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 22, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 23, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 24, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 25, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 26, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 27, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 28, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 29, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 30, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);
INSERT INTO commitpost.leases VALUES ('orders', 31, '9673787a-7ab3-4adf-accd-15bc7b54064f', 1798234270200);


--
-- Data for Name: migrations; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.migrations VALUES (1, '2026-12-25 21:31:09.821898+00');


--
-- Data for Name: outbox; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.outbox VALUES (1, 1, 0, '2026-12-25 21:31:09.935225+00', '2026-12-25 21:31:10.334005+00', '01a2af1d-68f3-7b89-b2c8-7c957d650643', NULL, 10, false, false, 'order', 'a', 'OrderChanged', NULL, NULL, '1', NULL);
INSERT INTO commitpost.outbox VALUES (4, 1, 0, '2026-12-25 21:31:09.976042+00', '2026-12-25 21:31:10.334005+00', '01a2af1d-691b-7177-9434-ed0a6d9a9647', NULL, 30, false, false, 'order', 'b', 'OrderChanged', NULL, NULL, '1', NULL);
INSERT INTO commitpost.outbox VALUES (2, 2, 1, '2026-12-25 21:31:09.950637+00', '2026-12-25 21:31:10.356738+00', '01a2af1d-6901-7218-8486-434a627f2dcb', NULL, 10, false, false, 'order', 'a', 'OrderChanged', NULL, NULL, '{"big": "9007199254740993 ✓ over the limit"}', NULL);
INSERT INTO commitpost.outbox VALUES (3, 3, 2, '2026-12-25 21:31:09.962477+00', '2026-12-25 21:31:10.356738+00', '01a2af1d-690d-7035-bc84-48c34d9c6f1c', NULL, 10, false, false, 'order', 'a', 'OrderChanged', NULL, NULL, '3', NULL);
INSERT INTO commitpost.outbox VALUES (5, 2, 1, '2026-12-25 21:31:10.40407+00', NULL, '01a2af1d-6ac8-7584-9dc2-ad7d35fa3f0e', NULL, 30, false, false, 'order', 'b', 'OrderChanged', NULL, NULL, '2', NULL);


--
-- Data for Name: outbox_readers; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.outbox_readers VALUES ('commitpost.outbox', 'orders', 'poll', 0, 3153600000000);


--
-- Data for Name: parked; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.parked OVERRIDING SYSTEM VALUE VALUES (1, 'orders', 'postgres', '8ffc38f06ec3c117a0f2966731bf48e1', '86d442c48abe6c1d22fabb1361cb9c2f', 10, 'dead', '01a2af1d-6901-7218-8486-434a627f2dcb', 'OrderChanged', 'order', 'a', '\x7b226964223a2230316132616631642d363930312d373231382d383438362d343334613632376632646362222c22736f75726365223a2275726e3a757569643a38346365663838352d343762382d343763652d623330322d346330633934396262656130222c226576656e745f74797065223a224f726465724368616e676564222c226167677265676174655f74797065223a226f72646572222c227375626a656374223a2261222c2276657273696f6e223a2232222c2270726576696f7573223a2231222c2274696d65223a22323032362d31322d32355432313a33313a30392e3935303633375a222c22736368656d615f76657273696f6e223a6e756c6c2c22746f6d6273746f6e65223a66616c73652c22636f6e74656e745f74797065223a226170706c69636174696f6e2f6a736f6e222c22657874656e73696f6e73223a5b5d2c22636f6c756d6e73223a5b5d2c2262617272696572223a66616c73652c22646566656374223a6e756c6c7d0a7b22626967223a20223930303731393932353437343039393320e29c93206f76657220746865206c696d6974227d', 'the event''s size of 46 bytes is above the limit of 20. Raise max_event_size and retry it, or discard it', 1, 1798234270339);
INSERT INTO commitpost.parked OVERRIDING SYSTEM VALUE VALUES (2, 'orders', 'postgres', '8ffc38f06ec3c117a0f2966731bf48e1', '1fe2e0106cb1caea897e37feb195d0fb', 10, 'held', '01a2af1d-690d-7035-bc84-48c34d9c6f1c', 'OrderChanged', 'order', 'a', '\x7b226964223a2230316132616631642d363930642d373033352d626338342d343863333464396336663163222c22736f75726365223a2275726e3a757569643a38346365663838352d343762382d343763652d623330322d346330633934396262656130222c226576656e745f74797065223a224f726465724368616e676564222c226167677265676174655f74797065223a226f72646572222c227375626a656374223a2261222c2276657273696f6e223a2233222c2270726576696f7573223a2232222c2274696d65223a22323032362d31322d32355432313a33313a30392e3936323437375a222c22736368656d615f76657273696f6e223a6e756c6c2c22746f6d6273746f6e65223a66616c73652c22636f6e74656e745f74797065223a226170706c69636174696f6e2f6a736f6e222c22657874656e73696f6e73223a5b5d2c22636f6c756d6e73223a5b5d2c2262617272696572223a66616c73652c22646566656374223a6e756c6c7d0a33', NULL, 0, 1798234270339);


--
-- Data for Name: relays; Type: TABLE DATA; Schema: commitpost; Owner: -
--



--
-- Data for Name: state; Type: TABLE DATA; Schema: commitpost; Owner: -
--

INSERT INTO commitpost.state VALUES ('late/consumer', 'sink/postgres', '9f2157489c6e2aa5');
INSERT INTO commitpost.state VALUES ('orders', 'sink/postgres', '9f2157489c6e2aa5');
INSERT INTO commitpost.state VALUES ('orders', 'joined/postgres', '0 d255ce5252756307');
INSERT INTO commitpost.state VALUES ('late/consumer', 'file.position', '{"offset":148,"sealed":148,"hash":10161022140148536181}');


--
-- Data for Name: effects; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.effects VALUES ('a', 1, '1');
INSERT INTO public.effects VALUES ('b', 1, '1');


--
-- Name: inbox_parked_id_seq; Type: SEQUENCE SET; Schema: commitpost; Owner: -
--

SELECT pg_catalog.setval('commitpost.inbox_parked_id_seq', 1, true);


--
-- Name: outbox_id_seq; Type: SEQUENCE SET; Schema: commitpost; Owner: -
--

SELECT pg_catalog.setval('commitpost.outbox_id_seq', 5, true);


--
-- Name: parked_id_seq; Type: SEQUENCE SET; Schema: commitpost; Owner: -
--

SELECT pg_catalog.setval('commitpost.parked_id_seq', 2, true);


--
-- Name: aggregates aggregates_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.aggregates
    ADD CONSTRAINT aggregates_pkey PRIMARY KEY (aggregate_type, aggregate_id);


--
-- Name: identity identity_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.identity
    ADD CONSTRAINT identity_pkey PRIMARY KEY (one);


--
-- Name: inbox_aggregates inbox_aggregates_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.inbox_aggregates
    ADD CONSTRAINT inbox_aggregates_pkey PRIMARY KEY (consumer, aggregate_type, aggregate_id);


--
-- Name: inbox_horizons inbox_horizons_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.inbox_horizons
    ADD CONSTRAINT inbox_horizons_pkey PRIMARY KEY (consumer);


--
-- Name: inbox_ids inbox_ids_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.inbox_ids
    ADD CONSTRAINT inbox_ids_pkey PRIMARY KEY (event_id, source, consumer);


--
-- Name: inbox_parked inbox_parked_fingerprint_consumer_key; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.inbox_parked
    ADD CONSTRAINT inbox_parked_fingerprint_consumer_key UNIQUE (fingerprint, consumer);


--
-- Name: inbox_parked inbox_parked_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.inbox_parked
    ADD CONSTRAINT inbox_parked_pkey PRIMARY KEY (id);


--
-- Name: leases leases_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (scope, bucket);


--
-- Name: migrations migrations_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (version);


--
-- Name: outbox outbox_event_id_key; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.outbox
    ADD CONSTRAINT outbox_event_id_key UNIQUE (event_id);


--
-- Name: outbox outbox_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.outbox
    ADD CONSTRAINT outbox_pkey PRIMARY KEY (id);


--
-- Name: outbox_readers outbox_readers_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.outbox_readers
    ADD CONSTRAINT outbox_readers_pkey PRIMARY KEY (outbox, pipeline);


--
-- Name: parked parked_fingerprint_sink_scope_key; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.parked
    ADD CONSTRAINT parked_fingerprint_sink_scope_key UNIQUE (fingerprint, sink, scope);


--
-- Name: parked parked_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.parked
    ADD CONSTRAINT parked_pkey PRIMARY KEY (id);


--
-- Name: relays relays_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.relays
    ADD CONSTRAINT relays_pkey PRIMARY KEY (scope, owner);


--
-- Name: state state_pkey; Type: CONSTRAINT; Schema: commitpost; Owner: -
--

ALTER TABLE ONLY commitpost.state
    ADD CONSTRAINT state_pkey PRIMARY KEY (scope, name);


--
-- Name: inbox_aggregates_age; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX inbox_aggregates_age ON commitpost.inbox_aggregates USING btree (consumer, stamp) WHERE (stamp IS NOT NULL);


--
-- Name: inbox_ids_age; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX inbox_ids_age ON commitpost.inbox_ids USING btree (consumer, stamp) WHERE (stamp IS NOT NULL);


--
-- Name: inbox_parked_chain; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX inbox_parked_chain ON commitpost.inbox_parked USING btree (consumer, aggregate_type, aggregate_id, previous) WHERE (state = ANY (ARRAY['waiting'::text, 'ready'::text]));


--
-- Name: inbox_parked_dead; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX inbox_parked_dead ON commitpost.inbox_parked USING btree (consumer, id) WHERE (state = 'dead'::text);


--
-- Name: inbox_parked_ready; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX inbox_parked_ready ON commitpost.inbox_parked USING btree (consumer, id) WHERE (state = 'ready'::text);


--
-- Name: outbox_late; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX outbox_late ON commitpost.outbox USING btree (aggregate_type, aggregate_id, aggregate_version) WHERE late;


--
-- Name: outbox_pending; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX outbox_pending ON commitpost.outbox USING btree (((id + 0))) WHERE (delivered_at IS NULL);


--
-- Name: outbox_readers_one_poller; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE UNIQUE INDEX outbox_readers_one_poller ON commitpost.outbox_readers USING btree (outbox) WHERE (mode = 'poll'::text);


--
-- Name: parked_letters; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX parked_letters ON commitpost.parked USING btree (scope, state, sink, key_hash) WHERE (state <> 'held'::text);


--
-- Name: parked_queue; Type: INDEX; Schema: commitpost; Owner: -
--

CREATE INDEX parked_queue ON commitpost.parked USING btree (scope, sink, key_hash, id);


--
-- Name: outbox advance; Type: TRIGGER; Schema: commitpost; Owner: -
--

CREATE TRIGGER advance AFTER INSERT ON commitpost.outbox FOR EACH ROW WHEN (new.late) EXECUTE FUNCTION commitpost.outbox_advance();


--
-- Name: outbox refuse_update; Type: TRIGGER; Schema: commitpost; Owner: -
--

CREATE TRIGGER refuse_update BEFORE UPDATE OF id, aggregate_version, previous_version, created_at, event_id, schema_version, bucket, tombstone, late, aggregate_type, aggregate_id, event_type, content_type, headers, payload, payload_bytes ON commitpost.outbox FOR EACH STATEMENT EXECUTE FUNCTION commitpost.outbox_refuse_update();


--
-- Name: outbox stamp; Type: TRIGGER; Schema: commitpost; Owner: -
--

CREATE TRIGGER stamp BEFORE INSERT ON commitpost.outbox FOR EACH ROW EXECUTE FUNCTION commitpost.outbox_stamp();


--
-- Name: FUNCTION outbox_advance(); Type: ACL; Schema: commitpost; Owner: -
--

REVOKE ALL ON FUNCTION commitpost.outbox_advance() FROM PUBLIC;


--
-- Name: FUNCTION outbox_stamp(); Type: ACL; Schema: commitpost; Owner: -
--

REVOKE ALL ON FUNCTION commitpost.outbox_stamp() FROM PUBLIC;


--
-- PostgreSQL database dump complete
--


