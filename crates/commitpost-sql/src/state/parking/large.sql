-- $1 is the scope of the large events, and $2 an event's fingerprint. A part's `sink` is its number.
-- The marker's is empty, and its `attempts` counts the transactions that have referred to the event.

-- name: add
INSERT INTO commitpost.parked (
    scope, sink, key_hash, fingerprint, bucket, state, event_id, event_type, event, attempts, parked_at)
VALUES ($1, $3, '', $2, 0, $4, '', '', $5, 0, {now}) ON CONFLICT DO NOTHING;

-- name: add mysql
INSERT INTO commitpost.parked (
    scope, sink, key_hash, fingerprint, bucket, state, event_id, event_type, event, attempts, parked_at)
VALUES ($1, $3, '', $2, 0, $4, '', '', $5, 0, {now}) ON DUPLICATE KEY UPDATE attempts = attempts;

-- name: parts
SELECT sink, id FROM commitpost.parked WHERE fingerprint = $2 AND scope = $1 AND sink <> '' ORDER BY sink;

-- name: whole
SELECT event FROM commitpost.parked WHERE id = $1;

-- name: refer
UPDATE commitpost.parked SET attempts = attempts + 1 WHERE fingerprint = $2 AND sink = '' AND scope = $1;

-- The markers of events that no row of the scope $2 has. One that was never referred to may be
-- in the writing.
-- name: unreferred
SELECT id, fingerprint, attempts FROM commitpost.parked marker
WHERE scope = $1 AND state <> 'held' AND state = 'large'
  AND (attempts > 0 OR parked_at < {now} - 3600000)
  AND NOT EXISTS (
      SELECT 1 FROM commitpost.parked letter
      WHERE letter.fingerprint = marker.fingerprint AND letter.scope = $2 AND letter.state <> 'discarded');

-- name: delete_marker
DELETE FROM commitpost.parked WHERE id = $1 AND attempts = $2;

-- name: delete
DELETE FROM commitpost.parked WHERE id {in $1};

-- name: delete mysql
{delete} FROM commitpost.parked WHERE id {in $1};

-- name: longest_statement mysql
SELECT @@max_allowed_packet;

-- The columns of a parked row that give its event. Of one above {limit} bytes, only the start is read.
-- name: columns
id, CASE WHEN length(event) > {limit} THEN substr(event, 1, 262144) ELSE event END, length(event), fingerprint;

-- name: fingerprints
SELECT fingerprint FROM commitpost.parked WHERE scope = $1 AND sink = $2 AND key_hash = $3 AND event_id = $4;
