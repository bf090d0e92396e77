-- A word in angle brackets stands for the fragment of that name.

-- name: by_id mysql
FORCE INDEX (PRIMARY);

-- name: by_id
;

-- name: due
due_at;

-- name: due sqlite
due_ms;

-- The subquery keeps the planner from probing the index for its lowest value.
-- name: now postgres
(SELECT statement_timestamp());

-- name: now mysql
now(6);

-- name: now sqlite
(SELECT {now});

-- name: due_ms postgres
floor(date_part('epoch', s.due_at) * 1000)::bigint;

-- name: due_ms mysql
CAST(floor(unix_timestamp(s.due_at) * 1000) AS SIGNED);

-- name: due_ms sqlite
s.due_ms;

-- Text that can be read whatever bytes the key has. Keys that share it only wait for each other.
-- name: key postgres
hashtextextended(s.aggregate_type || '/' || s.aggregate_id, 0)::text;

-- name: key mysql
CAST(left(sha2(concat_ws('/', s.aggregate_type, s.aggregate_id), 256), 16) AS BINARY);

-- name: key sqlite
(hex(s.aggregate_type) || '/' || hex(s.aggregate_id));

-- PostgreSQL would log a statement that fails, so it is asked first.
-- name: may_be_readable postgres
SELECT coalesce(has_table_privilege(to_regclass('commitpost.scheduled'), 'SELECT'), false);

-- name: may_be_readable
SELECT 1;

-- name: clock
SELECT {now};

-- The due rows, apart from the keys in $1. The subquery in LIMIT keeps the planner on the index.
-- name: scan postgres
SELECT s.id, <due_ms>, <key> FROM commitpost.scheduled s
WHERE s.due_at < <now> AND <key> NOT IN (SELECT unnest($1::text[]))
ORDER BY s.due_at, s.id LIMIT (SELECT $2::int);

-- name: scan mysql
SELECT s.id, <due_ms>, <key> FROM commitpost.scheduled s FORCE INDEX (due)
WHERE s.due_at < <now> AND (<key> {in $1}) IS NOT TRUE
ORDER BY s.due_at, s.id LIMIT $2;

-- name: scan sqlite
SELECT s.id, <due_ms>, <key> FROM commitpost.scheduled s
WHERE s.due_ms < <now> AND NOT <key> {in $1}
ORDER BY s.due_ms, s.id LIMIT $2;

-- A deferred constraint of the application's must fail at the insert, like any other refusal.
-- name: prepare postgres
SET LOCAL lock_timeout = '5ms'; SET CONSTRAINTS ALL IMMEDIATE;

-- name: prepare mysql
SET @lock_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = /*M! 0 */ /*!80000 1 */;

-- name: prepare sqlite
SELECT 1;

-- name: take_turn postgres
SELECT pg_try_advisory_xact_lock(hashtext('commitpost scheduled'));

-- name: take_turn mysql
SELECT get_lock(concat('commitpost scheduled ', crc32(database())), 0) <=> 1;

-- name: take_turn sqlite
SELECT 1;

-- name: end_turn mysql
DO release_lock(concat('commitpost scheduled ', crc32(database())));
SET innodb_lock_wait_timeout = CAST(@lock_wait AS UNSIGNED);

-- MySQL waits at least a second for a lock and finds a deadlock at once, so there every lock that the
-- move needs is taken beforehand. An aggregate needs a row for that, which the next three make.
-- name: without_aggregate mysql
SELECT s.id FROM commitpost.scheduled s FORCE INDEX (PRIMARY)
LEFT JOIN commitpost.aggregates a
  ON a.aggregate_type = CAST(s.aggregate_type AS BINARY) AND a.aggregate_id = CAST(s.aggregate_id AS BINARY)
WHERE s.id {in $1} AND a.version IS NULL;

-- Fails if an open transaction has just written the first event of one of them.
-- name: probe_aggregates mysql
SELECT count(*) FROM commitpost.scheduled s FORCE INDEX (PRIMARY)
WHERE s.id {in $1} AND (
    SELECT a.version FROM commitpost.aggregates a
    WHERE a.aggregate_type = CAST(s.aggregate_type AS BINARY) AND a.aggregate_id = CAST(s.aggregate_id AS BINARY)
    FOR UPDATE NOWAIT) IS NULL;

-- Sorted, as writers of several aggregates are told to be.
-- name: add_aggregates mysql
INSERT IGNORE INTO commitpost.aggregates (aggregate_type, aggregate_id, version)
SELECT DISTINCT CAST(aggregate_type AS BINARY), CAST(aggregate_id AS BINARY), 0
FROM commitpost.scheduled FORCE INDEX (PRIMARY) WHERE id {in $1} ORDER BY 1, 2;

