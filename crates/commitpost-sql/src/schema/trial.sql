-- name: insert mysql
INSERT INTO commitpost.outbox (event_id, aggregate_type, aggregate_id, event_type, payload)
VALUES ($1, 'commitpost', $1, 'Trial', '{}');

-- name: mark mysql
UPDATE commitpost.outbox SET delivered_at = NULL WHERE event_id = $1;

-- name: versioned mysql
SELECT count(*) FROM commitpost.outbox o, commitpost.aggregates a
WHERE o.event_id = $1 AND a.aggregate_type = 'commitpost' AND a.aggregate_id = CAST($1 AS BINARY)
  AND a.version = 1 AND o.aggregate_version = 1;

-- The trigger refuses this row before it writes anything, unless it cannot run.
-- name: schedule mysql
INSERT INTO commitpost.scheduled (due_at) VALUES (NULL);
