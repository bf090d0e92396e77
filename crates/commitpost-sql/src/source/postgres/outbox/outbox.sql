-- A fence for the pipeline $1, if the outbox's first or last row has changed since its last, or if $2.
-- The transaction id is drawn after the snapshot is taken.
-- name: fence
SELECT coalesce(last.id, 0), pg_current_xact_id()::text, json_build_object(
           'id', coalesce(last.id, 0), 'time', (extract(epoch FROM clock_timestamp()) * 1000000)::bigint,
           'last', last.event_id)::text
FROM (SELECT) one
LEFT JOIN (SELECT id, event_id FROM commitpost.outbox ORDER BY id LIMIT 1) first ON true
LEFT JOIN (SELECT id, event_id FROM commitpost.outbox ORDER BY id DESC LIMIT 1) last ON true
WHERE $2::boolean OR last.id IS NOT NULL AND NOT EXISTS (
    SELECT FROM commitpost.state s JOIN commitpost.outbox_readers r ON r.pipeline = s.scope
    WHERE s.scope = $1 AND s.name = 'outbox.fence' AND r.settled_id = last.id
      AND s.value::json ->> 'first' = first.event_id::text AND s.value::json ->> 'last' = last.event_id::text);

-- name: fresh_xid
SELECT pg_current_xact_id()::text;

-- name: all_ended_before
SELECT pg_snapshot_xmin(pg_current_snapshot()) > $1::xid8;

-- The first row is read only now, when no lower one can still commit.
-- name: record_fence
WITH reader AS (
    UPDATE commitpost.outbox_readers SET mode = 'log', settled_id = $3
    WHERE outbox = $1 AND pipeline = $2 RETURNING pipeline
)
INSERT INTO commitpost.state (scope, name, value)
SELECT pipeline, 'outbox.fence', ($4::jsonb || jsonb_build_object('first_id', id, 'first', event_id))::text
FROM reader LEFT JOIN (SELECT id, event_id FROM commitpost.outbox WHERE id <= $3 ORDER BY id LIMIT 1) first ON true
ON CONFLICT (scope, name) DO UPDATE SET value = excluded.value;

-- name: complete_proof
INSERT INTO commitpost.state AS s (scope, name, value)
SELECT pipeline, 'outbox.fence', json_build_object('id', settled_id, 'time', $2::bigint)::text
FROM commitpost.outbox_readers
WHERE outbox = 'commitpost.outbox' AND pipeline = $1 AND mode = 'log' AND settled_id > 0
ON CONFLICT (scope, name) DO UPDATE SET value = excluded.value
WHERE s.value::json ->> 'id' <> excluded.value::json ->> 'id';

-- name: forget_proof
DELETE FROM commitpost.state WHERE scope = $1 AND name = 'outbox.fence';

-- name: encoding
SELECT current_setting('server_encoding'),
       pg_encoding_max_length(pg_char_to_encoding(current_setting('server_encoding')));

-- name: decode
SELECT convert_from($1, current_setting('server_encoding'));

-- name: last_id
SELECT coalesce(max(id), 0) FROM commitpost.outbox;

-- name: table_id
SELECT to_regclass($1)::oid, current_setting('track_commit_timestamp') = 'on';

-- name: generated
SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = $1::oid AND attgenerated <> '';

-- The generated columns of the table $1 that the publication $2 leaves out of the log.
-- name: unlogged_columns
SELECT attname FROM pg_catalog.pg_attribute
WHERE attrelid = to_regclass($1) AND attgenerated <> '' AND NOT attisdropped AND NOT EXISTS (
    SELECT FROM pg_catalog.pg_publication_tables t
    WHERE current_setting('server_version_num')::int >= 180000 AND pubname = $2
      AND format('%I.%I', schemaname, tablename) = $1 AND (to_jsonb(t) -> 'attnames') @> to_jsonb(attname::text));

-- name: row_security
SELECT row_security_active(to_regclass($1)), quote_ident(current_user);

-- A transaction holds this lock until after its rows have become visible.
-- name: any_committing
SELECT EXISTS (SELECT FROM pg_catalog.pg_locks WHERE granted AND mode = 'ExclusiveLock'
               AND locktype = 'transactionid' AND transactionid = ANY($1::xid[]));
