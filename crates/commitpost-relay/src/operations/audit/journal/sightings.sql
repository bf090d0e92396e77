-- name: create
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -2000;
CREATE TABLE marks (
    aggregate_type, key, version, arrival, event_id, source, digest, time, topic, part, absence, excused, text
);
BEGIN;

-- name: add
INSERT INTO marks VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13);

-- name: sorted
SELECT * FROM marks ORDER BY aggregate_type, key, version DESC, arrival;

-- name: index
CREATE INDEX archived ON marks (event_id) WHERE arrival IS NULL;

-- name: find
SELECT * FROM marks WHERE event_id = $1 AND arrival IS NULL;