-- Locks those of the rows in $1 that are still due, with their aggregates, and passes over what is locked.
-- name: claim postgres
SELECT s.id, <due_ms>, <key> FROM commitpost.scheduled s
WHERE s.id = ANY($1::bigint[]) AND (s.due_at < <now>) IS TRUE
  AND (SELECT count(*) FROM commitpost.aggregates a
       WHERE a.aggregate_type = s.aggregate_type AND a.aggregate_id = s.aggregate_id)
    = (SELECT count(*) FROM (
           SELECT FROM commitpost.aggregates a
           WHERE a.aggregate_type = s.aggregate_type AND a.aggregate_id = s.aggregate_id
           FOR NO KEY UPDATE SKIP LOCKED) locked)
FOR UPDATE OF s SKIP LOCKED;

-- A cancel locks an index entry and then the row. Deleting the row needs each of its entries, so they
-- are all locked here. With a timeout of 0, MariaDB fails where it should pass over.
-- name: claim mysql
/*M! SET STATEMENT innodb_lock_wait_timeout = 1 FOR */
SELECT STRAIGHT_JOIN s.id, <due_ms>, <key> FROM commitpost.scheduled s FORCE INDEX (PRIMARY)
JOIN commitpost.scheduled d FORCE INDEX (due) ON d.due_at = s.due_at AND d.id = s.id
LEFT JOIN commitpost.scheduled n FORCE INDEX (name) ON n.name = s.name
LEFT JOIN commitpost.scheduled e FORCE INDEX (event_id) ON e.event_id = s.event_id
JOIN commitpost.aggregates a
  ON a.aggregate_type = CAST(s.aggregate_type AS BINARY) AND a.aggregate_id = CAST(s.aggregate_id AS BINARY)
WHERE s.id {in $1} AND s.due_at < <now> AND n.name <=> s.name AND e.event_id <=> s.event_id
FOR UPDATE SKIP LOCKED;

-- name: claim sqlite
SELECT s.id, <due_ms>, <key> FROM commitpost.scheduled s WHERE s.id {in $1} AND +s.due_ms < <now>;

-- name: copy
INSERT INTO commitpost.outbox (event_id, aggregate_type, aggregate_id, event_type, schema_version,
                               tombstone, content_type, headers, payload, payload_bytes)
SELECT event_id, aggregate_type, aggregate_id, event_type, schema_version,
       tombstone, content_type, headers, payload, payload_bytes
FROM commitpost.scheduled <by_id> WHERE id {in $1} ORDER BY <due>, id;

-- name: delete
DELETE FROM commitpost.scheduled WHERE id {in $1};

-- name: delete mysql
{delete} FROM commitpost.scheduled WHERE id {in $1};

-- name: record_error
UPDATE commitpost.scheduled SET error = $2 WHERE id = $1 AND coalesce(error, '') <> $2;

-- Whether an event was ever scheduled, for a user with no right on the table.
-- name: is_in_use postgres
SELECT pg_sequence_last_value(pg_get_serial_sequence('commitpost.scheduled', 'id')::regclass) IS NOT NULL;

-- name: is_in_use mysql
SELECT count(*) > 0 FROM commitpost.state WHERE scope = concat('commitpost', '.scheduled');

-- name: is_in_use sqlite
SELECT 1;

-- name: exists postgres
SELECT to_regclass('commitpost.scheduled') IS NOT NULL;

-- name: exists
SELECT 1;

-- name: counts
SELECT (SELECT count(*) FROM commitpost.scheduled), count(*) FROM commitpost.scheduled WHERE <due> < <now>;

-- The statements from here on give these columns.
-- name: summary
s.id, <due_ms>, {now}, s.name, CAST(s.event_id AS text), s.aggregate_type, s.aggregate_id, s.event_type, s.error;

-- name: first
SELECT <summary> FROM commitpost.scheduled s ORDER BY s.<due>, s.id LIMIT 1;

-- name: first_refused
SELECT <summary> FROM commitpost.scheduled s WHERE s.<due> < <now> AND s.error IS NOT NULL
ORDER BY s.<due>, s.id LIMIT 1;

-- name: with_event_id
SELECT <summary> FROM commitpost.scheduled s WHERE s.event_id = $1;

-- name: with_name
SELECT <summary> FROM commitpost.scheduled s WHERE s.name = $1;

-- name: with_key
SELECT <summary> FROM commitpost.scheduled s WHERE s.aggregate_id = $1 ORDER BY s.<due>, s.id LIMIT $2;
