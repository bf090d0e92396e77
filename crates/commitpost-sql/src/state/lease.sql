-- name: beat
INSERT INTO commitpost.relays (scope, owner, expires_at, note) VALUES ($1, $2, {now} + $3, $4)
ON CONFLICT (scope, owner) DO UPDATE SET expires_at = excluded.expires_at, note = excluded.note;

-- name: beat mysql
INSERT INTO commitpost.relays (scope, owner, expires_at, note) VALUES ($1, $2, {now} + $3, $4)
ON DUPLICATE KEY UPDATE expires_at = VALUES(expires_at), note = VALUES(note);

-- name: rest
UPDATE commitpost.relays
SET note = $3, expires_at = CASE WHEN expires_at > {now} THEN expires_at ELSE {now} END
WHERE scope = $1 AND owner = $2;

-- name: present
SELECT owner, note, {now} - expires_at FROM commitpost.relays WHERE scope = $1 ORDER BY owner;

-- PostgreSQL refuses a read-only session before it looks at rights, and a role that only watches may have one.
-- name: may_write postgres
SELECT has_table_privilege('commitpost.relays', 'UPDATE');

-- name: may_write
SELECT 1;

-- name: write_nothing
UPDATE commitpost.relays SET note = note WHERE scope = $1 AND owner = '';

-- name: seed
INSERT INTO commitpost.leases (scope, bucket) VALUES {rows} ON CONFLICT DO NOTHING;

-- name: seed mysql
-- IGNORE would take shared locks, on which two claims would deadlock.
INSERT INTO commitpost.leases (scope, bucket) VALUES {rows} ON DUPLICATE KEY UPDATE fence = fence;

-- name: read
SELECT bucket, owner, fence, {now} FROM commitpost.leases WHERE scope = $1 ORDER BY bucket;

-- name: lock
SELECT bucket, owner, fence, {now} FROM commitpost.leases WHERE scope = $1 ORDER BY bucket {for update};

-- name: take
UPDATE commitpost.leases SET owner = $2, fence = $3 WHERE scope = $1 AND bucket {in $4} AND fence <= $3;

-- name: give_up
UPDATE commitpost.leases SET owner = NULL WHERE scope = $1 AND owner = $2;

-- name: leave
DELETE FROM commitpost.relays WHERE scope = $1 AND owner = $2;

-- name: sweep
DELETE FROM commitpost.relays WHERE scope = $1 AND abs(expires_at - {now}) > 60000;

-- name: hold
SELECT bucket FROM commitpost.leases WHERE scope = $1 AND owner = $2 AND fence = $3
ORDER BY bucket {for share};
