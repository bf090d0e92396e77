-- name: record_fence
UPDATE commitpost.outbox_readers SET mode = 'log', settled_id = greatest(settled_id, $3)
WHERE outbox = $1 AND pipeline = $2;

-- name: first_id
SELECT min(id) FROM commitpost.outbox;

-- name: events_at
SELECT coalesce((SELECT event_id FROM commitpost.outbox WHERE id = $1), ''),
       coalesce((SELECT event_id FROM commitpost.outbox WHERE id = $2), '');

-- name: record_ends
INSERT INTO commitpost.state (scope, name, value) VALUES ($1, $2, $3) ON DUPLICATE KEY UPDATE value = $3;

-- name: fence
SELECT settled_id, (SELECT value FROM commitpost.state WHERE scope = $3 AND name = $2)
FROM commitpost.outbox_readers WHERE outbox = $1 AND pipeline = $2 AND settled_id > 0;

-- name: has_other_events
SELECT EXISTS (SELECT 1 FROM commitpost.outbox WHERE id < $1)
    OR EXISTS (SELECT 1 FROM commitpost.outbox WHERE id = $1 AND event_id <> $2)
    OR EXISTS (SELECT 1 FROM commitpost.outbox WHERE id = $3 AND event_id <> $4);

-- name: is_newer
SELECT created_at >= from_unixtime(CAST($2 AS SIGNED) + 1) FROM commitpost.outbox
WHERE id <= $1 ORDER BY id LIMIT 1;

-- name: forget_fence
UPDATE commitpost.outbox_readers SET settled_id = 0 WHERE outbox = $1 AND pipeline = $2;

-- name: forget_ends
DELETE FROM commitpost.state WHERE scope = $1 AND name = $2;

-- name: last_id
SELECT coalesce(max(id), 0) FROM commitpost.outbox;
