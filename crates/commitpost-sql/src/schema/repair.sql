-- Words in angle brackets are filled in.

-- name: hold_writers postgres
LOCK TABLE <table> IN EXCLUSIVE MODE;

-- name: hold_writers mysql
LOCK TABLES commitpost.outbox WRITE <others>;

-- name: hold_writers sqlite
SELECT 1;

-- A rollback does not undo setval, unless the transaction has altered the sequence. A repair that
-- is rolled back must leave it behind, or the next try would not put the events in order.
-- name: raise postgres
ALTER SEQUENCE <counter> NO CYCLE;
SELECT setval('<counter>', greatest(<highest>, <drawn>, 1));

-- name: raise mysql
INSERT INTO commitpost.tickets SELECT greatest(<highest>, 1);
DELETE FROM commitpost.tickets;

-- The events with an id that was drawn again, and so stand before an older version of their key.
-- The key's later versions go with them.
-- name: misplaced
SELECT id FROM (
    SELECT id, aggregate_version,
           min(CASE WHEN lowest_from_here < aggregate_version THEN aggregate_version END) OVER (
               PARTITION BY aggregate_type, aggregate_id) AS first_misplaced
    FROM (SELECT id, aggregate_type, aggregate_id, aggregate_version, min(aggregate_version) OVER (
              PARTITION BY aggregate_type, aggregate_id ORDER BY id DESC) AS lowest_from_here
          FROM commitpost.outbox) o) m
WHERE id <= $1 AND aggregate_version >= first_misplaced;

-- name: offset
SELECT <highest>;

-- name: move
UPDATE commitpost.outbox SET id = id + $1 WHERE id {in $2};

-- name: first_drawn
SELECT min(id) FROM commitpost.outbox WHERE id <= $1;

-- name: unsettle postgres
UPDATE commitpost.outbox_readers SET settled_id = $2 - 1
WHERE settled_id > $1 AND outbox = format('%I.%I', 'commitpost', 'outbox');

-- name: unsettle mysql
UPDATE commitpost.outbox_readers SET settled_id = $2 - 1
WHERE settled_id > $1
  AND outbox = CAST(concat('`', replace(database(), '`', '``'), '`.`commitpost.outbox`') AS BINARY);

-- name: repeated_versions
SELECT count(*) FROM (
    SELECT 1 AS one FROM commitpost.outbox WHERE aggregate_version IS NOT NULL
    GROUP BY aggregate_type, aggregate_id, aggregate_version HAVING count(*) > 1) r;

-- name: raise_versions postgres
INSERT INTO commitpost.aggregates AS a (aggregate_type, aggregate_id, version, writer)
SELECT aggregate_type, aggregate_id, max(aggregate_version), '0' FROM commitpost.outbox GROUP BY 1, 2
ON CONFLICT (aggregate_type, aggregate_id) DO UPDATE SET version = excluded.version
WHERE a.version < excluded.version;

-- name: raise_versions mysql
INSERT INTO commitpost.aggregates (aggregate_type, aggregate_id, version)
SELECT aggregate_type, aggregate_id, aggregate_version FROM commitpost.outbox
WHERE aggregate_type IS NOT NULL AND aggregate_id IS NOT NULL AND aggregate_version IS NOT NULL
ON DUPLICATE KEY UPDATE version = greatest(version, VALUES(version));

-- name: raise_versions sqlite
INSERT INTO commitpost.aggregates (aggregate_type, aggregate_id, version)
SELECT aggregate_type, aggregate_id, max(aggregate_version) FROM commitpost.outbox
WHERE aggregate_type IS NOT NULL AND aggregate_id IS NOT NULL AND aggregate_version IS NOT NULL
  AND (previous_version IS NOT NULL OR delivered_at IS NOT NULL) GROUP BY 1, 2
ON CONFLICT (aggregate_type, aggregate_id) DO UPDATE SET version = max(version, excluded.version);

-- Each follows the key's last stamped version, or the unstamped event before it.
-- name: stamp sqlite
WITH RECURSIVE unstamped AS MATERIALIZED (
    SELECT id, aggregate_type, aggregate_id, aggregate_version AS given, lead(id) OVER chain AS next,
           row_number() OVER chain AS place
    FROM commitpost.outbox WHERE previous_version IS NULL AND delivered_at IS NULL
    WINDOW chain AS (PARTITION BY aggregate_type, aggregate_id ORDER BY id)),
stamped (id, next, previous, version) AS (
    SELECT u.id, u.next, coalesce(a.version, 0), coalesce(u.given, a.version + 1, 1)
    FROM unstamped u LEFT JOIN commitpost.aggregates a USING (aggregate_type, aggregate_id) WHERE place = 1
    UNION ALL
    SELECT o.id, u.next, s.version, coalesce(o.aggregate_version, s.version + 1)
    FROM stamped s JOIN commitpost.outbox o ON o.id = s.next JOIN unstamped u ON u.id = s.next)
UPDATE commitpost.outbox SET previous_version = s.previous, aggregate_version = s.version
FROM stamped s WHERE commitpost.outbox.id = s.id;
