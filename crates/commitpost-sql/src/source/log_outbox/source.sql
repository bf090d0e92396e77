-- name: leave_unstarted
DELETE FROM commitpost.outbox_readers WHERE pipeline = $1 AND mode = 'log' AND settled_id = 0;

-- Rows above the fence $1, and if $2 only unmarked ones. The fence lags behind an open transaction,
-- which is no backlog while a relay keeps up, so $3 is a time before which every commit is settled.
-- Rows that were created after $4 count whatever their id.
-- name: pending postgres
SELECT count(*), {now} - (date_part('epoch', min(created_at)) * 1000)::bigint
FROM commitpost.outbox
WHERE (id > $1 OR $4::timestamptz < 'infinity' AND created_at > $4::timestamptz)
  AND (delivered_at IS NULL OR NOT $2::boolean)
  AND created_at >= to_timestamp($3::bigint / 1000.0);

-- The binlog's times are whole seconds.
-- name: pending mysql
SELECT count(*), timestampdiff(MICROSECOND, min(created_at), utc_timestamp(6)) DIV 1000
FROM commitpost.outbox
WHERE id > $1 AND (delivered_at IS NULL OR $2 = 0) AND created_at >= from_unixtime(CAST($3 AS SIGNED));

-- Each needs a right that a reader uses, and touches no row.
-- name: rehearse_reader
INSERT INTO commitpost.outbox_readers (outbox, pipeline, mode, retention)
SELECT outbox, pipeline, mode, retention FROM commitpost.outbox_readers WHERE false;
UPDATE commitpost.outbox_readers SET settled_id = 0 WHERE false;
DELETE FROM commitpost.outbox_readers WHERE false;

-- name: rehearse_archive postgres
SELECT FROM commitpost.state LIMIT 0;
INSERT INTO commitpost.state SELECT * FROM commitpost.state WHERE false;
UPDATE commitpost.state SET value = value WHERE false;
DELETE FROM commitpost.outbox WHERE false;

-- name: rehearse_archive mysql
SELECT id FROM commitpost.tickets WHERE false {for share};
INSERT INTO commitpost.state (scope, name, value) SELECT scope, name, value FROM commitpost.state WHERE false;
UPDATE commitpost.state SET value = '' WHERE false;
DELETE FROM commitpost.state WHERE false;
DELETE FROM commitpost.outbox WHERE false;
