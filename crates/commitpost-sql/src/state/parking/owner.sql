-- name: holds
SELECT sink, key_hash, coalesce(min(CASE WHEN state = 'dead' THEN id END) > min(id), true),
       count(CASE WHEN state = 'dead' THEN {retry_at} END)
FROM commitpost.parked
WHERE scope = $1 AND bucket {in $2} AND state IN ('dead', 'held', 'retry', 'discard') AND key_hash <> '0'
GROUP BY sink, key_hash;

-- name: discards
SELECT sink, fingerprint FROM commitpost.parked
WHERE scope = $1 AND state = 'discarded' AND bucket {in $2} ORDER BY parked_at DESC LIMIT 100000;

-- name: requests
SELECT DISTINCT sink, key_hash FROM commitpost.parked asked
WHERE scope = $1 AND state <> 'held' AND state IN ('retry', 'discard') AND bucket {in $2}
  AND NOT EXISTS (
      SELECT 1 FROM commitpost.parked earlier
      WHERE earlier.scope = asked.scope AND earlier.state <> 'held' AND earlier.state = 'dead'
        AND earlier.sink = asked.sink AND earlier.key_hash = asked.key_hash AND earlier.id < asked.id)
LIMIT 10000;

-- name: requests mysql
SELECT DISTINCT sink, key_hash FROM commitpost.parked asked FORCE INDEX (letters)
WHERE scope = $1 AND state IN ('retry', 'discard') AND bucket {in $2}
  AND NOT EXISTS (
      SELECT 1 FROM commitpost.parked earlier FORCE INDEX (letters)
      WHERE earlier.scope = asked.scope AND earlier.state = 'dead'
        AND earlier.sink = asked.sink AND earlier.key_hash = asked.key_hash AND earlier.id < asked.id)
LIMIT 10000;

-- name: any_to_discard
SELECT id FROM commitpost.parked WHERE id {in $1} AND state = 'discard' LIMIT 1;

-- name: park
INSERT INTO commitpost.parked (
    scope, sink, key_hash, fingerprint, bucket, state, event_id, event_type,
    aggregate_type, aggregate_id, event, error, attempts, parked_at{more})
VALUES {rows} ON CONFLICT DO NOTHING;

-- name: park mysql
INSERT INTO commitpost.parked (
    scope, sink, key_hash, fingerprint, bucket, state, event_id, event_type,
    aggregate_type, aggregate_id, event, error, attempts, parked_at{more})
VALUES {rows} ON DUPLICATE KEY UPDATE attempts = attempts;

-- name: park_nothing
INSERT INTO commitpost.parked (scope) SELECT scope FROM commitpost.parked WHERE 1 = 0;

-- name: park_nothing mysql
-- Without IGNORE the columns that are left out are an error, even for no row.
INSERT IGNORE INTO commitpost.parked (scope) SELECT scope FROM commitpost.parked WHERE 1 = 0;

-- name: stored
SELECT sink, fingerprint FROM commitpost.parked WHERE scope = $1 AND fingerprint {in $2};

-- name: now
SELECT {now};

-- name: fail
-- The operator may have discarded it while it was being tried.
UPDATE commitpost.parked SET state = $2, error = $3, attempts = $4
WHERE id = $1 AND state NOT IN ('discard', 'discarded');

-- name: fail_or_wait
UPDATE commitpost.parked SET state = $2, error = $3, attempts = $4, retry_at = $5
WHERE id = $1 AND state NOT IN ('discard', 'discarded');

-- The subquery lets PostgreSQL use the clock's value as a bound of the index.
-- name: due
SELECT id FROM commitpost.parked
WHERE scope = $1 AND retry_at <= (SELECT {now}) AND state = 'dead' AND bucket {in $2} LIMIT 10000;

-- name: wake
UPDATE commitpost.parked SET state = 'retry' WHERE id {in $1} AND state = 'dead' AND retry_at <= {now};

-- name: due_soon
SELECT id FROM commitpost.parked
WHERE scope = $1 AND retry_at <= (SELECT {now} + $2) AND state IN ('dead', 'retry') LIMIT 1;

-- name: delete
DELETE FROM commitpost.parked WHERE id {in $1};

-- name: delete mysql
{delete} FROM commitpost.parked WHERE id {in $1};

-- name: blocked
SELECT key_hash FROM commitpost.parked
WHERE scope = $1 AND state <> 'held' AND state = 'dead' AND sink = $2 AND key_hash {in $3};

-- The subquery keeps the planner on the index even when its statistics predate the rows.
-- name: page
SELECT id, state, fingerprint, length(event), {retry_at} FROM commitpost.parked
WHERE scope = $1 AND sink = $2 AND key_hash = $3 AND state NOT IN ('skipped', 'discarded')
ORDER BY id LIMIT (SELECT 1000);

-- name: page mysql
SELECT id, state, fingerprint, length(event), {retry_at} FROM commitpost.parked FORCE INDEX (queue)
WHERE scope = $1 AND sink = $2 AND key_hash = $3 AND state NOT IN ('skipped', 'discarded')
ORDER BY id LIMIT 1000;

-- name: events
SELECT {event}, attempts FROM commitpost.parked WHERE id {in $1} AND state <> 'discarded' ORDER BY id;

-- name: bury
UPDATE commitpost.parked SET state = 'discarded', event = $2, parked_at = {now} WHERE id {in $1};
