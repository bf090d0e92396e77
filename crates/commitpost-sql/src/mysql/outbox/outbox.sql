-- name: last_id
SELECT coalesce(max(id), 0) FROM commitpost.outbox;

-- A writer holds the lock on its ticket, deleted or not, until its transaction ends.
-- name: outlast_writers
SELECT count(*) FROM commitpost.tickets WHERE id <= $1 {for share};

-- name: record_fence
UPDATE commitpost.outbox_readers SET mode = 'log', settled_id = greatest(settled_id, $3)
WHERE outbox = $1 AND pipeline = $2;

-- The binlog's times are whole seconds.
-- name: pending
SELECT count(*), timestampdiff(MICROSECOND, min(created_at), utc_timestamp(6)) DIV 1000
FROM commitpost.outbox
WHERE id > $1 AND (delivered_at IS NULL OR $2 = 0) AND created_at >= from_unixtime(CAST($3 AS SIGNED));
