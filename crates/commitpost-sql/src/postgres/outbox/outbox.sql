-- The transaction id is drawn after the snapshot is taken.
-- name: fence
SELECT coalesce(max(id), 0), pg_current_xact_id()::text FROM commitpost.outbox HAVING coalesce(max(id), 0) > $1;

-- name: fresh_xid
SELECT pg_current_xact_id()::text;

-- name: all_ended_before
SELECT pg_snapshot_xmin(pg_current_snapshot()) > $1::xid8;

-- name: record_fence
UPDATE commitpost.outbox_readers SET mode = 'log', settled_id = greatest(settled_id, $3)
WHERE outbox = $1 AND pipeline = $2;

-- name: last_id
SELECT coalesce(max(id), 0) FROM commitpost.outbox;

-- name: table_id
SELECT to_regclass($1)::oid, current_setting('track_commit_timestamp') = 'on';

-- name: generated
SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = $1::oid AND attgenerated <> '';

-- name: has_heirs
SELECT EXISTS (SELECT FROM pg_catalog.pg_inherits i JOIN pg_catalog.pg_class c ON c.oid = i.inhparent
               WHERE c.oid = to_regclass($1) AND c.relkind = 'r');

-- A transaction holds this lock until after its rows have become visible.
-- name: any_committing
SELECT EXISTS (SELECT FROM pg_catalog.pg_locks WHERE granted AND mode = 'ExclusiveLock'
               AND locktype = 'transactionid' AND transactionid = ANY($1::xid[]));

-- name: pending
SELECT count(*), {now} - (date_part('epoch', min(created_at)) * 1000)::bigint
FROM commitpost.outbox
WHERE id > $1 AND (delivered_at IS NULL OR NOT $2::boolean)
  AND created_at >= to_timestamp($3::bigint / 1000.0);
